import sys
from dataclasses import replace

import psutil
import pytest

from ata_integrations.benchmark.llama_cpp import LlamaCpp
from ata_integrations.benchmark.tasks import create_message
from ata_integrations.errors import ModelError
from tests.benchmark.examples import HELLO, SETUP

SERVER_PROGRAM = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

options = dict(zip(sys.argv[1::2], sys.argv[2::2]))

class Handler(BaseHTTPRequestHandler):
    def do_GET(self, reply={"status": "ok"}):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        with open(options["--model"], "ab") as log:
            log.write(b"cached " if json.loads(body)["cache_prompt"] else b"fresh ")
        self.do_GET({"tokens_predicted": 7, "stop_type": "limit", "timings": {"predicted_ms": 0}})

HTTPServer((options["--host"], int(options["--port"])), Handler).serve_forever()
"""


def create_fake_llama_cpp(directory, program):
    (executable := directory / "server").write_text(f"#!{sys.executable}\n{program}")
    executable.chmod(0o755)
    (gguf_path := directory / "model.gguf").touch()
    return LlamaCpp(gguf_path, str(executable))


def test_server_reuses_only_the_previous_turn_and_is_stopped(tmp_path):
    llama_cpp = create_fake_llama_cpp(tmp_path, SERVER_PROGRAM)
    children_before = psutil.Process().children()
    with llama_cpp.start_server(SETUP.load_tokenizer(), [HELLO]) as measure_task:
        measurement = measure_task("llama.cpp", HELLO)
        measure_task("llama.cpp", replace(HELLO, previous_turn=[create_message("Hi")]))
    assert (measurement.tokens, measurement.cut, measurement.peak > 0) == (7, True, True)
    assert llama_cpp.gguf_path.read_text() == "fresh fresh cached "
    assert psutil.Process().children() == children_before


def test_startup_failure_reports_the_server_log(tmp_path):
    llama_cpp = create_fake_llama_cpp(tmp_path, "raise SystemExit('bad magic')")
    with (
        pytest.raises(ModelError, match="bad magic"),
        llama_cpp.start_server(SETUP.load_tokenizer(), [HELLO]),
    ):
        pass
