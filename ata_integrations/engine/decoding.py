"""Applying a step's output to its sequences: observation, sampling and draft verification."""

from collections.abc import Callable, Iterable

from torch import Tensor

from ata_integrations.engine.sampler import SamplingRequest, sample_tokens
from ata_integrations.engine.sequence import Prediction, ScheduledTokens, Sequence
from ata_integrations.steering.steerer import AttentionScores

type ComputeScores = Callable[[ScheduledTokens, range], Iterable[AttentionScores]]


def advance_sequences(
    batch: list[ScheduledTokens], logits: Tensor, compute_scores: ComputeScores
) -> dict[Sequence, BaseException]:
    """Append each sequence's next tokens, and return the errors of those that failed.

    Round ``n`` samples after draft token ``n``, for the sequences that accepted it. A draft token
    is accepted only if it is the very token sampled and the steering is unchanged, so speculative
    decoding never changes the output.
    """
    errors: dict[Sequence, BaseException] = {}

    def commit_tokens(scheduled: ScheduledTokens, token_count: int) -> None:
        sequence = scheduled.sequence
        start = sequence.computed_token_count
        sequence.computed_token_count += token_count
        if scheduled.observed_heads:
            for scores in compute_scores(scheduled, range(start, start + token_count)):
                sequence.steerer.observe_attention(scores)

    active = []
    for scheduled in batch:
        try:
            commit_tokens(scheduled, len(scheduled.token_ids) - scheduled.draft_count)
            active += [scheduled] if scheduled.logit_count else []
        except BaseException as error:
            errors[scheduled.sequence] = error
    round_index = 0
    while active:
        requests = [
            SamplingRequest(
                s.first_logit_row + round_index, s.sequence.sampler, s.sequence.token_ids
            )
            for s in active
        ]
        results = zip(active, requests, sample_tokens(logits, requests), strict=True)
        active = []
        for scheduled, request, result in results:
            if isinstance(result, BaseException):
                errors[scheduled.sequence] = result
                continue
            try:
                if _append_tokens(scheduled, Prediction(result, logits, request.row), round_index):
                    commit_tokens(scheduled, 1)
                    active.append(scheduled)
            except BaseException as error:
                errors[scheduled.sequence] = error
        round_index += 1
    return errors


def _append_tokens(scheduled: ScheduledTokens, prediction: Prediction, draft_index: int) -> bool:
    """Extend the sequence, and return whether it accepted draft token ``draft_index``."""
    sequence = scheduled.sequence
    if sequence.is_finished:  # A sibling's token may have ended it.
        return False
    token_ids = sequence.select_tokens(prediction)
    sequence.token_ids += token_ids
    sequence.is_finished |= not token_ids
    return (
        draft_index < scheduled.draft_count
        and not sequence.is_finished
        and token_ids == [scheduled.token_ids[draft_index - scheduled.draft_count]]
        and scheduled.has_same_steering()
    )
