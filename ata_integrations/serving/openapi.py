"""The OpenAPI specification of the server."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute

from ata_integrations.serving.api_errors import ErrorBody
from ata_integrations.serving.chat_request import ChatRequest
from ata_integrations.serving.completions import CHAT_COMPLETIONS_PATH, TEXT_COMPLETIONS_PATH
from ata_integrations.serving.text_request import TextRequest

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status_range: {"model": ErrorBody} for status_range in ("4XX", "5XX")
}


def build_openapi_spec(app: FastAPI) -> dict[str, Any]:
    """Return the specification of ``app``, including routes that the user added.

    FastAPI cannot introspect the completion routes, which are a plain ASGI endpoint, so their
    signatures are declared here.
    """
    if app.openapi_schema is None:
        signatures: dict[str, Any] = {
            CHAT_COMPLETIONS_PATH: create_chat_completion,
            TEXT_COMPLETIONS_PATH: create_text_completion,
        }
        responses = {200: {"content": {"text/event-stream": {}}}, **ERROR_RESPONSES}
        completion_routes = [
            APIRoute(path, signature, methods=["POST"], responses=responses)
            for path, signature in signatures.items()
        ]
        routes = [*completion_routes, *app.routes]
        app.openapi_schema = get_openapi(title="ATA", version="1", routes=routes)
    return app.openapi_schema


def create_chat_completion(body: ChatRequest) -> None:
    """Generate a chat completion, as server-sent events if `stream` is true."""


def create_text_completion(body: TextRequest) -> None:
    """Continue a prompt without a chat template, as server-sent events if `stream` is true."""
