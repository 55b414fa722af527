"""Completions, chats and the list of models."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response

from hotseat_engine.api.request import Delta
from hotseat_server.apis.openai.requests import ChatRequest, CompletionRequest, OpenAIRequest
from hotseat_server.apis.openai.shapes import ChatChoice, Choice, TextChoice, usage
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.host import Listing
from hotseat_server.http.errors import unknown_model
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply


def openai_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    started = int(time.time())

    def card(name: str, listing: Listing) -> Json:
        more = {"max_model_len": listing.context, "parent": listing.parent}
        return {"id": name, "object": "model", "created": started, "owned_by": "hotseat"} | more

    def reply(request: Request, body: OpenAIRequest, shape: type[Choice]) -> Response:
        bodies = _answer(pipeline, RequestRecord.of(request.scope), body, shape)
        return Reply(bodies, body.stream, pipeline.settings().send_timeout)

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card(*pair) for pair in pipeline.models.listings().items()]}

    @router.get("/models/{name:path}")
    async def get_model(name: str) -> Json:
        listings = pipeline.models.listings()
        if name not in listings:
            raise unknown_model(name, listings)
        return card(name, listings[name])

    @router.post("/completions", openapi_extra=CompletionRequest.openapi())
    async def complete(request: Request) -> Response:
        return reply(request, await CompletionRequest.read(request), TextChoice)

    @router.post("/chat/completions", openapi_extra=ChatRequest.openapi())
    async def chat(request: Request) -> Response:
        return reply(request, await ChatRequest.read(request), ChatChoice)

    return router


async def _answer(
    pipeline: Pipeline, record: RequestRecord, body: Any, shape: type[Choice]
) -> AsyncGenerator[Json, None]:
    """The chunks of a stream, or else the one whole answer."""
    outputs: defaultdict[int, list[Delta]] = defaultdict(list)
    choices: dict[int, Choice] = {}
    async with pipeline.run(body, record) as run, aclosing(run.deltas()) as deltas:
        options = body.stream_options
        head = {
            "id": f"{shape.id_prefix}-{record.id}",
            "object": shape.chunk_object if body.stream else shape.whole_object,
            "created": int(time.time()),
            "model": run.name,
            "system_fingerprint": run.served.revision.id,
        }
        async for index, delta in deltas:
            if not body.stream:
                outputs[index].append(delta)
                continue
            if index not in choices:
                choices[index] = shape(body, run, index)
            write = choices[index].write
            # The logprobs of a whole prompt or a whole answer take a while to write.
            if choice := await asyncio.to_thread(write, [delta]) if delta.prompt_samples else write([delta]):
                yield head | {"choices": [choice]} | ({"usage": usage(run)} if options.continuous_usage_stats else {})

    def write_all() -> list[Json | None]:
        return [shape(body, run, index).write(outputs[index]) for index in sorted(outputs)]

    if not body.stream:
        whole = await asyncio.to_thread(write_all)
        # A chat has one prompt, and vLLM puts its logprobs at the top.
        scores = {"prompt_logprobs": whole[0].get("prompt_logprobs")} if shape is ChatChoice and whole[0] else {}
        yield head | {"choices": whole, "usage": usage(run)} | (scores if body.prompt_logprobs is not None else {})
    elif options.include_usage:
        yield head | {"choices": [], "usage": usage(run)}
