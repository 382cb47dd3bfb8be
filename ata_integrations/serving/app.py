"""The FastAPI app that implements the completion routes of OpenAI's API."""

import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route

from ata_integrations.model import LocalModel
from ata_integrations.serving.access import check_access, resolve_api_key
from ata_integrations.serving.api_errors import APIError
from ata_integrations.serving.completions import (
    CHAT_COMPLETIONS_PATH,
    TEXT_COMPLETIONS_PATH,
    CompletionsEndpoint,
)
from ata_integrations.serving.openapi import ERROR_RESPONSES, build_openapi_spec


def create_app(llm: LocalModel, api_key: str | None = None, *, metrics: bool = True) -> FastAPI:
    """Load the weights of ``llm`` and return an app that serves it.

    The settings of ``llm`` are the defaults of each request, and ``llm.engine.capacity`` limits
    the pending requests. ``api_key`` defaults to ``ATA_API_KEY``; with neither, only direct
    loopback clients are served. ``metrics`` enables the ``/metrics`` route.
    """
    required_key = resolve_api_key(api_key)
    endpoint = CompletionsEndpoint(llm, required_key)
    model_card = {
        "id": llm.model_id,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "local",
        "context_window": llm.get_context_window(),
    }
    handlers: dict[Any, Any] = dict.fromkeys((APIError, HTTPException), _handle_error)
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    for path in (CHAT_COMPLETIONS_PATH, TEXT_COMPLETIONS_PATH):
        app.routes.append(Route(path, endpoint, methods=["POST"]))

    async def authorize_request(request: Request) -> None:
        check_access(request, required_key)

    router = APIRouter(dependencies=[Depends(authorize_request)], responses=ERROR_RESPONSES)

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card]}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        endpoint.check_model_name(name)
        return model_card

    @router.get("/openapi.json", include_in_schema=False)
    def get_openapi_spec() -> dict[str, Any]:
        return build_openapi_spec(app)

    async def export_metrics() -> Response:
        return Response(generate_latest(endpoint.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if metrics:
        router.add_api_route("/metrics", export_metrics, response_class=Response)
    app.include_router(router)

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    return app


async def _handle_error(_: Request, error: Exception) -> Response:
    return APIError.from_exception(error).build_response()
