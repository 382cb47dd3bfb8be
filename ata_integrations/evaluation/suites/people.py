"""Suites of prompts that people wrote, with model-labelled structure."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from ata_integrations.evaluation.cases import Case, Split
from ata_integrations.evaluation.suites import public
from ata_integrations.evaluation.suites.prompt_builder import Samples
from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.builder import build_structure
from ata_integrations.training.public_data import load_labelled_prompts
from ata_integrations.utils.row_reader import read_dataset_rows

_DATASETS = ("real_prompts", "structure")
_TOKEN_LIMIT = 256


def read_prompts(_: Random, split: Split, sizes: Sequence[int], data: Path) -> Iterator[Case]:
    """Yield the labelled prompts of `_DATASETS`. They have no checks."""
    ids = {row["id"] for name in _DATASETS for row in read_dataset_rows(data, name)}
    for row_id, markup in load_labelled_prompts(data, split).items():
        if row_id not in ids:
            continue
        annotation = Annotation.parse(markup)
        structure = build_structure(annotation.text, annotation.tags)
        yield Case(
            prompt=annotation.text,
            checks=(),
            budget=_TOKEN_LIMIT,
            wording=structure.kind,
            size=max(len(structure.leaves()), 1),
            structure=structure,
        )


def read_multi_request_cases(
    random: Random, split: Split, sizes: Sequence[int], data: Path
) -> Iterator[Case]:
    """Yield the prompts that have several sub-tasks."""
    return (case for case in read_prompts(random, split, sizes, data) if case.size > 1)


def read_single_tasks(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield the prompts that have one task, and then IFEval's. `Case.wording` tells which."""
    for case in read_prompts(random, split, sizes, data):
        if case.wording == "none":
            yield case.model_copy(update={"wording": "labelled"})
    for case in public.read_ifeval(random, split, sizes, data):
        if not any(check.task.startswith("combination") for check in case.checks):
            yield case.model_copy(update={"wording": "ifeval"})
