"""Attribution of a reply's clauses to sub-tasks.

The inputs are the reply and the sub-task texts, never the expected answers or a method's report.
Each clause is assigned to one sub-task by shared terms, list labels and paragraph breaks.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from ata_integrations.utils.list_labels import Label

ANSWER_NOUN = r"(?:problem|question|task|part|exercise|item|answer|solution|[qa](?=\d))"
COMPLETE_SYNTAX = re.compile(
    rf"""(?P<prefix>[\s>*#-]*
        (?:(?:for\s+(?!step))?(?P<keyword>{ANSWER_NOUN}|step(?=\s*\d))\s*\#?|[(\[])?)
    (?P<ordinal>\d{{1,2}}|[a-h])
    (?P<suffix>\**(?(keyword)(?:[.:),](?!\d)|\s*$|\s-)|[.:)\]]\**(?=\s|$))[*\s]*)""",
    re.IGNORECASE | re.VERBOSE,
)
"""For a complete line: the end of the line also ends a label, and `suffix` includes spaces."""
CONCLUSION = re.compile(r"(?:so|therefore|thus|hence)\b", re.IGNORECASE)
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth")
_BULLET = re.compile(r"\s*[-*•]\s+")
_ORDINAL_REFERENCE = re.compile(
    rf"\b({'|'.join(_ORDINALS)}) (?:{ANSWER_NOUN}|one)\b", re.IGNORECASE
)
_SENTENCE_END = re.compile(
    r"(?<=[.?!])(?<!\b[A-Z]\.)(?<!\b[MDS][rst]\.)(?<!Mrs\.)\s+|(?<=[。？！])"
)
_CLAUSE_END = re.compile(r"(?:;|,(?= and | then | while )|(?<=\d),(?= [^=,]+=))\s+| (?=and then )")
_INLINE_ITEM_START = re.compile(r"(?<=[.,;:]) +(?=\(?[1-9a-h]\) |[1-9]\. +\S)")
_STANDALONE_NUMBER = re.compile(r"\s*(\d{1,2})\.\s*")
_TERM = re.compile(r"\d+(?:\.\d+)?|[^\W\d_]+|[+*×÷/]|(?<= )-(?= )")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the of to in on at by for from with and or is are was were be been do does did has "
        "have had how many much what which who when where that this it its he she they his her "
        "their them there then than if as so we you me i s get find number answer result now",
    )
)

_EXPLICIT_LABEL_WEIGHT, _TRUSTED_LABEL_WEIGHT, _UNTRUSTED_LABEL_WEIGHT = 8.0, 2.5, 0.3
_SKIP_PENALTY, _BACKWARD_PENALTY = 1.0, 3.5


class Boundary(IntEnum):
    """What precedes a clause. The start of the reply counts as `PARAGRAPH`."""

    INLINE = 0
    LINE = 1
    PARAGRAPH = 2


_BOUNDARY_SCORES = {Boundary.INLINE: -0.4, Boundary.LINE: 0.05, Boundary.PARAGRAPH: 0.3}


@dataclass(frozen=True)
class Clause:
    """A clause of a reply. `text` and `sentence` exclude the list label."""

    text: str
    sentence: str
    boundary: Boundary
    label_index: int | None = None
    """The zero-based index that its label or ordinal reference denotes."""
    is_label_explicit: bool = False
    """Whether the label names a sub-task ("Problem 2") and so cannot be a solution step."""
    label_text: str = ""


def attribute_clauses(
    reply: str, tasks: Sequence[str], *, is_labelled: bool = False
) -> list[list[Clause]]:
    """Return the clauses that answer each of `tasks`. `is_labelled` describes the prompt."""
    clauses = _remove_invented_problems(split_clauses(reply), tasks)
    sections: list[list[Clause]] = [[] for _ in tasks]
    path = _find_list_path(clauses, len(tasks)) or _find_viterbi_path(clauses, tasks, is_labelled)
    for clause, task_index in zip(clauses, path, strict=True):
        sections[task_index].append(clause)
    return sections


def split_clauses(reply: str) -> list[Clause]:
    """Split `reply` at line breaks, sentence ends and clause conjunctions."""
    clauses, boundary, standalone_label_count = [], Boundary.PARAGRAPH, 0
    for line in reply.splitlines():
        if not line.strip():
            boundary = Boundary.PARAGRAPH
            continue
        # A line that holds only "2." is a label if it follows such a "1."; otherwise an answer.
        if match := _STANDALONE_NUMBER.fullmatch(line):
            is_next_label = int(match[1]) == standalone_label_count + 1
            if is_next_label and (standalone_label_count or boundary is Boundary.PARAGRAPH):
                standalone_label_count += 1
            elif standalone_label_count or boundary is not Boundary.PARAGRAPH:
                clauses.append(Clause(line.strip(), line.strip(), boundary))
                boundary = Boundary.LINE
                continue
        for item in _INLINE_ITEM_START.split(line) if _parse_label(line) else [line]:
            clauses += _split_item(item, boundary)
            boundary = Boundary.LINE
    return clauses


def strip_label(line: str) -> str:
    """Return `line` without its list label or bullet."""
    if label := _parse_label(line):
        return line[label.length :]
    return line[bullet.end() :] if (bullet := _BULLET.match(line)) else line


def extract_terms(text: str) -> set[str]:
    """Return the numbers, operators and word stems of `text`, without stop words."""
    terms = _TERM.findall(re.sub(r"(?<=\d),(?=\d{3})", "", text.lower()))
    return {_stem_term(term) for term in terms if term not in _STOP_WORDS}


def _parse_label(line: str) -> Label | None:
    return Label.parse_prefix(line, COMPLETE_SYNTAX)


def _stem_term(term: str) -> str:
    return re.sub(r"(?<=...)(?:ing|ed|es|e|s)$", "", term)[:6] if term.isalpha() else term


def _split_item(item: str, boundary: Boundary) -> list[Clause]:
    index, is_explicit, label_text = None, False, ""
    if not (label := _parse_label(item)):
        item = strip_label(item)
    elif item[label.length :] or label.number <= len(_ORDINALS):
        index, is_explicit = label.number - 1, label.keyword not in ("", "step")
        label_text, item = item[: label.length], item[label.length :]
    clauses = []
    for sentence in _SENTENCE_END.split(item):
        for text in _CLAUSE_END.split(sentence):
            if not is_explicit and (reference := _ORDINAL_REFERENCE.search(text)):
                index, is_explicit = _ORDINALS.index(reference[1].lower()), True
            clauses.append(
                Clause(text.strip(), sentence.strip(), boundary, index, is_explicit, label_text)
            )
            boundary, index, is_explicit, label_text = Boundary.INLINE, None, False, ""
    return clauses


def _remove_invented_problems(clauses: list[Clause], tasks: Sequence[str]) -> list[Clause]:
    """Truncate at the first item whose label is out of range and whose numbers are all new."""
    known_terms = {term for task in tasks for term in extract_terms(task)}
    kept_clauses: list[Clause] = []
    for item in _group_items(clauses):
        if (index := item[0].label_index) is not None and index >= len(tasks):
            statement = " ".join(clause.text for clause in item if "=" not in clause.text)
            numbers = {term for term in extract_terms(statement) if term[0].isdigit()}
            if len(numbers) > 1 and not numbers & known_terms:
                break
        kept_clauses += item
        known_terms |= extract_terms(" ".join(clause.text for clause in item))
    return kept_clauses


def _group_items(clauses: list[Clause]) -> list[list[Clause]]:
    """Group `clauses` by line. A line that holds only a label joins the next line."""
    items: list[list[Clause]] = []
    for clause in clauses:
        has_label = clause.label_index is not None
        if not items or (clause.boundary and (has_label or items[-1][-1].text)):
            items.append([])
        items[-1].append(clause)
    return items


def _find_list_path(clauses: list[Clause], task_count: int) -> list[int] | None:
    """Return each clause's task index, if the reply has one labelled line per task.

    One unlabelled line may precede the list.
    """
    indices = [clause.label_index for clause in clauses if clause.boundary]
    if indices not in (list(range(task_count)), [None, *range(task_count)]):
        return None
    path, task_index = [], 0
    for clause in clauses:
        if clause.boundary and clause.label_index is not None:
            task_index = clause.label_index
        path.append(task_index)
    return path


def _find_viterbi_path(clauses: list[Clause], tasks: Sequence[str], is_labelled: bool) -> list[int]:
    """Return each clause's task index on the best path, with the tasks as states."""
    task_terms = [extract_terms(task) for task in tasks]
    task_frequency = Counter(term for terms in task_terms for term in terms)
    max_index = max((clause.label_index or 0 for clause in clauses), default=0)
    is_trusted = is_labelled or max_index == len(tasks) - 1
    label_weight = _TRUSTED_LABEL_WEIGHT if is_trusted else _UNTRUSTED_LABEL_WEIGHT
    states = range(len(tasks))
    scores = [0.0 if state == 0 else -_SKIP_PENALTY - 0.01 * state for state in states]
    backpointers = []
    for position, clause in enumerate(clauses):
        terms = extract_terms(clause.text)
        transitions = [
            max(
                (scores[source] + _score_transition(source, target, clause, label_weight), -source)
                for source in states
            )
            if position
            else (scores[target] + label_weight * (clause.label_index == target), 0)
            for target in states
        ]
        scores = [
            score
            + sum((1 + t[0].isdigit()) / task_frequency[t] for t in terms & task_terms[state])
            + _EXPLICIT_LABEL_WEIGHT * (clause.is_label_explicit and clause.label_index == state)
            for state, (score, _) in enumerate(transitions)
        ]
        backpointers.append([-negated_source for _, negated_source in transitions])
    state, path = max(states, key=scores.__getitem__), []
    for sources in reversed(backpointers):
        path.append(state)
        state = sources[state]
    return path[::-1]


def _score_transition(source: int, target: int, clause: Clause, label_weight: float) -> float:
    if target == source:
        return 0.0
    order_score = -_BACKWARD_PENALTY if target < source else -_SKIP_PENALTY * (target > source + 1)
    label_score = label_weight * (clause.label_index == target)
    is_conclusion = bool(CONCLUSION.match(clause.text))
    return _BOUNDARY_SCORES[clause.boundary] + order_score + label_score - is_conclusion
