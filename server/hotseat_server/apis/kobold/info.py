"""What Kobold clients ask when they connect."""

from collections.abc import Callable

from fastapi import APIRouter, Request

from hotseat_server.hosting.host import Host
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json
from hotseat_spec.settings import ServerSettings

API_VERSION = "1.2.5"
# Clients choose what to send by this version. From 1.88 on, Lite would expect the server to expand placeholders.
_KOBOLDCPP_VERSION = "1.87"


def kobold_info_routes(host: Host, settings: Callable[[], ServerSettings], is_protected: bool) -> APIRouter:
    router, versioned = APIRouter(tags=["KoboldAI"]), APIRouter()

    @versioned.get("/model")
    async def model(request: Request) -> Json:
        if not host.accepting:
            return {"result": "ReadOnly"}
        # Lite must get an answer here before it asks its user for the key.
        may_know = RequestRecord.of(request.scope).has_key or not is_protected
        name = host.latest().names[0] if may_know else "protected-model"
        return {"result": f"hotseat/{name}"}

    @versioned.get("/info/version")
    async def api_version() -> Json:
        return {"result": API_VERSION}

    @versioned.get("/config/max_length")
    async def max_length() -> Json:
        return {"value": (host.serving.settings if host.serving else settings()).max_length}

    @router.get("/api/extra/true_max_context_length")
    @versioned.get("/config/max_context_length")
    async def max_context_length() -> Json:
        return {"value": host.latest().engine.prepared.plan.max_model_len}

    @router.get("/api/extra/version")
    async def features() -> Json:
        return {"result": "KoboldCpp", "version": _KOBOLDCPP_VERSION, "protected": is_protected, "llm": True}

    @router.get("/api/extra/preloadstory")
    async def preloaded_story() -> Json:
        return {}

    @router.get("/props")
    async def properties() -> Json:
        latest = host.latest()
        context = {"n_ctx": latest.engine.prepared.plan.max_model_len}
        return {"chat_template": latest.tokenizer.data.chat_template or "", "default_generation_settings": context}

    router.include_router(versioned, prefix="/api/v1")
    router.include_router(versioned, prefix="/api/latest", include_in_schema=False)
    return router
