"""A sequence of tokens, and the part of it that one step computes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ata_integrations.engine.kv_cache import EMPTY_BLOCK_TABLE, BlockTable
from ata_integrations.engine.sampler import Sampler
from ata_integrations.steering.steerer import HeadIndices, SpanBias, Steerer

MAX_NGRAM_LENGTH = 4


class Prediction(NamedTuple):
    """The model's output for the next token of one sequence."""

    token_id: int
    """The sampled token, or the most probable one for a sequence without a sampler."""
    batch_logits: Tensor
    batch_index: int

    @property
    def logits(self) -> Tensor:
        """[vocabulary] float32 logits. The next step may overwrite them."""
        return self.batch_logits[self.batch_index]


@dataclass(eq=False)
class Sequence:
    """A prompt, the tokens generated after it, and their KV cache slots."""

    token_ids: list[int]
    select_tokens: Callable[[Prediction], list[int]] = lambda _: []
    """Returns the tokens to append. An empty list finishes the sequence."""
    steerer: Steerer = field(default_factory=Steerer)
    sampler: Sampler | None = None
    max_model_len: int = 0
    """The length that draft tokens may reach; 0 disables speculative decoding."""
    forced_ids: list[int] = field(default_factory=list)
    """The final ``token_ids``, if they are known. The rest of them are the drafts of one step."""
    is_finished: bool = False
    computed_token_count: int = 0
    """How many of ``token_ids`` are in the KV cache."""
    observed_token_count: int = 0
    """``computed_token_count`` at the last preemption; the steerer has observed those tokens."""
    block_table: BlockTable = field(default_factory=lambda: EMPTY_BLOCK_TABLE)
    _search_text: str = ""

    @property
    def pending_token_count(self) -> int:
        """How many of ``token_ids`` the model has yet to compute."""
        return len(self.token_ids) - self.computed_token_count

    def schedule_tokens(self, token_count: int, draft_ids: list[int]) -> ScheduledTokens:
        """Return the next ``token_count`` pending tokens and ``draft_ids``, with their steering."""
        start, steerer = self.computed_token_count, self.steerer
        token_ids = self.token_ids[start : start + token_count] + draft_ids
        logit_count = 1 + len(draft_ids) if token_count == self.pending_token_count else 0
        positions = range(start, start + len(token_ids))
        scheduled = ScheduledTokens(self, positions, token_ids, len(draft_ids), logit_count)
        if positions.stop > steerer.first_steered_position:
            scheduled.biases = steerer.get_span_biases(positions)
            if start >= self.observed_token_count:
                scheduled.observed_heads = steerer.get_observed_heads()
        return scheduled

    def propose_draft_tokens(self, max_count: int, siblings: list[Sequence]) -> list[int]:
        """Return the tokens that followed the longest suffix earlier, here or in ``siblings``.

        A longer match gives more tokens, up to ``max_count``.
        """
        if self.forced_ids and self.pending_token_count == 1:
            return self.forced_ids[len(self.token_ids) :]
        max_count = min(max_count, self.max_model_len - len(self.token_ids))
        if max_count <= 0 or self.pending_token_count != 1:
            return []
        sources = [self, *(sibling for sibling in siblings if sibling is not self)]
        texts = [source._get_search_text() for source in sources]
        for length in range(min(MAX_NGRAM_LENGTH, len(self.token_ids)), 0, -1):
            suffix = texts[0][-length:]
            for source, text in zip(sources, texts, strict=True):
                if (match_start := text.rfind(suffix, 0, -1)) >= 0:
                    start = match_start + length
                    return source.token_ids[start : start + min(max_count, 2 * length - 1)]
        return []

    def _get_search_text(self) -> str:
        """Return ``token_ids`` as one character each, for substring search."""
        self._search_text += "".join(map(chr, self.token_ids[len(self._search_text) :]))
        return self._search_text


@dataclass(eq=False, slots=True)
class ScheduledTokens:
    """The consecutive tokens that one sequence contributes to a step."""

    sequence: Sequence
    positions: range
    token_ids: list[int]
    draft_count: int
    """How many of the last ``token_ids`` are draft tokens."""
    logit_count: int
    """How many of the last ``token_ids`` need logits."""
    biases: list[SpanBias] = field(default_factory=list)
    observed_heads: HeadIndices = ()
    first_row: int = 0
    """The index of the first token in the packed batch."""
    first_logit_row: int = 0

    @property
    def rows(self) -> slice:
        """The indices of the tokens in the packed batch."""
        return slice(self.first_row, self.first_row + len(self.token_ids))

    @property
    def key_slots(self) -> BlockTable:
        """The slots of every position up to the last scheduled one."""
        return self.sequence.block_table[: self.positions.stop]

    def has_same_steering(self) -> bool:
        """Whether the steerer would still give these tokens the same biases and observed heads."""
        steerer = self.sequence.steerer
        return self.positions.stop <= steerer.first_steered_position or (
            steerer.get_span_biases(self.positions) == self.biases
            and steerer.get_observed_heads() == self.observed_heads
        )


def get_observed_layers(batch: list[ScheduledTokens]) -> set[int]:
    """Return the layers in which a steerer of ``batch`` observes a head."""
    return {layer for scheduled in batch for layer, _ in scheduled.observed_heads}
