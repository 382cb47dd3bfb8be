"""`AgentExecutor` in a `create_agent` loop."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Annotated, Any, NotRequired

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain.agents.middleware import AgentState as GraphState
from langchain.agents.middleware.types import ExtendedModelResponse, PrivateStateAttr
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage
from langchain_core.messages.ai import add_usage
from langchain_core.tools import BaseTool
from langgraph.types import Command

from ata_integrations.agents.executor import AgentExecutor, Turn
from ata_integrations.agents.planner import create_state
from ata_integrations.agents.state import AgentState
from ata_integrations.errors import RequestError, StructureLimitError
from ata_integrations.execution.backend import Program
from ata_integrations.execution.driver import (
    arun_program,
    await_function,
    call_function,
    run_program,
)
from ata_integrations.langchain.backend import adapt_model, unwrap_model
from ata_integrations.langchain.chat import ChatATA
from ata_integrations.langchain.identifier import StructureIdentifier
from ata_integrations.langchain.messages import (
    convert_message,
    find_last_user_index,
    get_last_user_text,
)
from ata_integrations.protocol.request import Message, Tool
from ata_integrations.structure import Structure

type _Result = ModelResponse | ExtendedModelResponse
type _CallModel = Callable[[ModelRequest], Program[ModelResponse]]


class _PlanState(GraphState[Any]):
    """The values are plain JSON, which any checkpointer can store."""

    ata_request_id: NotRequired[Annotated[str | None, PrivateStateAttr]]
    """The id of the user message that was identified."""
    ata_structure: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]
    ata_state: NotRequired[Annotated[dict[str, Any] | None, PrivateStateAttr]]


class ATAMiddleware(AgentMiddleware[_PlanState, Any]):
    """Makes an agent with any chat model follow the plan of the user's request.

    The model sees only the sub-tasks that are ready, and an arm of a branch only after its
    condition has been decided. Put it after any middleware that swaps the model or edits messages.
    """

    state_schema = _PlanState

    def __init__(self, identifier: StructureIdentifier | None = None) -> None:
        self.identifier = identifier or StructureIdentifier()

    def wrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], ModelResponse]
    ) -> _Result:
        """Run the plan until the model calls a tool, or the final reply is complete."""
        return run_program(
            self._run_plan(request, lambda view: call_function(partial(handler, view)))
        )

    async def awrap_model_call(
        self, request: ModelRequest, handler: Callable[[ModelRequest], Awaitable[ModelResponse]]
    ) -> _Result:
        """Run `wrap_model_call` without blocking the event loop."""
        program = self._run_plan(request, lambda view: await_function(partial(handler, view)))
        return await arun_program(program)

    def _run_plan(self, request: ModelRequest, call_model: _CallModel) -> Program[_Result]:
        update = (yield from self._create_plan(request)) if _has_new_request(request.state) else {}
        values: dict[str, Any] = {**request.state, **update}
        index = find_last_user_index(request.messages)
        text = "" if index is None else _convert_text(request.messages[index]).content
        structure_json = values.get("ata_structure")
        if index is None or not structure_json or structure_json["text"] not in text:
            response = yield from call_model(request)
        elif request.tools and values["ata_state"]:
            state = AgentState.model_validate(values["ata_state"])
            response = yield from _run_executor(state, request, index, call_model)
            update["ata_state"] = state.model_dump(mode="json")
        else:
            if isinstance(unwrap_model(request.model)[0], ChatATA):
                settings = {"structure": Structure.model_validate(structure_json)}
                request = request.override(model_settings=settings | request.model_settings)
            response = yield from call_model(request)
        return ExtendedModelResponse(response, Command(update=update)) if update else response

    def _create_plan(self, request: ModelRequest) -> Program[dict[str, Any]]:
        """Return the state update for a new user message."""
        messages, state = request.state["messages"], None
        conversation = [*filter(None, [request.system_message]), *messages]
        structure = yield from call_function(partial(self._identify_structure, conversation))
        if structure and request.tools:
            state = yield from create_state(adapt_model(request.model), structure)
        return {
            "ata_request_id": messages[find_last_user_index(messages) or 0].id,
            "ata_structure": structure and structure.model_dump(mode="json"),
            "ata_state": state and state.model_dump(mode="json"),
        }

    def _identify_structure(self, messages: Sequence[BaseMessage]) -> Structure | None:
        try:
            get_last_user_text(messages)
        except RequestError:  # Media: other providers may accept it, and `ChatATA` rejects it.
            return None
        try:
            return self.identifier.invoke(messages)
        except StructureLimitError:  # The model answers unsteered and reports the reason.
            return None


def _has_new_request(graph_state: Any) -> bool:
    """Whether the last user message has no plan, or no reply (it may have been removed).

    A summary of tool results is no request.
    """
    messages = graph_state["messages"]
    if (index := find_last_user_index(messages)) is None:
        return False
    is_summary = messages[index].additional_kwargs.get("lc_source") == "summarization"
    has_plan = messages[index].id == graph_state.get("ata_request_id")
    return not is_summary and (not has_plan or index == len(messages) - 1)


def _run_executor(
    state: AgentState, request: ModelRequest, index: int, call_model: _CallModel
) -> Program[ModelResponse]:
    """Return the last turn's response, with the usage of all turns and the report."""
    *history, user_message = request.messages[: index + 1]
    stored, responses = request.messages[index + 1 :], list[ModelResponse]()

    def take_turn(turn: Turn) -> Program[str | None]:
        text = turn.replace_request(convert_message(user_message).content)
        first = (
            user_message
            if text == user_message.text
            else user_message.model_copy(update={"content": text})
        )
        later = (
            stored[item] if isinstance(item, int) else _create_message(item)
            for item in turn.messages
        )
        hidden_names = turn.hidden_tool_names
        tools = [tool for tool in request.tools if _describe_tool(tool).name not in hidden_names]
        view = request.override(messages=[*history, first, *later], tools=tools)
        if not tools or any(name in str(request.tool_choice) for name in hidden_names):
            view = view.override(tool_choice=None)
        if not turn.is_closing:
            view = view.override(response_format=None)
        responses.append((yield from call_model(view)))
        reply = _get_reply(responses[-1])
        if reply.tool_calls:
            return None
        return "" if reply.invalid_tool_calls else reply.text  # `create_agent` runs no such call.

    final_text = yield from AgentExecutor(
        state,
        adapt_model(request.model),
        list(map(_describe_tool, request.tools)),
        list(map(_convert_text, stored)),
        take_turn,
        lambda: request.runtime.stream_writer({"ata_steps": state.get_progress()}),
        has_response_format=request.response_format is not None,
    ).run()
    reply = _get_reply(responses[-1])
    usages = filter(None, (_get_reply(response).usage_metadata for response in responses))
    fields: dict[str, Any] = {
        "usage_metadata": reduce(add_usage, usages, None),
        "response_metadata": reply.response_metadata | {"ata": state.build_report()},
    }
    if final_text not in (None, reply.text):
        fields["content"] = final_text
    result = [m.model_copy(update=fields) if m is reply else m for m in responses[-1].result]
    return replace(responses[-1], result=result)


def _get_reply(response: ModelResponse) -> AIMessage:
    return next(message for message in response.result if isinstance(message, AIMessage))


def _create_message(message: Message) -> AnyMessage:
    return (HumanMessage if message.role == "user" else AIMessage)(message.content)


def _convert_text(message: BaseMessage) -> Message:
    """Convert ``message`` for a probe, which reads no media."""
    try:
        return convert_message(message)
    except RequestError:
        return convert_message(message.model_copy(update={"content": message.text}))


def _describe_tool(tool: BaseTool | dict[str, Any]) -> Tool:
    if isinstance(tool, BaseTool):
        return Tool(name=tool.name, description=tool.description)
    fields = tool.get("function", tool)  # A provider's built-in tool may have only a type.
    return Tool(
        name=fields.get("name") or str(fields.get("type", fields)),
        description=fields.get("description", ""),
    )
