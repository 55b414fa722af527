"""Aphrodite's and vLLM's routes that load and unload adapters. Each makes a new revision of the owner's model."""

import uuid

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse
from pydantic import Field, ValidationError

from hotseat_server.apis.admin.guard import AdminGuard, outcome
from hotseat_server.hosting.loaded_model import names_of
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.http.body import Body, aliased
from hotseat_server.http.errors import ApiError, unknown_model
from hotseat_server.http.reply import Json
from hotseat_spec.assignment import Assignment
from hotseat_spec.settings import AdapterSettings


class UnloadAdapter(Body):
    lora_name: str = Field(min_length=1)


class LoadAdapter(Body):
    name: str = aliased("name", "lora_name", default=...)
    path: str = aliased("path", "lora_path", "local_path", default=...)
    """Any source that a model can have."""
    revision: str | None = None
    base_model_name: str | None = None
    load_inplace: bool = False
    """Take the place of an adapter of the same name."""

    def added_to(self, chosen: Assignment | None) -> Assignment:
        if chosen is None:
            raise ApiError(409, "No model is loaded. Load one first, with POST /v1/model/load.")
        names = names_of(chosen.wanted.model, chosen)
        if self.base_model_name not in (None, "", chosen.wanted.model.source, *names):
            raise unknown_model(str(self.base_model_name), names, "base_model_name")
        others = [each for each in chosen.wanted.adapters if each.name != self.name]
        if len(others) < len(chosen.wanted.adapters) and not self.load_inplace:
            problem = f"The adapter {self.name} is loaded already. Unload it first, or set load_inplace."
            raise ApiError(400, problem, self.spelled("name"))
        return chosen.model_copy(update={"wanted": chosen.wanted.with_adapters([*others, self._settings()])})

    def _settings(self) -> AdapterSettings:
        try:
            # A new nonce has the source read again, since a folder may hold other weights than it last did.
            return AdapterSettings(name=self.name, source=self.path, revision=self.revision, nonce=uuid.uuid4().hex)
        except ValidationError as error:
            problem = error.errors()[0]
            field = self.spelled(str(problem["loc"][0]).replace("source", "path"))
            raise ApiError(400, f"{field}: {problem['msg'].removeprefix('Value error, ')}.", field) from None


def _without(chosen: Assignment | None, name: str) -> Assignment:
    loaded = {each.name: each for each in chosen.wanted.adapters} if chosen else {}
    if chosen is None or loaded.pop(name, None) is None:
        problem = f"The adapter {name[:200]!r} is not loaded. Loaded: {', '.join(loaded) or 'none'}."
        raise ApiError(404, problem, code="model_not_found")
    rollout = chosen.rollout.model_copy(update={"checks": tuple(c for c in chosen.rollout.checks if c.adapter != name)})
    return chosen.model_copy(update={"wanted": chosen.wanted.with_adapters(loaded.values()), "rollout": rollout})


def adapter_routes(manager: ModelManager, guard: AdminGuard) -> APIRouter:
    """An adapter's files say which kind it is, so each route takes both kinds."""
    router = APIRouter(prefix="/v1", tags=["Admin"])

    async def load(request: Request) -> str:
        guard.admit(request, "adapters")
        body = await LoadAdapter.read(request)
        outcome(await manager.amend(body.added_to))
        return body.name

    async def unload(name: str, field: str) -> Json:
        if not name:
            raise ApiError(400, f"{field} is required.", field)
        return outcome(await manager.amend(lambda chosen: _without(chosen, name)))

    @router.post("/lora/load", openapi_extra=LoadAdapter.openapi())
    @router.post("/soft_prompt/load", openapi_extra=LoadAdapter.openapi())
    async def load_adapter(request: Request) -> Json:
        await load(request)
        return outcome(None)

    @router.delete("/lora/unload")
    async def unload_lora(request: Request, lora_name: str = "") -> Json:
        guard.admit(request, "adapters")
        return await unload(lora_name, "lora_name")

    @router.delete("/soft_prompt/unload")
    async def unload_soft_prompt(request: Request, soft_prompt_name: str = "") -> Json:
        guard.admit(request, "adapters")
        return await unload(soft_prompt_name, "soft_prompt_name")

    @router.post("/load_lora_adapter", openapi_extra=LoadAdapter.openapi(), response_class=PlainTextResponse)
    async def load_lora_adapter(request: Request) -> str:
        return f"Success: LoRA adapter '{await load(request)}' added successfully."

    @router.post("/unload_lora_adapter", openapi_extra=UnloadAdapter.openapi(), response_class=PlainTextResponse)
    async def unload_lora_adapter(request: Request) -> str:
        guard.admit(request, "adapters")
        name = (await UnloadAdapter.read(request)).lora_name
        await unload(name, "lora_name")
        return f"Success: LoRA adapter '{name}' removed successfully."

    return router
