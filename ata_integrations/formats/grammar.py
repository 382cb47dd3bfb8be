"""Constrained decoding: the token masks that keep a reply within its `ReplySpec`."""

import codecs
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from ata_integrations.errors import RequestError, SchemaViolationError
from ata_integrations.formats.grammar_rules import build_grammars
from ata_integrations.formats.parser import ReplyParser
from ata_integrations.formats.reply_spec import ReplySpec
from ata_integrations.formats.schema.large_integers import MAX_DIGIT_COUNT
from ata_integrations.formats.vocabulary import Vocabulary

MAX_FORCED_TOKEN_COUNT = 256
"""Per step, so that a long constant does not hold the scheduler thread."""

_PARSER_LIMITS = LLParserLimits(verbose_errors=False)


class Matchers(NamedTuple):
    """The alternatives of one reply, split by whether they start with reasoning."""

    direct: list[LLMatcher]
    after_reasoning: list[LLMatcher]


class Grammar:
    """The decoding constraint of one sequence."""

    def __init__(self, matchers: Matchers, parser: ReplyParser, vocabulary: Vocabulary) -> None:
        self._after_reasoning = [matcher.deep_copy() for matcher in matchers.after_reasoning]
        self._matchers = [matcher.deep_copy() for matcher in matchers.direct]
        self._matchers += self._after_reasoning
        self._vocabulary = vocabulary
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def get_allowed_mask(self) -> NDArray[np.bool_]:
        """Return a `[vocab_size]` mask of the tokens that may come next."""
        vocabulary = self._vocabulary
        mask = np.zeros(vocabulary.size, dtype=bool)
        if self._parser.is_done:  # Closing syntax carries no information, so it is skipped.
            mask[vocabulary.end_tokens] = True
            return mask
        for matcher in self._matchers:
            mask |= np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: vocabulary.size] > 0
            if matcher.is_error():
                raise SchemaViolationError(f"The schema cannot be enforced: {_get_error(matcher)}")
        if self._parser.digit_count >= MAX_DIGIT_COUNT:
            allowed = np.flatnonzero(mask).tolist()
            digits = [token for token in allowed if self._decode_token(token)[:1].isdigit()]
            if len(digits) < len(allowed):
                mask[digits] = False
        return mask

    def accept_token(self, token: int) -> None:
        """Advance the grammar over the sampled `token`."""
        if token in self._vocabulary.end_tokens:
            return
        self._matchers = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        if not self._matchers:
            text = self._decode_token(token).decode(errors="replace")
            raise SchemaViolationError(
                f"{text!r} cannot be generated at this position. A special token of the model "
                "cannot be a property name or a constant in a schema."
            )
        self._parser.feed(self._decoder.decode(self._decode_token(token)))
        if self._parser.is_reasoning:  # Free text would also match the reasoning block.
            remaining = [matcher for matcher in self._matchers if matcher in self._after_reasoning]
            self._matchers = remaining or self._matchers

    def take_forced_tokens(self) -> list[int]:
        """Advance over the tokens that have no alternative, and return them.

        Names, keys and punctuation make up much of a call, and can be prefilled in one step.
        """
        forced = self._matchers[0].compute_ff_tokens() if len(self._matchers) == 1 else []
        forced = forced[:MAX_FORCED_TOKEN_COUNT]
        for index, token in enumerate(forced):
            if self._parser.is_done or token in self._vocabulary.end_tokens:
                return forced[:index]
            self.accept_token(token)
        return forced

    def _decode_token(self, token: int) -> bytes:
        return self._vocabulary.tokenizer.decode_bytes([token])


def compile_matchers(spec: ReplySpec, vocabulary: Vocabulary) -> Matchers:
    """Compile one matcher for each kind of reply that `spec` allows."""
    direct, after_reasoning = (
        [_compile_matcher(grammar, vocabulary) for grammar in grammars]
        for grammars in build_grammars(spec, vocabulary)
    )
    return Matchers(direct, after_reasoning)


def _compile_matcher(grammar: str, vocabulary: Vocabulary) -> LLMatcher:
    matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)
    matcher.compute_logit_bias()  # Fail before the request joins a batch.
    if matcher.is_error():
        raise RequestError(f"The tools or the schema cannot be enforced: {_get_error(matcher)}")
    return matcher


def _get_error(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0]
