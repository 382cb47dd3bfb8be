import asyncio
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ata_integrations.langchain import ChatATA
from ata_integrations.serving.app import create_app
from tests.serving.helpers import (
    CHAT_BODY,
    CHAT_PATH,
    create_asgi_client,
    get_metric,
    parse_last_event,
    wait_until,
)


def test_full_queue_returns_429_and_recovers(http, tiny, submissions, monkeypatch):
    monkeypatch.setattr(tiny.engine, "capacity", 1)
    with http.stream("POST", CHAT_PATH, json=CHAT_BODY | {"stream": True}):
        rejected = http.post(CHAT_PATH, json=CHAT_BODY)
        assert http.get("/health").status_code == 200
    assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
    wait_until(lambda: get_metric(http, "ata_pending_requests") == 0)
    with http.stream("POST", CHAT_PATH, json=CHAT_BODY | {"stream": True}) as response:
        assert response.status_code == 200
    assert len(submissions) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_generation(http, submissions, stream):
    previous_count = get_metric(http, "ata_requests_total", status="499")
    with pytest.raises(httpx.ReadTimeout):
        http.post(CHAT_PATH, json=CHAT_BODY | {"stream": stream}, timeout=0.3)
    wait_until(lambda: submissions and submissions[0][1].cancelled)
    wait_until(lambda: get_metric(http, "ata_requests_total", status="499") > previous_count)


@pytest.mark.parametrize("stream", [False, True])
async def test_model_timeout_cancels_generation(tiny, submissions, stream):
    llm = ChatATA(model=tiny.model, dtype="float32", device="cpu", timeout=0.1)
    async with create_asgi_client(create_app(llm)) as http, asyncio.timeout(10):
        response = await http.post(CHAT_PATH, json=CHAT_BODY | {"stream": stream})
    assert response.status_code == (200 if stream else 504)
    assert parse_last_event(response)["error"]["code"] == "timeout"
    assert submissions[0][1].cancelled


@pytest.mark.parametrize("stream", [False, True])
def test_shutdown_ends_unfinished_request_with_error(
    start_server, running_servers, tiny, submissions, stream
):
    url = start_server(tiny) + CHAT_PATH
    server, _ = running_servers[-1]
    with ThreadPoolExecutor() as pool:
        future = pool.submit(httpx.post, url, json=CHAT_BODY | {"stream": stream}, timeout=20)
        wait_until(lambda: submissions)
        server.should_exit = True
        response = future.result()
    assert response.status_code == (200 if stream else 503)
    assert parse_last_event(response)["error"]["code"] == "server_shutdown"
    assert submissions[0][1].cancelled
