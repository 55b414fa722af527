"""Sends an answer while it is being made, and stops making it when the client hangs up or stops reading."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hotseat_server.http.errors import ApiError, as_api_error
from hotseat_server.http.record import RequestRecord

Json = dict[str, Any]

# The last one keeps nginx from collecting the stream before it passes it on.
_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_KOBOLD_ERRORS = {401: "unauthorized", 429: "service_unavailable", 503: "service_unavailable"}


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    return json_response(_error_body(error, RequestRecord.of(scope)), error.status, error.headers)


def _is_kobold(record: RequestRecord) -> bool:
    return record.path.startswith(("/api/", "/props"))


def _error_body(error: ApiError, record: RequestRecord) -> Json:
    """In the shape of the route's API."""
    # The message may quote the prompt, so the log does not get it.
    record.facts["error"] = error.code or error.param or error.status
    if record.path.startswith(("/v1/model/", "/v1/lora/", "/v1/soft_prompt/")):
        return {"status": "error", "message": str(error)}
    if _is_kobold(record):
        kind = _KOBOLD_ERRORS.get(error.status, "bad_input" if error.status < 500 else "server_error")
        return {"detail": {"msg": str(error), "type": kind}}
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class Reply(Response):
    """Nothing is sent before the first body, so an error until then gets its proper status. Later it is an event."""

    def __init__(self, bodies: AsyncGenerator[Json, None], stream: bool = False, send_timeout: float = 0) -> None:
        super().__init__()
        self._bodies = bodies
        self._stream = stream
        self._send_timeout = send_timeout or None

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
            return await error_response(as_api_error(error), scope)(scope, receive, send)
        if not self._stream:
            return await json_response(first)(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        return await self._send_events(first, RequestRecord.of(scope), send)

    async def _send_events(self, first: Json, record: RequestRecord, send: Send) -> None:
        is_kobold = _is_kobold(record)

        def event(body: Json, name: str = "message") -> bytes:
            # In ASCII, since some clients also split lines at characters such as U+2028.
            data = f"data: {json.dumps(body, separators=(',', ':'))}\n\n"
            return (f"event: {name}\n{data}" if is_kobold else data).encode()

        end = b""
        try:
            body: Json | None = first
            while body is not None:
                try:
                    async with asyncio.timeout(self._send_timeout):
                        await send({"type": "http.response.body", "body": event(body), "more_body": True})
                except TimeoutError:
                    await self._bodies.aclose()
                    raise ApiError(408, f"The client read nothing for {self._send_timeout:g} s.") from None
                body = await anext(self._bodies, None)
        except Exception as error:
            problem = as_api_error(error)
            # Lite prints the token of any event, and SillyTavern shows what is under `error`.
            more = {"token": "", "error": {"message": str(problem)}} if is_kobold else {}
            end = event(_error_body(problem, record) | more, "error")
        # SillyTavern parses every event of a Kobold stream as JSON.
        await send({"type": "http.response.body", "body": end if is_kobold else end + b"data: [DONE]\n\n"})
