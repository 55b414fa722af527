"""The routes that say what this server is."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import APIRouter, Request

from hotseat_server.apis.common.dialect import Dialect
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.hosting.host import Host
from hotseat_server.http.reply import Json
from hotseat_server.page.routes import page_routes
from hotseat_spec.settings import ServerSettings


def about_routes(settings: Callable[[], ServerSettings], models: Host, needs_key: bool) -> APIRouter:
    router, own_version = APIRouter(tags=["Server"]), version("hotseat")
    router.include_router(page_routes(settings, models, needs_key))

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
