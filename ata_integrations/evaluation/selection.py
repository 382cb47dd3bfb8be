"""Selection of the cases for a run."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ata_integrations.errors import RequestError
from ata_integrations.evaluation.cases import Case, Split
from ata_integrations.evaluation.suites import SUITES, build_suite
from ata_integrations.evaluation.user_datasets import read_cases
from ata_integrations.structure import identify


def load_cases(
    suites: Sequence[str | Path],
    prompts: int | None = None,
    *,
    split: Split = "test",
    data: str | Path | None = None,
) -> list[Case]:
    """Load up to `prompts` cases from each built-in suite or file in `suites`.

    `prompts=None` selects a suite's default count and a whole file. `"svamp:4"` fixes the number
    of sub-tasks, and `"branch@190"` overrides `prompts` for that suite.
    """
    cases, suite_names = [], set[str]()
    for entry in dict.fromkeys(suites):
        name, _, count = str(entry).partition("@")
        if name.partition(":")[0] not in SUITES and (Path(entry).suffix or Path(entry).exists()):
            if (suite_name := _get_file_suite_name(entry)) not in suite_names:
                suite_names.add(suite_name)
                cases += read_cases(entry, suite_name)[:prompts]
            continue
        if count and not (count.isdecimal() and int(count)):
            raise RequestError(f"In {entry!r}, a positive number of prompts must follow the @.")
        cases += build_suite(name, int(count) if count else prompts, split=split, data=data)
    return cases


def limit_unstructured_cases(cases: Iterable[Case], max_count: int) -> list[Case]:
    """Keep each case with an identified structure, and the first `max_count` others per suite."""
    selected_cases, unstructured_counts = [], Counter[str]()
    for case in cases:
        has_structure = identify(case.prompt, history=case.turns).kind != "none"
        unstructured_counts[case.suite] += not has_structure
        if has_structure or unstructured_counts[case.suite] <= max_count:
            selected_cases.append(case)
    return selected_cases


def _get_file_suite_name(path: str | Path) -> str:
    """Return `path` relative to the working directory if it is inside it, otherwise absolute."""
    path = Path(os.path.abspath(path))
    name = (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()
    name = os.fsencode(name).decode(errors="backslashreplace")  # Names are stored as UTF-8.
    return f"./{name}" if name.partition(":")[0] in SUITES else name
