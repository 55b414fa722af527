"""The form of what the router answers by itself, which is the form that a server would give it."""

import contextlib
import json
import uuid
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from hotseat_router.call import Call
from hotseat_router.paths import ADMIN_PREFIXES, MESSAGES
from hotseat_spec.access import EXPOSED_HEADERS, may_reach_private_network
from hotseat_spec.errors import ApiError, anthropic_type, kobold_error, openai_error, rerank_error
from hotseat_spec.paths import RERANK_PATHS, SCORE_PATHS
from hotseat_spec.settings import ServerSettings

_ALL_METHODS = ("DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY")
_SAFELISTED_HEADERS = ("Accept", "Accept-Language", "Content-Language", "Content-Type")
_PREFLIGHT_VARY = (
    "Origin, Access-Control-Request-Method, Access-Control-Request-Headers, Access-Control-Request-Private-Network"
)


def error_body(path: str, error: ApiError) -> dict[str, Any]:
    if path.startswith(MESSAGES):
        return {"type": "error", "error": {"type": anthropic_type(error), "message": str(error)}}
    if path.startswith(ADMIN_PREFIXES):
        return {"status": "error", "message": str(error)}
    if path.startswith(("/api/", "/props")):
        return kobold_error(error)
    return rerank_error(error) if path.startswith(RERANK_PATHS + SCORE_PATHS) else openai_error(error)


def last_events(path: str, answer: web.Response) -> bytes:
    """A whole answer, from a pod or from the router, as the end of a stream that a ping has begun."""
    content = answer.body if isinstance(answer.body, bytes) else b""
    if answer.status < 400 and answer.content_type == "text/event-stream":
        return content
    # The owner's middleware may answer in any form.
    body = error_body(path, ApiError(answer.status, f"The replica answered with the status {answer.status}."))
    with contextlib.suppress(ValueError, KeyError, TypeError):
        given = json.loads(content)
        body["error"] = given["error"] | {"message": given["error"]["message"]}
    events = [body] if path == MESSAGES else _failed_response(body["error"], answer.status)
    return "".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events).encode()


def _failed_response(error: dict[str, Any], status: int) -> list[dict[str, Any]]:
    """OpenAI's SDKs raise at the first event, and Codex reads only the second."""
    error = error | {"code": error.get("code") or ("invalid_request" if status < 500 else "server_error")}
    response = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "status": "failed",
        "output": [],
        "error": error,
    }
    return [
        error | {"type": "error", "error": error, "sequence_number": 0},
        {"type": "response.failed", "response": response, "sequence_number": 1},
    ]


def own_headers(call: Call, settings: ServerSettings) -> dict[str, str]:
    headers = {"X-Request-Id": call.id, "Vary": "Origin"}
    if origin := call.request.headers.get("origin"):
        headers |= _allowing(origin, settings) | {"Access-Control-Expose-Headers": ", ".join(EXPOSED_HEADERS)}
    return headers


def own_json(
    call: Call, body: object, settings: ServerSettings, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    return web.json_response(body, status=status, headers=own_headers(call, settings) | dict(headers or {}))


def is_preflight(request: web.BaseRequest) -> bool:
    headers = request.headers
    return request.method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


def preflight(request: web.BaseRequest, settings: ServerSettings) -> web.Response:
    origin, asked = request.headers["origin"], request.headers.get("access-control-request-headers")
    methods = _ALL_METHODS if "*" in settings.allowed_methods else settings.allowed_methods
    listed = sorted({*_SAFELISTED_HEADERS, *settings.allowed_headers})
    headers = _allowing(origin, settings) | {"Vary": _PREFLIGHT_VARY, "Access-Control-Max-Age": "600"}
    headers["Access-Control-Allow-Methods"] = ", ".join(methods)
    if allowed := asked if "*" in listed else ", ".join(listed):
        headers["Access-Control-Allow-Headers"] = allowed
    is_private = "access-control-request-private-network" in request.headers
    if is_private and may_reach_private_network(origin, settings):
        headers["Access-Control-Allow-Private-Network"] = "true"
    failures = {
        "origin": "Access-Control-Allow-Origin" not in headers,
        "method": request.headers["access-control-request-method"] not in methods,
        "headers": bool(asked and not _names(asked) <= _names(allowed or "")),
        "private-network": is_private and "Access-Control-Allow-Private-Network" not in headers,
    }
    if failed := ", ".join(name for name, has_failed in failures.items() if has_failed):
        return web.Response(status=400, text=f"Disallowed CORS {failed}", headers=headers)
    return web.Response(text="OK", headers=headers)


def _names(header: str) -> set[str]:
    return {name.strip().lower() for name in header.split(",")}


def _allowing(origin: str, settings: ServerSettings) -> dict[str, str]:
    headers = {"Access-Control-Allow-Credentials": "true"} if settings.allow_credentials else {}
    if "*" in settings.allowed_origins and not settings.allow_credentials:
        headers["Access-Control-Allow-Origin"] = "*"
    elif not {"*", origin}.isdisjoint(settings.allowed_origins):
        headers["Access-Control-Allow-Origin"] = origin
    return headers
