"""The questions that decide an agent's progress. Their constant examples form a cached prefix."""

from collections.abc import Sequence

from ata_integrations.agents import tool_log
from ata_integrations.execution.backend import Backend, Program, gather_programs
from ata_integrations.execution.conditions import classify_binary
from ata_integrations.execution.conversation import create_probe
from ata_integrations.execution.generation import Generation
from ata_integrations.protocol.request import Message, Request

MAX_GENERATED_TOKENS = 60
MAX_CONFIDENT_NO = 0.2
"""A "Yes" that is at most this probable counts as a confident "No"."""
MIN_REPEAT_PROBABILITY = 0.95
"""High, because a small model gives up to 0.8 for an action that must not run twice."""
MAX_CALLS_PER_TOOL = 10

SERVED_EXAMPLES = (
    "Say whether the log shows that the task was carried out. Answer Yes or No.",
    'Log:\nplay_song({"title": "Help"}) returned: playing\nTask: dim the lights',
    "No",
    'Log:\nget_score({"team": "Ajax"}) returned: 2-1\nTask: How did Ajax do?',
    "Yes",
    'Log:\nget_score({"team": "Ajax"}) returned: 2-1\nTask: get the score of Porto',
    "No",
    'Log:\nrent_bike({"days": 2}) returned: ok\nTask: rent a bike for two days',
    "Yes",
)
REPEAT_EXAMPLES = (
    "Say whether the task asks for the same call once more. Answer Yes or No.",
    "Task: Ping the router twice.\nping({}) returned: 8 ms",
    "Yes",
    "Task: Rent a bike.\nrent_bike({}) returned: reserved",
    "No",
    "Task: Wait until the video is ready.\nget_video({}) returned: encoding",
    "Yes",
    "Task: Is the video ready? Who made it?\nget_video({}) returned: encoding",
    "No",
    "Task: Ping the router twice.\nping({}) returned: 8 ms\nping({}) returned: 9 ms",
    "No",
)


def find_served(
    backend: Backend, batches: Sequence[Sequence[tool_log.ToolResult]], tasks: Sequence[str]
) -> Program[list[bool]]:
    """Return whether the successful calls in ``batches`` served each of ``tasks``.

    Each call is presumed to serve one task, the most probable first, so a doubt repeats no action.
    """
    if not (log := tool_log.format_log(batches)):
        return [False] * len(tasks)
    probabilities = yield from gather_programs(
        ask_yes_no(backend, SERVED_EXAMPLES, f"Log:\n{log}\nTask: {task}") for task in tasks
    )
    call_count = sum(len(batch) - tool_log.count_errors(batch) for batch in batches)
    presumed = sorted(range(len(tasks)), key=lambda index: -probabilities[index])[:call_count]
    return [
        probability > (MAX_CONFIDENT_NO if index in presumed else 0.5)
        for index, probability in enumerate(probabilities)
    ]


def is_repeat_intended(backend: Backend, request: Request, tool_name: str) -> Program[bool]:
    """Whether repeating a call of ``tool_name`` is a retry, or what the user asked for."""
    batches = tool_log.collect_results(request.messages[request.user_index or 0 :])
    batches = [[result] for batch in batches for result in batch if result.name == tool_name]
    if failure_count := tool_log.count_failed_turns(batches):
        return failure_count <= tool_log.MAX_RETRY_COUNT
    if len(batches) >= MAX_CALLS_PER_TOOL:
        return False
    question = f"Task: {request.user_text}\n{tool_log.format_log(batches)}"
    return (yield from ask_yes_no(backend, REPEAT_EXAMPLES, question)) >= MIN_REPEAT_PROBABILITY


def ask_yes_no(backend: Backend, examples: Sequence[str], question: str) -> Program[float]:
    """Return the probability of "Yes", or 0.5 if the reply is neither "Yes" nor "No"."""
    return classify_binary(backend, _build_probe(examples, question), ("Yes", "No"))


def generate_line(backend: Backend, examples: Sequence[str], question: str) -> Program[str]:
    """Return the reply as one line without a final period, or ``""`` if it was truncated."""
    generation = Generation(_build_probe(examples, question), is_probe=True)
    yield from backend.generate_text(generation)
    text = generation.text if generation.finish_reason == "stop" else ""
    return " ".join(text.split()).rstrip(".")


def _build_probe(examples: Sequence[str], question: str) -> Request:
    """``examples`` holds an instruction, and then questions that alternate with their answers."""
    instruction, *texts = *examples, question
    turns = [
        Message(role="assistant" if index % 2 else "user", content=text)
        for index, text in enumerate(texts)
    ]
    request = Request(messages=(Message(role="system", content=instruction), *turns))
    return create_probe(request, MAX_GENERATED_TOKENS)
