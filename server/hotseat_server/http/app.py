"""The HTTP application: the APIs, and the routes that say how the server is."""

from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotseat_engine.api.errors import RequestError
from hotseat_server.http.errors import ApiError, as_api_error
from hotseat_server.http.reply import error_response
from hotseat_server.metrics.server import Metrics
from hotseat_spec.server_status import ServerStatus


def status_routes(status: Callable[[], ServerStatus], metrics: Metrics) -> APIRouter:
    router = APIRouter(tags=["Server"])

    @router.get("/health")
    async def health() -> dict[str, bool]:
        return {"alive": True}

    @router.get("/ready")
    async def ready() -> Response:
        now = status()
        return JSONResponse({"ready": now.ready, "phase": now.phase}, 200 if now.ready else 503)

    @router.get("/status")
    async def get_status() -> Response:
        return JSONResponse(status().model_dump(mode="json"))

    @router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Routes read their own bodies, and describe them in schemas that bring their definitions along."""
        document = super().openapi()
        components = document.setdefault("components", {})
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        for operation in (each for path in document["paths"].values() for each in path.values()):
            for content in operation.get("requestBody", {}).get("content", {}).values():
                components.setdefault("schemas", {}).update(content["schema"].pop("$defs", {}))
        return document


def make_app(routers: Sequence[APIRouter], has_docs: bool = False) -> FastAPI:
    app = _App(title="Hotseat", version=version("hotseat"), openapi_url="/openapi.json" if has_docs else None)
    for router in routers:
        app.include_router(router)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error), request.scope)
    problem = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
    response = error_response(problem, request.scope)
    response.headers.update(error.headers or {})
    return response
