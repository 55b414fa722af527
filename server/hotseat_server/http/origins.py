"""Refuses what a web page of another origin sends."""

from collections.abc import Callable

from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_server.http.access import ErrorResponder
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_spec.access import origin_problem
from hotseat_spec.settings import ServerSettings


def require_origin(app: ASGIApp, settings: Callable[[], ServerSettings], error_response: ErrorResponder) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        problem = origin_problem(scope["method"], RequestRecord.of(scope).headers, settings())
        answer = error_response(ApiError(403, problem, code="origin_not_allowed"), scope) if problem else app
        await answer(scope, receive, send)

    return call
