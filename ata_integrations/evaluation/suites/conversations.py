"""Suites of written conversations: wrappers around data, and cases that steering can ruin."""

import tomllib
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any

from ata_integrations.evaluation.cases import Case, Check, Split
from ata_integrations.evaluation.suites import conditionals, people, problems
from ata_integrations.evaluation.suites.prompt_builder import Samples
from ata_integrations.evaluation.suites.splits import read_split
from ata_integrations.protocol.request import Message

_TOKEN_LIMIT = 128
_MAX_DATA_LENGTH = 600
_SAMPLE_COUNT = 120


def load_conversations(split: Split) -> list[Case]:
    """Return the conversations of `conversations.toml`."""
    return [_build_case(entry) for entry in _read_entries("conversations", split)]


def read_wrapped(random: Random, split: Split, sizes: Sequence[int], data: Path) -> Iterator[Case]:
    """Yield conversations whose several requests or rules are only the input of another task.

    `Case.wording` says where that task is stated.
    """
    requests = [case.prompt for case in people.read_multi_request_cases(random, split, sizes, data)]
    requests = [text for text in requests if len(text) <= _MAX_DATA_LENGTH]
    questions = [
        " ".join(item["question"].strip() for item in row["questions"][:3])
        for row in read_split(data, "xquad_en", split)
    ]
    rules = [row["query"] for row in read_split(data, "workbench", split)]
    rules += _take_prompts(conditionals.read_conditionals(random, split, sizes, data))
    problem_lists = _take_prompts(problems.read_joined("svamp", random, split, (2, 3), data))
    sources = [texts for texts in (requests, questions, rules, problem_lists) if texts]
    for wrapper in cycle(_read_entries("wrappers", split)):
        text = random.choice(random.choice(sources))
        location = next((key for key in ("system", "history") if key in wrapper), "same turn")
        prompt = wrapper["prompt"].replace("{data}", text)
        yield _build_case(wrapper | {"prompt": prompt, "wording": location})


def _take_prompts(samples: Samples) -> list[str]:
    return [case.prompt for case in islice(samples, _SAMPLE_COUNT) if case]


def _read_entries(name: str, split: Split) -> list[dict[str, Any]]:
    text = Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text)[split])


def _build_case(entry: dict[str, Any]) -> Case:
    history = [Message(role="system", content=entry["system"])] if "system" in entry else []
    for index, content in enumerate(entry.get("history", ())):
        history.append(Message(role="assistant" if index % 2 else "user", content=content))
    rules: dict[str, dict[str, Any]] = {entry["rule"]: {}} if "rule" in entry else {}
    if "expected" in entry:
        rules["keywords:existence"] = {"keywords": entry["expected"]}
    if "avoid" in entry:
        rules["keywords:forbidden_words"] = {"forbidden_words": entry["avoid"]}
    if "once" in entry:
        arguments = {"keyword": entry["once"], "relation": "less than", "frequency": 2}
        rules["keywords:frequency"] = arguments
    return Case(
        prompt=entry["prompt"],
        history=tuple(history),
        checks=tuple(Check(kind="rule", task=name, arguments=rules[name]) for name in rules),
        budget=_TOKEN_LIMIT,
        wording=entry["wording"],
    )
