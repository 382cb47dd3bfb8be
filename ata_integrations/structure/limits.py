"""The largest prompts that are identified."""

from ata_integrations.errors import StructureLimitError

MAX_CHARACTERS = 2_000_000
MAX_SUBTASKS = 64
MAX_SPANS = 3 * MAX_SUBTASKS
"""Checked before the links are computed. A list item may hold several spans."""
MAX_DEPTH = 4


def check_limit(count: int, limit: int, unit: str) -> None:
    """Raise `StructureLimitError` if the prompt has more than ``limit`` of ``unit``."""
    if count > limit:
        raise StructureLimitError(
            f"The prompt has {count:,} {unit}; the limit for identification is {limit:,}."
        )
