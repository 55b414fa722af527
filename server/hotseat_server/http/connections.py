"""Asks clients to reconnect. A Service balances connections, not requests, so a kept one never finds another pod."""

import time
from collections import OrderedDict
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MOST_TRACKED = 20_000


class Recycle:
    """Middleware that answers with `Connection: close` once a connection is `max_age()` seconds old."""

    def __init__(self, app: ASGIApp, max_age: Callable[[], float]) -> None:
        self._app = app
        self._max_age = max_age
        # ASGI does not say when a connection ends. A new one from the port of an old one is merely closed early.
        self._first_seen: OrderedDict[object, float] = OrderedDict()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = scope["client"]
        first_seen = self._first_seen.setdefault(client, time.monotonic())
        self._first_seen.move_to_end(client)
        if len(self._first_seen) > _MOST_TRACKED:
            self._first_seen.popitem(last=False)

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start" and time.monotonic() - first_seen >= self._max_age():
                self._first_seen.pop(client, None)
                message = {**message, "headers": [*message.get("headers", ()), (b"connection", b"close")]}
            await send(message)

        await self._app(scope, receive, send_marked)
