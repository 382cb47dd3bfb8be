"""Structure identification as a runnable."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, Self

from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable, RunnableConfig, RunnableSerializable
from pydantic import ConfigDict, model_validator

from ata_integrations import structure as structures
from ata_integrations.errors import RequestError
from ata_integrations.execution.identification import identify_text
from ata_integrations.langchain.messages import (
    convert_input_to_messages,
    convert_message,
    find_last_user_index,
    get_last_user_text,
)
from ata_integrations.model import LocalModel
from ata_integrations.protocol.request import Message, Request
from ata_integrations.structure import Structure

# LangGraph excludes calls with this tag from the message stream.
NO_STREAM_CONFIG: RunnableConfig = {"tags": ["nostream"]}

IdentifierInput = LanguageModelInput | BaseMessage | Mapping[str, Any]
"""What a chat model accepts, one message, or a graph state with the key `messages`."""


class StructureIdentifier(RunnableSerializable[IdentifierInput, Structure]):
    """Identifies the sub-tasks of a prompt, or of the last user message of a conversation."""

    model_config = ConfigDict(extra="forbid")

    llm: Any = None
    """A `LocalModel`, LangChain model or LlamaIndex LLM, used only with `method="prompt"`."""
    method: Literal["auto", "rules", "prompt"] = "auto"
    """`"auto"`: the trained tagger. `"rules"`: layout only. `"prompt"` needs a capable `llm`."""

    @model_validator(mode="after")
    def _validate_llm(self) -> Self:
        is_model = isinstance(self.llm, LocalModel | Runnable) or hasattr(self.llm, "complete")
        if not is_model and (self.llm is not None or self.method == "prompt"):
            raise RequestError(f"llm must be a LangChain or LlamaIndex model, got {self.llm!r}.")
        return self

    def invoke(
        self, input: IdentifierInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Structure:
        """Return the structure of `input`."""
        return self._call_with_config(self._identify_structure, input, config, **kwargs)

    def _identify_structure(self, model_input: Any) -> Structure:
        if isinstance(model_input, Mapping) and "messages" in model_input:
            model_input = model_input["messages"]
        is_message = isinstance(model_input, BaseMessage)
        messages = convert_input_to_messages([model_input] if is_message else model_input)
        text = get_last_user_text(messages)
        if self.method != "prompt":
            index = find_last_user_index(messages) or 0
            turns = tuple(_convert_turns(messages[: index + 1]))
            return identify_text(Request.model_construct(messages=turns), text, self.method)
        return structures.identify_by_prompt(text, lambda prompt: self._call_llm(prompt, text))

    def _call_llm(self, prompt: str, text: str) -> str:
        if isinstance(self.llm, LocalModel):
            schema = structures.build_identification_schema(text)
            max_tokens = self.llm.engine.context_window  # Overrides the model's own token limits.
            settings = {"steering": "off", "temperature": 0, "max_tokens": max_tokens, "stop": ()}
            return self.llm.submit(prompt, response_schema=schema, **settings).result().text
        if isinstance(self.llm, Runnable):
            # Empty callbacks keep this call out of the caller's token streams.
            reply = self.llm.invoke(prompt, NO_STREAM_CONFIG | {"callbacks": []})
            return reply.text if isinstance(reply, BaseMessage) else reply
        return self.llm.complete(prompt).text


def _convert_turns(messages: Iterable[BaseMessage]) -> Iterator[Message]:
    """Yield the turns that are text. One with media may be meant for another provider's model."""
    for message in messages:
        with suppress(RequestError):
            yield convert_message(message)
