"""Rendering of a task tree as a prompt, with its ground-truth structure and checks."""

import string
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Literal

from ata_integrations.evaluation.cases import Case, Check, Split
from ata_integrations.evaluation.suites.wordings import (
    CONTEXT_TEMPLATES,
    QUESTION_PREFIXES,
    Wording,
)
from ata_integrations.structure.tree import Group, Node, Span, Structure, SubTask

type Samples = Iterator[Case | None]
"""Cases, with `None` for each rejected sample."""
_COUNT_WORDS = {2: "two", 3: "three", 4: "four", 5: "five"}


@dataclass(frozen=True)
class Task:
    """A sub-task. `text` starts in lower case if `is_imperative`, otherwise with a capital."""

    text: str
    answer: str
    kind: Literal["number", "phrase", "refusal", "unscored"] = "phrase"
    budget: int = 64
    hints: str = ""
    ideal: str = ""
    """A reference answer in complete sentences."""
    aliases: tuple[str, ...] = ()
    is_imperative: bool = False


@dataclass(frozen=True)
class TaskGroup:
    """An inner node of a task tree."""

    kind: Literal["chain", "branch", "parallel"]
    children: tuple[Task | TaskGroup, ...]
    wording: Wording
    conditions: tuple[str, ...] = ()
    """For a branch: one per arm except the last."""
    selected_arm: int = 0


def collect_tasks(node: Task | TaskGroup) -> list[Task]:
    """Return the leaves of `node`, in order."""
    if isinstance(node, Task):
        return [node]
    return [task for child in node.children for task in collect_tasks(child)]


def build_case(
    group: TaskGroup, random: Random, split: Split, context: str = "", constraint: str = ""
) -> Case:
    """Render `group`, with an optional passage `context` and final line `constraint`."""
    template = random.choice(CONTEXT_TEMPLATES[split]) if context else "{body}"
    prefix, suffix = (part.format(context=context) for part in template.split("{body}"))
    writer = _PromptWriter(prefix, random.choice(QUESTION_PREFIXES[split]))
    root = writer.write_group(group, dependencies=(), is_inline=False)
    prompt = writer.text.rstrip() + (constraint and f"\n{constraint}") + suffix
    tasks, expected_tasks = collect_tasks(group), _collect_expected_tasks(group, ())
    return Case(
        prompt=prompt,
        checks=tuple(
            Check(
                kind=task.kind,
                task=task.text,
                answers=(task.answer, *task.aliases) if task.answer else (),
                rivals=rivals,
                hints=task.hints,
            )
            for task, rivals in expected_tasks
        ),
        budget=64 + sum(task.budget for task in tasks),
        wording=group.wording.name,
        labelled="{" in group.wording.label,
        size=len(tasks),
        context=context,
        structure=Structure(text=prompt, root=root),
        ideal=tuple((tasks.index(task), task.ideal) for task, _ in expected_tasks if task.ideal),
    )


def lowercase_first(text: str) -> str:
    """Return `text` with its first character in lower case."""
    return text[:1].lower() + text[1:]


def _collect_expected_tasks(
    node: Task | TaskGroup, rivals: tuple[str, ...]
) -> list[tuple[Task, tuple[str, ...]]]:
    """Return the tasks to answer, each with the answers of the arms that it excludes."""
    if isinstance(node, Task):
        return [(node, rivals)]
    if node.kind != "branch":
        return [pair for child in node.children for pair in _collect_expected_tasks(child, rivals)]
    other_arms = [arm for index, arm in enumerate(node.children) if index != node.selected_arm]
    rivals += tuple(task.answer for arm in other_arms for task in collect_tasks(arm) if task.answer)
    return _collect_expected_tasks(node.children[node.selected_arm], rivals)


class _PromptWriter:
    """Appends to `text`. `is_inline` means that a node continues the current sentence."""

    def __init__(self, text: str, question_prefix: str) -> None:
        self.text, self._question_prefix, self._leaf_count = text, question_prefix, 0

    def write_group(
        self, group: TaskGroup, dependencies: tuple[int, ...], is_inline: bool
    ) -> Group:
        wording, count = group.wording, len(group.children)
        is_numeric = all(task.kind == "number" for task in collect_tasks(group))
        noun = "problem" if is_numeric else "question"
        nouns = {"things": f"{noun}s", "Things": f"{noun.title()}s", "Thing": noun.title()}
        intro = wording.intro.format(count=_COUNT_WORDS.get(count, count), **nouns)
        self.text += lowercase_first(intro) if is_inline else intro
        children: list[Node] = []
        conditions: list[Span | None] = [None] * count
        for index, child in enumerate(group.children):
            if index and self.text.endswith("\n"):
                self.text = self.text[:-1] + (wording.separator.strip(" ") or "\n")
            elif index:
                self.text += wording.separator
            template = wording.get_item_template(index, count)
            label, first_leaf_index = None, self._leaf_count
            if is_inline and not intro and not index:
                template = lowercase_first(template).replace("{Task}", "{task}")
            for literal, field, _, _ in string.Formatter().parse(template):
                self.text += literal
                if field == "label":
                    letter = string.ascii_lowercase[index]
                    label = self._write_span(wording.label.format(n=index + 1, a=letter, **nouns))
                elif field == "if":
                    conditions[index] = self._write_span(group.conditions[index])
                elif field:
                    children.append(self._write_node(child, label, dependencies, field == "task"))
            if group.kind == "chain":
                dependencies = tuple(range(first_leaf_index, self._leaf_count))
        self.text += wording.outro
        return Group(
            kind=group.kind,
            children=tuple(children),
            conditions=tuple(conditions) if group.kind == "branch" else (),
            independent=group.kind == "parallel",
        )

    def _write_node(
        self,
        node: Task | TaskGroup,
        label: Span | None,
        dependencies: tuple[int, ...],
        is_inline: bool,
    ) -> Node:
        if isinstance(node, TaskGroup):
            return self.write_group(node, dependencies, is_inline)
        self.text += self._question_prefix if is_inline and not node.is_imperative else ""
        span = self._write_span(node.text if is_inline else node.text[0].upper() + node.text[1:])
        self._leaf_count += 1
        return SubTask(**span.model_dump(), label=label, depends_on=dependencies)

    def _write_span(self, text: str) -> Span:
        self.text += text
        return Span.from_range(self.text, len(self.text) - len(text), len(self.text))
