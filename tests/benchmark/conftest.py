import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class MockHandler(BaseHTTPRequestHandler):
    """Streams a role chunk at once, and seven tokens' text after 50 ms."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        if self.server.should_fail(body):
            self.send_error(500, "out of memory")
            return
        self.send_response(200)
        self.end_headers()
        self.send_chunk({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep(0.05)
        self.send_chunk({"choices": [{"delta": {"content": "Hi"}, "finish_reason": "length"}]})
        self.send_chunk(self.server.last_chunk)
        self.wfile.write(b"data: [DONE]\n\n")

    def send_chunk(self, chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server():
    """An OpenAI-compatible server on loopback that records its requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests, server.should_fail = [], lambda body: False
        server.last_chunk = {"choices": [], "usage": {"completion_tokens": 7}}
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()
