"""Declares the OpenAI dialect to the server."""

from fastapi import APIRouter

from hotseat_engine.tokenization.samples import sample_chats
from hotseat_server.apis.common.dialect import Dialect, ErrorShape, Trial
from hotseat_server.apis.common.openai_shapes import read_error
from hotseat_server.apis.openai.embeddings import embedding_routes
from hotseat_server.apis.openai.routes import openai_routes
from hotseat_server.apis.openai.tokens import tokenizer_routes
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.capabilities import Capability
from hotseat_spec.errors import openai_error

CHAT_PATH = "/v1/chat/completions"
_ONE_TOKEN, _CUT_TO_FIT = {"max_tokens": 1}, {"truncate_prompt_tokens": -1}


def _routers(pipeline: Pipeline, needs_key: bool) -> list[APIRouter]:
    tokenizer, both_paths = tokenizer_routes(pipeline), APIRouter()
    both_paths.include_router(tokenizer, prefix="/v1")
    both_paths.include_router(tokenizer, include_in_schema=False)
    return [openai_routes(pipeline), embedding_routes(pipeline), both_paths]


OPENAI = Dialect(
    name="openai",
    title="OpenAI API",
    version=1,
    base_path="/v1",
    make_routers=_routers,
    # The empty prefix makes this the shape of every path that no other API claims.
    errors=ErrorShape(openai_error, ("",)),
    read_error=read_error,
    trials=(
        Trial(Capability.CHAT, CHAT_PATH, lambda text: [chat | _ONE_TOKEN for chat in sample_chats()]),
        Trial(Capability.COMPLETIONS, "/v1/completions", lambda text: [{"prompt": text} | _ONE_TOKEN | _CUT_TO_FIT]),
        Trial(Capability.EMBEDDINGS, "/v1/embeddings", lambda text: [{"input": text} | _CUT_TO_FIT]),
    ),
    model_paths=("/v1/chat/completions", "/v1/completions", "/v1/embeddings"),
)
