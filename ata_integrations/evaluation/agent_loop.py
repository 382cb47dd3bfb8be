"""The `create_agent` loop that answers the cases of the `tools` family."""

import json
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.tools import StructuredTool

from ata_integrations import langchain
from ata_integrations.errors import CutOffError, RequestError, SchemaViolationError
from ata_integrations.evaluation.client import EvaluationClient
from ata_integrations.evaluation.suites.tool_calls import compute_metrics
from ata_integrations.protocol.request import Tool, ToolCall
from ata_integrations.steering.settings import Steering

MAX_TURN_COUNT = 6


def run_agent(client: EvaluationClient, steering: Steering | None) -> str:
    """Return the agent's turns as JSON. Without `steering`, it has no `ATAMiddleware`.

    An invalid or truncated call, or `MAX_TURN_COUNT` turns, end the loop; earlier calls count.
    """
    try:
        from langchain.agents import create_agent
    except ImportError as error:
        raise RequestError(
            "The agent suites require `pip install 'ata-integrations[agents]'`."
        ) from error
    case = client.case
    results = case.reference.get("results", {})
    agent = create_agent(
        client.create_model(langchain.ChatATA, steering),
        [_create_constant_tool(tool, results) for tool in case.tools],
        middleware=[langchain.ATAMiddleware()] if steering else [],
    )
    messages: list[BaseMessage] = []
    inputs: Any = {"messages": case.prompt}
    with client.measure_time():
        try:
            for state in agent.stream(inputs, stream_mode="values"):
                messages = state["messages"]
                turn_count = sum(isinstance(message, AIMessage) for message in messages)
                if turn_count >= MAX_TURN_COUNT and isinstance(messages[-1], ToolMessage):
                    client.is_truncated = True
                    break
        except CutOffError, SchemaViolationError:
            client.is_truncated, client.output_tokens = True, case.budget
    return _record_turns(client, messages)


def _create_constant_tool(tool: Tool, results: dict[str, str]) -> StructuredTool:
    return StructuredTool(
        name=tool.name,
        description=tool.description,
        args_schema=tool.parameters,
        func=lambda **_: results.get(tool.name, f"{tool.name} succeeded."),
    )


def _record_turns(client: EvaluationClient, messages: list[BaseMessage]) -> str:
    """Store the usage, report and metrics of `messages` in `client`, and return them as JSON."""
    call_ids = {
        message.tool_call_id
        for message in messages
        if isinstance(message, ToolMessage) and message.status == "success"
    }
    turns, transcript = [], []
    for message in messages:
        if not isinstance(message, AIMessage):
            continue
        calls = [
            ToolCall(id="", name=call["name"], arguments=call["args"])
            for call in message.tool_calls
            if call["id"] in call_ids
        ]
        turns.append(calls)
        transcript.append({"text": message.text, "calls": [{c.name: c.arguments} for c in calls]})
        if usage := message.usage_metadata:
            client.input_tokens += usage["input_tokens"]
            client.output_tokens += usage["output_tokens"]
        client.is_truncated |= message.response_metadata.get("finish_reason") == "length"
        client.report = message.response_metadata.get("ata", {})
    client.metrics = compute_metrics(client.case, turns)
    return json.dumps(transcript, ensure_ascii=False)
