"""LangChain's standard suites, which skip media, other providers' formats and HTTP cassettes."""

import pytest
from langchain_tests.integration_tests import ChatModelIntegrationTests
from langchain_tests.unit_tests import ChatModelUnitTests

from ata_integrations.langchain import ChatATA

PARAMS = {"model": "HuggingFaceTB/SmolLM2-360M-Instruct", "temperature": 0, "max_tokens": 150}
LARGE_MODEL_PARAMS = {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
LARGE_MODEL_TESTS = (
    "test_agent_loop",
    "test_structured_output_optional_param",
    "test_structured_output_pydantic_2_v1",
)
"""The 360M model calls tools only when forced, and exceeds `max_tokens` in these tests."""


class TestUnit(ChatModelUnitTests):
    chat_model_class = ChatATA
    chat_model_params = property(lambda self: {})


@pytest.mark.slow
class TestIntegration(ChatModelIntegrationTests):
    chat_model_class = ChatATA
    chat_model_params = property(lambda self: self.params)
    supports_json_mode = True
    model_override_value = "HuggingFaceTB/SmolLM2-135M-Instruct"

    @pytest.fixture(autouse=True)
    def select_model(self, request, loaded_engines):
        self.params = PARAMS | (
            LARGE_MODEL_PARAMS if request.node.originalname in LARGE_MODEL_TESTS else {}
        )


@pytest.fixture(scope="module")
def loaded_engines(small):
    """Hold references to the engines, so that tests do not reload the weights."""
    return small.engine, ChatATA(**PARAMS).engine
