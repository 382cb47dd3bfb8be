"""A scripted server with OpenAI's streaming chat API, on loopback."""

import json
import math
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROMPT_TOKEN_COUNT = 10


def create_langchain_model(url, **fields):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="served", base_url=url, api_key="none", max_retries=0, **fields)


def create_llama_index_model(url, **fields):
    from llama_index.llms.openai_like import OpenAILike

    fields = {"is_chat_model": True, "max_retries": 0} | fields
    return OpenAILike(model="served", api_base=url, api_key="none", **fields)


class ChatServer(ThreadingHTTPServer):
    """Streams ``reply(messages)``, one word per token.

    A reply is a text, an iterable of texts or OpenAI deltas, an HTTP status, or a dict of the
    probabilities of the first token.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = lambda messages: "Fine."
        self.requests = []
        self.rejected_keys = set()
        self.disconnected = threading.Event()

    def create_langchain_model(self, **fields):
        return create_langchain_model(self.url, **fields)

    def create_llama_index_model(self, **fields):
        return create_llama_index_model(self.url, **fields)


@contextmanager
def run_chat_server():
    with ChatServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        is_rejected = self.server.rejected_keys & body.keys()
        reply = 400 if is_rejected else self.server.reply(body["messages"])
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        try:
            if not isinstance(reply, int):
                self.send_reply(body, reply)
        except ConnectionError:
            self.server.disconnected.set()

    def send_reply(self, body, reply):
        logprobs = None
        if isinstance(reply, dict):
            top = [{"token": token, "logprob": math.log(p)} for token, p in reply.items()]
            reply = max(reply, key=reply.get)
            entry = {"token": reply, "logprob": 0, "top_logprobs": top}
            logprobs = {"content": [entry]} if body.get("logprobs") else None
        max_tokens = body.get("max_tokens") or body.get("max_completion_tokens")
        token_count, finish_reason = 0, "stop"
        for token in re.findall(r"\s*\S+", reply) if isinstance(reply, str) else reply:
            if token_count == max_tokens:
                finish_reason = "length"
                break
            token_count += 1
            delta = {"role": "assistant"} | (
                {"content": token} if isinstance(token, str) else token
            )
            self.send_chunk([{"index": 0, "delta": delta, "logprobs": logprobs}])
        self.send_chunk([{"index": 0, "delta": {}, "finish_reason": finish_reason}])
        if body.get("stream_options", {}).get("include_usage"):
            usage = {"prompt_tokens": PROMPT_TOKEN_COUNT, "completion_tokens": token_count}
            self.send_chunk([], usage=usage | {"total_tokens": sum(usage.values())})
        self.wfile.write(b"data: [DONE]\n\n")

    def send_chunk(self, choices, **fields):
        chunk = {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "served"}
        self.wfile.write(f"data: {json.dumps(chunk | fields | {'choices': choices})}\n\n".encode())

    def log_message(self, *_):
        pass
