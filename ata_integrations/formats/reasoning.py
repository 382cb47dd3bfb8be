"""The markers around a model's reasoning, and the prompt text that turns it on or off."""

import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from ata_integrations.formats.template_samples import get_template_source, render_sample_prompt


class ReplyPhase(Enum):
    """The position within the reply at which a prompt ends."""

    START = auto()
    REASONING = auto()
    AFTER_REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class ReasoningSyntax:
    """The text `start REASONING end answer_header ANSWER`. The reasoning block is optional."""

    start: str
    end: str
    padding: str = ""
    """The whitespace after each marker of an empty block."""
    answer_header: str = ""
    """Required before text, but not before a tool call."""
    answer_tag: str = ""
    """An optional tag that encloses the answer after a reasoning block."""
    instruction: str = ""
    """Requests reasoning, if the template does so only in its default system message."""
    response_fields: dict[str, Any] = field(default_factory=dict)
    """Overrides of the `response_template` fields that the markers imply."""
    can_follow_tool_results: bool = True
    """`False` for a model that was not trained on that, and then keeps calling tools."""
    is_in_template: bool = True
    """`False` if only the vocabulary has the markers, so that the model may be unable to reason."""
    can_prefill_empty_block: bool = True
    """Whether the model was trained on replies that start with an empty block."""

    def get_phase(self, prompt_text: str, prefill: str = "") -> ReplyPhase:
        """Return the phase in which `prompt_text` ends. `prefill` is its last assistant text."""
        start, end = self.start.strip(), self.end.strip()
        if prefill:
            is_open = prefill.lstrip().startswith(start) and end not in prefill
            return ReplyPhase.REASONING if is_open else ReplyPhase.ANSWER
        text = prompt_text.rstrip()
        if text.endswith(start):
            return ReplyPhase.REASONING
        if self.answer_header and text.endswith(self.answer_header):
            return ReplyPhase.ANSWER
        # With message headers, `end` also separates the user's message from the reply.
        is_closed = text.endswith(start + end if self.answer_header else end)
        return ReplyPhase.AFTER_REASONING if is_closed else ReplyPhase.START

    def render_phase(self, phase: ReplyPhase) -> str:
        """Return the shortest reply text that ends in `phase`."""
        return {
            ReplyPhase.START: "",
            ReplyPhase.REASONING: self.start,
            ReplyPhase.AFTER_REASONING: self.start + self.end,
            ReplyPhase.ANSWER: self.start + self.end + self.answer_header,
        }[phase]

    def get_prompt_suffix(self, prompt_text: str, *, reasoning: bool, has_tools: bool) -> str:
        """Return the text that enforces `reasoning` where the template has not done so."""
        phase = self.get_phase(prompt_text)
        if reasoning:
            return self.start if phase is ReplyPhase.START else ""
        closing = self.end + self.padding + ("" if has_tools else self.answer_header)
        if phase is ReplyPhase.REASONING:
            return self.padding[:1] + closing
        if phase is ReplyPhase.START and self.can_prefill_empty_block:
            return self.start + self.padding + closing
        return ""

    def build_response_fields(self) -> dict[str, Any]:
        """Build the fields of a transformers `response_template` for this syntax."""
        reasoning = {"open_pattern": rf"\A\s*{re.escape(self.start)}", "close": self.end}
        return {"reasoning_content": reasoning, "content": {}} | self.response_fields


_THINK_TAGS = ReasoningSyntax("<think>", "</think>", padding="\n\n")
_GRANITE_3 = ReasoningSyntax(
    "<think>",
    "</think>",
    answer_tag="<response>",
    can_follow_tool_results=False,
    instruction="First write your thoughts between <think></think>, then give your reply.",
    response_fields={
        # A close delimiter of the implicit field is removed, and the field continues after it.
        "content": {
            "close_pattern": r"(?<=</think>\s*)<response>"
            r"|</response>(?<=</think>\s*<response>.*)\s*\Z"
        }
    },
)
_HARMONY = ReasoningSyntax(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer_header="<|channel|>final<|message|>",
    response_fields={
        "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {
            "close_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?"
            r"<\|message\|>|<\|end\|>|<\|start\|>assistant"
            r"|<\|(?:start|channel)\|>\w*\Z"  # A header that the token limit truncated.
        },
    },
)
_SYNTAX_BY_MARKER = {
    "<response></response>": _GRANITE_3,
    "<think>": _THINK_TAGS,
    "</think>": _THINK_TAGS,
    "<|channel|>analysis": _HARMONY,
    "<|channel>thought": ReasoningSyntax("<|channel>thought\n", "<channel|>"),
    "[THINK]": ReasoningSyntax("[THINK]", "[/THINK]"),
}
"""Keyed by text in the chat template's source. The first match applies."""


def get_switch_variables(reasoning: bool) -> dict[str, bool]:
    """Return the template variables that set `reasoning`. A template ignores unknown ones."""
    return {"enable_thinking": reasoning, "thinking": reasoning}


def infer_reasoning_syntax(tokenizer: Any) -> ReasoningSyntax | None:
    """Return the syntax that the chat template, `response_template` or vocabulary mentions."""
    source = get_template_source(tokenizer)
    known = (syntax for marker, syntax in _SYNTAX_BY_MARKER.items() if marker in source)
    if syntax := next(known, None) or _read_response_template(tokenizer):
        enabled, disabled = (
            render_sample_prompt(tokenizer, **get_switch_variables(value))
            for value in (True, False)
        )
        has_no_switch = enabled == disabled
        is_closed = syntax.get_phase(disabled) is ReplyPhase.AFTER_REASONING
        return replace(syntax, can_prefill_empty_block=has_no_switch or is_closed)
    if source and _THINK_TAGS.start in tokenizer.get_added_vocab():
        return replace(_THINK_TAGS, is_in_template=False, can_prefill_empty_block=False)
    return None


REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names under which a `response_template` returns reasoning."""


def _read_response_template(tokenizer: Any) -> ReasoningSyntax | None:
    """Return the syntax of a `response_template` whose reasoning delimiters are literals."""
    fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", {})
    header = fields.get("content", {}).get("open", "")
    for name in REASONING_FIELDS:
        match fields.get(name), header:
            case {"open": str(start), "close": str(end)}, str():
                return ReasoningSyntax(start, end, answer_header=header)
    return None
