"""Packing a batch into one row of tokens, and calling the model on it."""

from typing import Any

from torch import Tensor

from ata_integrations.engine.attention.interface import ForwardContext
from ata_integrations.engine.attention.metadata import get_prefix_id
from ata_integrations.engine.sequence import ScheduledTokens


def assign_rows(batch: list[ScheduledTokens]) -> None:
    """Sort ``batch`` so that sequences with a shared prefix are adjacent, and number its rows."""
    batch.sort(key=get_prefix_id)
    row_count = logit_count = 0
    for scheduled in batch:
        scheduled.first_row, scheduled.first_logit_row = row_count, logit_count
        row_count += len(scheduled.token_ids)
        logit_count += scheduled.logit_count


def get_logit_rows(batch: list[ScheduledTokens]) -> list[int]:
    """Return the rows that need logits; at least one, as some models fail on none."""
    return [row for s in batch for row in range(s.rows.stop - s.logit_count, s.rows.stop)] or [0]


def run_model(
    model: Any,
    token_ids: Tensor,
    positions: Tensor,
    context: ForwardContext,
    logits_indices: Tensor | list[int] | int,
) -> Tensor:
    """token_ids, positions [tokens] -> logits [logits_indices, vocabulary]; 0 selects all."""
    output = model(
        input_ids=token_ids[None],
        position_ids=positions[None],
        use_cache=False,
        logits_to_keep=logits_indices,
        ata=context,
    )
    return output.logits[0]
