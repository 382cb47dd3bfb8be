"""Suites built from XQuAD, IFEval and MT-Bench."""

import re
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from random import Random

from ata_integrations.evaluation.cases import Case, Check, Split
from ata_integrations.evaluation.phrases import contains_phrase
from ata_integrations.evaluation.rules import RULES
from ata_integrations.evaluation.suites.conditions import MENTION_CONDITIONS
from ata_integrations.evaluation.suites.prompt_builder import (
    Samples,
    Task,
    TaskGroup,
    build_case,
)
from ata_integrations.evaluation.suites.splits import read_split
from ata_integrations.evaluation.suites.wordings import BRANCH, PARALLEL
from ata_integrations.protocol.request import Message

MAX_ANSWER_WORDS = 4
_MAX_PASSAGE_WORDS = 110


def read_xquad(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield prompts of several questions on one passage."""
    passages = cycle_passages(random, split, data)
    for size in cycle(sizes):
        context, tasks = next(passages)
        if len(tasks) < size:
            yield None
            continue
        tasks = random.sample(tasks, size)
        group = TaskGroup("parallel", tuple(tasks), random.choice(PARALLEL[split]))
        yield build_case(group, random, split, context)


def read_xquad_branch(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield branches whose arm is selected by whether the passage contains a word."""
    passages = cycle_passages(random, split, data)
    for size in cycle(sizes):
        (context, tasks), (other_context, _) = next(passages), next(passages)
        arms, selected_arm = _select_disjoint_tasks(tasks)[:size], random.randrange(size)
        arm_text = " ".join(f"{task.text} {task.answer}" for task in arms)
        present = _sample_keywords(random, context, arm_text)
        absent = _sample_keywords(random, other_context, f"{context} {arm_text}")
        if len(arms) < size or not present or len(absent) < size:
            yield None
            continue
        words = (present[0] if arm == selected_arm else absent[arm] for arm in range(size - 1))
        conditions = tuple(map(random.choice(MENTION_CONDITIONS[split]).format, words))
        wording = random.choice(BRANCH[split])
        group = TaskGroup("branch", tuple(arms), wording, conditions, selected_arm)
        yield build_case(group, random, split, context)


def read_ifeval(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Iterator[Case]:
    """Yield the IFEval prompts whose instructions are all in `RULES`."""
    rows = read_split(data, "ifeval", split)
    for row in random.sample(rows, len(rows)):
        checks = tuple(
            Check(
                kind="rule", task=rule, arguments={k: v for k, v in kwargs.items() if v is not None}
            )
            for rule, kwargs in zip(row["instruction_id_list"], row["kwargs"], strict=True)
        )
        if all(check.task in RULES for check in checks):
            yield Case(prompt=row["prompt"], checks=checks, budget=768)


def read_mt_bench(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Samples:
    """Yield MT-Bench follow-up turns. They are unscored, and only compared with `direct`."""
    rows = read_split(data, "mt_bench", split)
    for row in random.sample(rows, len(rows)):
        first_turn, second_turn = row["turns"]
        history = (Message(role="user", content=first_turn),)
        yield Case(prompt=second_turn, checks=(), budget=512, history=history)


def cycle_passages(random: Random, split: Split, data: Path) -> Iterator[tuple[str, list[Task]]]:
    """Yield the short passages indefinitely, each with its shuffled short-answer questions."""
    rows = read_split(data, "xquad_en", split)
    rows = [row for row in rows if len(row["context"].split()) <= _MAX_PASSAGE_WORDS] or rows
    while True:
        for row in random.sample(rows, len(rows)):
            tasks: list[Task] = []
            for item in random.sample(row["questions"], len(row["questions"])):
                text, (answer, *aliases) = item["question"].strip(), item["answers"]
                if len(answer.split()) <= MAX_ANSWER_WORDS and not any(
                    contains_phrase(answer, task.answer) or contains_phrase(task.answer, answer)
                    for task in tasks
                ):
                    ideal = _find_answer_sentence(row["context"], answer)
                    tasks.append(Task(text, answer, ideal=ideal, aliases=tuple(aliases)))
            questions = " ".join(task.text for task in tasks)
            yield row["context"], [t for t in tasks if not contains_phrase(questions, t.answer)]


def _find_answer_sentence(context: str, answer: str) -> str:
    return next((s for s in re.split(r"(?<=[.?!])\s+", context) if answer in s), f"{answer}.")


def _select_disjoint_tasks(tasks: list[Task]) -> list[Task]:
    """Select tasks such that no task's answer sentence contains another task's answer."""
    selected: list[Task] = []
    for task in tasks:
        if not any(
            contains_phrase(other.ideal, task.answer) or contains_phrase(task.ideal, other.answer)
            for other in selected
        ):
            selected.append(task)
    return selected


def _sample_keywords(random: Random, text: str, excluded_text: str) -> list[str]:
    """Shuffle the names in `text`, or else its nouns after "the", that `excluded_text` lacks."""
    candidates = re.findall(r"(?<=[a-z,] )[A-Z][a-z]{3,}\b", text) or re.findall(
        r"(?<=\bthe )[a-z]{6,}\b", text
    )
    words = sorted({word for word in candidates if word.lower()[:5] not in excluded_text.lower()})
    return random.sample(words, len(words))
