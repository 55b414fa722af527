"""Makes the ASGI application from the dialects and the server's other routes."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Scope

from hotseat_engine.api.errors import RequestError
from hotseat_server.apis.admin.guard import ADMIN_ERRORS
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.http import stack
from hotseat_server.http.access import Keys, RequireKey
from hotseat_server.http.errors import ApiError, as_api_error
from hotseat_server.http.origins import require_origin
from hotseat_server.http.overload import LimitLoad
from hotseat_server.http.record import HUNG_UP, LogRequests, RequestRecord
from hotseat_server.http.reply import json_response
from hotseat_server.metrics.responses import CountResponses

_SHAPES = (ADMIN_ERRORS, *(dialect.errors for dialect in DIALECTS))
_SHAPE_BY_PREFIX = {prefix: shape for shape in _SHAPES for prefix in shape.path_prefixes}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Routes parse their own bodies and give their schemas inline. This moves the `$defs` to the components."""
        document = super().openapi()
        components = document.setdefault("components", {})
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        for operation in (each for path in document["paths"].values() for each in path.values()):
            for content in operation.get("requestBody", {}).get("content", {}).values():
                components.setdefault("schemas", {}).update(content["schema"].pop("$defs", {}))
        return document


def make_api(
    pipeline: Pipeline,
    other_routers: Sequence[APIRouter],
    keys: Keys,
    middleware: Sequence[stack.Middleware],
    max_requests: int,
) -> ASGIApp:
    """What the API port serves: every dialect and the other routes, and the middleware from the inside out."""
    routers = [router for dialect in DIALECTS for router in dialect.make_routers(pipeline, keys.is_needed)]
    routes, settings = make_app([*routers, *other_routers], has_docs=True), pipeline.settings
    keyless_paths = [path for dialect in DIALECTS for path in dialect.keyless_paths]
    polled_paths = [path for dialect in DIALECTS for path in dialect.polled_paths]
    # Keys are checked last, on the very path that is routed, whatever the owner's middleware has made of it.
    app: ASGIApp = RequireKey(routes, keys, keyless_paths, _error_response)
    for each in middleware:
        app = each(app)
    app = require_origin(LimitLoad(app, keys, max_requests, _error_response), settings, _error_response)
    # CORS is outside all that can fail, so that a browser may read any error.
    app = LogRequests(stack.with_cors(app, settings), settings, polled_paths)
    model_paths = [path for dialect in DIALECTS for path in dialect.model_paths]
    app = CountResponses(app, routes, pipeline.metrics.responses, model_paths)
    return stack.under_root(app, routes, settings)


def make_app(routers: Sequence[APIRouter], has_docs: bool = False) -> FastAPI:
    app = _App(title="Hotseat", version=version("hotseat"), openapi_url="/openapi.json" if has_docs else None)
    for router in routers:
        app.include_router(router)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


def _error_response(error: ApiError, scope: Scope) -> Response:
    record = RequestRecord.of(scope)
    record.note_error(error)
    shape = _SHAPE_BY_PREFIX[max(filter(record.path.startswith, _SHAPE_BY_PREFIX), key=len)]
    return json_response(shape.write(error), error.status, error.headers)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=HUNG_UP)
    if not isinstance(error, HTTPException):
        return _error_response(as_api_error(error), request.scope)
    problem = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
    response = _error_response(problem, request.scope)
    response.headers.update(error.headers or {})
    return response
