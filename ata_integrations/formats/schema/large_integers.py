"""Recognition and regular expressions for integers that a float64 cannot represent exactly."""

import math
from collections.abc import Iterator
from typing import Any

from ata_integrations.formats.schema.graph import Node

MAX_DIGIT_COUNT = 40
"""JSON does not limit the length of a number, and a small model may never end one."""
BOUND_SIGNS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
"""1 for a lower bound, -1 for an upper bound."""


def is_large_number(value: Any) -> bool:
    """Whether `value` is a number that llguidance, which uses float64, might round."""
    return isinstance(value, int | float) and abs(value) >= 2**53


def has_large_number(value: Any) -> bool:
    """Whether the JSON `value` is or contains a large number."""
    if isinstance(value, dict | list):
        return any(map(has_large_number, value.values() if isinstance(value, dict) else value))
    return is_large_number(value)


def build_integer_regex(node: Node) -> str:
    """Build a regular expression for exactly the integers within the bounds of `node`."""
    low = _get_bound(node, "minimum", "exclusiveMinimum")
    high = _get_bound(node, "maximum", "exclusiveMaximum")
    largest = 10**MAX_DIGIT_COUNT - 1
    low, high = max(low, -largest), min(high, largest)
    if low > high:
        raise ValueError(
            f"no integer of up to {MAX_DIGIT_COUNT} digits is between its minimum and maximum"
        )
    negative = (f"-{regex}" for regex in _split_range(int(max(-high, 1)), int(-low)))
    return "|".join((*negative, *_split_range(int(max(low, 0)), int(high))))


def _get_bound(node: Node, inclusive: str, exclusive: str) -> float:
    """Return the last allowed integer on one side, or infinity."""
    sign = BOUND_SIGNS[inclusive]
    bounds: list[float] = [math.ceil(node[inclusive] * sign)] if inclusive in node else []
    limit = node.get(exclusive)
    if isinstance(limit, bool):  # Draft 4 uses a flag that modifies the inclusive bound.
        limit = node.get(inclusive) if limit else None
    if limit is not None:
        bounds.append(math.floor(limit * sign) + 1)
    return max(bounds, default=-math.inf) * sign


def _split_range(low: int, high: int) -> Iterator[str]:
    """Cover the non-negative range with regexes of a prefix, a digit range and free digits."""
    while low <= high:
        free_count, step = 0, 1
        while low and low % (step * 10) == 0 and low + step * 10 - 1 <= high:
            free_count, step = free_count + 1, step * 10
        prefix, digit = divmod(low // step, 10)
        digit_count = min(10 - digit, (high - low + 1) // step)
        yield f"{prefix or ''}[{digit}-{digit + digit_count - 1}][0-9]{{{free_count}}}"
        low += digit_count * step
