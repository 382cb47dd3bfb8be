"""The unit of timed work, and the generators of its prompts."""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from ata_integrations.errors import RequestError
from ata_integrations.evaluation.cases import Case
from ata_integrations.evaluation.suites import build_suite, records
from ata_integrations.structure import Structure

type Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Task:
    """One timed call: a conversation, or several that are sent concurrently."""

    chats: list[Chat]
    max_tokens: int
    previous_turn: Chat | None = None
    """Answered first, untimed, by the contestants that have a prefix cache."""
    forced_answer: str | None = None
    """Makes the steering modes generate the same tokens."""
    is_sampled: bool = False
    schema: dict[str, Any] | None = None
    is_first_call: bool = False
    """Whether to run in a new process without a warm-up, and time the engine's construction too."""
    structure: Structure | None = None
    """Given to ATA in place of identification."""

    @property
    def sampling(self) -> dict[str, Any]:
        """The sampling parameters in OpenAI's terms. No contestant applies top-k."""
        return {"temperature": 0.7, "top_p": 0.9} if self.is_sampled else {"temperature": 0}


def create_message(content: str, role: str = "user") -> dict[str, str]:
    """Return one message of a chat."""
    return {"role": role, "content": content}


def encode_chats(tokenizer: Any, chats: list[Chat]) -> list[list[int]]:
    """Return the prompt token ids of each chat, with the chat template applied."""
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


@dataclass(frozen=True)
class PromptGenerator:
    """Deterministic prompts. A higher `repeat_count` only appends prompts."""

    repeat_count: int
    data_directory: Path | None
    tokenizer: Any
    includes_structure: bool = False
    """Whether a task made from a case has its true structure, so that none is identified."""

    def create_task(self, case: Case, **fields: Any) -> Task:
        """Return the task of answering `case`. `fields` go to the `Task`."""
        structure = case.structure if self.includes_structure else None
        return Task([[create_message(case.prompt)]], case.budget, structure=structure, **fields)

    def build_cases(self, suite: str, count_per_repeat: int = 1) -> list[Case]:
        """Return `count_per_repeat` cases for each repeat, from the test split of `suite`."""
        case_count = self.repeat_count * count_per_repeat
        cases = build_suite(suite, case_count, data=self.data_directory)
        if len(cases) < case_count:
            raise RequestError(
                f"The suite {suite} has {len(cases)} prompts, "
                f"but --repeats {self.repeat_count} needs {case_count}."
            )
        return cases

    def build_maths_cases(self, problem_count: int, count_per_repeat: int = 1) -> list[Case]:
        """Return prompts of `problem_count` word problems: SVAMP's, or generated without data."""
        suite = "svamp" if self.data_directory else "maths"
        return self.build_cases(f"{suite}:{problem_count}", count_per_repeat)

    def generate_notes(self, token_count: int, seed: str) -> str:
        """Return `token_count` tokens of short records, one per line; the last is truncated."""
        random, text = Random(f"{token_count} {seed}"), ""
        while True:
            # A record has about 30 tokens or more, so one iteration is usually enough.
            for _ in range(token_count // 25 + 1):
                text += f"{records.generate_record(random).text}\n"
            offsets = self.tokenizer.backend_tokenizer.encode(
                text, add_special_tokens=False
            ).offsets
            if len(offsets) >= token_count:
                return text[: offsets[token_count - 1][1]]
