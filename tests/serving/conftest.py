import socket
import threading

import httpx
import openai
import pytest
import uvicorn

from ata_integrations.protocol.stream import Channel, Stream
from ata_integrations.serving.app import create_app
from tests.serving.helpers import wait_until


@pytest.fixture(scope="module", autouse=True)
def _unset_api_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ATA_API_KEY", raising=False)
        yield


@pytest.fixture(scope="module")
def running_servers():
    """The (uvicorn server, thread) pairs that ``start_server`` has started."""
    servers = []
    yield servers
    for server, thread in servers:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def start_server(running_servers):
    """A function that serves a model on a free loopback port and returns the URL."""

    def start_server_thread(llm):
        listener = socket.create_server(("127.0.0.1", 0))
        config = uvicorn.Config(create_app(llm), log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        running_servers.append((server, thread))
        wait_until(lambda: server.started)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    return start_server_thread


@pytest.fixture(scope="module")
def server_url(start_server, tiny):
    return start_server(tiny)


@pytest.fixture(scope="module")
def client(server_url):
    with openai.OpenAI(base_url=f"{server_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(server_url):
    with httpx.Client(base_url=server_url, timeout=30) as http:
        yield http


@pytest.fixture
def submissions(tiny, monkeypatch):
    """The (request, channel) of each ``submit`` call. Only the test sends events."""
    calls = []

    def record_submission(request, **_):
        calls.append((request, Channel()))
        return Stream(calls[-1][1])

    monkeypatch.setattr(tiny.engine, "submit", record_submission)
    yield calls
    for _, channel in calls:
        channel.cancel()
