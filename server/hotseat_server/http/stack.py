"""CORS, the root path and the owner's middleware. Settings are read for each request, since they may change."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import cast

from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_engine.api.errors import one_line
from hotseat_server.http.record import RequestRecord
from hotseat_spec.access import EXPOSED_HEADERS, may_reach_private_network
from hotseat_spec.manifest import SpecError
from hotseat_spec.settings import ServerSettings

Middleware = Callable[[ASGIApp], ASGIApp]


def import_middleware(name: str) -> Middleware:
    """An ASGI class, or an async function of the request and `call_next`. Raises SpecError."""
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the owner's code
        raise SpecError(f"--middleware {name} cannot be imported: {one_line(error)}.") from None
    if inspect.isclass(found):
        return cast(Middleware, found)
    if inspect.iscoroutinefunction(found):
        return functools.partial(BaseHTTPMiddleware, dispatch=found)
    raise SpecError(f"--middleware {name} is neither a class nor an async function.")


def with_cors(app: ASGIApp, settings: Callable[[], ServerSettings]) -> ASGIApp:
    @functools.lru_cache(maxsize=2)
    def configured(now: ServerSettings, is_named: bool) -> ASGIApp:
        return CORSMiddleware(
            app,
            allow_origins=now.allowed_origins,
            allow_methods=now.allowed_methods,
            allow_headers=now.allowed_headers,
            allow_credentials=now.allow_credentials,
            allow_private_network=is_named,
            expose_headers=EXPOSED_HEADERS,
        )

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        now = settings()
        is_named = may_reach_private_network(RequestRecord.of(scope).headers.get("origin"), now)
        await configured(now, is_named)(scope, receive, send)

    return call


def under_root(app: ASGIApp, routes: Starlette, settings: Callable[[], ServerSettings]) -> ASGIApp:
    """Some proxies strip the root path and some do not, so both forms are served."""

    def is_route(scope: Scope) -> bool:
        return any(route.matches(dict(scope))[0] != Match.NONE for route in routes.routes)

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if root := (settings().root_path or "").rstrip("/"):
            # The router's own redirect would name the scheme and host that the proxy used, not the browser's.
            path = f"{root}/" if scope["path"] == root and not is_route(scope) else scope["path"]
            # The root may itself be the start of a route, as /api is.
            is_whole = f"{path}/".startswith(f"{root}/") and not is_route(scope)
            scope["root_path"], scope["path"] = root, path if is_whole else root + path
        await app(scope, receive, send)

    return call
