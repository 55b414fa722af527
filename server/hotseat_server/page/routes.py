"""Serves the page and its files. None of these routes needs a key, since it is the page that asks for one."""

import asyncio
import hashlib
import html
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse

from hotseat_server.hosting.host import Host
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import json_response
from hotseat_server.page.facts import model_facts
from hotseat_server.page.ui_file import find_ui_file
from hotseat_spec.manifest import SpecError
from hotseat_spec.settings import ServerSettings

logger = logging.getLogger(__name__)

_STATIC = Path(__file__).with_name("static")
# `mimetypes` is not used, since its answers depend on the machine.
_TYPES: Mapping[str, str] = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{use} 'none'" for use in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # Since no Trusted Types policy is allowed either, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
)
_HEADERS: Mapping[str, str] = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
_OWN_HEADERS: Mapping[str, str] = {
    **_HEADERS,
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "no-referrer",
}


def page_routes(settings: Callable[[], ServerSettings], host: Host, needs_key: bool) -> APIRouter:
    async def require_ui() -> None:
        if settings().no_ui:
            raise HTTPException(404)

    router = APIRouter(include_in_schema=False, dependencies=[Depends(require_ui)])
    index = (_STATIC / "index.html").read_text(encoding="utf-8")

    @router.get("/")
    async def home(request: Request) -> Response:
        if ui_file := settings().ui_file:
            return await _owners_page(ui_file)
        # At /llm, with no slash after it, a relative link would lose the root.
        root = html.escape(quote(request.scope.get("root_path") or "."))
        return await _cached(index.replace('"./', f'"{root}/').encode(), "text/html", request)

    @router.get("/page/facts")
    async def facts(request: Request) -> Response:
        is_admitted = RequestRecord.of(request.scope).has_key or not needs_key
        body = {"isAdmitted": is_admitted, "models": model_facts(host) if is_admitted else []}
        return json_response(body, headers={"Cache-Control": "no-store"})

    for path in _STATIC.iterdir():
        if path.suffix in _TYPES:
            router.get(f"/page/{path.name}")(partial(_cached, path.read_bytes(), _TYPES[path.suffix]))
    return router


async def _cached(content: bytes, media_type: str, request: Request) -> Response:
    tag = f'"{hashlib.sha256(content).hexdigest()[:16]}"'
    headers = {**_OWN_HEADERS, "ETag": tag}
    if tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=media_type)


async def _owners_page(setting: str) -> Response:
    """This page gets no Content-Security-Policy, since KoboldAI Lite is all inline script."""
    try:
        path = await asyncio.to_thread(find_ui_file, setting)
    except SpecError as error:
        logger.error("%s", error)
        raise ApiError(500, str(error), code="bad_ui_file") from None
    return FileResponse(path, headers=_HEADERS, media_type="text/html")
