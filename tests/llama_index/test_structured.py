from typing import Literal

import pytest
from llama_index.core.prompts import PromptTemplate
from pydantic import BaseModel, field_validator

from ata_integrations.errors import GenerationError
from tests.llama_index.utils import TOOLS

PROMPT = PromptTemplate("Describe {thing}.")


class Light(BaseModel):
    colour: Literal["red", "green"]
    lit: bool


class AlwaysInvalid(Light):
    @field_validator("lit")
    @classmethod
    def _reject_value(cls, _):
        raise ValueError("no light will do")


async def test_structured_predict_variants_return_same_object(tool_llm):
    expected = tool_llm.structured_predict(Light, PROMPT, thing="it")
    streamed = list(tool_llm.stream_structured_predict(Light, PROMPT, thing="it"))
    async_streamed = [
        x async for x in await tool_llm.astream_structured_predict(Light, PROMPT, thing="it")
    ]
    assert isinstance(expected, Light)
    assert expected == streamed[-1] == async_streamed[-1]
    assert expected == await tool_llm.astructured_predict(Light, PROMPT, thing="it")
    assert expected == tool_llm.as_structured_llm(Light).complete("Describe it.").raw
    assert streamed[0].lit is None


def test_truncated_or_invalid_output_raises(tool_llm):
    with pytest.raises(GenerationError, match="max_tokens"):
        tool_llm.structured_predict(Light, PROMPT, {"max_tokens": 5}, thing="it")
    with pytest.raises(GenerationError, match="max_tokens"):
        tool_llm.chat_with_tools(TOOLS, "Go.", tool_required=True, max_tokens=5)
    with pytest.raises(GenerationError, match="no light will do"):
        list(tool_llm.stream_structured_predict(AlwaysInvalid, PROMPT, thing="it"))
