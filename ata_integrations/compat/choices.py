"""OpenAI's `n`. Each choice is a request of its own; the prefix cache shares their prompt."""

from typing import Any

from ata_integrations.errors import RequestError

MAX_CHOICE_COUNT = 128
_SEED_STRIDE = 0x9E3779B97F4A7C15
"""Large and odd, so that the choices of nearby seeds do not repeat each other."""


def get_choice_seeds(choice_count: Any, seed: Any) -> list[Any]:
    """Return a seed for each choice, starting with `seed`, which is validated with its request."""
    choice_count = 1 if choice_count is None else choice_count
    if not (isinstance(choice_count, int) and 1 <= choice_count <= MAX_CHOICE_COUNT):
        raise RequestError(
            f"n must be an integer from 1 to {MAX_CHOICE_COUNT}, got {choice_count!r:.200}."
        )
    if not isinstance(seed, int):
        return [seed] * choice_count
    return [seed, *((seed + index * _SEED_STRIDE) % 2**63 for index in range(1, choice_count))]
