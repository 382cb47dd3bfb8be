"""The fields and checks that the bodies of both completion routes share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, FailFast, Field

from ata_integrations.compat.choices import MAX_CHOICE_COUNT, get_choice_seeds
from ata_integrations.model import LocalModel
from ata_integrations.protocol.limits import check_limit
from ata_integrations.protocol.request import Request, Sampling
from ata_integrations.protocol.stream import Stream
from ata_integrations.serving.base_reply import BaseReply

if TYPE_CHECKING:
    from ata_integrations.backends.local_engine import Engine

MAX_JSON_VALUE_COUNT = 50_000
"""Validation holds the GIL for a time proportional to this count, which stalls the engine."""

# These fields concern OpenAI's billing, logging and latency, and do not affect the output.
_IGNORED_FIELDS = {
    *("metadata", "safety_identifier", "service_tier", "store", "user", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class BaseRequest(Sampling, ABC):
    """A request body. An absent or null field defaults to the server's setting."""

    model_config = ConfigDict(extra="allow")

    NO_OP_VALUES: ClassVar[dict[str, Any]] = {}
    """Unsupported fields, each with the value that changes nothing and is accepted."""

    model: str | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICE_COUNT)
    stop: str | Annotated[list[str], FailFast()] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @classmethod
    def from_json(cls, body: bytes) -> Self:
        """Validate ``body``, after checking it against ``MAX_JSON_VALUE_COUNT``."""
        check_limit(_estimate_json_value_count(body), MAX_JSON_VALUE_COUNT, "JSON values")
        return cls.model_validate_json(body)

    @property
    def includes_usage(self) -> bool:
        """Whether a stream ends with a chunk of token counts."""
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def choice_count(self) -> int:
        """The number of choices in the response."""
        return self.n or 1

    def find_unsupported_field(self) -> str | None:
        """Return the name of the first field whose value the engine cannot honor."""
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED_FIELDS and value not in (None, self.NO_OP_VALUES.get(name)):
                return name
        return None

    @abstractmethod
    def submit_choices(self, llm: LocalModel, engine: "Engine") -> Iterator[Stream]:
        """Yield a stream for each choice, with the settings of ``llm`` as defaults."""

    @abstractmethod
    def create_reply(self, model_id: str, engine: "Engine") -> BaseReply:
        """Return the serializer of the response."""

    def _split_choices(self, request: Request, engine: "Engine") -> list[Request]:
        """Return ``n`` requests. OpenAI's API has no default ``top_k``, unlike transformers."""
        if request.top_k is None and engine.loaded_model.generation_config.top_k is None:
            request = request.model_copy(update={"top_k": 0})
        seeds = get_choice_seeds(self.n, request.seed)
        return [request.model_copy(update={"seed": seed}) for seed in seeds]


def _estimate_json_value_count(body: bytes) -> int:
    """Count the commas and opening brackets outside strings, without parsing ``body``."""
    without_escapes = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A key and a value have at most four quotes, so an unsplit remainder is already past the limit.
    fragments = without_escapes.split(b'"', 4 * (MAX_JSON_VALUE_COUNT + 1))
    syntax = b"".join(fragments[::2])
    return sum(map(syntax.count, b",[{"))
