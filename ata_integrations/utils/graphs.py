"""Directed graphs whose nodes are the indices of a list."""

from collections.abc import Collection, Iterator, Sequence
from graphlib import TopologicalSorter
from heapq import heapify, heappop, heappush

import numpy as np
from numpy.typing import NDArray


def sort_topologically(dependencies: Sequence[Collection[int]]) -> Iterator[int]:
    """Yield each index after its ``dependencies``, and otherwise in ascending order.

    Raises `graphlib.CycleError` if there is no such order.
    """
    sorter = TopologicalSorter(dict(enumerate(dependencies)))
    sorter.prepare()
    heapify(ready := list(sorter.get_ready()))
    while ready:
        yield (index := heappop(ready))
        sorter.done(index)
        for successor in sorter.get_ready():
            heappush(ready, successor)


def find_reachable(edges: Sequence[Collection[int]], start: int) -> set[int]:
    """Return ``start`` and every index that ``edges`` lead to from it."""
    reached, pending = {start}, [start]
    while pending:
        targets = set(edges[pending.pop()]) - reached
        reached |= targets
        pending += targets
    return reached


def select_acyclic_edges(probabilities: NDArray[np.float64]) -> list[set[int]]:
    """Return each source's targets: the edges above 0.5, less the weakest of each cycle."""
    edges: list[set[int]] = [set() for _ in probabilities]
    candidates = np.argwhere(probabilities > 0.5).tolist()
    for source, target in sorted(candidates, key=lambda edge: -probabilities[*edge]):
        if source not in find_reachable(edges, target):
            edges[source].add(target)
    return edges
