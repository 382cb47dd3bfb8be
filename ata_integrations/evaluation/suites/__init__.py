"""The registry of built-in suites."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random

from ata_integrations.errors import DataError, RequestError
from ata_integrations.evaluation.cases import Case, Family, Split
from ata_integrations.evaluation.suites import (
    conditionals,
    conversations,
    generated,
    identification,
    people,
    problems,
    public,
    retrieval,
    tool_calls,
)

type CaseGenerator = Callable[[Random, Split, int], Case | None]
type CaseReader = Callable[[Random, Split, Sequence[int], Path], Iterator[Case | None]]
DEFAULT_PROMPT_COUNT = 20
_MAX_CONSECUTIVE_MISSES = 2000
"""A suite is exhausted after this many consecutive rejected or duplicate samples."""


@dataclass(frozen=True)
class Suite:
    """A source of cases: `generator` or `loader`, which need no data, or `reader`."""

    family: Family
    sizes: tuple[int, ...] = (2, 3, 4)
    """The sub-task counts that successive cases cycle through."""
    max_size: int = 4
    generator: CaseGenerator | None = None
    reader: CaseReader | None = None
    loader: Callable[[Split], list[Case]] | None = None
    prompt_count: int = DEFAULT_PROMPT_COUNT
    """The default number of cases."""


def _create_fixed_suite(
    family: Family, reader: CaseReader, prompt_count: int = DEFAULT_PROMPT_COUNT
) -> Suite:
    """Create a suite whose number of sub-tasks cannot be set."""
    return Suite(family, (1,), 1, reader=reader, prompt_count=prompt_count)


def _create_problem_suite(reader: CaseReader) -> Suite:
    return Suite("parallel maths", max_size=8, reader=reader)


def _create_identification_suite(reader: CaseReader, prompt_count: int = sys.maxsize) -> Suite:
    return _create_fixed_suite("identification", reader, prompt_count)


SUITES = {
    "maths": Suite("parallel maths", max_size=8, generator=generated.generate_maths),
    "questions": Suite("passages", max_size=5, generator=generated.generate_questions),
    "chain": Suite("chain", max_size=6, generator=generated.generate_chain),
    "branch": Suite("branch", (2, 3, 2, 4), generator=generated.generate_branch),
    "chain-branch": Suite("nested", (3, 4), generator=generated.generate_chain_branch),
    "chain-parallel": Suite("nested", (3, 4), generator=generated.generate_chain_parallel),
    "branch-parallel": Suite("nested", (3, 4), generator=generated.generate_branch_parallel),
    "formats": Suite("control", (2, 3), generator=generated.generate_formats),
    "unanswerable": Suite("control", (2, 3), generator=generated.generate_unanswerable),
    "conversations": Suite(
        "control", (1,), 1, loader=conversations.load_conversations, prompt_count=sys.maxsize
    ),
    "svamp": _create_problem_suite(partial(problems.read_joined, "svamp")),
    "gsm8k": _create_problem_suite(partial(problems.read_joined, "gsm8k")),
    "svamp-rest": _create_problem_suite(partial(problems.read_rest, "svamp")),
    "gsm8k-rest": _create_problem_suite(partial(problems.read_rest, "gsm8k")),
    "layouts": _create_problem_suite(problems.read_layouts),
    "dependent-steps": _create_fixed_suite("chain", problems.read_dependent_steps),
    "conditionals": _create_fixed_suite("branch", conditionals.read_conditionals),
    "xquad": Suite("passages", reader=public.read_xquad),
    "xquad-branch": Suite("branch", (2,), 3, reader=public.read_xquad_branch),
    "multi-request": _create_fixed_suite("control", people.read_multi_request_cases),
    "single-tasks": _create_fixed_suite("control", people.read_single_tasks),
    "wrapped": _create_fixed_suite("control", conversations.read_wrapped),
    "ifeval": _create_fixed_suite("control", public.read_ifeval),
    "mt-bench": _create_fixed_suite("control", public.read_mt_bench),
    "xquad-retrieval": Suite("retrieval", (3,), 3, reader=retrieval.read_queries),
    "agent-branches": Suite(
        "tools", (1,), 1, loader=tool_calls.load_branches, prompt_count=sys.maxsize
    ),
    "bfcl": _create_fixed_suite("tools", partial(tool_calls.read_bfcl, "parallel")),
    "bfcl-single": _create_fixed_suite("tools", partial(tool_calls.read_bfcl, "simple")),
    "tool-steps": _create_fixed_suite("tools", tool_calls.read_tool_steps),
    "retrieval-prose": Suite("retrieval", (3,), 3, reader=retrieval.read_prose_queries),
    "retrieval-multihop": _create_fixed_suite("retrieval", retrieval.read_multihop),
    "retrieval-unanswerable": _create_fixed_suite("retrieval", retrieval.read_unanswerable),
    "no-tool": Suite("tools", (2, 3), 3, reader=tool_calls.read_no_tool_cases),
    "workbench": _create_fixed_suite("tools", tool_calls.read_workbench),
    "identify-held-out": _create_identification_suite(identification.read_held_out_cases),
    "identify-people": _create_identification_suite(identification.read_people_cases),
    "identify-singles": _create_identification_suite(identification.read_single_task_cases),
    "identify-composed": _create_identification_suite(identification.read_composed_cases),
    "identify-wrapped": _create_identification_suite(identification.read_wrapped_cases, 200),
}


def build_suite(
    name: str,
    prompt_count: int | None = None,
    *,
    split: Split = "test",
    data: str | Path | None = None,
) -> list[Case]:
    """Return the first `prompt_count` cases of suite `name`, or fewer if it is exhausted.

    The default count is `Suite.prompt_count`.
    `"svamp:4"` fixes the number of sub-tasks. `data` is the directory of the public datasets.
    """
    base_name, _, size = name.partition(":")
    if (suite := SUITES.get(base_name)) is None:
        raise RequestError(f"There is no suite or file {base_name!r}. Suites: {', '.join(SUITES)}.")
    if size and not (size.isdecimal() and suite.sizes[0] <= int(size) <= suite.max_size):
        raise RequestError(
            f"Suite {base_name} supports {suite.sizes[0]} to {suite.max_size} sub-tasks; "
            f"got {size!r}."
        )
    if prompt_count is None:
        prompt_count = suite.prompt_count
    sizes, random = (int(size),) if size else suite.sizes, Random(f"{name} {split}")
    if suite.generator:
        cases = _take_distinct(_generate_cases(suite.generator, random, split, sizes), prompt_count)
    elif suite.loader:
        cases = suite.loader(split)[:prompt_count]
    elif suite.reader and data is not None:
        try:
            cases = _take_distinct(suite.reader(random, split, sizes, Path(data)), prompt_count)
        except DataError:
            raise
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise DataError(
                f"The file for {base_name} in {data} lacks the expected fields or rows ({error!r})."
            ) from error
    else:
        raise DataError(f"Suite {base_name} uses public data: specify its directory with --data.")
    update = {"suite": name, "family": suite.family, "split": split}
    return [case.model_copy(update=update) for case in cases]


def _generate_cases(
    generator: CaseGenerator, random: Random, split: Split, sizes: Sequence[int]
) -> Iterator[Case]:
    for size in cycle(sizes):
        while (case := generator(random, split, size)) is None:
            pass
        yield case


def _take_distinct(samples: Iterator[Case | None], count: int) -> list[Case]:
    cases: dict[object, Case] = {}
    miss_count = 0
    for case in samples:
        if len(cases) == count or miss_count == _MAX_CONSECUTIVE_MISSES:
            break
        if case is None or (key := (case.prompt, case.history)) in cases:
            miss_count += 1
        else:
            cases[key], miss_count = case, 0
    return list(cases.values())
