"""The routes that report on the server itself: what it is, its probes, its status and its metrics."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from hotseat_server.apis.common.dialect import Dialect
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.hosting.host import Host
from hotseat_server.http.reply import Json
from hotseat_server.metrics.server import Metrics
from hotseat_server.page.routes import page_routes
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ServerSettings


def about_routes(settings: Callable[[], ServerSettings], host: Host, needs_key: bool) -> APIRouter:
    router, own_version = APIRouter(tags=["Server"]), version("hotseat")
    router.include_router(page_routes(settings, host, needs_key))

    @router.get("/version")
    async def get_version() -> Json:
        return {"version": own_version}

    @router.get("/.well-known/serviceinfo")
    async def service_info(request: Request) -> Json:
        root, base = request.scope.get("root_path", ""), str(request.base_url)

        def describe(dialect: Dialect) -> Json:
            urls = {"rel_url": root + dialect.base_path, "documentation": f"{base}redoc"}
            return {"name": dialect.title, **urls, "version": dialect.version}

        return {
            "version": 0.2,
            "software": {"name": "Hotseat", "version": own_version, "repository": "", "homepage": base},
            "api": {dialect.name: describe(dialect) for dialect in DIALECTS},
        }

    return router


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
