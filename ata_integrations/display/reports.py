"""The segments and labels that every view derives from an answer's report."""

import re
from itertools import product

from ata_integrations.protocol.outputs import Report, Status, SubTaskReport
from ata_integrations.rendering.segments import Highlight, Segment, split_text

STATUS_LABELS: dict[Status, str] = {
    "answered": "answered",
    "declined": "not answered by the passages",
    "called": "served by a tool call",
    "skipped": "branch not taken",
    "cut": "truncated",
    "unanswered": "left unanswered",
    "unknown": "not traced in the answer",
}
TRUNCATION_NOTICE = "The answer was truncated at the token limit."


def split_answer(text: str, report: Report) -> list[Segment]:
    """Split ``text`` at the boundaries of the sub-task answers in ``report``."""
    highlights: list[Highlight] = []
    offset = 0
    for leaf_index, subtask in enumerate(report["subtasks"]):
        answer = (subtask["answer"] or "").strip()
        if answer and (start := _find_answer_start(answer, text, offset)) is not None:
            highlights.append((start, Segment(answer, leaf_index)))
            offset = start + len(answer)
    return split_text(text, highlights)


def format_report_summary(report: Report) -> str:
    """Return one line with the structure kind and the steering mode."""
    return f"Structure: {report['kind']}. Steering: {report['mode']}."


def format_subtask_status(subtask: SubTaskReport) -> str:
    """Return the status in parentheses, then the treatment and its reason, if reported."""
    status = f"({STATUS_LABELS[subtask['status']]})"
    is_explained = "treatment" in subtask and "reason" in subtask
    return f"{status} [{subtask['treatment']}: {subtask['reason']}]" if is_explained else status


def is_incomplete(subtask: SubTaskReport) -> bool:
    """Return whether the answer to ``subtask`` is truncated or missing."""
    return subtask["status"] in ("cut", "unanswered")


def _find_answer_start(answer: str, text: str, offset: int) -> int | None:
    # Prefer a match at the end of a line: in "2. 2" the first "2" is a list label. Answers are
    # usually in order, so the text before `offset` is searched last.
    for search_start, suffix in product((offset, 0), (r"[^\S\n]*$", "")):
        pattern = re.compile(re.escape(answer) + suffix, re.MULTILINE)
        if match := pattern.search(text, search_start):
            return match.start()
    return None
