import pytest

from ata_integrations.evaluation.rules import is_rule_satisfied


@pytest.mark.parametrize(
    ("rule", "arguments", "valid", "invalid"),
    [
        ("detectable_format:json_format", {}, '```json\n{"a": 1}\n```', '{"a": 1} Done'),
        ("detectable_format:number_bullet_lists", {"num_bullets": 2}, "* a\n- b", "* a\n**b**"),
        ("keywords:forbidden_words", {"forbidden_words": ["cat"]}, "catalog", "A Cat."),
        ("length_constraints:number_words", {"relation": "less than", "num_words": 2}, "a", "a b"),
        ("punctuation:no_comma", {}, "a b", " "),
        ("whole:no_list", {}, "One. Two.", "1. One\n2. Two"),
        ("whole:one_sentence", {}, "It is 1.5 m.", "Yes. No."),
    ],
)
def test_rule_accepts_valid_reply_and_rejects_invalid_reply(rule, arguments, valid, invalid):
    assert is_rule_satisfied(rule, arguments, valid)
    assert not is_rule_satisfied(rule, arguments, invalid)
