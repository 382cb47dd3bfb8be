"""`build_plan`, which chooses the treatment of every sub-task.

Wrongly showing the whole prompt loses some gain, and wrongly hiding text loses the answer. So
every doubt results in a single sequence that sees the whole prompt.
"""

from collections.abc import Sequence
from itertools import pairwise

from ata_integrations.planning.layout import MessageLayout
from ata_integrations.planning.plan import Arm, Branch, Part, Plan, PlanMode, PlanStep, Segment
from ata_integrations.protocol.outputs import Treatment
from ata_integrations.protocol.request import Request
from ata_integrations.structure import Group, Node, Structure, get_leaves
from ata_integrations.utils.ranges import Range, strip_range


def build_plan(request: Request, structure: Structure) -> Plan:
    """Plan ``request``, whose last user message contains ``structure.text``. A pure function."""
    message = request.user_text
    if structure.kind == "none":
        segment = Segment(step_indices=(), parts=((0, len(message)),))
        return Plan(
            message=message,
            structure=structure,
            mode="off",
            segments=(segment,),
            notes=structure.notes,
        )
    return _Planner(request, structure).build_plan(structure.root)


def find_constraint(request: Request, structure: Structure) -> str | None:
    """Return why the reply must not be joined from several sequences, if it must not."""
    if reason := _find_format_constraint(request):
        return reason
    if structure.binding:
        return f"{structure.binding.text!r} is a global constraint"
    if structure.is_constrained:
        return "the conversation may constrain the combined reply"
    if request.tools:
        return "isolated sub-tasks would duplicate each other's tool calls"
    if request.stop:
        return "stop strings imply a global format constraint"
    return None


def _find_format_constraint(request: Request) -> str | None:
    """Return a constraint that not even ``steering="concurrent"`` overrides."""
    if request.response_schema is not None:
        return "response_schema is a global constraint"
    if request.messages[-1].role != "user":
        return "the last message is not a user message"
    is_free = request.parallel_tool_calls and request.tool_choice in ("auto", "required")
    if request.tools and not is_free:
        return "tool_choice or parallel_tool_calls=False is a global constraint"
    return None


class _Planner:
    """Accumulates the segments, branches and steps of one plan."""

    def __init__(self, request: Request, structure: Structure) -> None:
        self.request, self.structure = request, structure
        self.mode = request.steering.mode
        self.layout = MessageLayout(request.user_text, structure)
        self.constraint = find_constraint(request, structure)
        self.can_split = self.mode in ("auto", "concurrent")
        self.leaf_indices = {leaf.start: index for index, leaf in enumerate(structure.leaves())}
        self.segments: list[Segment] = []
        self.branches: list[Branch] = []
        self.steps: list[PlanStep] = []

    def build_plan(self, root: Group) -> Plan:
        ranges = [self.layout.get_sentence_range(child) for child in root.children]
        outer_range = ranges[0][0], ranges[-1][1]
        if self.mode == "concurrent" and _has_overlap(ranges):
            ranges = [self.layout.get_extent(child) for child in root.children]
            outer_range = ranges[0][0], ranges[-1][1]
        if reason := self._find_isolation_obstacle(root, ranges):
            self._add_segments(root, outer_range, None, ("shared", reason))
        else:
            is_forced = self.constraint or not root.independent
            cause = "steering='concurrent'" if is_forced else "the sub-tasks are independent"
            for child, child_range in zip(root.children, ranges, strict=True):
                self._add_segments(child, outer_range, child_range, ("isolated", cause))
        has_note = reason and self.can_split and root.kind == "parallel"
        notes = [f"Generated in a single sequence: {reason}."] if has_note else []
        mode: PlanMode = "sequential" if reason else "concurrent"
        if self.mode == "off" or self.mode == "paper":
            mode = self.mode
        return Plan(
            message=self.layout.message,
            structure=self.structure,
            mode=mode,
            segments=tuple(self.segments),
            steps=tuple(self.steps),
            branches=tuple(self.branches),
            is_constrained=bool(self.constraint),
            can_redirect=self.can_split and not self.constraint,
            notes=(*self.structure.notes, *notes),
        )

    def _find_isolation_obstacle(self, root: Group, ranges: list[Range]) -> str | None:
        """Return why the children of ``root``, at ``ranges``, must not be isolated."""
        if not self.can_split:
            return f"steering={self.mode!r}"
        is_forced = self.mode == "concurrent"
        if reason := _find_format_constraint(self.request) if is_forced else self.constraint:
            return reason
        if root.kind != "parallel":
            return f"the sub-tasks form a {root.kind}"
        if not (root.independent or is_forced):
            return "the sub-tasks may be dependent"
        is_labelled = {any(leaf.label for leaf in get_leaves(child)) for child in root.children}
        if len(is_labelled) > 1 and not is_forced:
            return "a sub-task outside the list may be about the list"
        if _has_overlap(ranges):
            return "the sub-tasks share a sentence"
        if self.layout.has_text_between(ranges):
            return "the prompt has context between the sub-tasks"
        return None

    def _add_segments(
        self,
        node: Node,
        outer_range: Range,
        isolated_range: Range | None,
        default: tuple[Treatment, str],
    ) -> None:
        """Add one segment for ``node``, and another at each branch that waits for an answer."""
        stages = self._split_stages(node)
        start, end = isolated_range or outer_range
        starts = [start, *(self.layout.get_sentence_range(stage[0])[0] for stage in stages[1:])]
        answered: set[int] = set()
        for nodes, stage_range in zip(stages, pairwise([*starts, end]), strict=True):
            stage_range = strip_range(self.layout.message, *stage_range)
            label, inner_range = self.layout.remove_label(nodes, stage_range)
            indices = tuple(index for member in nodes for index in self._get_indices(member))
            parts: tuple[Part, ...] = (inner_range,)
            previous_index = len(self.segments) - 1 if answered else None
            if answered:
                default = "deferred", "it follows a condition on an earlier answer"
            elif isolated_range or len(stages) > 1:
                parts = self.layout.build_parts(outer_range, inner_range)
            else:
                parts, label = ((0, len(self.layout.message)),), ""
            self.segments.append(
                Segment(
                    step_indices=indices, parts=parts, label=label, previous_index=previous_index
                )
            )
            is_alone = not answered and len(indices) == 1
            for member in nodes:
                self._add_steps(member, (), default, answered, is_alone=is_alone)
            answered |= set(indices)

    def _split_stages(self, node: Node) -> list[Sequence[Node]]:
        """Split a chain before each branch that can be evaluated on the answers before it."""
        is_chain = isinstance(node, Group) and node.kind == "chain"
        if not (isinstance(node, Group) and is_chain and self.can_split and not self.constraint):
            return [[node]]
        leaves, children = self.structure.leaves(), node.children
        if any(target > n for n in self._get_indices(node) for target in leaves[n].depends_on):
            return [[node]]
        ranges = [self.layout.get_sentence_range(child) for child in children]
        split_indices = [
            index
            for index, child in enumerate(children)
            if isinstance(child, Group)
            and child.kind == "branch"
            and index
            and self._get_inputs(child)
            and not self._find_evaluation_obstacle(child, self._get_inputs(child))
            and ranges[index - 1][1] <= ranges[index][0]
        ]
        return [children[a:b] for a, b in pairwise([0, *split_indices, len(children)])]

    def _find_evaluation_obstacle(self, branch: Group, answered: set[int]) -> str | None:
        """Return why ``branch`` cannot be evaluated once the steps ``answered`` are done."""
        if self.mode in ("off", "paper"):
            return f"steering={self.mode!r}"
        if self.request.tools or self.request.messages[-1].role == "tool":
            return "the condition may depend on a tool result"
        if any(leaf.way_out for leaf in get_leaves(branch)):
            return "one arm is a fallback branch"
        if not (branch.decidable and any(branch.conditions)):
            return "the condition cannot be evaluated once for the whole reply"
        if self.layout.has_text_within(branch):
            return "the branch has context between its conditions and arms"
        if not self._get_inputs(branch) <= answered:
            return "the condition depends on an answer in the same sequence"
        return None

    def _add_steps(
        self,
        node: Node,
        arms: tuple[Arm, ...],
        default: tuple[Treatment, str],
        answered: set[int],
        *,
        is_alone: bool = False,
        label: str = "",
    ) -> None:
        """Add the steps and branches below ``node``. ``is_alone``: no other step has output."""
        if not isinstance(node, Group):
            step = PlanStep(
                text=node.text,
                range=(node.start + self.layout.offset, node.end + self.layout.offset),
                label=node.label.text if node.label else label,
                depends_on=node.depends_on,
                arms=arms,
                treatment=default[0],
                reason=default[1],
            )
            self.steps.append(step)
            return
        if node.kind != "branch":
            for child in node.children:
                self._add_steps(child, arms, default, answered, label=label)
            return
        obstacle = self._find_evaluation_obstacle(node, answered)
        if not obstacle and arms and not self.branches[arms[-1][0]].is_evaluated:
            obstacle = "the enclosing condition is not evaluated"
        if not obstacle and is_alone:
            obstacle = "the branch has no alternative"
        if not obstacle:
            default = "conditional", "its condition is evaluated first"
        elif default[0] != "isolated":
            default = "shared", obstacle
        conditions = (*node.conditions, node.exception) if node.exception else node.conditions
        branch = Branch(
            conditions=tuple(span.text if span else None for span in conditions),
            parent=arms[-1] if arms else None,
            ranges=self.layout.get_branch_ranges(node),
            arm_ranges=tuple(map(self.layout.get_step_range, node.children)),
            is_evaluated=not obstacle,
        )
        branch_index = len(self.branches)
        self.branches.append(branch)
        label = self.layout.remove_label([node], self.layout.get_extent(node))[0] or label
        for arm_index, child in enumerate(node.children):
            child_arms = (*arms, (branch_index, arm_index))
            self._add_steps(child, child_arms, default, answered, label=label)

    def _get_indices(self, node: Node) -> list[int]:
        return [self.leaf_indices[leaf.start] for leaf in get_leaves(node)]

    def _get_inputs(self, node: Node) -> set[int]:
        """Return the steps outside ``node`` whose answer or wording it needs."""
        links = {n for leaf in get_leaves(node) for n in (*leaf.depends_on, *leaf.refers_to)}
        return links - set(self._get_indices(node))


def _has_overlap(ranges: Sequence[Range]) -> bool:
    return any(before[1] > after[0] for before, after in pairwise(ranges))
