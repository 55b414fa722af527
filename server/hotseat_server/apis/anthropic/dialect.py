"""Declares the Messages dialect to the server."""

from hotseat_engine.tokenization.samples import sample_chats
from hotseat_server.apis.anthropic.responses import error_body
from hotseat_server.apis.anthropic.routes import MESSAGES_PATH, anthropic_routes
from hotseat_server.apis.common.dialect import Dialect, ErrorShape, Trial
from hotseat_server.hosting.capabilities import Capability
from hotseat_server.http.reply import Json


def _trial_bodies(text: str) -> list[Json]:
    def as_tool(function: Json) -> Json:
        return {
            "name": function["name"],
            "description": function["description"],
            "input_schema": function["parameters"],
        }

    return [
        chat | {"max_tokens": 1, "tools": [as_tool(tool["function"]) for tool in chat.get("tools", ())]}
        for chat in sample_chats()
    ]


ANTHROPIC = Dialect(
    name="anthropic",
    title="Anthropic Messages API",
    version=1,
    base_path="",
    make_routers=lambda pipeline, needs_key: [anthropic_routes(pipeline)],
    errors=ErrorShape(error_body, (MESSAGES_PATH,)),
    read_error=lambda body: str(body["error"]["message"]),
    trials=(Trial(Capability.CHAT, MESSAGES_PATH, _trial_bodies),),
    model_paths=(MESSAGES_PATH,),
)
