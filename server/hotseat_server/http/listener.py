"""Runs an app on a socket that is already listening."""

import asyncio
import contextlib
import math
import socket
import ssl
import time
from collections.abc import Callable, Iterator

import uvicorn
from starlette.types import ASGIApp

from hotseat_server.http.connections import TimedConnection
from hotseat_spec.settings import ServerSettings

_LINGER_SECONDS = 1


class Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Callable[[], ServerSettings], tls: ssl.SSLContext | None = None) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=TimedConnection,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                proxy_headers=False,
            )
        )
        self.config.load()
        self.config.ssl = tls
        self._settings = settings

    async def on_tick(self, counter: int) -> bool:
        # The setting can change while the server runs, and each new connection reads it from the config.
        self.config.timeout_keep_alive = math.ceil(self._settings().timeout_keep_alive)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Lingers first, since a client may reuse its connection the moment that a stream ends."""
        for server in self.servers:
            server.close()
        busy_at = time.monotonic()
        while self.server_state.connections and time.monotonic() - busy_at < _LINGER_SECONDS:
            await asyncio.sleep(0.05)
            if self.server_state.tasks:
                busy_at = time.monotonic()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles signals, so uvicorn must not."""
        yield


def url_of(listening: socket.socket, has_tls: bool = False) -> str:
    host, port = listening.getsockname()[:2]
    return f"{'https' if has_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
