"""Runs an app on a socket that is already listening, with a bounded number of connections."""

import asyncio
import contextlib
import heapq
import math
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp

from hotseat_server.http.connections import Connection, in_pieces
from hotseat_spec.settings import ServerSettings

_LINGER_SECONDS = 1
_CHECK_SECONDS = 0.5
_ACCEPTS_PER_TURN = 256
_FULL_SECONDS = 0.01
_MAX_EVICTIONS = 64


class Listener(uvicorn.Server):
    """It accepts connections itself, since uvicorn cannot leave them in the backlog, and sees no TLS handshake.

    With `max_connections` open, it makes room by closing those that have been idle longest, and for `min_idle_seconds`.
    """

    def __init__(
        self,
        app: ASGIApp,
        settings: Callable[[], ServerSettings],
        *,
        max_connections: int = 64,
        min_idle_seconds: float = 0.02,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(
            uvicorn.Config(
                in_pieces(app), log_config=None, access_log=False, lifespan="off", ws="none", proxy_headers=False
            )
        )
        self.config.load()
        self._settings = settings
        self._max_connections = max_connections
        self._min_idle_seconds = min_idle_seconds
        self._tls = tls
        self._connections: set[Connection] = set()

    async def listen(self, listening: socket.socket) -> None:
        """Serves until `should_exit` is set and the requests have ended. It closes the socket."""
        async with asyncio.TaskGroup() as tasks:
            self._accepting = tasks.create_task(self._accept(listening, tasks))
            checking = tasks.create_task(self._check_progress())
            try:
                await self.serve(sockets=[])
            finally:
                self._accepting.cancel()
                checking.cancel()
                for connection in self._connections:
                    connection.cut()

    async def _accept(self, listening: socket.socket, tasks: asyncio.TaskGroup) -> NoReturn:
        with listening:
            listening.setblocking(False)
            while True:
                await _until_readable(listening)
                room = self._max_connections - len(self._connections)
                try:
                    for _ in range(min(room, _ACCEPTS_PER_TURN)):
                        tasks.create_task(self._open(self._add(listening.accept()[0])))
                except (BlockingIOError, ConnectionError):
                    pass
                except OSError:
                    # Something else has used up the descriptors, or the kernel's memory.
                    room = 0
                if room <= 0:
                    self._close_longest_idle()
                    await asyncio.sleep(_FULL_SECONDS)

    def _add(self, accepted: socket.socket) -> Connection:
        accepted.setblocking(False)
        # The setting can change while the server runs, and each new connection reads it from the config.
        self.config.timeout_keep_alive = math.ceil(self._settings().timeout_keep_alive)
        connection = Connection(accepted, self._connections.discard, config=self.config, server_state=self.server_state)
        self._connections.add(connection)
        return connection

    async def _open(self, connection: Connection) -> None:
        # A handshake that fails is the client's affair.
        with contextlib.suppress(OSError):
            await connection.loop.connect_accepted_socket(lambda: connection, connection.socket, ssl=self._tls)
        if connection.transport is None:
            self._connections.discard(connection)

    def _close_longest_idle(self) -> None:
        latest = time.monotonic() - self._min_idle_seconds
        idle = (each for each in self._connections if each.last_progress <= latest and not each.has_request)
        for connection in heapq.nsmallest(_MAX_EVICTIONS, idle, key=lambda each: each.last_progress):
            if not connection.has_unread_data():
                connection.cut()

    async def _check_progress(self) -> NoReturn:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            settings = self._settings()
            # However long the sleep took, it counts as one interval, so that a suspended machine cuts off no client.
            for connection in self._connections:
                connection.check_progress(_CHECK_SECONDS, settings, self.should_exit)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Lingers first, since a client may reuse its connection the moment that a stream ends."""
        self._accepting.cancel()
        busy_at = time.monotonic()
        while self._connections and time.monotonic() - busy_at < _LINGER_SECONDS:
            await asyncio.sleep(0.05)
            if self.server_state.tasks:
                busy_at = time.monotonic()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles signals, so uvicorn must not."""
        yield


async def _until_readable(listening: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listening.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(listening.fileno())


def url_of(listening: socket.socket, has_tls: bool = False) -> str:
    host, port = listening.getsockname()[:2]
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
