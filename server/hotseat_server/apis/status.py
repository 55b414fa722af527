"""The routes that report on the server: probes, status and metrics."""

from collections.abc import Callable

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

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
