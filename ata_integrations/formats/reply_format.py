"""Construction of a request's prompt turns, grammar and parser from its tools and schema."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ata_integrations.errors import RequestError
from ata_integrations.formats import messages
from ata_integrations.formats.decoder_factory import DecoderFactory
from ata_integrations.formats.grammar import Grammar
from ata_integrations.formats.grammar_rules import COMPILE_TIMEOUT_SECONDS
from ata_integrations.formats.native_syntax import infer_native_syntax
from ata_integrations.formats.parser import ReplyParser
from ata_integrations.formats.reasoning import get_switch_variables, infer_reasoning_syntax
from ata_integrations.formats.reply_spec import MAX_CALL_COUNT, ReplySpec
from ata_integrations.formats.schema import Schema, build_arguments_schema, limit_cpu_time
from ata_integrations.formats.syntax import FALLBACK_SYNTAX, CallSyntax, serialize_tool
from ata_integrations.formats.vocabulary import Vocabulary
from ata_integrations.protocol.request import Request, Tool
from ata_integrations.protocol.template_options import TemplateOptions


@dataclass(frozen=True)
class ReplyFormat:
    """One request's chat-template input, and the factories that constrain and parse its reply."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    user_index: int | None
    """The index of the turn that ends with the request's last user message."""
    template_options: TemplateOptions
    syntax_token_ids: frozenset[int]
    """The special tokens that must be decoded for the parser."""
    create_grammar: Callable[..., Grammar | None]
    """Creates one sequence's constraint from its rendered prompt; `None` if it has none."""
    create_parser: Callable[..., ReplyParser]
    """Creates one sequence's parser from its rendered prompt."""
    answered_calls: dict[str, str]
    """Calls that must not be repeated, mapped to their tools. Empty with a native tool syntax."""


class FormatBuilder:
    """Builds `ReplyFormat`s for one model. Its vocabulary and syntax are computed on first use."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = end_tokens
        self._added_tokens: dict[str, int] = tokenizer.get_added_vocab()
        self._reasoning_syntax = infer_reasoning_syntax(tokenizer)

    @property
    def can_reason(self) -> bool:
        """Whether the model accepts `reasoning=True`."""
        return bool(self._reasoning_syntax and self._reasoning_syntax.is_in_template)

    @property
    def _can_reason_after_results(self) -> bool:
        return not self._reasoning_syntax or self._reasoning_syntax.can_follow_tool_results

    def build_format(self, request: Request) -> ReplyFormat:
        """Build the format of `request`. Raise `RequestError` for an invalid tool or schema."""
        tools, reasoning = _select_tools(request), self._resolve_reasoning(request)
        if tools and request.messages[-1].role == "tool" and not self._can_reason_after_results:
            reasoning = False
        native_syntax = self._select_native_syntax(request, tools)
        spec = self._build_spec(request, tools, native_syntax, reasoning)
        build_turns = partial(
            messages.build_fallback_turns, syntax=FALLBACK_SYNTAX if tools else None
        )
        if native_syntax:
            build_turns = partial(messages.build_native_turns, syntax=native_syntax)
        turns = _add_instructions(build_turns(request.messages), request, tools, spec, reasoning)

        user_index = None
        if indices := [n for n, message in enumerate(request.messages) if message.role == "user"]:
            user_index = len(turns) - 1 - len(build_turns(request.messages[indices[-1] + 1 :]))
        answered_calls = {}
        if tools and not native_syntax:
            answered_calls = messages.get_answered_calls(request.messages, FALLBACK_SYNTAX)
        response_template = getattr(self._tokenizer, "response_template", None)
        decoders = DecoderFactory(spec, response_template, lambda: self._vocabulary)
        syntax_text = decoders.get_syntax_text()
        return ReplyFormat(
            messages=turns,
            tools=list(map(serialize_tool, tools)) if tools and native_syntax else None,
            user_index=user_index,
            template_options=self._build_options(request, reasoning, has_tools=bool(tools)),
            syntax_token_ids=frozenset(
                token for text, token in self._added_tokens.items() if text in syntax_text
            ),
            create_grammar=decoders.create_grammar,
            create_parser=decoders.create_parser,
            answered_calls=answered_calls,
        )

    def _resolve_reasoning(self, request: Request) -> bool | None:
        """Return `request.reasoning`, or else the value of a switch in `chat_template_kwargs`."""
        reasoning, variables = request.reasoning, request.chat_template_kwargs or {}
        if reasoning and not self.can_reason:
            raise RequestError(
                "reasoning=True is not supported: the model's chat template has no reasoning block."
            )
        if reasoning is None and self.can_reason:
            switches = map(variables.get, get_switch_variables(True))
            return next((value for value in switches if isinstance(value, bool)), None)
        return reasoning

    def _build_options(
        self, request: Request, reasoning: bool | None, *, has_tools: bool
    ) -> TemplateOptions:
        variables, syntax = request.chat_template_kwargs or {}, self._reasoning_syntax
        if reasoning is None or syntax is None:
            return TemplateOptions(variables)
        get_suffix = partial(syntax.get_prompt_suffix, reasoning=reasoning, has_tools=has_tools)
        return TemplateOptions(variables | get_switch_variables(reasoning), get_suffix)

    def _select_native_syntax(self, request: Request, tools: list[Tool]) -> CallSyntax | None:
        if not (tools or any(message.tool_calls for message in request.messages)):
            return None
        syntax = self._native_syntax
        is_enforceable = syntax and syntax.notation != "unknown"
        return syntax if is_enforceable or not _is_forced(request) else None

    def _build_spec(
        self,
        request: Request,
        tools: list[Tool],
        native_syntax: CallSyntax | None,
        reasoning: bool | None,
    ) -> ReplySpec:
        response_schema = request.response_schema
        with limit_cpu_time(COMPILE_TIMEOUT_SECONDS):
            result = None if response_schema is None else Schema(response_schema, "the reply")
            tool_schemas = {
                tool.name: Schema(build_arguments_schema(tool.parameters), repr(tool.name))
                for tool in tools
            }
        if _is_forced(request) and request.has_prefill:
            raise RequestError(
                "continue_final_message=True is incompatible with a response schema or a required "
                "tool call: a prefill cannot be continued under a grammar."
            )
        is_call_required = request.tool_choice not in ("auto", "none")
        syntax = (native_syntax if tools else None) or FALLBACK_SYNTAX
        is_parallel = request.parallel_tool_calls and syntax.separator is not None
        return ReplySpec(
            tool_schemas=tool_schemas,
            syntax=syntax,
            max_call_count=MAX_CALL_COUNT if is_parallel else 1,
            is_call_required=is_call_required,
            result_schema=None if is_call_required else result,
            reasoning_syntax=self._reasoning_syntax,
            can_start_reasoning=reasoning is not False,
        )

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._tokenizer, self._vocab_size, self._end_tokens)

    @cached_property
    def _native_syntax(self) -> CallSyntax | None:
        end_texts = self._tokenizer.convert_ids_to_tokens(sorted(self._end_tokens))
        return infer_native_syntax(self._tokenizer, list(filter(None, end_texts)))


def _is_forced(request: Request) -> bool:
    """Whether the reply must be a tool call or a JSON result."""
    return request.tool_choice not in ("auto", "none") or request.response_schema is not None


def _add_instructions(
    turns: list[dict[str, Any]],
    request: Request,
    tools: list[Tool],
    spec: ReplySpec,
    reasoning: bool | None,
) -> list[dict[str, Any]]:
    """Add the system text that the chat template does not write itself."""
    if tools and spec.syntax is FALLBACK_SYNTAX:
        instruction = messages.build_tools_instruction(tools, spec.is_call_required)
        turns = messages.add_instruction(turns, instruction)
    elif tools and spec.syntax.turn_layout:
        turns = messages.add_tool_layout(turns, tools, spec.syntax.turn_layout)
    if spec.result_schema and request.response_schema:
        instruction = messages.build_schema_instruction(request.response_schema)
        turns = messages.add_instruction(turns, instruction)
    if reasoning and spec.reasoning_syntax and turns and turns[0]["role"] == "system":
        turns = messages.add_instruction(turns, spec.reasoning_syntax.instruction)
    return turns


def _select_tools(request: Request) -> list[Tool]:
    """Return the tools that `tool_choice` allows the model to call."""
    tools: dict[str, Tool] = {}
    for tool in request.tools:
        if not re.fullmatch(r'[^\s"\\\x00-\x1f]+', tool.name):
            raise RequestError(f"A tool name must not contain whitespace or quotes: {tool.name!r}.")
        if tools.setdefault(tool.name, tool) != tool:
            raise RequestError(f"Two different tools are named {tool.name!r}.")
    choice = request.tool_choice
    if choice == "none":
        return []
    if choice == "auto" or (choice == "required" and tools):
        return list(tools.values())
    if choice not in tools:
        names = ", ".join(tools) or "none"
        raise RequestError(f"tool_choice={choice!r} matches no tool. Available tools: {names}.")
    return [tools[choice]]
