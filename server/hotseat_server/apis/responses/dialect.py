"""Declares the Responses dialect to the server."""

from hotseat_engine.tokenization.samples import sample_chats
from hotseat_server.apis.common.dialect import Dialect, ErrorShape, Trial
from hotseat_server.apis.common.openai_shapes import read_error
from hotseat_server.apis.responses.routes import RESPONSES_PATH, response_routes
from hotseat_server.hosting.capabilities import Capability
from hotseat_server.http.reply import Json
from hotseat_spec.errors import openai_error


def _trial_body(chat: Json) -> Json:
    tools = [tool["function"] for tool in chat.get("tools", ())]
    return {"input": chat["messages"], "tools": tools, "max_output_tokens": 1, "store": False}


RESPONSES = Dialect(
    name="responses",
    title="Responses API",
    version=1,
    base_path="/v1",
    make_routers=lambda pipeline, needs_key: [response_routes(pipeline)],
    errors=ErrorShape(openai_error, (RESPONSES_PATH,)),
    read_error=read_error,
    trials=(Trial(Capability.CHAT, RESPONSES_PATH, lambda text: [_trial_body(chat) for chat in sample_chats()]),),
    model_paths=(RESPONSES_PATH,),
)
