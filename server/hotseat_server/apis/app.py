"""Makes the ASGI application that holds a set of routes."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotseat_engine.api.errors import RequestError
from hotseat_server.http.errors import ApiError, as_api_error
from hotseat_server.http.reply import error_response


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Routes read their own bodies, and describe them in schemas that bring their definitions along."""
        document = super().openapi()
        components = document.setdefault("components", {})
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}, {}]
        for operation in (each for path in document["paths"].values() for each in path.values()):
            for content in operation.get("requestBody", {}).get("content", {}).values():
                components.setdefault("schemas", {}).update(content["schema"].pop("$defs", {}))
        return document


def make_app(routers: Sequence[APIRouter], has_docs: bool = False) -> FastAPI:
    app = _App(title="Hotseat", version=version("hotseat"), openapi_url="/openapi.json" if has_docs else None)
    for router in routers:
        app.include_router(router)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error), request.scope)
    problem = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
    response = error_response(problem, request.scope)
    response.headers.update(error.headers or {})
    return response
