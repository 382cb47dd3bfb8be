"""The ranges of the message that belong to each node of its structure."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

import regex

from ata_integrations.planning.plan import Part
from ata_integrations.structure import Group, Node, Span, Structure, get_leaves
from ata_integrations.structure.segmenter import Sentence, split_sentences
from ata_integrations.utils.ranges import Range, invert_ranges, merge_ranges, strip_range

MAX_SUFFIX_LENGTH = 200
"""Longer text after the sub-tasks moves before them, where the sequences share its KV."""
MAX_CONNECTIVE_LENGTH = 40
"""Longer text between the conditions and arms of one sentence may be context."""
MAX_CONNECTIVE_WORD_COUNT = 2
"""More untagged words after an arm may be a detail of its action."""
_NEXT_INTRODUCTION = regex.compile(r"[,;]|\s[^\s,;]+\s*$")
"""What introduces the next span starts at a comma, or is the last word before it."""
_SEPARATOR = regex.compile(r"\s*(?:(?:-{3,}|={3,}|\*{3,}|_{3,})\s*)?")
_CLAUSE_END = regex.compile(r"(?r)[,:;，：；]\s*")
_INTRODUCTION = regex.compile(r"(?r)[:：]\s*")


class MessageLayout:
    """A message that contains ``structure.text``. Every returned range indexes the message."""

    def __init__(self, message: str, structure: Structure) -> None:
        self.message, self.structure = message, structure
        self.offset = message.rfind(structure.text)
        self._sentences = split_sentences(structure.text)
        self._else_markers = [g.else_marker for g in structure.get_groups() if g.else_marker]
        self._spans = [*_get_tagged_spans(structure.root), *self._else_markers]
        self._sentence_ends = [sentence.end for sentence in self._sentences]

    def get_extent(self, node: Node) -> Range:
        """Return the range of ``node`` with its labels, joiners, conditions and punctuation."""
        return self._shift_range(*self.structure.get_extent(node))

    def get_sentence_range(self, node: Node) -> Range:
        """Return the extent widened to whole sentences, except an introduction up to a colon."""
        start, end = self.structure.get_extent(node)
        sentences = self._find_sentences(start, end)
        if sentences and (first := sentences[0].start) < start:
            introduction = _INTRODUCTION.search(self.structure.text, first, start)
            start = introduction.end() if introduction else first
        return self._shift_range(start, max(end, sentences[-1].end) if sentences else end)

    def has_text_between(self, ranges: Sequence[Range]) -> bool:
        """Whether more than whitespace or a horizontal rule separates consecutive ``ranges``."""
        gaps = (self.message[before[1] : after[0]] for before, after in pairwise(ranges))
        return not all(map(_SEPARATOR.fullmatch, gaps))

    def remove_label(self, nodes: Sequence[Node], node_range: Range) -> tuple[str, Range]:
        """Return the one label that opens ``node_range``, or ``""``, and the range after it."""
        labels = [leaf.label for node in nodes for leaf in get_leaves(node) if leaf.label]
        if len(labels) != 1 or labels[0].start + self.offset != node_range[0]:
            return "", node_range
        return labels[0].text, strip_range(self.message, labels[0].end + self.offset, node_range[1])

    def build_parts(self, outer_range: Range, inner_range: Range) -> tuple[Part, ...]:
        """Return the message with ``inner_range`` instead of ``outer_range``."""
        (start, end), message = outer_range, self.message
        if len(message) - end <= MAX_SUFFIX_LENGTH:
            return (0, start), inner_range, (end, len(message))
        # A line that ends with a colon introduces the sub-task, or prompts for its answer.
        introduction_start = self._find_open_line(0, start)
        cue_start = self._find_open_line(end, len(message))
        context = strip_range(message, end, cue_start)
        cue = ("\n", (cue_start, len(message))) if cue_start < len(message) else ()
        introduction = introduction_start, start
        return (0, introduction_start), context, "\n\n", introduction, inner_range, *cue

    def get_branch_ranges(self, branch: Group) -> tuple[Range, ...]:
        """Return the sentences of the conditions and arms, without context between them."""
        text, spans = self.structure.text, _get_tagged_spans(branch)
        sentences = {s for span in spans for s in self._find_sentences(span.start, span.end)}
        start, end = self.structure.get_extent(branch)
        if introduction := _CLAUSE_END.search(text, start, min(span.start for span in spans)):
            start = introduction.end()  # It may state a fact, as in "With x = 5, if …".
        ranges = [(max(s.start, start), min(s.end, end)) for s in sentences]
        items = [(s.item.label[0], s.start) for s in sentences if s.item]
        ranges += items if len(items) > 1 else []
        gaps = pairwise(merge_ranges(ranges))
        ranges += [(a[1], b[0]) for a, b in gaps if text[a[1] : b[0]].isspace()]
        return tuple(self._shift_range(*merged) for merged in merge_ranges(ranges))

    def has_text_within(self, branch: Group) -> bool:
        """Whether the ranges of ``branch`` hold more than conditions, arms and connectives."""
        length = len(self.message)
        spans = [self._shift_range(span.start, span.end) for span in _get_tagged_spans(branch)]
        gaps = invert_ranges(
            [*spans, *invert_ranges(self.get_branch_ranges(branch), length)], length
        )
        return any(end - start > MAX_CONNECTIVE_LENGTH for start, end in gaps)

    def get_step_range(self, node: Node, *, is_arm: bool = True) -> Range:
        """Return the range of ``node`` with its joiner, up to the next span of its last sentence.

        An arm also takes the untagged details that follow it, but not the next span's connective.
        """
        text, (start, end) = self.structure.text, self.structure.get_extent(node)
        if isinstance(node, Group) and node.kind == "branch":
            return self._shift_range(start, end)
        first = get_leaves(node)[0]
        start = first.joiner.start if first.joiner else first.start
        start += len(text[start : first.start]) - len(text[start : first.start].lstrip(" ,;:"))
        span_end = max(span.end for span in _get_tagged_spans(node))
        sentence_end = self.get_sentence_range(node)[1] - self.offset
        later_spans = [span for span in self._spans if span_end <= span.start < sentence_end]
        if not later_spans:
            return self._shift_range(start, sentence_end)
        next_span = min(later_spans, key=lambda span: span.start)
        clause, max_word_count = text[span_end : next_span.start].rstrip(" ,;"), 1
        if next_span not in self._else_markers:
            clause, max_word_count = _NEXT_INTRODUCTION.split(clause)[0], MAX_CONNECTIVE_WORD_COUNT
        is_detail = is_arm and len(clause.strip(" ,;").split()) > max_word_count
        return self._shift_range(start, span_end + (len(clause) if is_detail else 0))

    def _find_sentences(self, start: int, end: int) -> list[Sentence]:
        first, last = (bisect_right(self._sentence_ends, n) for n in (start, end - 1))
        return [s for s in self._sentences[first : last + 1] if s.start < end]

    def _find_open_line(self, start: int, end: int) -> int:
        """Return the start of the range's last line if it ends with a colon, else ``end``."""
        text = self.message[start:end].rstrip()
        line_start = text.rfind("\n") + 1
        is_open = text.endswith((":", "：")) and len(text) - line_start <= MAX_SUFFIX_LENGTH
        return start + line_start if is_open else end

    def _shift_range(self, start: int, end: int) -> Range:
        return start + self.offset, end + self.offset


def _get_tagged_spans(root: Node) -> list[Span]:
    """Return the conditions and sub-tasks at or below ``root``."""
    nodes = root.iter_nodes() if isinstance(root, Group) else ()
    groups = (node for node in nodes if isinstance(node, Group))
    return [
        *(span for group in groups for span in group.get_condition_spans()),
        *get_leaves(root),
    ]
