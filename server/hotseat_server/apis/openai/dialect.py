"""Declares the OpenAI dialect to the server."""

from fastapi import APIRouter

from hotseat_server.apis.common.dialect import Dialect, ErrorShape
from hotseat_server.apis.openai.embeddings import embedding_routes
from hotseat_server.apis.openai.responses import error_body
from hotseat_server.apis.openai.routes import openai_routes
from hotseat_server.apis.openai.tokens import tokenizer_routes
from hotseat_server.generation.pipeline import Pipeline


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
    errors=ErrorShape(error_body, ("",)),
    model_paths=("/v1/chat/completions", "/v1/completions", "/v1/embeddings"),
)
