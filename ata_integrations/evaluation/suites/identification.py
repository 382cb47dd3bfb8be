"""Suites that score structure identification instead of a reply.

`Case.reference` holds the true `kind`, the sub-tasks' `spans`, and whether each is `linked` to
another sub-task. A metric is omitted if the key that it needs is absent.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

from ata_integrations.evaluation.cases import Case, Metrics, Split
from ata_integrations.evaluation.client import EvaluationClient
from ata_integrations.evaluation.suites import conversations, people
from ata_integrations.evaluation.suites.prompt_builder import Samples, Task, TaskGroup, build_case
from ata_integrations.evaluation.suites.splits import compute_sha256, read_split
from ata_integrations.evaluation.suites.wordings import LAYOUTS, PROSE
from ata_integrations.structure import Group, Structure, SubTask, identify
from ata_integrations.utils.row_reader import read_dataset_rows

_KINDS = ("none", "chain", "branch", "parallel", "nested")
_LANGUAGES = ("en", "de", "es", "zh")
_HELD_OUT_COUNT = 200
_MAX_QUESTION_COUNT = 5

logger = logging.getLogger(__name__)


def read_held_out_cases(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield `real_labelled.jsonl`, whose `test` rows play no part in training or selection."""
    rows = sorted(
        read_dataset_rows(data, "real_labelled"), key=lambda row: compute_sha256(row["id"])
    )
    for row in rows[:_HELD_OUT_COUNT] if split == "test" else rows[_HELD_OUT_COUNT:]:
        yield _build_case(row["text"], row["kind"], kind=row["kind"], spans=row["spans"])


def read_people_cases(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield the prompts of `people.read_prompts`. `Case.wording` is the true kind."""
    for case in people.read_prompts(random, split, sizes, data):
        assert case.structure, "people.read_prompts sets the structure"
        kind, leaves = get_kind_label(case.structure), _get_subtasks(case.structure)
        spans = [[leaf.start, leaf.end] for leaf in leaves]
        yield _build_case(case.prompt, kind, kind=kind, spans=spans, linked=_get_links(leaves))


def read_wrapped_cases(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield the conversations of the `wrapped` suite, each of which has one task."""
    for case in conversations.read_wrapped(random, split, sizes, data):
        yield case.model_copy(update={"checks": (), "reference": {"kind": "none"}})


def read_single_task_cases(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield single-task prompts. `Case.wording` is the dataset."""
    prompts = {
        "GSM8K": [row["question"] for row in read_split(data, "gsm8k", split)],
        "SVAMP": [f"{row['body']} {row['question']}" for row in read_split(data, "svamp", split)],
        "IFEval": [
            row["prompt"]
            for row in read_split(data, "ifeval", split)
            if not any(name.startswith("combination") for name in row["instruction_id_list"])
        ],
        "XQuAD": [
            f"{row['context']}\n\n{row['questions'][0]['question']}"
            for language in _LANGUAGES
            for row in read_split(data, f"xquad_{language}", split)
        ],
    }
    for dataset, texts in prompts.items():
        yield from (_build_case(text, dataset, kind="none") for text in texts)


def read_composed_cases(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield questions on an XQuAD passage. `Case.wording` is the language and the layout."""
    for language in _LANGUAGES:
        for row in read_split(data, f"xquad_{language}", split):
            tasks = [Task(item["question"].strip(), "") for item in row["questions"]]
            if len(tasks) < 2:
                continue
            for name, layout in (("listed", random.choice(LAYOUTS)), ("prose", PROSE)):
                size = random.randint(2, min(len(tasks), _MAX_QUESTION_COUNT))
                group = TaskGroup("parallel", tuple(random.sample(tasks, size)), layout)
                structure = build_case(group, random, split, row["context"]).structure
                assert structure, "build_case sets the structure"
                spans = [[leaf.start, leaf.end] for leaf in structure.leaves()]
                yield _build_case(structure.text, f"{language} {name}", spans=spans)


def run_identifier(client: EvaluationClient, method: str) -> str:
    """Identify the structure of `client.case` with `method`, and return it as JSON."""
    case = client.case
    with client.measure_time():
        if method == "prompt":
            from ata_integrations.langchain import StructureIdentifier

            structure = StructureIdentifier(llm=client.llm, method="prompt").invoke(case.prompt)
        else:
            structure = identify(
                case.prompt, history=case.turns, method="auto" if method == "auto" else "rules"
            )
    if structure.notes:
        logger.warning("identify-%s: %s", method, " ".join(structure.notes))
    client.report = {"kind": structure.kind}
    client.metrics = compute_metrics(case, structure)
    return structure.model_dump_json(exclude={"text"})


def get_kind_label(structure: Structure) -> str:
    """Return the kind as the datasets label it.

    A question with one "if so" arm is a branch, and only a mix of kinds is nested.
    """
    match structure.root:
        case Group(children=(SubTask(), Group(kind="branch", children=(SubTask(),)))):
            return "branch"
    return "nested" if len({group.kind for group in structure.get_groups()}) > 1 else structure.kind


def compute_metrics(case: Case, structure: Structure) -> Metrics:
    """Compare `structure` with `case.reference`."""
    expected_kind, kind = case.reference.get("kind"), get_kind_label(structure)
    metrics = {}
    if expected_kind == "none":
        metrics["invented"] = (int(kind != "none"), 1)
    if "spans" in case.reference:
        metrics |= _compute_span_metrics(case.reference, _get_subtasks(structure))
        if expected_kind:
            metrics["kind right"] = (int(kind == expected_kind), 1)
            metrics |= {f"found {name}": (int(kind == name), 1) for name in _KINDS}
    return metrics


def _compute_span_metrics(reference: dict[str, Any], leaves: list[SubTask]) -> Metrics:
    """A span matches at 50% overlap (IoU). Links count on the matched spans after the first."""
    spans = reference["spans"]
    matches = {
        span_index: leaf_index
        for span_index, (start, end) in enumerate(spans)
        for leaf_index, leaf in enumerate(leaves)
        if 2 * (min(end, leaf.end) - max(start, leaf.start))
        >= max(end, leaf.end) - min(start, leaf.start)
    }
    metrics = {
        "sub-task F1": (2 * len(matches), len(leaves) + len(spans)),
        "recall": (len(matches), len(spans)),
        "precision": (len(matches), len(leaves)),
    }
    if "linked" in reference:
        links = _get_links(leaves)
        pairs = [(reference["linked"][n], links[index]) for n, index in matches.items() if n]
        for name, is_linked in (("dependent linked", True), ("independent unlinked", False)):
            actual = [link for expected, link in pairs if expected == is_linked]
            metrics[name] = (actual.count(is_linked), len(actual))
    return metrics


def _get_subtasks(structure: Structure) -> list[SubTask]:
    """Return the leaves; the datasets give a single task no span."""
    return [] if structure.kind == "none" else structure.leaves()


def _get_links(leaves: list[SubTask]) -> list[bool]:
    return [bool(leaf.depends_on or leaf.refers_to) for leaf in leaves]


def _build_case(prompt: str, wording: str, **reference: Any) -> Case:
    size = len(reference.get("spans", ())) or 1
    return Case(prompt=prompt, checks=(), budget=1, wording=wording, size=size, reference=reference)
