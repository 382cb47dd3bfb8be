from ata_integrations.engine.sequence import Sequence


def propose_tokens(token_ids, sibling_ids=()):
    sequences = [
        Sequence(list(ids), max_model_len=99, computed_token_count=len(ids) - 1)
        for ids in (token_ids, sibling_ids)
    ]
    return sequences[0].propose_draft_tokens(5, sequences)


def test_draft_length_grows_with_match_length():
    assert propose_tokens([1, 2, 3]) == []
    assert propose_tokens([1, 2, 3, 4, 5, 6, 7, 1]) == [2]
    assert propose_tokens([1, 2, 3, 4, 5, 6, 7, 1, 2]) == [3, 4, 5]


def test_draft_prefers_longer_match_in_sibling():
    assert propose_tokens([2, 9, 1, 2], [1, 2, 3, 200_000]) == [3, 200_000]
