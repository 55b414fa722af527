"""Puts the parts of a server together, runs them, and takes them down in order."""

import asyncio
import contextlib
import logging
import math
import signal
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from hotseat_engine.process.launcher import Launcher
from hotseat_server.access import ApiKeys, RequireKey
from hotseat_server.app import make_app, status_routes
from hotseat_server.connections import Recycle
from hotseat_server.console import ProgressDisplay, log_throughput
from hotseat_server.follow import Follow
from hotseat_server.metrics import Metrics
from hotseat_server.openai.routes import openai_routes
from hotseat_server.switching.gate import Gate
from hotseat_server.switching.loader import Loader
from hotseat_server.switching.note import AttemptNote
from hotseat_server.switching.supervisor import Supervisor
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ServerSettings

logger = logging.getLogger(__name__)

# For the error events of requests that were cut off to reach their clients.
_FAREWELL_SECONDS = 2
_LINGER_SECONDS = 1


class _Listener(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Callable[[], ServerSettings]) -> None:
        # Proxy headers would hide which connection a request came on.
        super().__init__(
            uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", proxy_headers=False)
        )
        self._settings = settings

    async def on_tick(self, counter: int) -> bool:
        # Each new connection reads this.
        self.config.timeout_keep_alive = math.ceil(self._settings().timeout_keep_alive)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A client may reuse its connection the moment that a stream ends. It gets that one more answer."""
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
        """Signals are `serve`'s to handle."""
        yield


async def serve(
    launcher: Launcher,
    follow: Follow,
    api_socket: socket.socket,
    status_socket: socket.socket | None,
    state: Path | None,
    keys_folder: Path | None,
) -> bool:
    """Serves until SIGTERM or SIGINT, and returns True, or until it cannot go on."""
    gate = Gate()
    metrics = Metrics(gate)
    loader = Loader(launcher, metrics, ProgressDisplay())
    supervisor = Supervisor(loader, gate, AttemptNote(state), metrics)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    keys = ApiKeys(keys_folder) if keys_folder else None

    def settings() -> ServerSettings:
        return supervisor.assignment.server if supervisor.assignment else ServerSettings()

    def status() -> ServerStatus:
        now = supervisor.status()
        return now.model_copy(update={"ready": False, "error": keys.failure}) if keys and keys.failure else now

    app: ASGIApp = make_app([openai_routes(gate, metrics), status_routes(status, metrics)])
    app = RequireKey(app, keys) if keys else app
    api = _Listener(Recycle(app, lambda: 0 if supervisor.is_leaving else settings().max_connection_age), settings)
    probes = _Listener(make_app([status_routes(status, metrics)]), settings)
    listeners = [asyncio.create_task(api.serve([api_socket]))]
    if status_socket is not None:
        listeners.append(asyncio.create_task(probes.serve([status_socket])))
    logger.info("OpenAI API: %s/v1", _url(api_socket))
    logger.info("Probes: %s/health, /ready, /status and /metrics", _url(status_socket or api_socket))
    supervising = asyncio.create_task(supervisor.run())
    jobs = [follow(supervisor), log_throughput(metrics.totals, lambda: not settings().disable_log_stats)]
    helpers = [asyncio.create_task(job) for job in (*jobs, *([keys.follow()] if keys else []))]
    told_to_stop = asyncio.create_task(signals.get())
    ended, _ = await asyncio.wait(
        [told_to_stop, supervising, *helpers, *listeners], return_when=asyncio.FIRST_COMPLETED
    )

    supervisor.stop()
    for helper in helpers:
        helper.cancel()
    api.should_exit = True
    if running := metrics.totals().running:
        logger.info("Stopping once %d running requests finish. Another signal cuts them off.", running)
    told_again = asyncio.create_task(signals.get())
    await asyncio.wait(
        [listeners[0], told_again], timeout=gate.limits.drain_timeout, return_when=asyncio.FIRST_COMPLETED
    )
    await loader.close("The server shut down before the request finished.")
    probes.should_exit = True
    await asyncio.wait([supervising, *listeners], timeout=_FAREWELL_SECONDS)
    for task in ended:
        task.result()
    return told_to_stop in ended


def _url(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
