"""Serves a port, with a bound on its connections and on how long a client may keep one waiting."""

import asyncio
import contextlib
import logging
import math
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn, cast

from aiohttp import EMPTY_PAYLOAD, StreamReader, web
from aiohttp.http import HttpProcessingError

from hotseat_router.upstream import MAX_HEADER_BYTES
from hotseat_spec.settings import ServerSettings

Handler = Callable[[web.BaseRequest, Callable[[], bool]], Awaitable[web.StreamResponse]]
"""Gets a request, and a function that says whether an answer should now be the last on its connection."""

CHECK_SECONDS = 0.25
GRACE_SECONDS = 5.0
"""The least time that a client has to send a request's head, and the most that a stalled one can delay a shutdown."""
LINGER_SECONDS = 1.0
"""In a shutdown, a connection may be idle for this long, since a client may reuse it the moment that a stream ends."""
_BACKLOG = 4096
_BUFFER_BYTES = 16 << 10
# With no limit, the kernel would take megabytes for a client that does not read, and hide that it has stalled.
_UNSENT_BYTES = 128 << 10

_library_logger = logging.getLogger(f"{__name__}.aiohttp")
# A malformed request is the client's affair, and its bytes do not belong in the log.
_library_logger.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))
)


def listen(host: str, port: int) -> socket.socket:
    """The host `::` stands for every address, also on a machine with no IPv6."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listening = socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    # Sandboxes such as gVisor do not have this option.
    with contextlib.suppress(OSError):
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listening


@dataclass
class _Connection:
    transport: asyncio.Transport
    opened: float = field(default_factory=time.monotonic)
    request: web.BaseRequest | None = None
    progress: tuple[int, int, bool] = (0, 0, False)
    waited: float = 0
    """For how long the client has sent no request, or has read nothing of an answer."""
    head_bytes: int = 0
    """What has come since the latest request's body ended. aiohttp bounds each header, but takes 128 of them."""
    body: StreamReader = EMPTY_PAYLOAD
    """That of the latest request."""


class _Protocol(web.RequestHandler):
    connection: _Connection | None = None

    def data_received(self, data: bytes) -> None:
        if self.connection and self.connection.body.is_eof():
            self.connection.head_bytes += len(data)
        super().data_received(data)


class Listener(web.Server):
    def __init__(self, handler: Handler, settings: Callable[[], ServerSettings], max_connections: int) -> None:
        super().__init__(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_library_logger,
            # The limit is a setting that can change, so `_check` applies it.
            keepalive_timeout=24 * 3600,
            read_bufsize=_BUFFER_BYTES,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )
        self.is_leaving = False
        """Each answer closes its connection, so that the client's next request goes to another router."""
        self._answer, self._settings, self._max_connections = handler, settings, max_connections
        self._open: dict[web.RequestHandler, _Connection] = {}
        # The connections that have no request, with the one that has had none for longest first.
        self._idle: dict[web.RequestHandler, None] = {}
        self._accepting: asyncio.Server | None = None
        self._is_draining = False

    def __call__(self) -> web.RequestHandler:
        return _Protocol(self, loop=asyncio.get_running_loop(), **self._kwargs)

    async def serve(self, listening: socket.socket) -> NoReturn:
        self._accepting = await asyncio.get_running_loop().create_server(self, sock=listening, backlog=_BACKLOG)
        try:
            while True:
                await asyncio.sleep(CHECK_SECONDS)
                settings = self._settings()
                for connection in list(self._open.values()):
                    self._check(connection, settings)
        finally:
            self._accepting.close()
            for connection in list(self._open.values()):
                connection.transport.abort()

    async def drain(self) -> None:
        """Stops accepting, and returns once all connections have ended."""
        self._is_draining = True
        if self._accepting:
            self._accepting.close()
        while self._open:  # noqa: ASYNC110
            await asyncio.sleep(CHECK_SECONDS / 5)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._open[handler], self._idle[handler] = _Connection(transport), None
        cast(_Protocol, handler).connection = self._open[handler]
        if len(self._open) > self._max_connections:
            del self._idle[longest_idle := next(iter(self._idle))]
            self._open[longest_idle].transport.abort()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._open.pop(handler, None)
        self._idle.pop(handler, None)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if (connection := self._open.get(request.protocol)) is None:
            raise ConnectionResetError

        def should_close() -> bool:
            # A Service balances connections, not requests, so a kept-alive client would stay on one router.
            return self.is_leaving or time.monotonic() - connection.opened >= self._settings().max_connection_age

        connection.body, connection.head_bytes = request.content, 0
        if sum(len(name) + len(value) for name, value in request.raw_headers) > MAX_HEADER_BYTES:
            refusal = web.Response(status=431, text=f"The request's headers are over {MAX_HEADER_BYTES >> 10} KiB.")
            refusal.force_close()
            return refusal
        self._idle.pop(request.protocol, None)
        connection.request, connection.waited = request, 0
        try:
            response = await self._answer(request, should_close)
        finally:
            connection.request, connection.waited = None, 0
            if request.protocol in self._open:
                self._idle[request.protocol] = None
        # A client that waits for leave to send its body would otherwise have its next request taken for that body.
        if not response.prepared and (should_close() or not request.content.is_eof()):
            response.force_close()
        return response

    def _check(self, connection: _Connection, settings: ServerSettings) -> None:
        """Waits are counted in checks and not by the clock, so that a suspended machine cuts off no client."""
        unsent, request = connection.transport.get_write_buffer_size(), connection.request
        has_long_head = connection.head_bytes > 2 * MAX_HEADER_BYTES
        progress = unsent, request.writer.output_size if request else 0, has_long_head
        if has_long_head:
            # A body that came with its head counts too, but its request begins before the next check.
            patience = 0.0
        elif unsent:
            patience = GRACE_SECONDS + (0 if self._is_draining else settings.send_timeout or math.inf)
        elif request is None:
            patience = LINGER_SECONDS if self._is_draining else max(settings.timeout_keep_alive, GRACE_SECONDS)
        else:
            patience = math.inf
        connection.waited = connection.waited + CHECK_SECONDS if progress == connection.progress else 0
        connection.progress = progress
        if connection.waited > patience:
            connection.transport.abort()
