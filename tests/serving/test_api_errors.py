import logging
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ata_integrations.errors import GenerationError
from ata_integrations.protocol.outputs import TextDelta
from tests.serving.helpers import CHAT_BODY, CHAT_PATH, wait_until


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 9999, b'{"a": "\\ud800"}'])
def test_malformed_body_returns_400(http, body):
    response = http.post(CHAT_PATH, content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, None)


def test_long_prompt_returns_context_length_exceeded(http, tiny):
    messages = [{"role": "user", "content": "a b " * tiny.engine.context_window}]
    response = http.post(CHAT_PATH, json={"messages": messages})
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_generation_error_reaches_client_without_logging_prompt(
    client, tiny, submissions, stream, caplog
):
    caplog.set_level(logging.INFO)

    def send_request():
        return list(client.chat.completions.create(model=tiny.model_id, **CHAT_BODY, stream=stream))

    with ThreadPoolExecutor() as pool:
        future = pool.submit(send_request)
        wait_until(lambda: submissions)
        [(request, channel)] = submissions
        channel.send(TextDelta("Half"))
        channel.send(GenerationError(f"Failed on {request.messages[0].content}"))
        with pytest.raises(openai.APIError, match="Failed on my secret"):
            future.result(20)
    assert "GenerationError" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    "schema, code",
    [({"$ref": "#"}, None), ({"const": 1, "not": {"const": 1}}, "schema_violation")],
)
def test_unsatisfiable_schema_returns_400(http, schema, code):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    body = CHAT_BODY | {"response_format": response_format, "max_tokens": 8}
    response = http.post(CHAT_PATH, json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, code)
