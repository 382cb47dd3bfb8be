import json
import socket
from contextlib import ExitStack

import httpx
import pytest

from ata_integrations.serving import uploads
from ata_integrations.serving.uploads import MAX_BODY_BYTES, MAX_BUFFERED_BYTES
from tests.serving.helpers import CHAT_BODY, CHAT_PATH, get_metric, wait_until


def start_upload(server_url, content_length, sent_bytes):
    """Send the headers and ``sent_bytes`` of a body, and return the open socket."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server_url).port), timeout=10)
    headers = f"Host: localhost\r\nContent-Length: {content_length}"
    connection.sendall(f"POST {CHAT_PATH} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    connection.sendall(b" " * sent_bytes)
    return connection


def read_status_code(connection):
    with connection.makefile("rb") as response:
        return int(response.readline().split()[1])


@pytest.mark.parametrize("chunked", [False, True])
def test_body_size_limit_is_enforced(http, chunked):
    for size, status in [(MAX_BODY_BYTES, 200), (MAX_BODY_BYTES + 1, 413)]:
        body = json.dumps(CHAT_BODY).encode().ljust(size)
        assert http.post(CHAT_PATH, content=iter([body]) if chunked else body).status_code == status


def test_oversized_content_length_is_rejected_before_upload(server_url):
    with start_upload(server_url, MAX_BODY_BYTES + 1, 0) as connection:
        assert read_status_code(connection) == 413


def test_stalled_upload_times_out(server_url, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 0.1)
    with start_upload(server_url, 100, 99) as connection:
        assert read_status_code(connection) == 408


def test_stalled_uploads_are_evicted_in_favor_of_active_ones(server_url, http):
    retained_count = MAX_BUFFERED_BYTES // MAX_BODY_BYTES
    with ExitStack() as stack:
        connections = [
            stack.enter_context(start_upload(server_url, MAX_BODY_BYTES, MAX_BODY_BYTES - 1))
            for _ in range(2 * retained_count)
        ]
        assert read_status_code(connections[0]) == 429
        assert 0 < get_metric(http, "ata_upload_bytes") <= MAX_BUFFERED_BYTES
        body = json.dumps(CHAT_BODY).encode().ljust(MAX_BODY_BYTES)
        assert http.post(CHAT_PATH, content=body).status_code == 200
    wait_until(lambda: get_metric(http, "ata_upload_bytes") == 0)
