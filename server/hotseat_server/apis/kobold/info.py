"""What Kobold clients ask when they connect. The answers are about the first model, and never wake or load it."""

from collections.abc import Callable

from fastapi import APIRouter, Request

from hotseat_server.hosting.host import Host
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json
from hotseat_spec.settings import ServerSettings

API_VERSION = "1.2.5"
# Clients choose what to send by this version. From 1.88 on, Lite leaves the chat template to the server.
_KOBOLDCPP_VERSION = "1.88"
# This stands in for a context that is not known before the model's first load. Input that does not fit is cut.
_ASSUMED_CONTEXT = 4096


def kobold_info_routes(host: Host, settings: Callable[[], ServerSettings], is_protected: bool) -> APIRouter:
    router, versioned = APIRouter(tags=["KoboldAI"]), APIRouter()

    @versioned.get("/model")
    async def model(request: Request) -> Json:
        if not host.accepting:
            return {"result": "ReadOnly"}
        # Lite must get an answer here before it asks its user for the key.
        may_know = RequestRecord.of(request.scope).has_key or not is_protected
        good = host.default.supervisor.last_good
        name = good.names[0] if good else host.default.labels.model_name
        return {"result": f"hotseat/{name if may_know else 'protected-model'}"}

    @versioned.get("/info/version")
    async def api_version() -> Json:
        return {"result": API_VERSION}

    @versioned.get("/config/max_length")
    async def max_length() -> Json:
        return {"value": (host.serving.settings if host.serving else settings()).max_length}

    @router.get("/api/extra/true_max_context_length")
    @versioned.get("/config/max_context_length")
    async def max_context_length() -> Json:
        return {"value": _context(host)}

    @router.get("/api/extra/version")
    async def features() -> Json:
        return {"result": "KoboldCpp", "version": _KOBOLDCPP_VERSION, "protected": is_protected, "llm": True}

    @router.get("/api/extra/preloadstory")
    async def preloaded_story() -> Json:
        return {}

    @router.get("/props")
    async def properties() -> Json:
        latest = host.peek(None)
        template = latest and latest.tokenizer.data.chat_template
        return {"chat_template": template or "", "default_generation_settings": {"n_ctx": _context(host)}}

    router.include_router(versioned, prefix="/api/v1")
    router.include_router(versioned, prefix="/api/latest", include_in_schema=False)
    return router


def _context(host: Host) -> int:
    """Raises a 503 if the server has no model, and lists none that it could load."""
    if host.peek(None) is None and (listing := host.listings().get(host.default.labels.model_name)):
        return listing.context or _ASSUMED_CONTEXT
    return host.latest().engine.prepared.plan.max_model_len
