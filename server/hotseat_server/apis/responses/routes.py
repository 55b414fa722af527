"""Creates responses, and gives or deletes the stored ones."""

import socket
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from hotseat_server.apis.responses.history import Item
from hotseat_server.apis.responses.inputs import ReferenceItem
from hotseat_server.apis.responses.requests import CONTEXT_FULL, ResponseRequest
from hotseat_server.apis.responses.store import ResponseStore, new_response_id
from hotseat_server.apis.responses.writer import ResponseWriter, event_stream
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.generation.rerun import note_entry
from hotseat_server.http.errors import ApiError, as_api_error
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply, json_response
from hotseat_spec.paths import replica_tag

RESPONSES_PATH = "/v1/responses"


def response_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix=RESPONSES_PATH, tags=["Responses"])
    store = ResponseStore(lambda: pipeline.settings().response_store_size)
    tag = replica_tag(socket.gethostname())

    async def answer(
        record: RequestRecord, body: ResponseRequest, writer: ResponseWriter
    ) -> AsyncGenerator[Json, None]:
        inputs: list[Item] = []
        note_entry(pipeline.host, body.model, record)
        try:
            # The store is read before the model is asked for, so that an id that is not found wakes nothing.
            history = store.history(record.key, body.previous_response_id) if body.previous_response_id else []
            for item in body.input:
                inputs.append(store.item(record.key, item.id) if isinstance(item, ReferenceItem) else item.plain())
            body.set_items(history + inputs)
            async with aclosing(body.run(pipeline, record, writer.write)) as events:
                async for event in events:
                    yield event
        except Exception as error:
            writer.stop(problem := as_api_error(error))
            if body.stream and problem.code == CONTEXT_FULL:
                # This starts the stream, since Codex recognizes a full context only inside one.
                yield writer.progress()
            raise problem from None
        finally:
            if writer.status == "in_progress":
                writer.stop(None)
            writer.is_stored = False
            # A client that has had part of a stream may refer to that part.
            if body.store and writer.items and (body.stream or writer.has_finished):
                fields, outputs = writer.own_fields() | {"store": True}, [item.plain() for item in writer.items]
                writer.is_stored = store.put(record.key, body.echo, fields, inputs, outputs)
        for last in writer.last_events() if body.stream else [writer.response()]:
            yield last

    @router.post("", openapi_extra=ResponseRequest.openapi())
    async def create_response(request: Request) -> Response:
        body = await ResponseRequest.read(request)
        writer = ResponseWriter(body, new_response_id(tag))
        bodies = answer(RequestRecord.of(request.scope), body, writer)
        if not body.stream:
            return Reply(bodies)
        return Reply(bodies, event_stream(writer, body.echo), pipeline.settings().send_timeout)

    @router.get("/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError(400, "stream is not supported for a stored response.", "stream")
        return json_response(store.get(RequestRecord.of(request.scope).key, response_id))

    @router.delete("/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Json:
        store.delete(RequestRecord.of(request.scope).key, response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return router
