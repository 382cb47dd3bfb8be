"""Adjusting a request by what the model would generate for it, before anything is streamed."""

from ata_integrations.agents.probes import is_repeat_intended
from ata_integrations.backends.engine_backend import EngineBackend
from ata_integrations.engine.sequence import Prediction, Sequence
from ata_integrations.execution.backend import Program
from ata_integrations.protocol.request import Request


def resolve_prefill(backend: EngineBackend, request: Request) -> Program[Request]:
    """Treat a final assistant message as finished if the model's next token would end it."""
    if not request.has_prefill or request.continue_final_message is not None:
        return request
    token_ids: list[int] = []

    def record_token(prediction: Prediction) -> list[int]:
        token_ids.append(prediction.token_id)
        return []

    yield [Sequence(list(backend.render_prompt(request).tokens), record_token)]
    is_finished = token_ids[0] in backend.model.eos_token_ids
    return request.model_copy(update={"continue_final_message": False}) if is_finished else request


def withdraw_repeated_tools(
    backend: EngineBackend, request: Request, notes: list[str]
) -> Program[Request]:
    """Withdraw a tool whose answered call the model would repeat unasked. A forced tool stays.

    Only models without a native tool syntax are checked. They tend to call again after a result.
    """
    while name := (yield from _find_repeated_tool(backend, request)):
        if (yield from is_repeat_intended(backend, request, name)):
            break
        other_tools = tuple(tool for tool in request.tools if tool.name != name)
        if request.tool_choice == "auto":
            request = request.model_copy(update={"tool_choice": "none"})
        elif request.tool_choice == "required" and 0 < len(other_tools) < len(request.tools):
            request = request.model_copy(update={"tools": other_tools})
        else:
            break
        notes.append(f"Prevented a duplicate call to the tool {name}.")
    return request


def _find_repeated_tool(backend: EngineBackend, request: Request) -> Program[str | None]:
    """Decode greedily while the reply follows an answered call, and return that call's tool."""
    if not (answered_calls := backend.get_format(request).answered_calls):
        return None
    model, prompt_ids = backend.model, backend.render_prompt(request).tokens
    tool_names = {"".join(call.split()): name for call, name in answered_calls.items()}
    max_count = max(len(call.encode()) for call in answered_calls)
    max_count = min(max_count, model.context_window - len(prompt_ids))
    token_ids: list[int] = []
    repeated_names: list[str] = []

    def follow_calls(prediction: Prediction) -> list[int]:
        token_ids.append(prediction.token_id)
        text = "".join(model.chat_template.decode(token_ids).split())
        repeated_names.extend(name for call, name in tool_names.items() if text.startswith(call))
        is_prefix = text and any(call.startswith(text.rstrip("\ufffd")) for call in tool_names)
        can_continue = is_prefix and len(token_ids) <= max_count and not repeated_names
        return token_ids[-1:] if can_continue else []

    yield [Sequence(list(prompt_ids), follow_calls, max_model_len=model.context_window)]
    return next(iter(repeated_names), None)
