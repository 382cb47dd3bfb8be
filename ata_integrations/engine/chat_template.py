"""Tokenize messages through the model's chat template.

This module maps character spans to token positions, and keeps user text from being tokenized as
control tokens. Both use markers: characters that do not occur in the request are inserted into the
messages, pass through the template, and are removed afterwards.
"""

import bisect
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer

from ata_integrations.engine.system_messages import iterate_system_layouts
from ata_integrations.errors import RequestError
from ata_integrations.protocol.template_options import TemplateOptions

type MessageDict = dict[str, Any]
type CharSpan = tuple[int, int]

BASE_MODEL_TEMPLATE = (
    "{% if messages | length == 1 %}{{ messages[0].content }}{% else %}"
    "{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}{% endif %}"
)
"""For a tokenizer without a chat template. A single message is passed unchanged."""
FIRST_MARKER_CODE_POINT = 0xF0000
"""The start of a private-use plane."""
CHUNK_LENGTH = 32_768
"""The number of characters that ``is_over_token_limit`` tokenizes at a time."""
MAX_EXTRA_TOKENS_PER_CHUNK = 16
"""An upper bound on the tokens added by splitting a text at a chunk boundary."""
DEFAULT_OPTIONS = TemplateOptions()


@dataclass(frozen=True)
class Prompt:
    """A rendered and tokenized conversation."""

    tokens: list[int]
    spans: list[range]
    """The token range of each marked span. Empty if the template alters or repeats the message."""
    text: str = ""
    prefill: str = ""
    """The assistant text at the end of ``text`` that the reply continues."""


class ChatTemplate:
    """A tokenizer with its chat template. Thread-safe."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.backend_tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        added_tokens = self.backend_tokenizer.get_added_tokens_decoder()
        self.special_token_ids = frozenset(
            token_id for token_id, token in added_tokens.items() if token.special
        )
        self._special_token_pattern = _compile_lookahead(
            added_tokens[token_id].content for token_id in self.special_token_ids
        )
        self._tag_pattern = _compile_lookahead(
            token.content
            for token in added_tokens.values()
            if token.special or re.fullmatch(r"<.+>|\[.+\]", token.content)
        )
        self._fallback_template = None if tokenizer.chat_template else BASE_MODEL_TEMPLATE
        self._needs_text_blocks = False
        self._needs_text_blocks = not self._can_render_content("probe-7") and (
            self._can_render_content([{"type": "text", "text": "probe-7"}])
        )
        """The templates of some vision models ignore content that is a string."""

    def encode(self, text: str) -> list[int]:
        """Return the token ids of ``text``, without a template or added special tokens."""
        return self._get_encoding(text).ids

    def is_over_token_limit(self, text: str, token_limit: int) -> bool:
        """Whether ``text`` certainly exceeds ``token_limit``. Stops tokenizing once it does."""
        if len(text) <= CHUNK_LENGTH:
            return False
        token_counts = (
            len(self.encode(text[start : start + CHUNK_LENGTH])) - MAX_EXTRA_TOKENS_PER_CHUNK
            for start in range(0, len(text), CHUNK_LENGTH)
        )
        return any(total > token_limit for total in itertools.accumulate(token_counts))

    def encode_continuation(self, text: str) -> list[int]:
        """Return the token ids of ``text`` when it follows other text."""
        return self._encode_segment(text, is_first=False)[0]

    def decode(self, token_ids: list[int]) -> str:
        """Return the text of ``token_ids``, including special tokens."""
        return self.backend_tokenizer.decode(token_ids, skip_special_tokens=False)

    def render(
        self,
        messages: Sequence[MessageDict],
        tools: list[dict[str, Any]] | None = None,
        marked_index: int | None = None,
        spans: Sequence[CharSpan] = (),
        *,
        continue_final_message: bool = True,
        options: TemplateOptions = DEFAULT_OPTIONS,
    ) -> Prompt:
        """Tokenize ``messages``, and map ``spans`` of ``messages[marked_index]`` to tokens.

        Control tokens within a message's optional ``syntax_spans`` are not escaped.
        """
        variables = {"tools": tools, **options.variables}
        used_chars = set(json.dumps([messages, variables], ensure_ascii=False, default=str))
        candidates = map(chr, itertools.count(FIRST_MARKER_CODE_POINT))
        split_marker, span_marker, check_marker = itertools.islice(
            (char for char in candidates if char not in used_chars), 3
        )
        escaped_messages = [
            self._mark_message(
                message, split_marker, span_marker, spans if index == marked_index else ()
            )
            for index, message in enumerate(messages)
        ]
        variables = _escape_control_tokens(variables, self._tag_pattern, split_marker)
        last_message, prefill = messages[-1], ""
        if last_message["role"] == "assistant" and not last_message.get("tool_calls"):
            if not last_message["content"].strip():
                escaped_messages.pop()
            elif continue_final_message:
                prefill = last_message["content"]
        text = self._render_text(escaped_messages, variables, bool(prefill), check_marker)
        text += "" if prefill else options.get_prompt_suffix(text)

        segments = text.replace(span_marker, "").split(split_marker)
        token_ids, token_starts, token_ends = self._tokenize_segments(segments)
        if not token_ids:
            raise RequestError("The model's chat template renders these messages as empty text.")
        span_segments = text.replace(split_marker, "").split(span_marker)
        boundaries = list(itertools.accumulate(map(len, span_segments[:-1])))
        if len(boundaries) != 2 * len(spans):
            boundaries = []
        token_spans = [
            range(bisect.bisect_right(token_ends, start), bisect.bisect_left(token_starts, end))
            for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)
        ]
        return Prompt(token_ids, token_spans, "".join(segments), prefill)

    def _mark_message(
        self, message: MessageDict, split_marker: str, span_marker: str, spans: Sequence[CharSpan]
    ) -> MessageDict:
        """Escape the control tokens of ``message``, and mark ``spans`` of its content."""
        # Tags such as ``<think>`` are plain text in the messages of users and tools.
        is_external = message["role"] not in ("system", "assistant")
        pattern = self._tag_pattern if is_external else self._special_token_pattern
        fields = dict(message)
        content, syntax_spans = fields.pop("content"), fields.pop("syntax_spans", ())
        markers = [
            (match.start() + 1, split_marker)
            for match in pattern.finditer(content)
            if not any(start <= match.start() < end for start, end in syntax_spans)
        ]
        markers += [(end, span_marker) for span in spans for end in _trim_span(content, *span)]
        fields = _escape_control_tokens(fields, pattern, split_marker)
        return fields | {"content": _insert_markers(content, sorted(markers))}

    def _render_text(
        self, messages: list[MessageDict], variables: dict[str, Any], is_prefill: bool, marker: str
    ) -> str:
        """Render the first layout of the system messages of which the template drops nothing."""
        # Many templates omit the text beside tool calls, but still render that turn.
        labels = {
            index: f"{marker}{index}{marker}"
            for index, message in enumerate(messages)
            if message["content"].strip() and not message.get("tool_calls")
        }
        labelled_messages = [
            message | {"content": message["content"] + labels.get(index, "")}
            for index, message in enumerate(messages)
        ]
        problems = []
        for layout, labelled_layout in zip(
            iterate_system_layouts(messages), iterate_system_layouts(labelled_messages), strict=True
        ):
            try:
                text = self._apply_template(labelled_layout, variables, is_prefill)
                rendered_indices = set(map(int, re.findall(rf"{marker}(\d+){marker}", text)))
                if not (dropped := sorted(labels.keys() - rendered_indices)):
                    return self._apply_template(layout, variables, is_prefill)
                role = messages[dropped[0]]["role"]
                problems.append(f"drops the {role} message at index {dropped[0]}.")
            except (TemplateError, TypeError, ValueError) as error:
                problems.append(f"rejects the input: {error}")
        raise RequestError(f"The model's chat template {problems[-1]}")

    def _apply_template(
        self, messages: list[MessageDict], variables: dict[str, Any], is_prefill: bool
    ) -> str:
        if self._needs_text_blocks:
            messages = [
                message | {"content": [{"type": "text", "text": message["content"]}]}
                for message in messages
            ]
        return self._tokenizer.apply_chat_template(
            messages,
            chat_template=self._fallback_template,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            tokenize=False,
            **variables,
        )

    def _can_render_content(self, content: Any) -> bool:
        try:
            text = self._apply_template([{"role": "user", "content": content}], {}, False)
        except TemplateError, TypeError, ValueError:
            return False
        return "probe-7" in text

    def _tokenize_segments(self, segments: list[str]) -> tuple[list[int], list[int], list[int]]:
        """Return token ids with their start and end offsets. No token spans two segments."""
        token_ids: list[int] = []
        starts: list[int] = []
        ends: list[int] = []
        segment_start = 0
        for index, segment in enumerate(segments):
            segment_ids, offsets = self._encode_segment(segment, is_first=index == 0)
            token_ids += segment_ids
            starts += (segment_start + start for start, _ in offsets)
            ends += (segment_start + end for _, end in offsets)
            segment_start += len(segment)
        return token_ids, starts, list(itertools.accumulate(ends, max))

    def _encode_segment(self, text: str, is_first: bool) -> tuple[list[int], list[CharSpan]]:
        """Encode a later segment after a dummy prefix, because some tokenizers prepend a space."""
        prefix = "" if is_first else "\0"
        add_bos = is_first and self._fallback_template is not None
        encoding = self._get_encoding(prefix + text, add_bos=add_bos)
        if not is_first and all(end > 1 for start, end in encoding.offsets if start == 0):
            encoding, prefix = self._get_encoding(text), ""
        tokens = [
            (token_id, (max(start - len(prefix), 0), end - len(prefix)))
            for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
            if not prefix or end > len(prefix)
        ]
        return [token_id for token_id, _ in tokens], [offsets for _, offsets in tokens]

    def _get_encoding(self, text: str, add_bos: bool = False) -> Encoding:
        try:
            return self.backend_tokenizer.encode(text, add_special_tokens=add_bos)
        except (TypeError, UnicodeError) as error:
            raise RequestError("The text is not valid Unicode: it has a lone surrogate.") from error


def _compile_lookahead(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a zero-width pattern that matches at the start of any of ``texts``."""
    alternatives = "|".join(re.escape(text) for text in texts if len(text) > 1)
    return re.compile(f"(?={alternatives})" if alternatives else "(?!)")


def _escape_control_tokens(value: Any, pattern: re.Pattern[str], marker: str) -> Any:
    """Copy ``value``, inserting ``marker`` after the first character of each ``pattern`` match."""
    if isinstance(value, str):
        markers = [(match.start() + 1, marker) for match in pattern.finditer(value)]
        return _insert_markers(value, markers)
    if isinstance(value, dict):
        return dict(_escape_control_tokens(item, pattern, marker) for item in value.items())
    if isinstance(value, list | tuple):
        return [_escape_control_tokens(item, pattern, marker) for item in value]
    return value


def _trim_span(text: str, start: int, end: int) -> CharSpan:
    """Exclude surrounding whitespace, which a template could not trim next to a marker."""
    span_text = text[start:end]
    start += len(span_text) - len(span_text.lstrip())
    return start, start + len(span_text.strip())


def _insert_markers(text: str, markers: list[tuple[int, str]]) -> str:
    """Insert each ``(offset, marker)`` into ``text``. Offsets must be sorted."""
    segments, previous_offset = [], 0
    for offset, marker in markers:
        segments += [text[previous_offset:offset], marker]
        previous_offset = offset
    return "".join(segments) + text[previous_offset:]
