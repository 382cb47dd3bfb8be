"""The body of an OpenAI text-completions request, whose prompts get no chat template."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import FailFast, Field

from ata_integrations.model import LocalModel
from ata_integrations.protocol.limits import MAX_TOP_LOGPROB_COUNT
from ata_integrations.protocol.request import Sampling
from ata_integrations.protocol.stream import Stream
from ata_integrations.serving.base_request import BaseRequest
from ata_integrations.serving.text_reply import TextReply

if TYPE_CHECKING:
    from ata_integrations.backends.local_engine import Engine

DEFAULT_MAX_TOKENS = 16
"""OpenAI's default for this route."""

type _NonEmptyList[Item] = Annotated[list[Item], FailFast(), Field(min_length=1)]
type _TokenIds = _NonEmptyList[Annotated[int, Field(ge=0, strict=True)]]


class TextRequest(BaseRequest):
    """A request body. An absent or null field defaults to the server's setting."""

    NO_OP_VALUES: ClassVar[dict[str, Any]] = {"suffix": ""}

    prompt: str | _NonEmptyList[str] | _TokenIds | _NonEmptyList[_TokenIds]
    echo: bool | None = None
    best_of: int | None = None
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROB_COUNT)  # type: ignore[assignment]

    @property
    def prompts(self) -> list[Any]:
        """Each prompt, as text or as token ids."""
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)

    @property
    def choice_count(self) -> int:
        """The number of choices in the response."""
        return len(self.prompts) * super().choice_count

    def find_unsupported_field(self) -> str | None:
        """Choices are not ranked, and the engine has no log-probabilities of a prompt."""
        if self.best_of not in (None, 1, self.n):
            return "best_of"
        if self.echo and self.logprobs is not None:
            return "echo with logprobs"
        return super().find_unsupported_field()

    def submit_choices(self, llm: LocalModel, engine: "Engine") -> Iterator[Stream]:
        """Yield a stream for each choice, with the settings of ``llm`` as defaults."""
        keywords = self.model_dump(include={*Sampling.model_fields, "stop"}, exclude_none=True)
        keywords.setdefault("max_tokens", llm.max_tokens or DEFAULT_MAX_TOKENS)
        if self.logprobs is not None:
            keywords |= {"logprobs": True, "top_logprobs": self.logprobs}
        requests = self._split_choices(llm.build_request([], **keywords), engine)
        for prompt in self.prompts:
            for request in requests:
                yield engine.submit_text(prompt, request, wait=False)

    def create_reply(self, model_id: str, engine: "Engine") -> TextReply:
        """Return the serializer of the response."""
        decode = engine.loaded_model.chat_template.decode
        texts = [prompt if isinstance(prompt, str) else decode(prompt) for prompt in self.prompts]
        return TextReply(model_id, self.n or 1, texts, echo=bool(self.echo))
