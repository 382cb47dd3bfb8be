"""The Lark grammars of the replies that a `ReplySpec` allows.

Each kind of reply has its own grammar, because llguidance's lexer never backtracks: in a single
one, a call that starts with `{"name"` would exclude every JSON result.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ata_integrations.errors import RequestError
from ata_integrations.formats.notations import RULE_BUILDERS
from ata_integrations.formats.reasoning import ReasoningSyntax, ReplyPhase
from ata_integrations.formats.reply_spec import ReplySpec
from ata_integrations.formats.schema import limit_cpu_time
from ata_integrations.formats.schema.lark import quote_literal
from ata_integrations.formats.syntax import CallSyntax
from ata_integrations.formats.vocabulary import TEXT_RULE, Vocabulary

COMPILE_TIMEOUT_SECONDS = 2.0
"""The CPU time allowed for all schemas of one request."""
_WHITESPACE = r"/[ \n]{1,4}/?"
"""Bounded, or a model could generate whitespace until the token limit."""


@dataclass(frozen=True)
class _Answer:
    """One kind of text after the reasoning."""

    expression: str
    rules: list[str] = field(default_factory=list)
    is_free_text: bool = False


def build_grammars(spec: ReplySpec, vocabulary: Vocabulary) -> tuple[list[str], list[str]]:
    """Return the grammars of the replies without reasoning, and of those that start with it."""
    answers = [*_build_call_answers(spec, vocabulary), *_build_text_answers(spec, vocabulary)]
    syntax = spec.reasoning_syntax
    is_reasoning = syntax and spec.phase is ReplyPhase.REASONING
    direct = [] if is_reasoning else answers
    after_reasoning = []
    if syntax and (is_reasoning or (spec.phase is ReplyPhase.START and spec.can_start_reasoning)):
        opening = "" if is_reasoning else f"{_WHITESPACE} {vocabulary.build_literal(syntax.start)}"
        after_reasoning = [_add_reasoning(each, opening, syntax, vocabulary) for each in answers]
    return (
        [_join_rules(answer, spec) for answer in direct],
        [_join_rules(answer, spec) for answer in after_reasoning],
    )


def _add_reasoning(
    answer: _Answer, opening: str, syntax: ReasoningSyntax, vocabulary: Vocabulary
) -> _Answer:
    gap = "" if answer.is_free_text or syntax.answer_header else _WHITESPACE
    if gap and syntax.answer_tag:
        gap += f" ({vocabulary.build_literal(syntax.answer_tag)} {_WHITESPACE})?"
    rules = vocabulary.build_terminated_text("reasoning", syntax.end)
    return _Answer(f"{opening} reasoning {gap} {answer.expression}", rules + answer.rules)


def _join_rules(answer: _Answer, spec: ReplySpec) -> str:
    """Join the rules of `answer` into one grammar. Equal schemas share rules."""
    lines = [f"start: {answer.expression}", *answer.rules]
    schemas = filter(None, [*spec.tool_schemas.values(), spec.result_schema])
    if not all(schema.compiled.can_force_tokens for schema in schemas):
        lines.insert(0, '%llguidance {"no_forcing": true}')
    return "\n".join(dict.fromkeys(lines))


def _build_text_answers(spec: ReplySpec, vocabulary: Vocabulary) -> Iterator[_Answer]:
    """Yield the JSON result, or the free text that no call can follow."""
    header = ""
    if spec.reasoning_syntax and spec.phase is not ReplyPhase.ANSWER:
        header = spec.reasoning_syntax.answer_header
    if schema := spec.result_schema:
        empty_calls = spec.syntax.empty_calls if spec.tool_schemas else None
        for prefix in [header, header + empty_calls] if empty_calls else [header]:
            expression = f"{vocabulary.build_literal(prefix)} {schema.compiled.start_rule}"
            yield _Answer(expression, schema.compiled.rules)
    elif spec.is_free_text_allowed and spec.syntax.is_separate_message:
        yield _Answer(f"{vocabulary.build_literal(header)} TEXT?", [TEXT_RULE], is_free_text=True)


def _build_call_answers(spec: ReplySpec, vocabulary: Vocabulary) -> Iterator[_Answer]:
    if not spec.tool_schemas:
        return
    syntax, build_literal = spec.syntax, vocabulary.build_literal
    start_rules, argument_rules = _build_argument_rules(spec, vocabulary)
    later_calls = f"({build_literal(syntax.separator)} call)*" if syntax.separator else ""
    for prefix, infix in syntax.headers:
        calls = (f"{build_literal(name + infix)} {rule}" for name, rule in start_rules.items())
        rules = [
            f"calls: call {later_calls} {build_literal(syntax.suffix)}",
            f"call: {' | '.join(calls)}",
            *argument_rules,
        ]
        if spec.is_free_text_allowed and not syntax.is_separate_message:
            expression, text_rules = _build_free_text(syntax, vocabulary)
            yield _Answer(expression, text_rules + rules, is_free_text=True)
        else:
            yield _Answer(f"{build_literal(prefix)} calls", rules)


def _build_argument_rules(
    spec: ReplySpec, vocabulary: Vocabulary
) -> tuple[dict[str, str], list[str]]:
    """Return the start rule of each tool's arguments, and the rules of all tools."""
    start_rules, rules = {}, []
    builder = RULE_BUILDERS.get(spec.syntax.notation)
    with limit_cpu_time(COMPILE_TIMEOUT_SECONDS):
        for name, schema in spec.tool_schemas.items():
            start_rules[name], tool_rules = schema.compiled.start_rule, schema.compiled.rules
            if builder:
                try:
                    lark = builder(schema.compiled.definitions, start_rules[name], vocabulary)
                except (RecursionError, TimeoutError) as error:
                    raise RequestError(f"The schema for {name!r} is too complex.") from error
                start_rules[name], tool_rules = lark.start, lark.rules
            rules += tool_rules
    return start_rules, rules


def _build_free_text(syntax: CallSyntax, vocabulary: Vocabulary) -> tuple[str, list[str]]:
    """Build the expression and rules for free text that switches to calls at a trigger."""
    build_literal = vocabulary.build_literal
    trigger = syntax.tag or vocabulary.split_text(syntax.prefix)[0]
    if syntax.tag:
        trigger_text = f"TEXT? {quote_literal(trigger)}"
    else:  # The parser ignores whitespace, so whitespace must not bypass the grammar.
        characters = "".join(trigger.split())
        trigger_text = " ".join(rf"/\s*/ {quote_literal(character)}" for character in characters)
    # A lazy lexeme ends the free text as soon as it matches.
    rules = [TEXT_RULE, f"trigger_text[lazy]: {trigger_text}"]
    triggers = "trigger_text"
    if trigger in vocabulary.special_tokens:
        triggers += f" | TEXT? {build_literal(trigger)}"
    special = vocabulary.build_special_tokens(trigger)
    preamble = f"(TEXT? {special})*" if special else ""
    continuation = f"{build_literal(syntax.prefix.removeprefix(trigger))} calls"
    if syntax.empty_calls:  # An answer must follow an empty list of calls.
        continuation += f" | {build_literal(syntax.empty_calls.removeprefix(trigger))} ANSWER"
        rules.append(rf"ANSWER: /[^\s<](?s:.*)/ & ~(TEXT? {quote_literal(trigger)} TEXT?)")
    return f"{preamble} (TEXT? | ({triggers}) ({continuation}))", rules
