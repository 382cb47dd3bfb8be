"""Which tools do a step or a look-up: used to hide those of other arms, and find missed calls."""

import re
from collections.abc import Sequence
from textwrap import shorten

from ata_integrations.agents.probes import generate_line
from ata_integrations.agents.state import AgentState
from ata_integrations.execution.backend import Backend, Program, gather_programs
from ata_integrations.protocol.request import Tool

MAX_DESCRIPTION_LENGTH = 160

_SPORT_TOOLS = (
    "get_score: Get a team's last score.\nrent_bike: Rent a bike.\n"
    "send_text: Send a text message.\nTask: "
)
_PLANT_TOOLS = "water_plant: Water a plant.\nread_soil: Measure the soil of a plant.\nTask: "
TOOL_EXAMPLES = (
    "Say what the task asks for, and name the function that does it, or none.",
    f"{_SPORT_TOOLS}How did Ajax do?",
    "get a score: get_score",
    f"{_SPORT_TOOLS}Who painted the Mona Lisa?",
    "name a painter: none",
    f"{_SPORT_TOOLS}send her a text saying 'Nice bike'",
    "send a text: send_text",
    f"{_SPORT_TOOLS}Hire one for me.",
    "rent a bike: rent_bike",
    f"{_SPORT_TOOLS}do the same again",
    "repeat an earlier task: unknown",
    f"{_PLANT_TOOLS}Is the fern dry today?",
    "check the soil: read_soil",
    f"{_PLANT_TOOLS}give it a drink",
    "water a plant: water_plant",
    f"{_PLANT_TOOLS}tell me that it is fine",
    "tell the user: none",
)
CONFIRMATION_EXAMPLES = (
    "Name the function that does the task, or write none.",
    *(text.rpartition(": ")[2] if n % 2 else text for n, text in enumerate(TOOL_EXAMPLES[1:])),
)
"""Without the paraphrase, a small model makes other mistakes."""


def update_selections(backend: Backend, state: AgentState, tools: Sequence[Tool]) -> Program[None]:
    """Select the tools of each step and of a running look-up, once for each set of ``tools``."""
    names = [tool.name for tool in tools]
    if names == state.candidate_tool_names and state.step_tool_names:
        return
    state.candidate_tool_names = names
    state.step_tool_names = yield from gather_programs(
        _select_tools(backend, tools, step.text) for step in state.plan.steps
    )
    for stage in state.stages[-1:]:
        if (index := stage.branch_index) is not None:
            stage.lookup_tool_names = yield from select_lookup_tools(backend, state, tools, index)


def select_lookup_tools(
    backend: Backend, state: AgentState, tools: Sequence[Tool], branch_index: int
) -> Program[list[str]]:
    """Return the tools that check a branch's conditions: those of an arm only if no other can."""
    statements = filter(None, state.plan.branches[branch_index].conditions)
    question = " ".join(state.conditions[text].question for text in statements)
    blocked_names = state.get_blocked_tools()
    other_tools = [tool for tool in tools if tool.name not in blocked_names]
    names = (yield from _select_tools(backend, other_tools, question)) if other_tools else []
    if names == [] and blocked_names:
        names = yield from _select_tools(backend, tools, question)
    return names or []


def confirm_tools(
    backend: Backend, tools: Sequence[Tool], task: str, names: list[str]
) -> Program[bool]:
    """Whether a second, differently worded question also selects ``names`` for ``task``."""
    return (yield from _ask_for_tools(backend, CONFIRMATION_EXAMPLES, tools, task)) == names


def _select_tools(backend: Backend, tools: Sequence[Tool], task: str) -> Program[list[str] | None]:
    """Return the names of the ``tools`` that do ``task``, or ``None`` if that is unclear."""
    names = yield from _ask_for_tools(backend, TOOL_EXAMPLES, tools, task)
    return names if names != [] or (yield from confirm_tools(backend, tools, task, [])) else None


def _ask_for_tools(
    backend: Backend, examples: Sequence[str], tools: Sequence[Tool], task: str
) -> Program[list[str] | None]:
    lines = [f"{tool.name}: {shorten(tool.description, MAX_DESCRIPTION_LENGTH)}" for tool in tools]
    reply = yield from generate_line(backend, examples, "\n".join([*lines, f"Task: {task}"]))
    words = re.findall(r"[\w-]+(?:\.[\w-]+)*", reply.rpartition(":")[2])
    names = [tool.name for tool in tools if tool.name in words]
    return names if names or words == ["none"] else None
