"""Refuses what a web page of another origin sends.

CORS only hides the answer. A browser sends a form or a `text/plain` POST with no preflight, and the route would run.
"""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_server.http.access import ErrorResponder
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_spec.settings import ServerSettings

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


def require_origin(app: ASGIApp, settings: Callable[[], ServerSettings], error_response: ErrorResponder) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        problem = _problem(scope["method"], RequestRecord.of(scope).headers, settings())
        answer = error_response(ApiError(403, problem, code="origin_not_allowed"), scope) if problem else app
        await answer(scope, receive, send)

    return call


def _problem(method: str, headers: Headers, settings: ServerSettings) -> str | None:
    if method in _SAFE_METHODS or not _is_from_another_site(headers):
        return None
    origin = headers["origin"]
    if {"*", origin}.isdisjoint(settings.allowed_origins):
        return f"The origin {origin[:200]!r} is not among the server's allowed origins."
    if {"*", method}.isdisjoint(settings.allowed_methods):
        return f"{method} is not among the methods that the server allows other origins."
    return None


def _is_from_another_site(headers: Headers) -> bool:
    origin = headers.get("origin", "")
    scheme, _, host = origin.lower().partition("://")
    # Desktop apps and extensions have schemes of their own. Any site can give itself the origin "null" in a frame.
    if scheme not in ("http", "https", "null"):
        return False
    # Browsers say which site a request is from only over HTTPS and to localhost.
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    # A proxy may hide the host that the browser asked for, so Hotseat's page marks its requests. Another origin
    # cannot add a header without a preflight.
    own_hosts = (headers.get("host", ""), *headers.get("x-forwarded-host", "").split(","))
    return "x-hotseat-page" not in headers and not (host and host in (each.strip().lower() for each in own_hosts))
