"""POST /v1/model/load and DELETE /v1/model/unload."""

from typing import Any

from fastapi import APIRouter, Request
from starlette.datastructures import UploadFile
from starlette.types import Message

from hotseat_server.apis.admin.guard import AdminGuard, outcome
from hotseat_server.hosting import follow
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.http.body import parse_object, read_body
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json
from hotseat_server.terminal import flags
from hotseat_spec.assignment import Assignment
from hotseat_spec.manifest import SpecError, parse_yaml

_MAX_CONFIG_BYTES = 256 << 10
_SETTINGS = {
    "type": "object",
    "description": "`model`, and any settings by their flags' names in snake_case.",
    "properties": {"model": {"type": "string"}},
    "required": ["model"],
}
_FORM = {
    "type": "object",
    "properties": {
        "config_file": {"type": "string", "format": "binary", "description": "The settings as YAML."},
        "request": {"type": "string", "description": "The settings as JSON, which override the file's."},
    },
}
_CONTENT = {"application/json": {"schema": _SETTINGS}, "multipart/form-data": {"schema": _FORM}}


def admin_routes(manager: ModelManager, overrides: follow.Overrides, guard: AdminGuard) -> APIRouter:
    router = APIRouter(prefix="/v1/model", tags=["Admin"])

    @router.post("/load", openapi_extra={"requestBody": {"required": True, "content": _CONTENT}})
    async def load_model(request: Request) -> Json:
        guard.admit(request, "model")
        try:
            assignment = _assignment(await _read_settings(request), overrides)
        except SpecError as error:
            raise ApiError(400, f"{str(error).rstrip('.')}.") from None
        return outcome(await manager.choose(assignment))

    @router.delete("/unload")
    async def unload_model(request: Request) -> Json:
        guard.admit(request, "model")
        return outcome(await manager.choose(None))

    return router


async def _read_settings(request: Request) -> dict[str, Any]:
    content = await read_body(request)
    if len(content) > _MAX_CONFIG_BYTES:
        raise ApiError(413, f"The settings are larger than {_MAX_CONFIG_BYTES >> 10} KiB.")
    # curl labels every body as a form unless it is told otherwise, so JSON is recognised by its first byte.
    if "form" not in request.headers.get("content-type", "") or content.lstrip().startswith(b"{"):
        return parse_object(content)

    async def replay() -> Message:
        return {"type": "http.request", "body": content}

    async with Request(request.scope, replay).form() as form:
        parts = {
            name: await part.read() if isinstance(part, UploadFile) else part.encode() for name, part in form.items()
        }
    documents = parse_yaml(parts.get("config_file", b""))
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise SpecError("config_file must hold one YAML mapping of settings")
    given = {str(name).replace("-", "_"): value for document in documents for name, value in document.items()}
    return given | (parse_object(parts["request"]) if parts.get("request") else {})


def _assignment(given: dict[str, Any], overrides: follow.Overrides) -> Assignment:
    """The flags that the server was started with still hold, except those that described its first model."""
    if not isinstance(source := given.pop("model", None), str):
        raise SpecError("model is required, and must be a hub id, a folder or an s3:// address")
    settings = follow.overridden(follow.without_model(overrides), flags.settings_from(given))
    assignment = follow.from_flags(source, settings)
    for name, alias in flags.PERMISSIONS.items():
        if getattr(assignment.wanted.model, name) and not overrides.get("model", {}).get(alias):
            flag = f"--{name.replace('_', '-')}"
            raise SpecError(f"{name} cannot be turned on through the API, unless the server was started with {flag}")
    return assignment
