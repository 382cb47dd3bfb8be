"""The base class of the LangChain and LlamaIndex model classes."""

from typing import Any, Self

from pydantic import ValidationInfo, field_serializer, field_validator, model_validator

from ata_integrations.compat.history import repair_history
from ata_integrations.compat.keywords import (
    is_loaded_object,
    translate_call_keywords,
    translate_constructor_keywords,
)
from ata_integrations.errors import RequestError
from ata_integrations.model import LocalModel, Messages
from ata_integrations.protocol.request import Request

_LOADED_OBJECT_KEY = "loaded_object"


class DropInModel(LocalModel):
    """A `LocalModel` that accepts the keywords and histories that other model classes do."""

    response_schema: dict[str, Any] | None = None
    """The JSON Schema of the reply, for calls that pass none."""

    @classmethod
    def from_model_id(cls, model_id: str, task: str | None = None, **keywords: Any) -> Self:
        """Create a model as `ChatHuggingFace.from_model_id` does."""
        return cls.model_validate({"model": model_id, "task": task} | keywords)

    @model_validator(mode="before")
    @classmethod
    def _translate_keywords(cls, keywords: Any) -> Any:
        if not isinstance(keywords, dict):
            return keywords
        try:
            fields = translate_constructor_keywords(keywords)
        except RequestError as error:
            raise ValueError(str(error)) from None
        if unknown_names := [name for name in fields if name not in cls.model_fields]:
            raise ValueError(
                f"{cls.__name__} does not support {', '.join(unknown_names)}. "
                f"Its fields include {', '.join(LocalModel.model_fields)}."
            )
        return fields

    @field_serializer("model", "tokenizer", when_used="json")
    def _serialize_source(self, source: Any) -> Any:
        """Write a placeholder for a loaded object, which may differ from the files it names."""
        return {_LOADED_OBJECT_KEY: source.name_or_path} if is_loaded_object(source) else source

    @field_validator("model", "tokenizer")
    @classmethod
    def _reject_placeholder(cls, source: Any, info: ValidationInfo) -> Any:
        if isinstance(source, dict) and _LOADED_OBJECT_KEY in source:
            raise ValueError(
                f"The serialized {info.field_name} was an object in memory, loaded from "
                f"{source[_LOADED_OBJECT_KEY]!r}; pass it as {info.field_name}=."
            )
        return source

    def build_request(self, messages: Messages, **settings: Any) -> Request:
        """Build a request from translated `settings` and a repaired history."""
        settings = translate_call_keywords(settings, self.temperature)
        settings = {"response_schema": self.response_schema} | settings
        request = super().build_request(messages, **settings)
        return request.model_copy(update={"messages": repair_history(request.messages)})
