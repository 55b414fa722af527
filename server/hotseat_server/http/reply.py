"""Sends an answer while it is being made, and stops making it when the client hangs up or stops reading."""

import asyncio
import json
import math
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
from hotseat_spec.paths import PING_SECONDS, PINGS_HEADER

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
    ping: Callable[[], bytes] | None = None
    """Makes the event to send during a long silence, for clients that would give up. The first sends the status 200."""


def sse_frame(body: Json, event: bytes = b"") -> bytes:
    data = msgspec.json.encode(body)
    if not data.isascii():
        # Some clients also split lines at characters such as U+2028. Only the slower encoder can escape them.
        data = json.dumps(body, separators=(",", ":")).encode()
    return b"event: %b\ndata: %b\n\n" % (event, data) if event else b"data: %b\n\n" % data


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class _Events:
    """The sending end of one stream, which the answer and the pings share."""

    def __init__(self, stream: EventStream, send: Send, *, may_ping_first: bool) -> None:
        self.stream = stream
        self.has_started = False
        self._send = send
        self._now = asyncio.get_running_loop().time
        # This is infinite while the answer is sending, and after its end.
        self._ping_at = self._now() + PING_SECONDS if may_ping_first else math.inf
        self._between_pings = asyncio.Event()
        self._between_pings.set()

    def stop_pings(self) -> None:
        self._ping_at = math.inf

    async def send(self, data: bytes, *, is_last: bool = False) -> None:
        self.stop_pings()
        if not self._between_pings.is_set():
            await self._between_pings.wait()
        await self._write(data, is_last)
        if not is_last:
            self._ping_at = self._now() + PING_SECONDS

    async def ping_in_silences(self, ping: Callable[[], bytes]) -> None:
        """An event only moves the time that this task looks at when it wakes, so a token costs no timer."""
        while True:
            if (left := self._ping_at - self._now()) > 0:
                await asyncio.sleep(min(left, PING_SECONDS))
                continue
            self._ping_at = self._now() + PING_SECONDS
            self._between_pings.clear()
            await self._write(ping(), False)
            self._between_pings.set()

    async def _write(self, data: bytes, is_last: bool) -> None:
        if not self.has_started:
            self.has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


class Reply(Response):
    """Sends the one body that `bodies` yields, or each body as an event of `stream`.

    Nothing is sent before the first body or the first ping. An error until then goes to the application's handler,
    which gives it its proper status and shape. A later error is the stream's last event. `bodies` never learns of a
    ping, so a request that has had only pings can still be run again.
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

        # A router that pings the client itself needs an error's status, to try another replica.
        may_ping_first = PINGS_HEADER not in RequestRecord.of(scope).headers
        events = _Events(self._stream, send, may_ping_first=may_ping_first) if self._stream else None
        async with aclosing(self._bodies), asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(events, scope, receive, send))
            watching = tasks.create_task(wait_for_disconnect())
            answering.add_done_callback(lambda _: watching.cancel())
            if events and events.stream.ping:
                pinging = tasks.create_task(events.ping_in_silences(events.stream.ping))
                answering.add_done_callback(lambda _: pinging.cancel())

    async def _answer(self, events: _Events | None, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            first = await anext(self._bodies)
        except Exception as error:
            if events and events.has_started:
                return await _end_with(error, events, scope)
            if events:
                events.stop_pings()
            response = await scope["app"].exception_handlers[ApiError](Request(scope), as_api_error(error))
            await response(scope, receive, send)
            return None
        if events is None:
            return await json_response(first)(scope, receive, send)
        try:
            await self._send_events(events, first)
        except Exception as error:
            return await _end_with(error, events, scope)
        return await events.send(events.stream.terminator, is_last=True)

    async def _send_events(self, events: _Events, first: Json) -> None:
        body: Json | None = first
        while body is not None:
            try:
                async with AwakeTimeout(self._send_timeout):
                    await events.send(events.stream.frame(body))
            except TimeoutError:
                await self._bodies.aclose()
                raise ApiError(408, f"The client read nothing for {self._send_timeout:g} s.") from None
            body = await anext(self._bodies, None)


async def _end_with(error: Exception, events: _Events, scope: Scope) -> None:
    problem = as_api_error(error)
    RequestRecord.of(scope).note_error(problem)
    await events.send(events.stream.frame_error(problem) + events.stream.terminator, is_last=True)
