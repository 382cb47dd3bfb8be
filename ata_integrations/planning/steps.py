"""Converting what a user's planner returns to a `Structure`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ata_integrations.errors import StructureError
from ata_integrations.structure import Structure

TEXT_FIELDS = ("text", "step", "task", "question", "instruction", "description")
DEPENDENCY_FIELDS = ("depends_on", "dependencies")


def convert_plan(plan: Any, context: str = "") -> Structure | None:
    """Return the structure of ``plan`` after ``context``, or ``None`` if it has no step.

    ``plan`` is a `Structure`, a list of steps, or an object or a dict with that list as ``steps``.
    Blank steps are omitted. A step that states no dependencies depends on the previous one.
    """
    if isinstance(plan, Structure):
        return plan if plan.text.strip() else None
    steps = next(iter(_get_fields(plan, ("steps",))), plan)
    if not isinstance(steps, list | tuple | None):
        raise StructureError(
            f"planner must return a Structure or a list of steps, got {plan!r:.200}."
        )
    steps = steps or ()
    texts = list(map(_get_text, steps))
    kept = [index for index, text in enumerate(texts) if text.strip()]
    if not kept:
        return None
    dependencies = _get_dependencies(steps)
    depends_on = [
        range(new_index)[-1:]
        if (targets := dependencies[index]) is None
        else [kept.index(target) for target in targets if target in kept]
        for new_index, index in enumerate(kept)
    ]
    return Structure.from_steps(
        [texts[index] for index in kept], context=context, depends_on=list(map(list, depends_on))
    )


def _get_fields(source: Any, names: Sequence[str]) -> list[Any]:
    """Return the values of those of ``names`` that are keys or attributes of ``source``."""
    if isinstance(source, Mapping):
        return [source[name] for name in names if name in source]
    return [getattr(source, name) for name in names if hasattr(source, name)]


def _get_text(step: Any) -> str:
    for value in (step, *_get_fields(step, TEXT_FIELDS)):
        if isinstance(value, str):
            return value
    raise StructureError(
        f"A planner's step must be a string or have one of the fields {', '.join(TEXT_FIELDS)}; "
        f"got {step!r:.200}."
    )


def _get_dependencies(steps: Sequence[Any]) -> list[list[int] | None]:
    """Return the indices that each step depends on. It names them by ``id``, or else by index."""
    references: list[list[str] | None] = []
    for step in steps:
        match _get_fields(step, DEPENDENCY_FIELDS):
            case []:
                references.append(None)
            case [None, *_]:
                references.append([])
            case [[*targets], *_]:
                references.append(list(map(str, targets)))
            case [target, *_]:
                references.append([str(target)])
    # Models often count from 1, which shows as a step that depends on itself.
    start = int(any(str(index) in (targets or ()) for index, targets in enumerate(references)))
    ids = [str(value) for step in steps for value in _get_fields(step, ("id",))]
    if len(ids) != len(steps) or len(set(ids)) != len(ids):
        ids = [str(start + index) for index in range(len(steps))]
    if unknown := {target for targets in references for target in targets or ()} - set(ids):
        raise StructureError(
            f"A planner's step depends on {', '.join(sorted(unknown))}, but the steps are "
            f"{', '.join(ids)}."
        )
    return [None if targets is None else list(map(ids.index, targets)) for targets in references]
