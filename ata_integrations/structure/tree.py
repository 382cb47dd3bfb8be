"""The sub-task tree of a prompt. All positions are half-open character ranges."""

from collections.abc import Collection, Iterator, Sequence
from graphlib import CycleError
from itertools import pairwise, zip_longest
from typing import Annotated, Any, Literal, Self

import regex
from pydantic import BaseModel, ConfigDict, FailFast, Field, model_validator

from ata_integrations.errors import StructureError
from ata_integrations.rendering.html import render_structure
from ata_integrations.utils.graphs import find_reachable, sort_topologically
from ata_integrations.utils.ranges import Range, invert_ranges, merge_ranges, strip_range

Kind = Literal["none", "chain", "branch", "parallel"]
Probability = Annotated[float, Field(ge=0, le=1)]

_CLOSING_PUNCTUATION = regex.compile(r"\p{Terminal_Punctuation}?")
_HEADING = regex.compile(r"(?m)^(?:#.*|.{1,80}(?:[:：]|\*\*))[ \t]*$(?=\n)")


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Span(_FrozenModel):
    """A substring of the prompt: ``text == prompt[start:end]``."""

    text: str
    start: int
    end: int

    @classmethod
    def from_range(cls, prompt: str, start: int, end: int, **fields: object) -> Self:
        """Create the span that covers ``prompt[start:end]``."""
        return cls(text=prompt[start:end], start=start, end=end, **fields)


class SubTask(Span):
    """A leaf of the tree: one request, excluding its list label and its condition."""

    label: Span | None = None
    """The preceding list marker, verbatim: ``1.``, ``(a)``, ``-``, ``**Q1:**``."""
    joiner: Span | None = None
    """The connective that links it to the previous sub-task: ``Also,``, ``and then``."""
    depends_on: tuple[int, ...] = ()
    """The indices of the leaves whose answers it or its condition needs; they may stand later."""
    refers_to: tuple[int, ...] = ()
    """The indices of the earlier leaves whose wording it may need."""
    way_out: bool = False
    """True for a fallback branch ("if the context does not say, say so"); it is never masked."""
    confidence: Probability = 1.0
    """The probability that this is one of several requests, and not context or data."""
    link_probability: Probability = 0.0
    """The highest probability that it is linked to one of the earlier leaves."""


class Step(SubTask):
    """A sub-task with all that a planner needs to run it."""

    index: int
    """Its index in `Structure.leaves()`, to which ``depends_on`` refers."""
    prompt: str
    """The shared context, this sub-task, and the sub-tasks that it depends on or refers to."""
    conditions: dict[str, bool]
    """The truth value that each condition must have for this step to apply."""


class Group(_FrozenModel):
    """An inner node. Its children are in prompt order; a branch may have just one.

    The root of a single task has kind ``"none"``, and the whole prompt as its one child.
    """

    kind: Kind
    children: Annotated[tuple[SubTask | Group, ...], FailFast()]
    conditions: Annotated[tuple[Span | None, ...], FailFast()] = ()
    """For a branch, one per child: a statement ("the passage mentions Paris") or a yes/no
    question. ``None`` means "otherwise"."""
    exception: Span | None = None
    """For "do X unless Y": the condition Y, under which nothing is done. X is the one child."""
    else_marker: Span | None = None
    """For a branch, the words that introduce the arm without a condition: ``Otherwise``."""
    joiner: Span | None = None
    """For a branch, the words before it in its first sentence: ``If``."""
    independent: bool = False
    """For a parallel group: the children are confidently unrelated requests."""
    decidable: bool = True
    """For a branch: one child applies to the whole answer, and the conditions can be evaluated
    verbatim. False if they apply per item ("for each number, if it is even …"), if an
    arm is a fallback branch, or if the tagger is unsure of the branch."""
    confidence: Probability = 1.0
    """The lowest probability among its spans and, for a branch, the links to its arms."""

    @classmethod
    def from_single_task(cls, text: str) -> Self:
        """Create the root of a prompt that is one task. That of a blank prompt has no child."""
        leaves = (
            [SubTask.from_range(text, *strip_range(text, 0, len(text)))] if text.strip() else []
        )
        return cls(kind="none", children=tuple(leaves), independent=True)

    def get_condition_spans(self) -> list[Span]:
        """Return the conditions that are not "otherwise", and the exception."""
        return [span for span in (*self.conditions, self.exception) if span]

    def iter_nodes(self) -> Iterator[SubTask | Group]:
        """Yield this group and its descendants in pre-order."""
        yield self
        for child in self.children:
            if isinstance(child, Group):
                yield from child.iter_nodes()
            else:
                yield child


Node = SubTask | Group


def get_leaves(node: Node | None) -> list[SubTask]:
    """Return the sub-tasks in the subtree of ``node``, in prompt order."""
    if isinstance(node, Group):
        return [child for child in node.iter_nodes() if isinstance(child, SubTask)]
    return [node] if node else []


class Structure(_FrozenModel):
    """A prompt and the tree of its sub-tasks.

    ``model_dump_json`` and ``model_validate_json`` round-trip it through JSON.
    """

    text: str
    """The instruction that all spans index."""
    root: Group = Field(default_factory=lambda fields: Group.from_single_task(fields["text"]))
    binding: Span | None = None
    """A global constraint on the answer, such as "in one paragraph" or "as JSON"."""
    is_constrained: bool = False
    """Whether anything in the conversation may constrain the combined reply. Unlike ``binding``,
    it covers the other turns, and constraints that no words state, such as edits to one draft."""
    notes: tuple[str, ...] = ()
    """What identification omitted, and why."""

    @classmethod
    def from_steps(
        cls,
        steps: Sequence[str],
        *,
        kind: Literal["chain", "parallel"] = "chain",
        context: str = "",
        depends_on: Sequence[Sequence[int]] | None = None,
    ) -> Self:
        """Create the structure of a planner's ``steps``; its ``text`` is a numbered prompt.

        ``context`` precedes the steps and is shared by all of them. In a chain each step depends
        on the previous one; parallel steps are independent. ``depends_on`` overrides ``kind`` with
        the zero-based indices that each step depends on. A single step gives ``kind="none"``.
        """
        if kind not in ("chain", "parallel"):
            raise StructureError(f"kind must be 'chain' or 'parallel', not {kind!r}.")
        if isinstance(steps, str) or not steps:
            raise StructureError("steps must be a list of at least one string.")
        if depends_on is None:
            depends_on = [[n - 1] if n and kind == "chain" else [] for n in range(len(steps))]
        if len(depends_on) != len(steps):
            raise StructureError(f"depends_on has {len(depends_on)} items for {len(steps)} steps.")
        text = f"{context.strip()}\n\n" if context.strip() else ""
        leaves = []
        for index, step in enumerate(steps):
            if not isinstance(step, str) or not step.strip():
                raise StructureError(f"Step {index + 1} is empty or is not a string: {step!r}.")
            if len(steps) == 1:
                return cls(text=text + step.strip())
            number = f"{index + 1}."
            label = Span(text=number, start=len(text), end=len(text) + len(number))
            text += f"{number} {step.strip()}\n"
            leaves.append(
                SubTask.from_range(
                    text, label.end + 1, len(text) - 1, label=label, depends_on=depends_on[index]
                )
            )
        kind = "chain" if any(depends_on) else "parallel"
        root = Group(kind=kind, children=tuple(leaves), independent=kind == "parallel")
        return cls(text=text[:-1], root=root)

    @property
    def kind(self) -> Kind:
        """The kind of the root, or ``"none"`` for a single task."""
        return self.root.kind

    @property
    def is_nested(self) -> bool:
        """Whether any group contains another group."""
        return len(self.get_groups()) > 1

    def leaves(self) -> list[SubTask]:
        """Return the sub-tasks in prompt order. A single task is its own leaf."""
        return get_leaves(self.root)

    def get_groups(self) -> list[Group]:
        """Return the groups in pre-order; a single task has none."""
        nodes = () if self.kind == "none" else self.root.iter_nodes()
        return [node for node in nodes if isinstance(node, Group)]

    def get_extent(self, node: Node) -> Range:
        """Return the range of ``node`` with its labels, joiners, conditions and punctuation."""
        spans = _get_spans(node)
        end = max(span.end for span in spans)
        closing = _CLOSING_PUNCTUATION.match(self.text, end)
        return min(span.start for span in spans), closing.end() if closing else end

    def get_steps(self) -> list[Step]:
        """Return the sub-tasks in execution order."""
        leaves, conditions = self.leaves(), list(_iter_conditions(self.root, {}))
        links = [leaf.depends_on + leaf.refers_to for leaf in leaves]
        prompts = [self.build_prompt(find_reachable(links, n)) for n in range(len(leaves))]
        return [
            Step(**dict(leaves[n]), index=n, prompt=prompts[n], conditions=conditions[n])
            for n in sort_topologically([leaf.depends_on for leaf in leaves])
        ]

    def build_prompt(self, indices: Collection[int]) -> str:
        """Return the shared context with only the leaves ``indices``, and their own headings."""
        leaves, text = self.leaves(), self.text
        branches: list[Node] = [group for group in self.get_groups() if group.kind == "branch"]
        removed = list(map(self.get_extent, [*branches, *leaves]))
        # A joiner is kept, since it may hold more than a connective.
        own = [((leaves[n].joiner or leaves[n]).start, leaves[n].end) for n in indices]
        context = invert_ranges(removed, len(text))
        gaps = (gap for gap in context if gap[1] <= leaves[-1].start)
        headings = [ms[-1].span() for gap in gaps if (ms := [*_HEADING.finditer(text, *gap)])]
        for heading, (end, _) in pairwise([*headings, (len(text), len(text))]):
            if not any(heading[1] <= start < end for start, _ in own):
                removed.append(heading)
        kept = merge_ranges(invert_ranges(removed, len(text)) + own)
        return "\n".join(filter(None, (text[a:b].strip(" \t\r\n,;") for a, b in kept)))

    def _repr_html_(self) -> str:
        return render_structure(self)

    @model_validator(mode="before")
    @classmethod
    def _omit_null_root(cls, fields: Any) -> Any:
        """A ``root`` of ``None`` means a single task."""
        if isinstance(fields, dict) and fields.get("root") is None:
            return {name: value for name, value in fields.items() if name != "root"}
        return fields

    @model_validator(mode="after")
    def _validate_tree(self) -> Self:
        leaves = self.leaves()
        for group in self.get_groups():
            _validate_group(group)
        if self.kind == "none" and len(leaves) > 1:
            raise StructureError(f"A root of kind 'none' has {len(leaves)} sub-tasks, not 1.")
        spans = [*_get_spans(self.root), self.binding]
        for span in filter(None, spans):
            is_in_bounds = 0 <= span.start < span.end <= len(self.text)
            if not is_in_bounds or self.text[span.start : span.end] != span.text:
                raise StructureError(
                    f"{span.text!r} is not at characters {span.start}-{span.end} of the prompt."
                )
        for index, leaf in enumerate(leaves):
            if index and leaf.start < leaves[index - 1].end:
                raise StructureError(f"{leaf.text!r} overlaps or precedes the previous sub-task.")
            if {*leaf.depends_on} - {*range(len(leaves))} or {*leaf.refers_to} - {*range(index)}:
                raise StructureError(
                    f"Sub-task {index} has depends_on={leaf.depends_on}, refers_to={leaf.refers_to}"
                    f". Indices range from 0 to {len(leaves) - 1}; refers_to must point backwards."
                )
        try:
            list(sort_topologically([leaf.depends_on for leaf in leaves]))
        except CycleError as error:
            raise StructureError(f"depends_on has a cycle: {error.args[1]}.") from None
        return self


def _get_spans(node: Node) -> list[Span]:
    """Return every span at or below ``node``."""
    if isinstance(node, SubTask):
        return [span for span in (node, node.label, node.joiner) if span]
    spans = [span for span in (node.joiner, node.else_marker, *node.get_condition_spans()) if span]
    return spans + [span for child in node.children for span in _get_spans(child)]


def _iter_conditions(node: Node, values: dict[str, bool]) -> Iterator[dict[str, bool]]:
    """Yield, for each leaf, the truth values under which it applies."""
    if isinstance(node, SubTask):
        yield values
        return
    otherwise = {condition.text: False for condition in node.get_condition_spans()}
    for child, condition in zip_longest(node.children, node.conditions):
        yield from _iter_conditions(
            child, values | ({condition.text: True} if condition else otherwise)
        )


def _validate_group(group: Group) -> None:
    child_count = len(group.children)
    if group.kind == "none":
        raise StructureError("Only the root may have kind 'none'.")
    if child_count < (minimum := 1 if group.kind == "branch" else 2):
        raise StructureError(
            f"A {group.kind} group needs at least {minimum} children, not {child_count}."
        )
    if group.exception and group.conditions != (None,):
        raise StructureError("Only a branch with conditions=(None,) may have an exception.")
    expected_count = child_count if group.kind == "branch" else 0
    if len(group.conditions) != expected_count:
        raise StructureError(
            f"A {group.kind} group with {child_count} children needs {expected_count} conditions, "
            f"not {len(group.conditions)}."
        )
