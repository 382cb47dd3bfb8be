"""Creation of the grammar and the parser for each sequence of one request."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from ata_integrations.formats.field_parser import FieldParser
from ata_integrations.formats.grammar import Grammar, Matchers, compile_matchers
from ata_integrations.formats.parser import Parser, ReplyParser
from ata_integrations.formats.reasoning import ReplyPhase
from ata_integrations.formats.reply_spec import ReplySpec
from ata_integrations.formats.response_template import ResponseTemplate, build_response_template
from ata_integrations.formats.vocabulary import Vocabulary


class RenderedPrompt(Protocol):
    """A prompt, whose end may already open or close the reasoning block."""

    @property
    def text(self) -> str:
        """The whole rendered conversation."""

    @property
    def prefill(self) -> str:
        """The assistant text at the end of `text` that the reply continues."""


class DecoderFactory:
    """Creates grammars and parsers for `spec`. Raises `RequestError` if it cannot be enforced."""

    def __init__(
        self,
        spec: ReplySpec,
        tokenizer_template: ResponseTemplate | None,
        get_vocabulary: Callable[[], Vocabulary],
    ) -> None:
        self._spec, self._has_tokenizer_template = spec, tokenizer_template is not None
        self._template = build_response_template(spec, tokenizer_template)
        has_call_grammar = spec.tool_schemas and spec.syntax.notation != "unknown"
        self._vocabulary = get_vocabulary() if has_call_grammar or spec.result_schema else None
        self._matchers: dict[ReplyPhase, Matchers] = {}
        self.create_grammar()

    def get_syntax_text(self) -> str:
        """Return a text that contains every special token that the parser needs."""
        spec = self._spec
        # The delimiters of a template may be regular expressions, or be escaped by JSON.
        text = json.dumps(self._template["fields"]).replace("\\", "") if self._template else ""
        return text + (spec.syntax.render_calls([("", "")] * 2) if spec.tool_schemas else "")

    def create_parser(self, prompt: RenderedPrompt | None = None) -> ReplyParser:
        """Create the parser for the sequence that continues `prompt`."""
        if self._template is None:
            return Parser(self._spec)
        phase, syntax = self._get_phase(prompt), self._spec.reasoning_syntax
        prefix = syntax.render_phase(phase) if syntax else ""
        if prompt and self._has_tokenizer_template:
            prefix = prompt.text
        return FieldParser(self._spec, self._template, prefix, bool(prompt and prompt.prefill))

    def create_grammar(self, prompt: RenderedPrompt | None = None) -> Grammar | None:
        """Create the constraint for the sequence that continues `prompt`, if it has one."""
        if self._vocabulary is None:
            return None
        if (phase := self._get_phase(prompt)) not in self._matchers:
            spec = replace(self._spec, phase=phase)
            self._matchers[phase] = compile_matchers(spec, self._vocabulary)
        return Grammar(self._matchers[phase], self.create_parser(prompt), self._vocabulary)

    def _get_phase(self, prompt: RenderedPrompt | None) -> ReplyPhase:
        syntax = self._spec.reasoning_syntax
        if prompt is None or syntax is None:
            return ReplyPhase.START
        return syntax.get_phase(prompt.text, prompt.prefill)
