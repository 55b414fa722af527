"""KoboldAI's clients choose a soft prompt once, and not with each request.

The choice is kept for each API key, so that one user's choice does not change another's stories.
"""

from fastapi import APIRouter, Request

from hotseat_server.hosting.host import Host
from hotseat_server.http.body import Body
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json


class SoftPromptSetting(Body):
    value: str = ""
    """A soft prompt's name, or nothing for none."""


class SoftPrompts:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._chosen: dict[bytes | None, str] = {}

    def names(self) -> list[str]:
        """Those of the first model, also while it is parked or unloaded."""
        good = self._host.default.supervisor.last_good if self._host.accepting else None
        return [name for name, size in good.soft_tokens.items() if size] if good else []

    def chosen(self, request: Request) -> str:
        """The caller's choice, or an empty string while that soft prompt is not loaded."""
        name = self._chosen.get(RequestRecord.of(request.scope).key)
        return name if name and name in self.names() else ""

    def choose(self, request: Request, name: str) -> None:
        if name and name not in (names := self.names()):
            raise ApiError(
                400, f"value must be empty, or one of the soft prompts: {', '.join(names) or 'none'}.", "value"
            )
        self._chosen[RequestRecord.of(request.scope).key] = name


def soft_prompt_routes(soft_prompts: SoftPrompts) -> APIRouter:
    router, versioned = APIRouter(tags=["KoboldAI"]), APIRouter(prefix="/config")

    @versioned.get("/soft_prompt")
    async def soft_prompt(request: Request) -> Json:
        return {"value": soft_prompts.chosen(request)}

    @versioned.put("/soft_prompt", openapi_extra=SoftPromptSetting.openapi())
    async def choose_soft_prompt(request: Request) -> Json:
        soft_prompts.choose(request, (await SoftPromptSetting.read(request)).value)
        return {}

    @versioned.get("/soft_prompts_list")
    async def list_soft_prompts() -> Json:
        return {"values": [{"value": name} for name in soft_prompts.names()]}

    router.include_router(versioned, prefix="/api/v1")
    router.include_router(versioned, prefix="/api/latest", include_in_schema=False)
    return router
