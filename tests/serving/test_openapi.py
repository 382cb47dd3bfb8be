from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode

from ata_integrations import LocalModel
from ata_integrations.serving.app import create_app
from tests.serving.helpers import CHAT_BODY, CHAT_PATH

TEXT_PATH = "/v1/completions"
HEADERS = {"Authorization": "Bearer key"}
MAX_OUTPUT_TOKENS = 4
EXAMPLE_COUNT = 100


@pytest.fixture(scope="module")
def spec(tiny):
    llm = LocalModel(model=tiny.model, dtype="float32", device="cpu", max_tokens=MAX_OUTPUT_TOKENS)
    return schemathesis.openapi.from_asgi("/openapi.json", create_app(llm, "key"), headers=HEADERS)


def fuzz_operation(operation, mode, example_count, transform_body=lambda body: body):
    """Send generated requests, fail on a 5xx response, and count the status codes."""
    status_counts = Counter()

    @seed(0)
    @settings(
        max_examples=example_count,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def send_request(case):
        if isinstance(case.body, dict):
            case.body = limit_output_tokens(transform_body(case.body))
        response = case.call(headers=HEADERS)
        assert response.status_code < 500, (case.body, response.text)
        assert '"type": "server_error"' not in response.text, case.body  # A stream's last event.
        status_counts[response.status_code] += 1

    send_request()
    return status_counts


def limit_output_tokens(body):
    return body | {
        name: min(body[name], MAX_OUTPUT_TOKENS)
        for name in ("max_tokens", "max_completion_tokens")
        if isinstance(body.get(name), int | float)
    }


def test_spec_describes_routes_and_chat_request_fields(spec):
    expected_paths = {
        CHAT_PATH,
        TEXT_PATH,
        "/v1/models",
        "/v1/models/{name}",
        "/metrics",
        "/health",
    }
    assert set(spec.raw_schema["paths"]) == expected_paths
    fields = spec.raw_schema["components"]["schemas"]["ChatRequest"]["properties"]
    assert {"messages", "tools", "response_format", "steering", "structure"} <= set(fields)


@pytest.mark.parametrize("mode", GenerationMode)
def test_generated_chat_requests_cause_no_server_error(spec, mode):
    assert fuzz_operation(spec[CHAT_PATH]["POST"], mode, EXAMPLE_COUNT)[400] > 0


def test_generated_settings_cause_no_server_error_in_engine(spec):
    """Most generated bodies fail validation, so this test replaces the fields that cause it."""
    fields = spec.raw_schema["components"]["schemas"]["ChatRequest"]["properties"]
    retained_fields = set(fields) - {
        "model",
        "structure",
        "tool_choice",
        "function_call",
        "logit_bias",
        "n",
    }

    def repair_body(body):
        repaired = {name: value for name, value in body.items() if name in retained_fields}
        return repaired | {"messages": body["messages"] + CHAT_BODY["messages"]}

    operation = spec[CHAT_PATH]["POST"]
    status_counts = fuzz_operation(operation, GenerationMode.POSITIVE, EXAMPLE_COUNT, repair_body)
    assert status_counts[200] >= EXAMPLE_COUNT // 10  # About a quarter is typical.


def test_generated_text_requests_cause_no_server_error(spec):
    fields = set(spec.raw_schema["components"]["schemas"]["TextRequest"]["properties"])

    def repair_body(body):
        return {name: body[name] for name in body.keys() & fields - {"model", "n", "best_of"}}

    operation = spec[TEXT_PATH]["POST"]
    assert fuzz_operation(operation, GenerationMode.POSITIVE, 30, repair_body)[200] > 0


def test_generated_get_requests_cause_no_server_error(spec):
    for path in set(spec.raw_schema["paths"]) - {CHAT_PATH, TEXT_PATH}:
        assert set(fuzz_operation(spec[path]["GET"], GenerationMode.POSITIVE, 20)) <= {200, 404}
