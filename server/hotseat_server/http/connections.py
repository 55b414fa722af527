"""One client's connection: how long it may keep the server waiting, and when it is asked to reconnect."""

import asyncio
import contextlib
import math
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from hotseat_spec.paths import BODY_SECONDS
from hotseat_spec.settings import ServerSettings

_OPENED = "hotseat_connection_opened"
# A stalled request first gets an error from its route. Its connection is cut this much later. This is also the least
# time that a client has to send its request, and the most that a stalled client can delay a shutdown.
_GRACE_SECONDS = 5
_PIECE_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    """uvicorn's connection, with a deadline on each wait for the client. It exists from before the TLS handshake."""

    def __init__(self, accepted: socket.socket, on_lost: Callable[["Connection"], None], **arguments: Any) -> None:
        self.last_progress = time.monotonic()
        # ASGI does not tell a request when its connection was opened.
        super().__init__(app_state={_OPENED: self.last_progress}, **arguments)
        self.socket = accepted
        self._on_lost = on_lost
        self._stalled_seconds = 0.0
        self._unsent_bytes = 0
        # When a client pipelines its requests, uvicorn's `cycle` is the last to arrive, and this is the one that runs.
        self._answering: RequestResponseCycle | None = None

    @property
    def has_request(self) -> bool:
        return self._answering is not None and not self._answering.response_complete

    def has_unread_data(self) -> bool:
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def cut(self) -> None:
        """Ends the connection in any state. The transport's `close` would wait for the client to read."""
        with contextlib.suppress(OSError):
            if self._unsent_bytes or (self.transport and self.transport.is_closing()):
                # With no time to linger, the kernel drops what it holds for this client too.
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.socket.shutdown(socket.SHUT_RDWR)

    def check_progress(self, elapsed: float, settings: ServerSettings, is_stopping: bool) -> None:
        """Cuts the connection if its client has kept it waiting for too long."""
        unsent = self.transport.get_write_buffer_size() if self.transport else 0
        if unsent < self._unsent_bytes or (unsent and not self._unsent_bytes):
            self._note_progress()
        self._unsent_bytes = unsent
        patience = self._patience(settings)
        if patience == math.inf:
            self._stalled_seconds = 0
        elif self._stalled_seconds >= (_GRACE_SECONDS if is_stopping else patience):
            self.cut()
        else:
            self._stalled_seconds += elapsed

    def _patience(self, settings: ServerSettings) -> float:
        """How long the client may take over what the connection now waits for. Infinite if it waits for the server."""
        if self._unsent_bytes:
            return (settings.send_timeout or math.inf) + _GRACE_SECONDS
        if not self.has_request:
            return max(settings.timeout_keep_alive, _GRACE_SECONDS)
        is_reading = not (self.flow.read_paused or self.cycle.waiting_for_100_continue or self.pipeline)
        return BODY_SECONDS + _GRACE_SECONDS if is_reading and self.cycle.more_body else math.inf

    def _note_progress(self) -> None:
        self.last_progress, self._stalled_seconds = time.monotonic(), 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # TLS would buffer eight times as much.
        transport.set_write_buffer_limits(_PIECE_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_lost(self)
        if self._answering is not None and self.has_request:
            self._answering.disconnected = True
            self._answering.message_event.set()
        super().connection_lost(exc)
        self._unset_keepalive_if_required()

    def on_message_begin(self) -> None:
        # Later parts of the head do not count as progress, or a client could make a head last for ever.
        super().on_message_begin()
        self._note_reading()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._note_reading()
        if not self.pipeline:
            self._answering = self.cycle

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if self.has_request:
            self._note_reading()

    def _note_reading(self) -> None:
        """What a client sends does not make up for an answer that it does not read."""
        if not self._unsent_bytes:
            self._note_progress()

    def on_response_complete(self) -> None:
        self._note_progress()
        if self.pipeline and not self.transport.is_closing():
            self._answering, _ = self.pipeline[-1]
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._note_progress()
        super().resume_writing()


def in_pieces(app: ASGIApp) -> ASGIApp:
    """Sends a large answer piece by piece. Given all at once, TLS would hide how much of it the client has read."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_pieces(message: Message) -> None:
            # An event of a stream stays whole, since its send may be cancelled and followed by an error event.
            if len(body := message.get("body", b"")) <= _PIECE_BYTES or message.get("more_body"):
                return await send(message)
            for start in range(0, len(body), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                await send({**message, "body": body[start:end], "more_body": end < len(body)})
            return None

        await app(scope, receive, send_pieces)

    return call


class Recycle:
    """Middleware that answers with `Connection: close` once a connection is `max_age()` seconds old.

    A Service balances connections, not requests, so a kept-alive client would stay on one pod.
    """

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
