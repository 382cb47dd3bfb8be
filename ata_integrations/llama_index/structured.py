"""Parse schema-constrained replies into pydantic objects."""

from llama_index.core.base.llms.types import ChatResponse
from llama_index.core.program.utils import FlexibleModel, create_flexible_model
from pydantic import BaseModel, ValidationError

from ata_integrations.errors import GenerationError
from ata_integrations.llama_index.responses import parse_partial_json


def parse_response[Model: BaseModel](output_cls: type[Model], response: ChatResponse) -> Model:
    """Parse a complete reply.

    Raises `GenerationError`, because LlamaIndex turns a `ValueError` into "Empty Response".
    """
    try:
        return output_cls.model_validate_json(response.message.content or "")
    except ValidationError as error:
        raise GenerationError(f"The reply is not a valid {output_cls.__name__}: {error}") from error


class StreamingObjectParser:
    """Parses cumulative chunks into partial objects, and the last into an `output_cls`."""

    def __init__(self, output_cls: type[BaseModel]) -> None:
        self._output_cls, self._partial_cls = output_cls, create_flexible_model(output_cls)

    def parse_chunk(self, chunk: ChatResponse) -> BaseModel | FlexibleModel:
        """Return the object with the fields that `chunk` contains."""
        if "finish_reason" in chunk.additional_kwargs:
            return parse_response(self._output_cls, chunk)
        return self._partial_cls.model_validate(parse_partial_json(chunk.message.content or ""))
