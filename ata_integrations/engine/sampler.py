"""Batched token sampling, by the request's settings and the model's generation config."""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from ata_integrations.engine.transfer import copy_to_device
from ata_integrations.errors import GenerationError
from ata_integrations.protocol.request import Sampling
from ata_integrations.steering.steerer import BoolArray

type LogitsProcessor = Callable[..., Tensor]

DEFAULT_TOP_K = 50
"""The ``top_k`` of transformers' ``generate`` for a model that sets none."""
MIN_LOGPROB = -9999.0
"""Replaces -inf, which JSON cannot represent."""
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-6, 1e30
UNSUPPORTED_SETTINGS = {
    "num_beams": 1,
    "max_length": None,
    "max_time": None,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "stop_strings": None,
    "watermarking_config": None,
}
"""Settings of ``generate`` that the engine ignores, each with the value that disables it."""
_NON_FINITE_MESSAGE = (
    "No token has a finite logit: the logits overflowed (try another dtype), or the model's "
    "generation config forbids every token that the grammar allows."
)


class NonFiniteLogitsError(GenerationError):
    """The largest logit of a sequence is infinite or NaN."""


def find_unsupported_settings(generation_config: Any) -> list[str]:
    """Return the names in ``UNSUPPORTED_SETTINGS`` that ``generation_config`` enables."""
    return [
        name
        for name, disabled_value in UNSUPPORTED_SETTINGS.items()
        if getattr(generation_config, name, None) not in (None, disabled_value)
    ]


class SamplingParams(NamedTuple):
    """The settings that shape the distribution. Sequences with equal ones are sampled together."""

    temperature: float = 1.0
    top_h: float = 0.0
    top_k: int = DEFAULT_TOP_K
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0


class SampledLogprobs(NamedTuple):
    """The log-probabilities at one position, before penalties, grammar and temperature."""

    logprob: float
    """That of the sampled token."""
    top_logprobs: list[tuple[int, float]]
    """The most probable token ids, with theirs."""


class _LogitOffsets:
    """``logit_bias`` less the presence and frequency penalties, updated as a sequence grows."""

    def __init__(self, settings: Sampling, prompt_length: int) -> None:
        self._presence_penalty = settings.presence_penalty or 0.0
        self._frequency_penalty = settings.frequency_penalty or 0.0
        self._offsets = defaultdict(float, settings.logit_bias or {})
        self._generated_ids: set[int] = set()
        self._counted_length = prompt_length

    def compute_offsets(self, token_ids: list[int]) -> dict[int, float]:
        """Return the offsets by token id, for the position after ``token_ids``."""
        for token_id in token_ids[self._counted_length :]:
            is_new = token_id not in self._generated_ids
            self._offsets[token_id] -= self._frequency_penalty + is_new * self._presence_penalty
            self._generated_ids.add(token_id)
        self._counted_length = len(token_ids)
        return self._offsets


class Sampler:
    """One sequence's sampling settings, logits penalties, grammar mask and random state."""

    def __init__(
        self,
        settings: Sampling,
        generation_config: Any,
        stream_index: int = 0,
        get_allowed_mask: Callable[[], BoolArray] | None = None,
    ) -> None:
        self._settings, self._generation_config = settings, generation_config
        self._get_allowed_mask = get_allowed_mask
        defaults = SamplingParams._field_defaults
        params = SamplingParams(*(self._get_setting(*item) for item in defaults.items()))
        is_sampling = settings.temperature is not None or generation_config.do_sample
        self.params = params if is_sampling and params.temperature >= MIN_TEMPERATURE else None
        """``None`` for greedy decoding."""
        self.generator: torch.Generator | None = None
        self.top_logprob_count = (settings.top_logprobs or 0) if settings.has_logprobs else None
        """``None`` if no log-probabilities are requested."""
        self.logprobs: SampledLogprobs | None = None
        """Those of the last sampled token."""
        self.logit_offsets: _LogitOffsets | None = None
        self._stream_index = stream_index
        self._penalties: list[LogitsProcessor] | None = None

    def apply_constraints(self, logits: Tensor, row: int, token_ids: list[int]) -> None:
        """Apply the penalties and the grammar's mask to ``logits[row]``, in place."""
        device = logits.device
        if self._penalties is None:
            self._penalties = self._build_penalties(len(token_ids), device)
            settings = self._settings
            if settings.logit_bias or settings.presence_penalty or settings.frequency_penalty:
                self.logit_offsets = _LogitOffsets(settings, len(token_ids))
            if (seed := self._settings.seed) is not None:
                seed = (seed + self._stream_index * 1_000_003) % 2**64
                self.generator = torch.Generator(device).manual_seed(seed)
        if self._penalties:
            scores, history = logits[row : row + 1], copy_to_device([token_ids], device)
            for apply_penalty in self._penalties:
                scores = apply_penalty(history, scores)
            logits[row] = scores[0]
        if self._get_allowed_mask:
            logits[row].masked_fill_(copy_to_device(~self._get_allowed_mask(), device), -torch.inf)

    def _get_setting(self, name: str, default: Any = None) -> Any:
        values = (getattr(self._settings, name, None), getattr(self._generation_config, name, None))
        return next((value for value in values if value is not None), default)

    def _build_penalties(self, prompt_length: int, device: Any) -> list[LogitsProcessor]:
        """Return the history-dependent processors, in the order of ``generate``."""
        get_setting, eos_token_ids = self._get_setting, self._generation_config.eos_token_id
        penalties: list[LogitsProcessor] = []
        if bias := get_setting("sequence_bias"):
            penalties.append(hf.SequenceBiasLogitsProcessor(bias))
        if (penalty := get_setting("repetition_penalty", 1.0)) != 1:
            penalties.append(_build_repetition_penalty(penalty, self._settings.repetition_window))
        if ngram_size := get_setting("no_repeat_ngram_size"):
            penalties.append(hf.NoRepeatNGramLogitsProcessor(ngram_size))
        if bad_words := get_setting("bad_words_ids"):
            penalties.append(hf.NoBadWordsLogitsProcessor(bad_words, eos_token_ids))
        min_count = get_setting("min_new_tokens", get_setting("min_length", 0) - prompt_length)
        if min_count > 0 and eos_token_ids is not None:
            min_length = prompt_length + min_count
            penalties.append(hf.MinLengthLogitsProcessor(min_length, eos_token_ids, device))
        if tokens := get_setting("suppress_tokens"):
            penalties.append(hf.SuppressTokensLogitsProcessor(tokens, device))
        if tokens := get_setting("begin_suppress_tokens"):
            penalties.append(hf.SuppressTokensAtBeginLogitsProcessor(tokens, prompt_length, device))
        return penalties


def _build_repetition_penalty(penalty: float, window: int | None) -> LogitsProcessor:
    apply_penalty: LogitsProcessor = hf.RepetitionPenaltyLogitsProcessor(float(penalty))
    if window is None:
        return apply_penalty
    return lambda history, scores: apply_penalty(
        history[:, max(history.shape[1] - window, 0) :], scores
    )


class SamplingRequest(NamedTuple):
    """One row of logits, with the sampler and the tokens of its sequence."""

    row: int
    sampler: Sampler | None
    token_ids: list[int]


def sample_tokens(logits: Tensor, requests: list[SamplingRequest]) -> list[int | BaseException]:
    """Return a token, or the error that prevented it, for each request.

    ``logits`` [rows, vocabulary] is modified in place. The host waits for the device once, and
    twice more if any sampler records log-probabilities.
    """
    errors: dict[int, BaseException] = {}
    batches: dict[SamplingParams, dict[int, torch.Generator | None]] = defaultdict(dict)
    offsets: dict[int, dict[int, float]] = {}
    recorders = {row: s for row, s, _ in requests if s and s.top_logprob_count is not None}
    if recorders:
        recorded_rows = copy_to_device(list(recorders), logits.device)
        logprobs = logits[recorded_rows].log_softmax(-1)
    for row, sampler, token_ids in requests:
        if sampler:
            try:
                sampler.apply_constraints(logits, row, token_ids)
            except BaseException as error:
                errors[row] = error
                continue
            if sampler.params:
                batches[sampler.params][row] = sampler.generator
            if sampler.logit_offsets:
                offsets[row] = sampler.logit_offsets.compute_offsets(token_ids)
    if offsets:
        _add_offsets(logits, offsets)
    max_logits, tokens = logits.max(-1)
    for params, generators in batches.items():
        try:
            rows = copy_to_device(list(generators), logits.device)
            scores = (logits[rows] - max_logits[rows, None]).nan_to_num_(0, 0, -torch.inf)
            tokens[rows] = _draw_tokens(scores, params, list(generators.values()))
        except BaseException as error:
            errors |= dict.fromkeys(generators, error)
    if recorders:
        _record_logprobs(logprobs, tokens[recorded_rows], list(recorders.values()))
    token_list = tokens.where(max_logits.abs() < torch.inf, -1).tolist()
    return [
        errors.get(row)
        or (token_list[row] if token_list[row] >= 0 else NonFiniteLogitsError(_NON_FINITE_MESSAGE))
        for row, _, _ in requests
    ]


def _add_offsets(logits: Tensor, offsets: dict[int, dict[int, float]]) -> None:
    """Add ``offsets[row][token_id]`` to ``logits``, in one operation for all rows."""
    rows = np.repeat(list(offsets), [len(row_offsets) for row_offsets in offsets.values()])
    token_ids = np.fromiter(chain.from_iterable(offsets.values()), np.int64)
    values = np.fromiter(chain.from_iterable(map(dict.values, offsets.values())), np.float32)
    is_in_range = token_ids < logits.shape[-1]  # An invalid index would end all work on CUDA.
    indices = copy_to_device(np.stack([rows, token_ids])[:, is_in_range], logits.device)
    logits[indices[0], indices[1]] += copy_to_device(values[is_in_range], logits.device)


def _record_logprobs(logprobs: Tensor, tokens: Tensor, samplers: list[Sampler]) -> None:
    """logprobs [samplers, vocabulary], tokens [samplers]; set each sampler's ``logprobs``."""
    top_count = max(sampler.top_logprob_count or 0 for sampler in samplers)
    top_ids = logprobs.topk(min(top_count, logprobs.shape[-1])).indices
    values = logprobs.gather(-1, torch.cat([tokens[:, None], top_ids], -1)).clamp_(min=MIN_LOGPROB)
    for sampler, token_ids, row in zip(samplers, top_ids.tolist(), values.tolist(), strict=True):
        top_logprobs = list(zip(token_ids, row[1:], strict=True))
        sampler.logprobs = SampledLogprobs(row[0], top_logprobs[: sampler.top_logprob_count])


def _draw_tokens(
    scores: Tensor, params: SamplingParams, generators: list[torch.Generator | None]
) -> Tensor:
    """scores [rows, vocabulary] -> [rows] sampled tokens.

    This is the exponential race of ``torch.multinomial``, so a seed gives the tokens of
    ``generate``; but it needs no host synchronization, and each row has its own generator.
    """
    scores = scores / min(params.temperature, MAX_TEMPERATURE)
    noise = torch.empty_like(scores)
    if None in generators:
        # torch's default CUDA generator raises while any thread captures a graph.
        seed = int(torch.randint(2**32, (), device="cpu"))
        noise.exponential_(generator=torch.Generator(scores.device).manual_seed(seed))
    for row, generator in enumerate(generators):
        if generator:
            noise[row].exponential_(generator=generator)
    if params.top_h:
        scores = hf.TopHLogitsWarper(params.top_h)(None, scores)  # type: ignore[arg-type]
    candidates = None
    if 0 < params.top_k < scores.shape[-1]:  # The later filters then sort only the candidates.
        scores, candidates = scores.topk(min(2 * params.top_k, scores.shape[-1]))
        # As in `generate`, tokens tied with the k-th stay; here up to k of them.
        scores = scores.masked_fill(scores < scores[:, params.top_k - 1, None], -torch.inf)
        noise = noise.gather(-1, candidates)
    for apply_filter in _build_filters(params, scores.device):
        scores = apply_filter(None, scores)
    winners = (scores.softmax(-1) / noise).argmax(-1, keepdim=True)
    return (winners if candidates is None else candidates.gather(-1, winners))[:, 0]


@lru_cache(maxsize=64)
def _build_filters(params: SamplingParams, device: Any) -> list[LogitsProcessor]:
    """Return the filters that follow top-k, in the order of ``generate``."""
    filters: list[LogitsProcessor] = []
    if params.top_p < 1:
        filters.append(hf.TopPLogitsWarper(params.top_p))
    if params.min_p:
        filters.append(hf.MinPLogitsWarper(params.min_p))
    if params.typical_p < 1:
        filters.append(hf.TypicalLogitsWarper(params.typical_p))
    if 0 < params.epsilon_cutoff < 1:
        filters.append(hf.EpsilonLogitsWarper(params.epsilon_cutoff))
    if 0 < params.eta_cutoff < 1:
        filters.append(hf.EtaLogitsWarper(params.eta_cutoff, device=device))
    return filters
