"""The envelope and the usage that the responses of both completion routes share."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from ata_integrations.protocol.outputs import Answer, Event

type JsonObject = dict[str, Any]


class BaseReply(ABC):
    """Builds the JSON bodies of one response. Each prompt has ``choices_per_prompt`` choices."""

    ID_PREFIX: ClassVar[str]
    COMPLETION_TYPE: ClassVar[str]
    CHUNK_TYPE: ClassVar[str]

    def __init__(self, model_id: str, choices_per_prompt: int) -> None:
        self._choices_per_prompt = choices_per_prompt
        reply_id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._header = {"id": reply_id, "created": int(time.time()), "model": model_id}

    def build_completion(self, answers: Sequence[Answer]) -> JsonObject:
        """Return the body of a non-streaming response."""
        choices = [self._build_choice(index, answer) for index, answer in enumerate(answers)]
        body = {"object": self.COMPLETION_TYPE, "choices": choices}
        return self._header | body | {"usage": self._build_usage(answers)}

    def build_usage_chunk(self, answers: Sequence[Answer]) -> JsonObject:
        """Return the chunk that follows all choices."""
        return self._wrap_choices([]) | {"usage": self._build_usage(answers)}

    @abstractmethod
    def build_first_chunk(self, index: int) -> JsonObject:
        """Return the chunk that starts choice ``index``."""

    @abstractmethod
    def build_chunks(self, index: int, event: Event) -> Iterator[JsonObject]:
        """Yield the chunks that represent ``event`` of choice ``index``."""

    @abstractmethod
    def _build_choice(self, index: int, answer: Answer) -> JsonObject: ...

    def _wrap_choices(self, choices: list[JsonObject]) -> JsonObject:
        return self._header | {"object": self.CHUNK_TYPE, "choices": choices}

    def _build_usage(self, answers: Sequence[Answer]) -> JsonObject:
        input_count = sum(answer.input_tokens for answer in answers[:: self._choices_per_prompt])
        output_count = sum(answer.output_tokens for answer in answers)
        return {
            "prompt_tokens": input_count,
            "completion_tokens": output_count,
            "total_tokens": input_count + output_count,
        }
