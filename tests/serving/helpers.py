"""Request bodies and client helpers that the server tests share."""

import json
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

CHAT_PATH = "/v1/chat/completions"
CHAT_BODY = {
    "messages": [{"role": "user", "content": "my secret"}],
    "max_tokens": 3,
    "temperature": 0,
}


def wait_until(predicate, timeout=20):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"predicate is still false after {timeout} s"
        time.sleep(0.02)


def get_metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def create_asgi_client(app, peer_address="127.0.0.1"):
    """Return a client that calls ``app`` in process, with ``peer_address`` as its address."""
    transport = httpx.ASGITransport(app, client=(peer_address, 1234))
    return httpx.AsyncClient(transport=transport, base_url="http://localhost:8000")


def parse_last_event(response):
    return json.loads(response.text.rpartition("data: ")[2])
