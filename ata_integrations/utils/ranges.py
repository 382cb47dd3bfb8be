"""Half-open character ranges."""

from collections.abc import Iterable

type Range = tuple[int, int]


def strip_range(text: str, start: int, end: int) -> Range:
    """Return the range without its leading and trailing whitespace."""
    stripped = text[start:end].lstrip()
    start = end - len(stripped)
    return start, start + len(stripped.rstrip())


def merge_ranges(ranges: Iterable[Range]) -> list[Range]:
    """Return the union of ``ranges`` as sorted, disjoint ranges."""
    merged: list[Range] = []
    for start, end in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        elif start < end:
            merged.append((start, end))
    return merged


def invert_ranges(ranges: Iterable[Range], length: int) -> list[Range]:
    """Return the non-empty ranges within ``[0, length)`` that ``ranges`` do not cover."""
    edges = [0, *(edge for merged in merge_ranges(ranges) for edge in merged), length]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
