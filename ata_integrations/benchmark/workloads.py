"""The workloads: their tasks, their contestants and the measure that compares them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from ata_integrations.benchmark.tasks import Chat, PromptGenerator, Task, create_message
from ata_integrations.evaluation.cases import Case

type Measure = Literal["total time", "decoding rate", "throughput", "first token", "peak memory"]
type TaskBuilder = Callable[[PromptGenerator], list[Task]]

ANSWER_TOKEN_COUNT = 96
"""The token limit of most workloads, and the length of a random model's answer."""
STORY_SCHEMA = {
    "type": "object",
    "properties": {"story": {"type": "string", "maxLength": 420}},
    "required": ["story"],
    "additionalProperties": False,
}
"""`maxLength` ends the answer before the token limit, at which a JSON result is an error."""


@dataclass(frozen=True)
class Workload:
    """One row of the table. Its first contestant is the baseline of the others."""

    title: str
    measure: Measure
    contestants: tuple[str, ...]
    build_tasks: TaskBuilder


def _build_startup_tasks(prompts: PromptGenerator) -> list[Task]:
    return [Task([], 0)] * prompts.repeat_count


def _build_maths_tasks(problem_count: int, prompts: PromptGenerator) -> list[Task]:
    return [prompts.create_task(case) for case in prompts.build_maths_cases(problem_count)]


def _build_plain_tasks(prompts: PromptGenerator) -> list[Task]:
    """Free writing, in which few tokens can be drafted from the prompt."""
    passages = (case.context for case in prompts.build_cases("questions:2"))
    return [Task([[create_message(f"Write a story that begins here: {p}")]], 64) for p in passages]


def _build_steering_tasks(prompts: PromptGenerator) -> list[Task]:
    def format_answer(case: Case) -> str:
        return "\n".join(f"{leaf + 1}. " * case.labelled + text for leaf, text in case.ideal)

    return [
        prompts.create_task(case, forced_answer=format_answer(case))
        for case in prompts.build_cases("maths:4")
    ]


def _build_mixed_tasks(prompts: PromptGenerator) -> list[Task]:
    suites = [prompts.build_maths_cases(2, 4)]
    suites += [prompts.build_cases(suite, 4) for suite in ("questions", "chain", "branch")]
    chats = [[create_message(case.prompt)] for cases in zip(*suites, strict=True) for case in cases]
    return [Task(chats[start : start + 16], 160) for start in range(0, len(chats), 16)]


def _build_agent_tasks(prompts: PromptGenerator) -> list[Task]:
    tasks = []
    for repeat in range(prompts.repeat_count):
        previous_turn = [
            create_message(prompts.generate_notes(2000, f"agent {repeat}"), "system"),
            create_message("Who is named first?"),
        ]
        next_turn = [
            create_message("I will look that up.", "assistant"),
            create_message(prompts.generate_notes(60, f"agent {repeat}") + "\nAnd?"),
        ]
        tasks.append(Task([previous_turn + next_turn], 4, previous_turn))
    return tasks


def _create_story_builder(
    request_count: int, note_token_count: int, max_tokens: int = ANSWER_TOKEN_COUNT, **fields: Any
) -> TaskBuilder:
    """Return a builder of tasks whose prompts have no structure. `fields` go to each `Task`.

    The arguments seed the notes, so no two workloads share a prefix in a server's cache.
    """
    seed = repr((request_count, max_tokens, *fields))

    def build_chat(prompts: PromptGenerator, repeat: int, index: int) -> Chat:
        notes = prompts.generate_notes(note_token_count, f"{seed} {repeat} {index}")
        return [create_message(f"{notes}\n\nWrite a long story about these people.")]

    def build_tasks(prompts: PromptGenerator) -> list[Task]:
        return [
            Task(
                [build_chat(prompts, repeat, i) for i in range(request_count)], max_tokens, **fields
            )
            for repeat in range(prompts.repeat_count)
        ]

    return build_tasks


_SINGLE = ("ChatATA", "ATA", "ChatHuggingFace", "HuggingFaceLLM", "generate", "llama.cpp", "url")
# Each new cache length costs a compilation, so only short single requests are compiled.
_SHORT_SINGLE = (*_SINGLE, "generate-compiled")
_BATCH = ("ChatATA", "ATA", "ChatHuggingFace", "generate", "llama.cpp", "url", "generate_batch")
# CUDA graphs remove launch overhead, which long prompts do not notice.
_SHORT_BATCH = (*_BATCH, "generate_batch-graphs")

WORKLOADS = {
    "start": Workload(
        "Starting up", "total time", ("identifier", "construction"), _build_startup_tasks
    ),
    "first": Workload(
        "First call",
        "first token",
        ("ChatATA", "generate"),
        _create_story_builder(1, 100, is_first_call=True),
    ),
    "prefill": Workload("2,000 tokens", "first token", _SINGLE, _create_story_builder(1, 2000, 8)),
    "four": Workload(
        "4 problems", "total time", (*_SHORT_SINGLE, "cli"), partial(_build_maths_tasks, 4)
    ),
    "eight": Workload(
        "8 problems", "total time", (*_SHORT_SINGLE, "cli"), partial(_build_maths_tasks, 8)
    ),
    "plain": Workload("No structure", "decoding rate", _SHORT_SINGLE, _build_plain_tasks),
    "schema": Workload(
        "JSON schema",
        "decoding rate",
        _SHORT_SINGLE,
        _create_story_builder(1, 100, 256, schema=STORY_SCHEMA),
    ),
    "steering": Workload(
        "Steering", "decoding rate", ("sequential", "paper", "off"), _build_steering_tasks
    ),
    "context-100": Workload(
        "Context of 100", "decoding rate", _SHORT_SINGLE, _create_story_builder(1, 100)
    ),
    **{
        f"context-{thousands}k": Workload(
            f"Context of {thousands},000",
            "decoding rate",
            _SINGLE,
            _create_story_builder(1, thousands * 1000),
        )
        for thousands in (2, 16, 60)
    },
    "mixed": Workload("16 requests", "throughput", _SHORT_BATCH, _build_mixed_tasks),
    "serving": Workload(
        "16 streaming clients", "throughput", ("ChatATA", "serve"), _create_story_builder(16, 50)
    ),
    "sampled": Workload(
        "32 sampled requests",
        "throughput",
        _SHORT_BATCH,
        _create_story_builder(32, 50, is_sampled=True),
    ),
    "many": Workload("128 requests", "throughput", _SHORT_BATCH, _create_story_builder(128, 50)),
    "many-long": Workload(
        "32 requests of 2,000 tokens", "throughput", _BATCH, _create_story_builder(32, 2000)
    ),
    "agent": Workload("Later agent turn", "first token", _SINGLE, _build_agent_tasks),
    "long": Workload("8,000 tokens", "peak memory", _SINGLE, _create_story_builder(1, 8000, 8)),
}
"""In execution order. `prefill` is early so that no larger workload raises its process peak."""
CONTESTANTS = tuple(
    dict.fromkeys(name for workload in WORKLOADS.values() for name in workload.contestants)
)
