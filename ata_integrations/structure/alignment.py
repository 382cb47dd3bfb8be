"""Aligning tagged spans with the layout: a sub-task takes its list item, label and connective."""

import re
from dataclasses import replace
from itertools import pairwise

from ata_integrations.structure.segmenter import (
    Boundary,
    Sentence,
    find_sentence_index,
    is_question,
)
from ata_integrations.structure.tags import Role, TaggedSpan, Tags
from ata_integrations.utils.ranges import Range, strip_range

PARTIAL_LIST_PROBABILITY = 0.5
"""The most that a sub-task gets in a list with an untagged item, which may be a missed request."""
_CLAUSE_REST = re.compile(r"(?:[^,;:.?!\n，；。]|[,.](?=\d))*\w%?(?=,\s|，)")


def add_else_arms(text: str, sentences: list[Sentence], tags: Tags) -> Tags:
    """Append the untagged rest of a sentence as the arm of an else marker that has none."""
    spans, links = list(tags.spans), dict(tags.links)
    for index, span in enumerate(tags.spans):
        if span.role is not Role.ELSE:
            continue
        sentence_end = sentences[find_sentence_index(sentences, span.end - 1)].end
        start = next((n for n in range(span.end, sentence_end) if text[n].isalnum()), sentence_end)
        is_last = all(other.start >= sentence_end for other in tags.spans[index + 1 :])
        sources = (n for n in range(len(tags.spans)) if n != index)
        has_arm = any(links.get(("arm", source, index), 0) > 0.5 for source in sources)
        if start < sentence_end and is_last and not has_arm:
            links["arm", len(spans), index] = span.probability
            spans.append(TaggedSpan(start, sentence_end, probability=span.probability))
    return replace(tags, spans=spans, links=links)


def align_spans(text: str, sentences: list[Sentence], spans: list[TaggedSpan]) -> list[TaggedSpan]:
    """Add labels and joiners, and merge the sub-tasks in each item of a task list into one span."""
    items, is_complete = _find_task_items(sentences, spans)
    for first, stop in items:
        start, end = sentences[first].start, sentences[stop - 1].end
        is_untagged = not any(span.start < end and span.end > start for span in spans)
        if is_untagged and is_question(text[sentences[stop - 1].start : sentences[stop - 1].end]):
            spans = sorted([*spans, TaggedSpan(start, end)])
        spans = _merge_item(spans, sentences[first], end)
    aligned: list[TaggedSpan] = []
    for span in _complete_conditions(text, spans):
        sentence_start = sentences[find_sentence_index(sentences, span.start)].start
        gap_start = max(aligned[-1].end if aligned else 0, sentence_start)
        start, end = strip_range(text, gap_start, span.start)
        # The words before the first sub-task may apply to all of them.
        if start < end and (aligned or span.role is not Role.SUBTASK):
            span = span._replace(joiner=(start, end))
        probability = min(span.probability, 1 if is_complete else PARTIAL_LIST_PROBABILITY)
        aligned.append(span._replace(probability=probability))
    return aligned


def extend_to_lines(sentences: list[Sentence], spans: list[TaggedSpan]) -> list[TaggedSpan]:
    """Give unrelated sub-tasks their whole lines, if facts precede the request in a later line.

    Facts in the first line alone are an introduction that applies to all sub-tasks.
    """
    firsts = [sentence for sentence in sentences if sentence.is_line_start]
    lasts = [a for a, b in pairwise(sentences) if b.is_line_start] + sentences[-1:]
    extended = []
    for span in spans:
        start = min(span.start, firsts[find_sentence_index(firsts, span.start)].start)
        end = max(span.end, lasts[find_sentence_index(firsts, span.end - 1)].end)
        extended.append(span if span.label else span._replace(start=start, end=end, joiner=None))
    pairs = zip(spans[1:], extended[1:], strict=True)
    has_facts = any(line.start < (span.joiner or span)[0] for span, line in pairs)
    is_disjoint = all(before.end <= after.start for before, after in pairwise(extended))
    return extended if has_facts and is_disjoint else spans


def _complete_conditions(text: str, spans: list[TaggedSpan]) -> list[TaggedSpan]:
    """Extend each condition that precedes a sub-task to the comma between them."""
    completed = []
    for span, following in pairwise(spans):
        is_before_arm = span.role is Role.CONDITION and following.role is Role.SUBTASK
        rest = _CLAUSE_REST.match(text, span.end, following.start) if is_before_arm else None
        is_open = rest and text[span.end - 1] not in ".?!。？"
        completed.append(span._replace(end=rest.end()) if rest and is_open else span)
    return completed + spans[-1:]


def _merge_item(spans: list[TaggedSpan], first: Sentence, end: int) -> list[TaggedSpan]:
    """Label the item from ``first`` to ``end``, and merge its spans if all are sub-tasks."""
    members = [span for span in spans if span.start < end and span.end > first.start]
    subtasks = [span for span in members if span.role is Role.SUBTASK and span.start >= first.start]
    if not subtasks:
        return spans
    merged = subtasks[0]._replace(label=first.item and first.item.label)
    if subtasks != members:
        return [merged if span is subtasks[0] else span for span in spans]
    probability = max(span.probability for span in members)
    merged = merged._replace(
        start=first.start, end=max(end, members[-1].end), probability=probability
    )
    return sorted([merged, *(span for span in spans if span not in members)])


def _find_task_items(
    sentences: list[Sentence], spans: list[TaggedSpan]
) -> tuple[list[Range], bool]:
    """Find the first list in which two or more items have a sub-task.

    Return the sentence indices of its items, and whether each has a sub-task.
    """
    starts = [find_sentence_index(sentences, s.start) for s in spans if s.role is Role.SUBTASK]
    lists: dict[tuple[str, int], list[int]] = {}
    for index, sentence in enumerate(sentences):
        if item := sentence.item:
            level = item.indentation if item.style == "bullet" else 0
            lists.setdefault((item.style, level), []).append(index)
    for indices in lists.values():
        items = [*pairwise(indices), (indices[-1], _find_list_end(sentences, indices, starts))]
        tagged_count = sum(any(first <= s < stop for s in starts) for first, stop in items)
        if tagged_count > 1:
            return items, tagged_count == len(items)
    return [], True


def _find_list_end(sentences: list[Sentence], indices: list[int], starts: list[int]) -> int:
    """Return the index of the first sentence after the list whose items start at ``indices``.

    The last item of an inline list ends with its sub-task in ``starts``, and any other with its
    line. If earlier items span several lines, it runs to its sub-task, and includes the inner
    items and code blocks that follow directly.
    """
    last = indices[-1]
    request_end = 1 + next((start for start in starts if start >= last), last)
    if sentences[last].boundary is Boundary.SENTENCE:
        return request_end
    is_multiline = sum(s.is_line_start for s in sentences[indices[0] : last]) >= len(indices)
    for index in range(request_end if is_multiline else last + 1, len(sentences)):
        sentence = sentences[index]
        if sentence.is_line_start and not (is_multiline and (sentence.item or sentence.is_data)):
            return index
    return len(sentences)
