"""Making a message, and counting the tokens of its prompt."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from functools import partial

from fastapi import APIRouter, Request, Response

from hotseat_server.apis.anthropic.requests import CountTokensRequest, MessagesRequest
from hotseat_server.apis.anthropic.responses import EVENT_STREAM, MessageWriter
from hotseat_server.apis.common.tokenizer import encode, on_tokenizer
from hotseat_server.chat.template import TemplatedChat
from hotseat_server.generation.events import ChoiceUpdate
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply

MESSAGES_PATH = "/v1/messages"


def anthropic_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(tags=["Anthropic"])

    @router.post(MESSAGES_PATH, openapi_extra=MessagesRequest.openapi())
    async def create_message(request: Request) -> Response:
        body, record = await MessagesRequest.read(request), RequestRecord.of(request.scope)
        if not body.stream:
            return Reply(_whole(pipeline, record, body))
        events = body.run(pipeline, record, partial(_events, record, body))
        return Reply(events, EVENT_STREAM, pipeline.settings().send_timeout)

    @router.post(f"{MESSAGES_PATH}/count_tokens", openapi_extra=CountTokensRequest.openapi())
    async def count_message_tokens(request: Request) -> Response:
        body = await CountTokensRequest.read(request)

        def work(model: LoadedModel) -> Json:
            text = TemplatedChat(body.conversation(), model.tokenizer, model.settings).render()
            return {"input_tokens": len(encode(model, text, False, "messages"))}

        return on_tokenizer(pipeline, request, body, work, has_template=True)

    return router


async def _whole(pipeline: Pipeline, record: RequestRecord, body: MessagesRequest) -> AsyncGenerator[Json, None]:
    async def collect(
        generation: RunningGeneration,
    ) -> AsyncGenerator[tuple[MessageWriter, Iterator[ChoiceUpdate]], None]:
        yield MessageWriter(body, generation, record.id), await generation.collect()

    # Running the generator to its end lets go of the model before the answer is written and sent.
    ((writer, updates),) = [each async for each in body.run(pipeline, record, collect)]
    await asyncio.to_thread(lambda: list(writer.write(next(updates))))
    yield writer.message()


async def _events(
    record: RequestRecord, body: MessagesRequest, generation: RunningGeneration
) -> AsyncGenerator[Json, None]:
    writer, has_started = MessageWriter(body, generation, record.id), False
    async with aclosing(generation.stream()) as stream:
        async for _, update in stream:
            # Only the first token tells what came from the cache, and until then the request can be run again.
            if not has_started:
                has_started = True
                yield {"type": "message_start", "message": writer.message()}
            for event in writer.write(update):
                yield event
