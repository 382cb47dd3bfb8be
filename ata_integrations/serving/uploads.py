"""Reading of request bodies, with limits on size, duration and total buffered memory."""

import asyncio

from starlette.requests import Request

from ata_integrations.serving.api_errors import APIError

MAX_BODY_BYTES = 4 * 2**20
MAX_BUFFERED_BYTES = 32 * 2**20
"""The limit on the sum of all unfinished uploads."""
UPLOAD_TIMEOUT_SECONDS = 30


class UploadBuffers:
    """The partial bodies of all unfinished uploads.

    Above ``MAX_BUFFERED_BYTES``, the uploads that have been idle longest are evicted. Rejecting
    the newest instead would let one client's stalled uploads lock out every other client.
    """

    def __init__(self) -> None:
        self._buffers: dict[asyncio.Timeout, bytearray] = {}
        """Keyed by each upload's timeout, in order of the last received chunk."""

    @property
    def byte_count(self) -> int:
        """The total size of the partial bodies."""
        return sum(map(len, self._buffers.values()))

    async def read_body(self, request: Request) -> bytes:
        """Return the body of ``request``, or raise ``APIError`` with status 408, 413 or 429."""
        if (content_length := request.headers.get("content-length", "")).isdecimal():
            _check_body_size(int(content_length))
        timeout = asyncio.timeout(UPLOAD_TIMEOUT_SECONDS)
        self._buffers[timeout] = buffer = bytearray()
        try:
            async with timeout:
                async for chunk in request.stream():
                    self._append_chunk(timeout, chunk)
            return bytes(buffer)
        except TimeoutError:
            if timeout not in self._buffers:
                raise _create_eviction_error() from None
            message = f"The request body did not arrive within {UPLOAD_TIMEOUT_SECONDS} seconds."
            raise APIError(408, message, "upload_timeout") from None
        finally:
            self._buffers.pop(timeout, None)
            buffer.clear()  # A traceback can keep this frame alive until garbage collection.

    def _append_chunk(self, timeout: asyncio.Timeout, chunk: bytes) -> None:
        if timeout not in self._buffers:  # The chunk arrived before the eviction took effect.
            raise _create_eviction_error()
        self._buffers[timeout] = buffer = self._buffers.pop(timeout)
        _check_body_size(len(buffer) + len(chunk))
        buffer += chunk
        while self.byte_count > MAX_BUFFERED_BYTES:
            idle_timeout = next(key for key, value in self._buffers.items() if value)
            del self._buffers[idle_timeout]
            if not idle_timeout.expired():
                idle_timeout.reschedule(0)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        message = f"The request body exceeds the limit of {MAX_BODY_BYTES // 2**20} MiB."
        raise APIError(413, message, "request_too_large")


def _create_eviction_error() -> APIError:
    message = f"Unfinished uploads exceed {MAX_BUFFERED_BYTES // 2**20} MiB in total. Retry later."
    return APIError(429, message, "rate_limit_exceeded")
