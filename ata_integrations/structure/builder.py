"""Building the tree from tags. The thresholds were set on the tuning split.

An invented structure costs more than a missed one, and wrong isolation costs most.
"""

from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from ata_integrations.structure.alignment import add_else_arms, align_spans, extend_to_lines
from ata_integrations.structure.limits import MAX_DEPTH, MAX_SPANS, MAX_SUBTASKS, check_limit
from ata_integrations.structure.segmenter import Sentence, split_sentences
from ata_integrations.structure.tags import RELATIONS, Role, Tags
from ata_integrations.structure.tree import Group, Node, Span, Structure, SubTask
from ata_integrations.utils.graphs import select_acyclic_edges
from ata_integrations.utils.ranges import Range

MIN_STRUCTURE_PROBABILITY = 0.9
"""What a structure needs. Hiding text also needs one of the two confidences."""
MIN_CERTAIN_SPAN_PROBABILITY = 0.999
"""With two such spans, 0.5 is enough: data beside them lowers the probability of a structure."""
MIN_CONFIDENCE = 0.9
"""What an ``independent`` group needs."""
MIN_BRANCH_CONFIDENCE = 0.8
"""What a ``decidable`` branch needs. It is lower because the executor checks each decision."""
MAX_OPEN_PROBABILITY = 0.75
MAX_FALLBACK_PROBABILITY = 0.75
MAX_LINK_PROBABILITY = 0.1
"""Sub-tasks are independent only if every link between them is less probable than this."""
MAX_CONSTRAINT_PROBABILITY = 0.1
MIN_ARM_PROBABILITY = 0.02
"""What the best arm of a condition needs. It is low, since an agent acts on a missed condition."""

type Subtree = tuple[Node, list[int]]
"""A node, and the span indices of its leaves."""


def build_structure(text: str, tags: Tags, sentences: list[Sentence] | None = None) -> Structure:
    """Return the structure that ``tags`` describe. ``sentences`` are those of ``text``."""
    root = None
    certain_count = sum(span.probability >= MIN_CERTAIN_SPAN_PROBABILITY for span in tags.spans)
    min_probability = 0.5 if certain_count > 1 else MIN_STRUCTURE_PROBABILITY
    if tags.structure_probability >= min_probability and len(tags.spans) > 1:
        check_limit(len(tags.spans), MAX_SPANS, "sub-tasks and conditions")
        builder = _TreeBuilder(text, tags, sentences or split_sentences(text))
        root = builder.build_sequence(builder.leaves, 0) if builder.leaves else None
    return Structure(
        text=text,
        root=root if isinstance(root, Group) else Group.from_single_task(text),
        binding=_create_span(text, tags.constraint_range),
        is_constrained=tags.constraint_probability > MAX_CONSTRAINT_PROBABILITY,
        notes=tags.notes,
    )


class _TreeBuilder:
    """Indices refer to ``spans``. A selector is a condition or an else marker."""

    def __init__(self, text: str, tags: Tags, sentences: list[Sentence]) -> None:
        self.text, self.structure_probability = text, tags.structure_probability
        tags = add_else_arms(text, sentences, tags)
        self.spans = spans = align_spans(text, sentences, sorted(tags.spans))
        self.leaves = [index for index, span in enumerate(spans) if span.role is Role.SUBTASK]
        check_limit(len(self.leaves), MAX_SUBTASKS, "sub-tasks")
        owners = (
            np.searchsorted([s.start for s in spans], [s.start for s in tags.spans], "right") - 1
        )
        links = np.zeros((len(RELATIONS), len(spans), len(spans)))
        for (relation, source, target), probability in tags.links.items():
            cell = RELATIONS.index(relation), owners[source], owners[target]
            links[cell] = max(links[cell], probability) * (cell[1] != cell[2])
        needs, refers, self.arms, alternatives = links
        self.arms[:, self.leaves] = alternatives[:, self.leaves] = 0
        self.arms[needs.T > 0.5] = 0  # What a condition needs precedes it, and is not its arm.
        self._attach_conditions(alternatives)
        self.paths = _find_paths(self.arms)
        """The selectors under which each span applies, outermost first."""
        self.branch_keys = [
            (path or [index])[0] for index, path in enumerate(_find_paths(alternatives))
        ]
        """For each selector, the first condition of its branch."""
        leaf_needs = np.zeros_like(needs)
        for index in self.leaves:
            sources = [index, *self.paths[index], *(self.branch_keys[s] for s in self.paths[index])]
            leaf_needs[index, self.leaves] = needs[sources].max(0)[self.leaves]
        self.dependencies = select_acyclic_edges(leaf_needs)
        self.links = np.max([leaf_needs, leaf_needs.T, refers, refers.T], 0)
        if len(self.leaves) == len(spans) and self.links.max() < MAX_LINK_PROBABILITY:
            self.spans = extend_to_lines(sentences, spans)

    def build_sequence(self, leaves: list[int], depth: int) -> Node:
        """Build the node for consecutive ``leaves`` whose paths share ``depth`` selectors."""
        subtrees: list[Subtree] = []
        for key, group in groupby(
            leaves, lambda n: [self.branch_keys[s] for s in self.paths[n][depth:][:1]]
        ):
            run = list(group)
            selectors = [*key, *(self.paths[n][depth] for n in run if key)]
            if any(self.spans[selector].role is Role.CONDITION for selector in selectors):
                subtrees.append((self._build_branch(run, depth), run))
            else:
                subtrees += [(self._build_leaf(index), [index]) for index in run]
        # In prose, a condition or a missed arm is too likely to involve its neighbours.
        is_plain = not any(self.paths[index][depth:] for index in leaves)
        is_list = all(self.spans[members[0]].label for _, members in subtrees)
        is_confident = (is_plain or is_list) and self._get_confidence(leaves) >= MIN_CONFIDENCE
        offsets = [leaves.index(members[0]) for _, members in subtrees]
        links = [self.links[np.ix_(leaves[:n], leaves[n:])].max() for n in offsets[1:]]
        split_indices = [
            n for n, p in enumerate(links, 1) if is_confident and p < MAX_LINK_PROBABILITY
        ]
        runs = [subtrees[start:end] for start, end in pairwise([0, *split_indices, len(subtrees)])]
        return self._build_group([self._build_group(run) for run in runs], independent=True)[0]

    def _attach_conditions(self, alternatives: NDArray[np.float64]) -> None:
        """Give each condition that selects nothing its most probable arm, with a low confidence."""
        for index, span in enumerate(self.spans):
            is_linked = max(self.arms[:, index].max(), alternatives[:, index].max()) > 0.5
            is_open = span.open_probability > MAX_OPEN_PROBABILITY
            if span.role is Role.CONDITION and not (is_linked or is_open):
                arm = self.arms[:, index].argmax()
                if self.arms[arm, index] >= MIN_ARM_PROBABILITY:
                    self.arms[arm, index] = np.nextafter(0.5, 1)

    def _get_confidence(self, indices: list[int]) -> float:
        return min(self.structure_probability, *(self.spans[n].probability for n in indices))

    def _build_group(self, subtrees: list[Subtree], *, independent: bool = False) -> Subtree:
        if len(subtrees) == 1:
            return subtrees[0]
        leaves = [index for _, members in subtrees for index in members]
        is_chain = any(
            self.dependencies[n] & {*leaves} - {*own} for _, own in subtrees for n in own
        )
        group = Group(
            kind="chain" if is_chain else "parallel",
            children=tuple(node for node, _ in subtrees),
            independent=independent,
            confidence=self._get_confidence(leaves),
        )
        return group, leaves

    def _build_branch(self, leaves: list[int], depth: int) -> Group:
        check_limit(depth + 1, MAX_DEPTH, "levels of nesting")
        arms = [(key, list(arm)) for key, arm in groupby(leaves, lambda n: self.paths[n][depth])]
        selectors = [self.spans[selector] for selector, _ in arms]
        members = [*leaves, *(selector for selector, _ in arms)]
        exception = None
        else_ranges = [span[:2] for span in selectors if span.role is Role.ELSE]
        if len(selectors) == len(else_ranges) == 1:
            members.append(self.branch_keys[arms[0][0]])
            exception = self.spans[members[-1]]
        confidence = min(self._get_confidence(members), self.arms[leaves].max(1).min())
        is_open = any(span.open_probability > MAX_OPEN_PROBABILITY for span in selectors)
        has_fallback = any(
            self.spans[index].fallback_probability > MAX_FALLBACK_PROBABILITY for index in leaves
        )
        return Group(
            kind="branch",
            children=tuple(self.build_sequence(arm, depth + 1) for _, arm in arms),
            conditions=tuple(
                _create_span(self.text, None if s.role is Role.ELSE else s[:2]) for s in selectors
            ),
            exception=_create_span(self.text, exception and exception[:2]),
            else_marker=_create_span(self.text, else_ranges[0] if else_ranges else None),
            joiner=_create_span(self.text, self.spans[min(members)].joiner),
            decidable=bool(confidence >= MIN_BRANCH_CONFIDENCE)
            and not is_open
            and not has_fallback,
            confidence=confidence,
        )

    def _build_leaf(self, index: int) -> SubTask:
        span, earlier = self.spans[index], self.leaves[: self.leaves.index(index)]
        links = self.links[index, earlier]
        linked = np.flatnonzero(links >= MAX_LINK_PROBABILITY).tolist()
        return SubTask.from_range(
            self.text,
            *span[:2],
            label=_create_span(self.text, span.label),
            joiner=_create_span(self.text, span.joiner),
            depends_on=sorted(map(self.leaves.index, self.dependencies[index])),
            refers_to=[n for n in linked if index not in self.dependencies[earlier[n]]],
            way_out=bool(self.paths[index])
            and span.fallback_probability > MAX_FALLBACK_PROBABILITY,
            confidence=self._get_confidence([index]),
            link_probability=links.max(initial=0),
        )


def _find_paths(probabilities: NDArray[np.float64]) -> list[list[int]]:
    """Return each span's ancestors, root first, in the forest of its most probable links."""
    best_links = probabilities * (probabilities.argmax(1)[:, None] == np.arange(len(probabilities)))
    parents = select_acyclic_edges(best_links)

    def find_path(index: int) -> list[int]:
        return [node for parent in parents[index] for node in (*find_path(parent), parent)]

    return [find_path(index) for index in range(len(parents))]


def _create_span(text: str, character_range: Range | None) -> Span | None:
    return Span.from_range(text, *character_range) if character_range else None
