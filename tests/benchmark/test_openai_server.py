from dataclasses import replace

import pytest

from ata_integrations.benchmark.openai_server import OpenAIServer
from ata_integrations.errors import GenerationError, RequestError
from tests.benchmark.examples import BATCH, HELLO


def test_first_token_is_the_first_chunk_with_text(mock_server):
    measurement = OpenAIServer(mock_server.url, "m").measure_task(HELLO)
    assert (measurement.tokens, measurement.cut) == (7, True)
    assert 0.05 <= measurement.first <= measurement.seconds


def test_requests_carry_the_model_key_sampling_and_schema(mock_server):
    task = replace(BATCH, is_sampled=True, schema={"type": "object"})
    assert OpenAIServer(f"{mock_server.url}/", "m", "secret").measure_task(task).tokens == 14
    path, authorization, body = mock_server.requests[0]
    assert (path, authorization) == ("/v1/chat/completions", "Bearer secret")
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("m", 0.7, 5)
    assert body["response_format"]["json_schema"]["schema"] == task.schema


@pytest.mark.parametrize(
    ("last_chunk", "message"), [({}, "no usage"), ({"error": {"message": "aborted"}}, "aborted")]
)
def test_incomplete_stream_is_an_error(mock_server, last_chunk, message):
    mock_server.last_chunk = last_chunk
    with pytest.raises(GenerationError, match=message):
        OpenAIServer(mock_server.url, "m").measure_task(HELLO)


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:8000", "http://127.0.0.1:x/v1", "http://u:p@127.0.0.1/v1", "http://127.0.0.1?k=1"],
)
def test_malformed_url_is_rejected(url):
    with pytest.raises(RequestError, match="--url must be"):
        OpenAIServer(url, "m")
