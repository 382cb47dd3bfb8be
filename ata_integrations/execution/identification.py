"""The structure of a request's last user message, in the light of the whole conversation."""

from typing import Literal

from ata_integrations.errors import StructureError, StructureLimitError
from ata_integrations.protocol.request import Request
from ata_integrations.structure import Structure, identify
from ata_integrations.structure.identifier import validate_data_spans


def identify_request(request: Request) -> Structure:
    """Return ``request.structure``, or identify it. Exceeding a limit only adds a note."""
    message, structure = request.user_text, request.structure
    validate_data_spans(request.data_spans, [turn.content for turn in request.messages])
    if structure is not None:
        if structure.text not in message:
            raise StructureError(
                "The structure does not match the prompt: structure.text "
                f"({structure.text[:60]!r}) is not in the last user message."
            )
        return _add_history_constraint(request, structure)
    text = message if request.instruction is None else request.instruction
    if text not in message:
        note = "Not steered: `instruction` is not in the last user message."
        return Structure(text="", notes=(note,))
    return (
        Structure(text=text)
        if request.steering.mode == "off"
        else _identify_within_limits(request, text)
    )


def get_history(request: Request, text: str) -> list[tuple[str, str]]:
    """Return the turns before ``text``, without data spans. Its own message's rest is one too."""
    turns = [(turn.role, turn.content) for turn in request.messages[: request.user_index or 0]]
    before, _, after = request.user_text.rpartition(text) if text else ("", "", "")
    turns.append(("system", f"{before}\n{after}".strip()))
    for span in get_data_spans(request):
        turns = [(role, content.replace(span, "")) for role, content in turns]
    return [(role, content) for role, content in turns if content.strip()]


def get_data_spans(request: Request) -> list[str]:
    """Return the data spans of the call and of its messages."""
    return [*request.data_spans, *(span for turn in request.messages for span in turn.data_spans)]


def identify_text(
    request: Request, text: str, method: Literal["auto", "rules"] = "auto"
) -> Structure:
    """Identify ``text``, a substring of the last user message, with the rest of ``request``."""
    data_spans = [span for span in get_data_spans(request) if span in text]
    return identify(text, history=get_history(request, text), data_spans=data_spans, method=method)


def _identify_within_limits(request: Request, text: str) -> Structure:
    try:
        return identify_text(request, text)
    except StructureLimitError as error:
        return Structure(text=text, notes=(f"Not steered: {error}",))


def _add_history_constraint(request: Request, structure: Structure) -> Structure:
    """A given structure may have been built without the other turns, which can constrain it."""
    is_relevant = request.steering.mode == "auto" and not request.tools
    is_open = structure.kind != "none" and not (structure.is_constrained or structure.binding)
    if not (is_relevant and is_open and get_history(request, structure.text)):
        return structure
    is_constrained = _identify_within_limits(request, structure.text).is_constrained
    return structure.model_copy(update={"is_constrained": is_constrained})
