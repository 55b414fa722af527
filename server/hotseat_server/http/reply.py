"""Sends an answer while it is being made, and stops making it when the client hangs up or stops reading."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotseat_server.http.errors import ApiError, as_api_error
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.timeouts import AwakeTimeout

Json = dict[str, Any]

# x-accel-buffering keeps nginx from collecting the whole stream before it passes any of it on.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


@dataclass(frozen=True, kw_only=True)
class EventStream:
    """How a dialect frames its server-sent events."""

    frame: Callable[[Json], bytes]
    frame_error: Callable[[ApiError], bytes]
    """For an error that comes after the response's status has been sent."""
    terminator: bytes = b""
    ping: bytes = b""
    """The event to send during a long silence, for clients that would give up. The first also sends the status 200."""


def sse_frame(body: Json, event: bytes = b"") -> bytes:
    data = msgspec.json.encode(body)
    if not data.isascii():
        # Some clients also split lines at characters such as U+2028. Only the slower encoder can escape them.
        data = json.dumps(body, separators=(",", ":")).encode()
    return b"event: %b\ndata: %b\n\n" % (event, data) if event else b"data: %b\n\n" % data


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Reply(Response):
    """Sends the one body that `bodies` yields, or each body as an event of `stream`.

    Nothing is sent before the first body. An error until then goes to the application's handler, which gives it its
    proper status and shape. A later error is the stream's last event.
    """

    def __init__(
        self, bodies: AsyncGenerator[Json, None], stream: EventStream | None = None, send_timeout: float = 0
    ) -> None:
        super().__init__()
        self._bodies = bodies
        self._stream = stream
        self._send_timeout = send_timeout or None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            # The disconnect message also comes once the answer is complete, when there is nothing left to interrupt.
            answering.cancel()

        async with aclosing(self._bodies), asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(wait_for_disconnect())
            answering.add_done_callback(lambda _: watching.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            first = await anext(self._bodies)
        except Exception as error:
            response = await scope["app"].exception_handlers[ApiError](Request(scope), as_api_error(error))
            await response(scope, receive, send)
            return
        if self._stream is None:
            await json_response(first)(scope, receive, send)
        else:
            await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
            await self._send_events(self._stream, first, RequestRecord.of(scope), send)

    async def _send_events(self, stream: EventStream, first: Json, record: RequestRecord, send: Send) -> None:
        end = b""
        try:
            body: Json | None = first
            while body is not None:
                try:
                    async with AwakeTimeout(self._send_timeout):
                        await send({"type": "http.response.body", "body": stream.frame(body), "more_body": True})
                except TimeoutError:
                    await self._bodies.aclose()
                    raise ApiError(408, f"The client read nothing for {self._send_timeout:g} s.") from None
                body = await anext(self._bodies, None)
        except Exception as error:
            problem = as_api_error(error)
            record.note_error(problem)
            end = stream.frame_error(problem)
        await send({"type": "http.response.body", "body": end + stream.terminator})
