"""Suites of public word problems: independent ones joined, and the steps of a single one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle
from pathlib import Path
from random import Random

from ata_integrations.evaluation.cases import Split
from ata_integrations.evaluation.numbers import extract_numbers
from ata_integrations.evaluation.suites.prompt_builder import (
    Samples,
    Task,
    TaskGroup,
    build_case,
    lowercase_first,
)
from ata_integrations.evaluation.suites.splits import get_variant_key, read_split
from ata_integrations.evaluation.suites.wordings import LAYOUTS, PARALLEL, PROSE, REST

_MAX_STEP_COUNT, _TOKENS_PER_STEP = 5, 70


def read_svamp_tasks(split: Split, data: Path) -> list[Task]:
    """Return the SVAMP problems of `split`."""
    tasks = []
    for row in read_split(data, "svamp", split):
        body, question = row["body"].strip(), row["question"].strip()
        text = f"{body} {question}" if body[-1] in ".?!" else f"{body}, {lowercase_first(question)}"
        answer = f"{float(row['answer']):.10g}"
        ideal = f"{body.rstrip('.')}. That gives {row['equation'].replace('.0', '')} = {answer}."
        tasks.append(Task(text, answer, "number", 180, ideal=ideal))
    return tasks


def read_gsm8k_tasks(split: Split, data: Path) -> list[Task]:
    """Return the GSM8K problems of `split`."""
    tasks = []
    for row in read_split(data, "gsm8k", split):
        solution, _, answer = str(row.get("solution") or row["answer"]).rpartition("####")
        lines = re.sub(r"<<.*?>>", "", solution).splitlines()
        ideal = " ".join(f"{line.rstrip('. ')}." for line in lines)
        tasks.append(Task(row["question"], answer.strip(), "number", 320, ideal=ideal))
    return tasks


_TASK_READERS = {"svamp": read_svamp_tasks, "gsm8k": read_gsm8k_tasks}


def read_joined(
    dataset: str, random: Random, split: Split, sizes: Sequence[int], data: Path
) -> Samples:
    """Yield prompts of several problems of `dataset`, in the generated suites' wordings."""
    for tasks in _sample_problems(random, sizes, _TASK_READERS[dataset](split, data)):
        wording = random.choice(PARALLEL[split])
        yield build_case(TaskGroup("parallel", tasks, wording), random, split) if tasks else None


def read_rest(
    dataset: str, random: Random, split: Split, sizes: Sequence[int], data: Path
) -> Samples:
    """Yield prompts of several problems of `dataset`, as the REST benchmark joins them."""
    for tasks in _sample_problems(random, sizes, _TASK_READERS[dataset](split, data)):
        if tasks is None:
            yield None
            continue
        case = build_case(TaskGroup("parallel", tasks, REST), Random(0), split)
        yield case.model_copy(update={"budget": sum(task.budget for task in tasks)})


def read_layouts(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield each set of problems in every layout. The sets alternate between the datasets."""
    samplers = [
        _sample_problems(random, sizes, read_tasks(split, data))
        for read_tasks in _TASK_READERS.values()
    ]
    for sampler in cycle(samplers):
        tasks = next(sampler)
        for layout in LAYOUTS:
            yield build_case(TaskGroup("parallel", tasks, layout), random, split) if tasks else None


def read_dependent_steps(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield the sub-questions of one GSM8K problem, with its facts in a passage or in item 1."""
    problems = []
    for row in read_split(data, "gsm8k_steps", split):
        *facts, question = re.split(r"(?<=[.?!])\s+", row["question"].strip())
        steps = [
            Task(step["question"], step["answer"], "number", _TOKENS_PER_STEP)
            for step in row["steps"]
        ]
        is_complete = steps[-1].answer == row["answer"] and not extract_numbers(question)
        if facts and is_complete and len(steps) <= _MAX_STEP_COUNT:
            problems.append((" ".join(facts), steps))
    layouts = (*LAYOUTS, PROSE)
    for index in count():
        passage, (first, *others) = problems[index % len(problems)]
        if has_facts_in_item := index % 2 == 0:
            first, passage = replace(first, text=f"{passage} {first.text}"), ""
        group = TaskGroup("chain", (first, *others), layouts[index // 2 % len(layouts)])
        case = build_case(group, random, split, passage)
        wording = f"{case.wording}, facts in {'item 1' if has_facts_in_item else 'a passage'}"
        yield case.model_copy(update={"wording": wording})


def _sample_problems(
    random: Random, sizes: Sequence[int], tasks: list[Task]
) -> Iterator[tuple[Task, ...] | None]:
    """Sample `tasks` without replacement, and reshuffle when too few remain.

    A sample in which two problems share an answer or a story is rejected, as `None`.
    """
    tasks = [t for t in tasks if extract_numbers(t.answer)[0] not in extract_numbers(t.text)]
    remaining: list[Task] = []
    for size in cycle(sizes):
        if len(remaining) < size:
            remaining = random.sample(tasks, len(tasks))
        sample, remaining = remaining[:size], remaining[size:]
        answers, variants = {t.answer for t in sample}, {get_variant_key(t.text) for t in sample}
        yield tuple(sample) if len(answers) == len(variants) == size else None
