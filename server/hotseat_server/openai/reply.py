"""Sends an answer while it is being made, and stops making it when the client hangs up."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from hotseat_server.errors import ApiError, as_api_error
from hotseat_server.openai.shapes import Json, error_body

# The last one keeps nginx from collecting the stream before it passes it on.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def error_response(error: ApiError) -> Response:
    return JSONResponse(error_body(error), error.status, error.headers)


class Reply(Response):
    """Nothing is sent before the first body, so an error until then gets its proper status. Later it is an event."""

    def __init__(self, bodies: AsyncGenerator[Json, None], stream: bool) -> None:
        super().__init__()
        self._bodies = bodies
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            # This also comes when the answer is complete, but by then there is only tidying up to interrupt.
            answering.cancel()

        async with aclosing(self._bodies), asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(wait_for_hang_up())
            answering.add_done_callback(lambda _: watching.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            first = await anext(self._bodies)
        except Exception as error:
            return await error_response(as_api_error(error))(scope, receive, send)
        if not self._stream:
            return await Response(msgspec.json.encode(first), media_type="application/json")(scope, receive, send)

        async def send_event(body: Json) -> None:
            # In ASCII, since some clients also split lines at characters such as U+2028.
            event = f"data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()
            await send({"type": "http.response.body", "body": event, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        try:
            await send_event(first)
            async for body in self._bodies:
                await send_event(body)
        except Exception as error:
            await send_event(error_body(as_api_error(error)))
        return await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
