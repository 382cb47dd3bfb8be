import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from ata_integrations import ATAError, LocalModel
from ata_integrations.serving.server import run_server
from tests.serving.helpers import CHAT_BODY, parse_last_event

MISSING_MODEL = LocalModel(model="./no-such-directory")


@contextmanager
def run_serve_command(model_directory, shutdown_timeout):
    """Yield the ``ata serve`` process and its base URL, then check its log."""
    code = (
        "from ata_integrations.cli import main; from ata_integrations.serving import server; "
        f"server.SHUTDOWN_TIMEOUT_SECONDS = {shutdown_timeout}; main()"
    )
    process = subprocess.Popen(
        [sys.executable, "-c", code, "serve", "--model", str(model_directory), "--port", "0"],
        env=os.environ | {"ATA_API_KEY": "key"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield (
            process,
            next(line for line in process.stdout if line.startswith("Serving")).split()[-1],
        )
        log = process.communicate(timeout=30)[0]
    finally:
        process.kill()
    assert "Finished server process" in log
    assert "Traceback" not in log
    assert "secret" not in log


def stream_during_sigterm(process, base_url, string_length):
    schema = {"type": "string", "minLength": string_length, "maxLength": string_length}
    body = CHAT_BODY | {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "max_tokens": 3900,
        "stream": True,
    }
    options = {"json": body, "headers": {"Authorization": "Bearer key"}, "timeout": 60}
    with httpx.stream("POST", f"{base_url}/chat/completions", **options) as response:
        process.send_signal(signal.SIGTERM)
        response.read()
    return response


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_non_loopback_host_requires_api_key(host):
    with pytest.raises(ATAError, match="ATA_API_KEY"):
        run_server(MISSING_MODEL, host, 0, "", 1)


def test_port_conflict_is_reported_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(ATAError, match="in use"):
        run_server(MISSING_MODEL, "127.0.0.1", other.getsockname()[1], None, 1)


@pytest.mark.slow
def test_sigterm_lets_running_request_finish(tiny_model_directory):
    with run_serve_command(tiny_model_directory, shutdown_timeout=25) as (process, base_url):
        assert base_url.startswith("http://127.0.0.1:")
        assert httpx.get(f"{base_url}/models", timeout=30).status_code == 401
        assert stream_during_sigterm(process, base_url, 300).text.endswith("data: [DONE]\n\n")


@pytest.mark.slow
def test_sigterm_sends_error_event_after_shutdown_timeout(tiny_model_directory):
    with run_serve_command(tiny_model_directory, shutdown_timeout=0) as (process, base_url):
        response = stream_during_sigterm(process, base_url, 3000)
    assert parse_last_event(response)["error"]["code"] == "server_shutdown"
