"""The layout of a text: sentences, list items and enclosed ranges. It matches no vocabulary.

Every pattern ignores case and the kind of line ending, and runs in linear time.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import regex

from ata_integrations.utils.list_labels import parse_ordinal
from ata_integrations.utils.ranges import Range, invert_ranges, merge_ranges, strip_range

_LINE = regex.compile(r"[^\n\r\u2028\u2029]+")
_LINE_BREAK = regex.compile(r"\r\n|[\n\r\u2028\u2029]")
_FENCE = regex.compile(r"(?<![^\n\r])[ \t]{0,8}(```|~~~)")
_ORDINAL = r"(?P<ordinal>\d{1,3}|[一二三四五六七八九十]|(?<!\p{Latin})(?:[ivx]{2,4}|[a-z]))"
_CLOSER = r"(?:[.:)\]]\)?\**:?\**(?=\s|$)|[.)](?=\p{L}{2})|[）】：、．]\**|\*\*:?|\ [-–—](?=\s))"
_LABEL = regex.compile(
    rf"""(?:\#{{1,6}}\ )?\**(?:
        (?P<prefix>[(（\[【\#]?(?:\p{{L}}{{1,12}}\ ?\#?)??){_ORDINAL}\p{{Han}}?(?:{_CLOSER}|$)
        |(?P<ordinal>[①-⑳])\**
    )""",
    regex.IGNORECASE | regex.VERBOSE,
)
_BULLET = regex.compile(r"(?:[-*+–—]|=>|->)(?:\ \[[ xX]\])?(?=\s)|[•◦▪‣·●]")
# After a word, "1." is more likely to end a sentence than to start a list.
_INLINE_LABEL = regex.compile(
    r"(?<![^\s:;：；。？])(?!(?<=\w\ )[1a][.:])(?P<prefix>[(（\[]|\p{L}(?=\d))?"
    r"(?P<ordinal>\d{1,2}|[a-z])(?:[.:)\]](?=\s)|[）、])",
    regex.IGNORECASE,
)
# A period after a single letter is an initial or part of an abbreviation.
_SENTENCE_END = regex.compile(
    r"(?:[。！？]|(?<![\p{STerm}])(?<!(?<![\w'’])\p{L}(?=\.))\p{STerm}++(?=[\p{Pe}\p{Pf}\"'*]*+\s))"
    r"[\p{Pe}\p{Pf}\"'*]*+"
)
_QUOTATION = regex.compile(
    r'"[^"]{1,2000}+"|“[^“”]{1,2000}+”|„[^„“]{1,2000}+“|«[^«»]{1,2000}+»|「[^「」]{1,2000}+」'
    r"|`[^`\n]{1,200}+`|(?<![^\n\r])>[^\n\r]*+"
)
_DELIMITER = regex.compile(r"<(?P<slash>/?)(?P<name>[\w-]{1,40})(?:\s[^<>]{0,200})?>|\"{3}|'{3}")
_ROMAN_NUMERALS = ["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix", "x", "xi", "xii"]


class Boundary(IntEnum):
    """What separates a sentence from the previous one."""

    SENTENCE = 1
    LINE = 2
    PARAGRAPH = 3


class ListItem(NamedTuple):
    """A list label, the indentation of its line, and a key that all labels of one list share."""

    label: Range
    indentation: int
    style: str


@dataclass(frozen=True, slots=True)
class Sentence:
    """A range without surrounding whitespace. It excludes the label of an item that it opens."""

    start: int
    end: int
    boundary: Boundary
    item: ListItem | None = None
    """The list item that this sentence opens."""
    is_data: bool = False
    """Whether it is a fenced code block, or lies in a range that the caller marked as data."""

    @property
    def is_line_start(self) -> bool:
        """Whether it opens a line or an inline list item."""
        return self.boundary > Boundary.SENTENCE or self.item is not None


def split_sentences(text: str, data_ranges: Iterable[Range] = ()) -> list[Sentence]:
    """Split ``text``. A fenced code block or one of ``data_ranges`` is a single sentence."""
    data = merge_ranges([*data_ranges, *_find_fences(text)])
    prose = invert_ranges(data, len(text))
    lines = [line.span() for start, end in prose for line in _LINE.finditer(text, start, end)]
    lines = [line for line in (strip_range(text, *line) for line in lines) if line[0] < line[1]]
    pieces: list[tuple[int, int, ListItem | None, bool]]
    pieces = [(*strip_range(text, *block), None, True) for block in data]
    pieces += [
        (*sentence, None if index else item, False)
        for start, end, item in _split_items(text, lines)
        for index, sentence in enumerate(_split_line(text, start, end))
    ]
    sentences: list[Sentence] = []
    for start, end, item, is_data in sorted(pieces, key=lambda piece: piece[0]):
        if start < end:
            gap = sentences[-1].end if sentences else 0, item.label[0] if item else start
            break_count = len(_LINE_BREAK.findall(text, *gap)) if sentences else 2
            sentences.append(Sentence(start, end, Boundary(min(break_count, 2) + 1), item, is_data))
    return sentences


def find_enclosed_ranges(text: str) -> list[Range]:
    """Return the disjoint ranges inside quotation marks, block quotes and paired tags."""
    ranges = [match.span() for match in _QUOTATION.finditer(text)]
    starts: dict[str, int] = {}
    for match in _DELIMITER.finditer(text):
        name = (match["name"] or match[0]).lower()
        if name in starts and match["slash"] != "":
            ranges.append((starts.pop(name), match.end()))
        elif not match["slash"]:
            starts.setdefault(name, match.start())
    return merge_ranges(ranges)


def is_question(text: str) -> bool:
    """Whether ``text`` ends with a question mark."""
    return text.rstrip("*!").endswith(("?", "？", "؟"))


def find_sentence_index(sentences: list[Sentence], offset: int) -> int:
    """Return the index of the last sentence that starts at or before ``offset``, or 0."""
    return max(bisect_right(sentences, offset, key=lambda sentence: sentence.start) - 1, 0)


def _find_fences(text: str) -> Iterator[Range]:
    opening = None
    for match in _FENCE.finditer(text):
        if opening is None:
            opening = match
        elif match[1] == opening[1]:
            yield opening.start(), match.end()
            opening = None


def _split_items(text: str, lines: list[Range]) -> Iterator[tuple[int, int, ListItem | None]]:
    """Split ``lines`` at list labels. A label that is alone on its line opens the next line."""
    matches = {line: match for line in lines if (match := _LABEL.match(text, *line))}
    line_labels = _select_sequences(matches.values(), is_inline=False)
    item = None
    for start, end in lines:
        margin = text[max(start - 16, 0) : start]
        indentation = len(margin) - len(margin.rstrip(" \t"))
        if (match := matches.get((start, end))) and match.span() in line_labels:
            labels = {match.span(): line_labels[match.span()]}
        elif bullet := _BULLET.match(text, start, end):
            labels = {bullet.span(): "bullet"}
        else:
            labels = _select_sequences(_INLINE_LABEL.finditer(text, start, end), is_inline=True)
        for label, style in sorted(labels.items()):
            if text[start : label[0]].strip():
                yield start, label[0], item
            item, start = ListItem(label, indentation, style), label[1]
        if text[start:end].strip():
            yield start, end, item
            item = None


def _select_sequences(matches: Iterable[regex.Match[str]], *, is_inline: bool) -> dict[Range, str]:
    """Return the style of each label that is adjacent to another in its numbering.

    An inline list starts at 1. Otherwise, as in Markdown, a number may be repeated or skipped.
    """
    selected: dict[Range, str] = {}
    previous: dict[str, tuple[int, Range]] = {}
    for match in matches:
        for system, number in _iter_numberings(match["ordinal"].lower()):
            style = f"{(match['prefix'] or '').strip().lower()}:{system}"
            last = previous.get(style)
            if last and (number == last[0] + 1 or (system == "decimal" and not is_inline)):
                selected[last[1]] = selected[match.span()] = style
            elif is_inline and number != 1:
                continue
            previous[style] = number, match.span()
    return selected


def _iter_numberings(ordinal: str) -> Iterator[tuple[str, int]]:
    """Yield each numbering system that has ``ordinal``, with its 1-based value."""
    if ordinal.isdecimal():
        yield "decimal", parse_ordinal(ordinal)
    elif ordinal.isnumeric():
        yield "numeral", parse_ordinal(ordinal)
    elif len(ordinal) == 1:
        yield "letter", parse_ordinal(ordinal)
    if ordinal in _ROMAN_NUMERALS:
        yield "roman", _ROMAN_NUMERALS.index(ordinal) + 1


def _split_line(text: str, start: int, end: int) -> list[Range]:
    edges = [start, *(match.end() for match in _SENTENCE_END.finditer(text, start, end)), end]
    ranges = (strip_range(text, *edge_pair) for edge_pair in pairwise(edges))
    return [(start, end) for start, end in ranges if start < end]
