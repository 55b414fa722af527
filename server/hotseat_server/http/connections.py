"""Asks clients to reconnect. A Service balances connections, not requests, so a kept-alive client stays on one pod."""

import time
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_OPENED = "hotseat_connection_opened"


class TimedConnection(HttpToolsProtocol):
    """Tells each request when its connection was opened, which ASGI does not."""

    def __init__(self, *, app_state: dict[str, Any], **arguments: Any) -> None:
        super().__init__(app_state=app_state | {_OPENED: time.monotonic()}, **arguments)


class Recycle:
    """Middleware that answers with `Connection: close` once a TimedConnection is `max_age()` seconds old."""

    def __init__(self, app: ASGIApp, max_age: Callable[[], float]) -> None:
        self._app = app
        self._max_age = max_age

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        opened = scope["state"][_OPENED]

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start" and time.monotonic() - opened >= self._max_age():
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        await self._app(scope, receive, send_marked)
