"""The token handling of one sequence: sampler, grammar, detokenizer and parser."""

import sys
from collections import abc
from itertools import islice

from ata_integrations.backends.loaded_model import LoadedModel
from ata_integrations.engine.chat_template import Prompt
from ata_integrations.engine.detokenizer import Detokenizer
from ata_integrations.engine.logprobs import decode_logprobs
from ata_integrations.engine.sampler import Sampler
from ata_integrations.engine.sequence import Prediction, Sequence
from ata_integrations.execution.generation import Generation
from ata_integrations.formats import ReplyFormat
from ata_integrations.steering.steerer import Steerer


class TokenProcessor:
    """Owns the engine's ``sequence``, and passes each of its tokens to ``generation``."""

    def __init__(
        self,
        model: LoadedModel,
        generation: Generation,
        reply_format: ReplyFormat,
        prompt: Prompt,
        steerer: Steerer,
        forced_ids: abc.Sequence[int] | None = None,
    ) -> None:
        request, chat_template = generation.request, model.chat_template
        self.generation, self._model = generation, model
        prompt_ids = prompt.tokens
        self._parser = reply_format.create_parser(prompt)
        self._grammar = reply_format.create_grammar(prompt)
        self._silent_ids = chat_template.special_token_ids - reply_format.syntax_token_ids
        is_continuation = request.has_prefill or not model.tokenizer.chat_template
        context_ids = prompt_ids[-4:] if is_continuation else ()
        self._detokenizer = Detokenizer(chat_template.decode, context_ids)
        self._forced_ids = None if forced_ids is None else iter(forced_ids)
        self._max_token_count = min(
            request.max_tokens or sys.maxsize, model.get_context_window(request) - len(prompt_ids)
        )
        get_mask = self._grammar.get_allowed_mask if self._grammar else None
        stream_index = next(iter(generation.step_indices), 0)
        sampler = Sampler(request, model.generation_config, stream_index, get_mask)
        self.sequence = Sequence(
            list(prompt_ids),
            self._process_prediction,
            steerer,
            sampler if forced_ids is None else None,
            model.context_window,
        )

    def _process_prediction(self, prediction: Prediction) -> list[int]:
        generation = self.generation
        if generation.is_finished:  # The output of another sequence reached a limit.
            return []
        token_ids = self._select_tokens(prediction.token_id)
        token_index = generation.token_count
        if not token_ids:
            self._add_text(self._detokenizer.flush(), is_end=True)
        for token_id in token_ids:
            if not generation.is_finished:
                is_silent = token_id in self._silent_ids or token_id in self._model.eos_token_ids
                self._add_text("" if is_silent else self._detokenizer.add_token(token_id))
        if not self._parser.is_reasoning:
            self._record_logprobs(prediction.token_id, token_index)
        self.sequence.is_finished = generation.is_finished or generation.is_paused
        return token_ids

    def _record_logprobs(self, token_id: int, token_index: int) -> None:
        sampler = self.sequence.sampler
        if sampler and sampler.logprobs and token_id not in self._model.eos_token_ids:
            entry = decode_logprobs(self._model.chat_template, token_id, sampler.logprobs)
            self.generation.logprobs[token_index] = entry

    def _select_tokens(self, token_id: int) -> list[int]:
        """Return the tokens to append after sampling ``token_id``; none ends the sequence."""
        if self._forced_ids is not None:
            return list(islice(self._forced_ids, 1))
        if token_id in self._model.eos_token_ids:
            replacement = self.generation.get_eos_replacement()
            return self._model.chat_template.encode_continuation(replacement) if replacement else []
        if not self._grammar:
            return [token_id]
        self._grammar.accept_token(token_id)
        if self.generation.request.has_logprobs:  # A token that is not sampled has none.
            return [token_id]
        return [token_id, *self._grammar.take_forced_tokens()]

    def _add_text(self, text: str, *, is_end: bool = False) -> None:
        generation, steerer = self.generation, self.sequence.steerer
        deltas = self._parser.feed(text)
        steerer.is_reasoning = self._parser.is_reasoning
        steerer.append_text(text)
        if not is_end and generation.token_count + 1 < self._max_token_count:
            generation.add_token(deltas, None, steerer.active_subtask)
            return
        deltas += self._parser.feed(self._detokenizer.flush())
        is_parsed_by_caller = generation.is_probe and generation.request.response_schema
        deltas += [] if is_parsed_by_caller else self._parser.finish(is_truncated=not is_end)
        generation.add_token(deltas, "stop" if is_end else "length", steerer.active_subtask)
