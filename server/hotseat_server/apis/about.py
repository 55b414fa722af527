"""The routes that say what this server is."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import APIRouter, Request

from hotseat_server.apis.kobold.info import API_VERSION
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

        def api(name: str, path: str, number: object) -> Json:
            return {"name": name, "rel_url": root + path, "documentation": f"{base}redoc", "version": number}

        return {
            "version": 0.2,
            "software": {"name": "Hotseat", "version": own_version, "repository": "", "homepage": base},
            "api": {"openai": api("OpenAI API", "/v1", 1), "koboldai": api("KoboldAI API", "/api", API_VERSION)},
        }

    return router
