"""Completions, chats and the list of models."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from datetime import UTC, datetime
from functools import partial

from fastapi import APIRouter, Request, Response

from hotseat_server.apis.openai.requests import ChatRequest, CompletionRequest, OpenAIRequest
from hotseat_server.apis.openai.responses import EVENT_STREAM, ChatWriter, ChoiceWriter, CompletionWriter, write_usage
from hotseat_server.generation.events import ChoiceUpdate
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.host import Listing
from hotseat_server.http.errors import unknown_model
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply


def openai_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    started = int(time.time())

    def describe(request: Request, name: str, listing: Listing) -> Json:
        more = {"max_model_len": listing.context, "parent": listing.parent, "state": listing.state.value}
        # Anthropic's API has the same two paths, with other fields.
        if "anthropic-version" in request.headers:
            more |= {"type": "model", "display_name": name, "lifecycle": "active", "max_input_tokens": listing.context}
            more["created_at"] = datetime.fromtimestamp(started, UTC).isoformat()
        return {"id": name, "object": "model", "created": started, "owned_by": "hotseat"} | more

    def reply(request: Request, body: OpenAIRequest, writer: type[ChoiceWriter]) -> Response:
        record = RequestRecord.of(request.scope)
        if not body.stream:
            return Reply(_whole(pipeline, record, body, writer))
        chunks = body.run(pipeline, record, partial(_chunks, record, body, writer))
        return Reply(chunks, EVENT_STREAM, pipeline.settings().send_timeout)

    @router.get("/models")
    async def list_models(request: Request) -> Json:
        return {"object": "list", "data": [describe(request, *pair) for pair in pipeline.host.listings().items()]}

    @router.get("/models/{name:path}")
    async def get_model(request: Request, name: str) -> Json:
        listings = pipeline.host.listings()
        if name not in listings:
            raise unknown_model(name, listings)
        return describe(request, name, listings[name])

    @router.post("/completions", openapi_extra=CompletionRequest.openapi())
    async def complete(request: Request) -> Response:
        return reply(request, await CompletionRequest.read(request), CompletionWriter)

    @router.post("/chat/completions", openapi_extra=ChatRequest.openapi())
    async def chat(request: Request) -> Response:
        return reply(request, await ChatRequest.read(request), ChatWriter)

    return router


async def _whole(
    pipeline: Pipeline, record: RequestRecord, body: OpenAIRequest, writer: type[ChoiceWriter]
) -> AsyncGenerator[Json, None]:
    async def collect(
        generation: RunningGeneration,
    ) -> AsyncGenerator[tuple[RunningGeneration, Json, Iterator[ChoiceUpdate]], None]:
        yield generation, _head(record, generation, writer.id_prefix, writer.whole_object), await generation.collect()

    # Running the generator to its end lets go of the model before the answer is written and sent.
    ((generation, head, outputs),) = [each async for each in body.run(pipeline, record, collect)]
    choices = await asyncio.to_thread(
        lambda: [writer(body, generation, index).write(update) for index, update in enumerate(outputs)]
    )
    answer = head | {"choices": choices, "usage": write_usage(generation)}
    if writer is ChatWriter and body.prompt_logprobs is not None and choices[0]:
        # A chat has one prompt, and vLLM puts its logprobs at the top level.
        answer["prompt_logprobs"] = choices[0].get("prompt_logprobs")
    yield answer


async def _chunks(
    record: RequestRecord, body: OpenAIRequest, writer: type[ChoiceWriter], generation: RunningGeneration
) -> AsyncGenerator[Json, None]:
    writers: dict[int, ChoiceWriter] = {}
    async with aclosing(generation.stream()) as stream:
        head = _head(record, generation, writer.id_prefix, writer.chunk_object)
        async for index, update in stream:
            if index not in writers:
                writers[index] = writer(body, generation, index)
            write = writers[index].write
            # The logprobs of a whole prompt take too long to write on the event loop.
            if choice := await asyncio.to_thread(write, update) if update.prompt_samples else write(update):
                chunk = head | {"choices": [choice]}
                if body.stream_options.continuous_usage_stats:
                    chunk["usage"] = write_usage(generation)
                yield chunk
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": write_usage(generation)}


def _head(record: RequestRecord, generation: RunningGeneration, id_prefix: str, kind: str) -> Json:
    return {
        "id": f"{id_prefix}-{record.id}",
        "object": kind,
        "created": int(time.time()),
        "model": generation.model_name,
        "system_fingerprint": generation.model.revision.id,
    }
