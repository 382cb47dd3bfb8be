"""Conversion of exceptions to the status codes and error bodies of the OpenAI API."""

import asyncio
import logging
import traceback

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from ata_integrations.errors import (
    ATAError,
    BusyError,
    CutOffError,
    ProfileError,
    PromptTooLongError,
    RequestError,
    SchemaViolationError,
)

logger = logging.getLogger(__name__)

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# `ChatOpenAI` raises `ContextOverflowError` on these phrases, not on the `code` field: "prompt is
# too long" in a 400 response, and "exceeds the context window" in the error event of a stream.
_OVERFLOW_PREFIX = "The prompt is too long: it exceeds the context window of this server."


class ErrorDetail(BaseModel):
    """The cause of a failed request."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    """The body of an error response, or the last event of a failed stream."""

    error: ErrorDetail


class APIError(ATAError):
    """An error with the HTTP status code and the OpenAI error fields to send to the client."""

    def __init__(
        self, status_code: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status_code, self.code, self.param = status_code, code, param

    @classmethod
    def from_exception(cls, error: BaseException) -> APIError:
        """Convert ``error`` for the client. An internal error is also logged."""
        match error:
            case APIError():
                return error
            case HTTPException():
                return cls(error.status_code, f"{error.detail}.")
            case ClientDisconnect():
                return cls(499, "The client disconnected.")
            case asyncio.CancelledError():  # uvicorn cancels requests after its shutdown timeout.
                message = "The server shut down before the reply was complete."
                return cls(503, message, "server_shutdown")
            case ValidationError():
                first_error = error.errors(include_input=False)[0]
                param = ".".join(map(str, first_error["loc"])) or None
                message = f"Invalid request. {param or 'body'}: {first_error['msg']}."
                return cls(400, message, None, param)
            case PromptTooLongError():
                message = f"{_OVERFLOW_PREFIX} {error}"
                return cls(400, message, "context_length_exceeded", "messages")
            case CutOffError():  # Clients would retry a 500 and get the same result.
                return cls(400, str(error), "cut_off", "max_tokens")
            case SchemaViolationError():
                return cls(400, str(error), "schema_violation")
            case RequestError() | ProfileError():
                return cls(400, str(error))
            case BusyError():
                return cls(429, str(error), "rate_limit_exceeded")
        _log_internal_error(error)
        if isinstance(error, ATAError):
            return cls(500, str(error))
        return cls(500, f"The server failed with {type(error).__name__}.")

    def build_body(self) -> ErrorBody:
        """Return the OpenAI error object."""
        default_type = "invalid_request_error" if self.status_code < 500 else "server_error"
        error_type = _ERROR_TYPES.get(self.status_code, default_type)
        detail = ErrorDetail(message=str(self), type=error_type, param=self.param, code=self.code)
        return ErrorBody(error=detail)

    def build_response(self) -> JSONResponse:
        """Return the complete HTTP response."""
        headers = _HEADERS.get(self.status_code)
        return JSONResponse(self.build_body().model_dump(), self.status_code, headers)


def _log_internal_error(error: BaseException) -> None:
    # An exception message can quote the prompt, so only the type and the frames are logged.
    cause = error.__cause__ or error
    frames = "".join(traceback.format_tb(cause.__traceback__))
    logger.error("A request failed with %s at:\n%s", type(cause).__name__, frames)
