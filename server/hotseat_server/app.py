"""The HTTP application: the APIs, and the routes that say how the server is."""

from collections.abc import Callable, Sequence

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotseat_engine.errors import RequestError
from hotseat_server.errors import ApiError, as_api_error
from hotseat_server.metrics import Metrics
from hotseat_server.openai.reply import error_response
from hotseat_spec.server_status import ServerStatus


def status_routes(status: Callable[[], ServerStatus], metrics: Metrics) -> APIRouter:
    router = APIRouter()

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


def make_app(routers: Sequence[APIRouter]) -> FastAPI:
    app = FastAPI(title="Hotseat", openapi_url=None)
    for router in routers:
        app.include_router(router)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    response = error_response(ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}"))
    response.headers.update(error.headers or {})
    return response
