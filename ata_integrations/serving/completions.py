"""The endpoint of both completion routes: admission, generation, streaming and cancellation."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from ata_integrations.errors import BusyError, GenerationError
from ata_integrations.model import LocalModel
from ata_integrations.protocol.outputs import Answer, Event
from ata_integrations.protocol.stream import Stream
from ata_integrations.serving.access import check_access
from ata_integrations.serving.api_errors import APIError
from ata_integrations.serving.base_reply import BaseReply, JsonObject
from ata_integrations.serving.base_request import BaseRequest
from ata_integrations.serving.chat_request import ChatRequest
from ata_integrations.serving.metrics import Metrics
from ata_integrations.serving.text_request import TextRequest
from ata_integrations.serving.uploads import UploadBuffers

CHAT_COMPLETIONS_PATH = "/v1/chat/completions"
TEXT_COMPLETIONS_PATH = "/v1/completions"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# Cancellation is not re-raised: the task ends right after it has sent the error to the client.
_REPORTED_ERRORS = (Exception, asyncio.CancelledError)


class CompletionsEndpoint:
    """The ASGI endpoint at ``CHAT_COMPLETIONS_PATH`` and ``TEXT_COMPLETIONS_PATH``.

    One call covers the request and its entire response, so the engine's streams are closed on
    every exit path.
    """

    def __init__(self, llm: LocalModel, api_key: str) -> None:
        self._llm, self._engine, self._api_key = llm, llm.engine, api_key
        self._pending_count = 0
        self._uploads = UploadBuffers()
        self.metrics = Metrics(lambda: self._pending_count, lambda: self._uploads.byte_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle one request."""
        try:
            status_code = await self._handle_request(Request(scope, receive), send)
        except _REPORTED_ERRORS as error:
            api_error = APIError.from_exception(error)
            status_code = api_error.status_code
            await api_error.build_response()(scope, receive, send)
        self.metrics.requests.labels(status_code).inc()

    def check_model_name(self, name: str | None) -> None:
        """Raise ``APIError`` if ``name`` is set and is not the id of the served model."""
        if name and name != self._llm.model_id:
            message = f"This server serves the model {self._llm.model_id!r}, not {name[:200]!r}."
            raise APIError(404, message, "model_not_found", "model")

    async def _handle_request(self, request: Request, send: Send) -> int:
        check_access(request, self._api_key)
        data = await self._uploads.read_body(request)
        start_time = time.perf_counter()
        is_chat = request.scope["path"].endswith(CHAT_COMPLETIONS_PATH)
        with self._reserve_slot(), ExitStack() as stack:
            body, reply, streams = await asyncio.to_thread(
                self._submit_request, ChatRequest if is_chat else TextRequest, data
            )
            for stream in streams:
                stack.enter_context(stream)
            timeout = getattr(self._llm, "timeout", None)
            watcher = stack.enter_context(_watch_interruptions(streams, request.receive, timeout))
            choices = [self._read_events(stream, watcher, start_time) for stream in streams]
            if body.stream:
                chunks = _generate_chunks(reply, choices, body.includes_usage)
                return await _send_event_stream(chunks, send)
            answers = [e for events in choices async for e in events if isinstance(e, Answer)]
        await JSONResponse(reply.build_completion(answers))(request.scope, request.receive, send)
        return 200

    @contextmanager
    def _reserve_slot(self) -> Iterator[None]:
        # The engine's own limit does not count requests that are still being identified.
        if self._pending_count >= self._engine.capacity:
            raise BusyError(f"The server has {self._pending_count} pending requests. Retry later.")
        self._pending_count += 1
        try:
            yield
        finally:
            self._pending_count -= 1

    def _submit_request(
        self, body_class: type[BaseRequest], data: bytes
    ) -> tuple[BaseRequest, BaseReply, list[Stream]]:
        body, engine = body_class.from_json(data), self._engine
        self.check_model_name(body.model)
        if (name := body.find_unsupported_field()) is not None:
            raise APIError(400, f"Not supported: {name}.", "unsupported_parameter", name)
        if body.choice_count > engine.capacity:
            message = f"{body.choice_count} choices exceed the limit of {engine.capacity}."
            raise APIError(400, message, None, "n")
        with ExitStack() as stack:  # If a choice is rejected, the earlier ones are cancelled.
            streams = list(map(stack.enter_context, body.submit_choices(self._llm, engine)))
            reply = body.create_reply(self._llm.model_id, engine)
            stack.pop_all()
        return body, reply, streams

    async def _read_events(
        self, stream: Stream, watcher: asyncio.Task[Exception], start_time: float
    ) -> AsyncIterator[Event]:
        """Yield the events of ``stream`` and record latencies. Raise if it has no ``Answer``."""
        last_event = None
        async for event in stream:
            if last_event is None:
                self.metrics.first_token_seconds.observe(time.perf_counter() - start_time)
            yield (last_event := event)
        if isinstance(last_event, Answer):
            self.metrics.record_answer(last_event, time.perf_counter() - start_time)
        elif watcher.done():
            raise watcher.result()
        else:
            raise GenerationError("The engine stopped before the reply was complete.")


@contextmanager
def _watch_interruptions(
    streams: Sequence[Stream], receive: Receive, timeout: float | None
) -> Iterator[asyncio.Task[Exception]]:
    """Stop ``streams`` on a disconnect or after ``timeout`` seconds. The task returns the cause."""

    async def wait_for_interruption() -> Exception:
        try:
            async with asyncio.timeout(timeout):
                while (await receive())["type"] != "http.disconnect":
                    pass
        except TimeoutError:
            for stream in streams:
                stream.cancel()  # Buffered events stay readable, so a slow reader loses nothing.
            message = f"The reply was not complete within the server's timeout of {timeout} s."
            return APIError(504, message, "timeout")
        for stream in streams:
            stream.close()
        return ClientDisconnect()

    watcher = asyncio.create_task(wait_for_interruption())
    try:
        yield watcher
    finally:
        watcher.cancel()


async def _generate_chunks(
    reply: BaseReply, choices: Sequence[AsyncIterator[Event]], includes_usage: bool
) -> AsyncIterator[JsonObject]:
    """Stream one choice at a time. The later ones are generated meanwhile, and buffered."""
    answers = []
    for index, events in enumerate(choices):
        yield reply.build_first_chunk(index)
        async for event in events:
            for chunk in reply.build_chunks(index, event):
                yield chunk
            if isinstance(event, Answer):
                answers.append(event)
    if includes_usage:
        yield reply.build_usage_chunk(answers)


async def _send_event_stream(chunks: AsyncIterator[JsonObject], send: Send) -> int:
    """Send ``chunks`` as server-sent events, and return the status code to record.

    The response status is sent first, so a later error is sent as the last event.
    """

    async def send_event(data: str, *, is_last: bool = False) -> None:
        body = f"data: {data}\n\n".encode()
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})

    await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
    try:
        async for chunk in chunks:
            await send_event(json.dumps(chunk))
    except _REPORTED_ERRORS as error:
        api_error = APIError.from_exception(error)
        await send_event(json.dumps(api_error.build_body().model_dump()), is_last=True)
        return api_error.status_code
    await send_event("[DONE]", is_last=True)
    return 200
