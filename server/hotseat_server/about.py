"""The routes that say what this server is."""

from collections.abc import Callable
from importlib.metadata import version

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse

from hotseat_server.http.reply import Json
from hotseat_server.kobold.info import API_VERSION
from hotseat_spec.settings import ServerSettings

_HOME = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Hotseat</title>
<h1>Hotseat</h1>
<p>This server speaks the OpenAI API under <code>/v1</code> and the KoboldAI API under <code>/api</code>.
<ul>
  <li><a id="docs">The routes</a>
  <li><a id="lite" rel="noreferrer">Open it in KoboldAI Lite</a>
</ul>
<script>
  const port = location.port || (location.protocol == "https:" ? 443 : 80);
  lite.href = "https://lite.koboldai.net/?" + new URLSearchParams({local: 1, host: location.hostname, port});
  docs.href = location.pathname.replace(/\\/?$/, "/docs");
</script>
"""


def about_routes(settings: Callable[[], ServerSettings]) -> APIRouter:
    router, own_version = APIRouter(tags=["Server"]), version("hotseat")

    @router.get("/", include_in_schema=False)
    async def home() -> Response:
        if settings().no_ui:
            raise HTTPException(404)
        return HTMLResponse(_HOME)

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
