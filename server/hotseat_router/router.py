"""Puts the parts of a router together, runs them, and takes them down in order."""

import asyncio
import logging
import resource
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError

from hotseat_router.api import Api
from hotseat_router.bodies import Bodies
from hotseat_router.dispatch import Dispatcher
from hotseat_router.fleet import Fleet
from hotseat_router.holding import Holding
from hotseat_router.listener import Listener
from hotseat_router.metrics import Metrics
from hotseat_router.upstream import Upstream, make_session
from hotseat_spec.access import read_key_digests
from hotseat_spec.routing import DEMAND_PATH, DEMAND_SECONDS, RouterStatus, Routes
from hotseat_spec.settings import ServerSettings
from hotseat_tracing.switch import Tracing

logger = logging.getLogger(__name__)

LEAVE_SECONDS = 5.0
"""After SIGTERM, new connections arrive until every node has heard that the pod is leaving its Service."""
RELOAD_SECONDS = 0.1
_KEY_RELOAD_SECONDS = 1
# At the end of a drain, the held requests get this long to send their clients an error.
_FLUSH_SECONDS = 0.5
_MAX_REQUESTS = 4096
_STATUS_CONNECTIONS = 64


@dataclass(frozen=True, kw_only=True)
class Setup:
    routes: Path
    initial_routes: Path | None
    key_folders: Sequence[Path]
    api_socket: socket.socket
    status_socket: socket.socket


async def run(setup: Setup, signals: asyncio.Queue[None]) -> None:
    """Serves until the first signal, and then drains. A second signal ends it at once."""
    tracing = Tracing("hotseat-router")
    async with make_session(keeps_alive=True) as pooled, make_session(keeps_alive=False) as fresh:
        try:
            async with asyncio.TaskGroup() as tasks:
                await _Router(setup, Upstream(pooled, fresh, Bodies()), tracing, tasks).run(signals)
                # This cancels the group's tasks.
                raise _Stopped
        except* _Stopped:
            await tracing.close()


class _Stopped(Exception):
    pass


class _Router:
    def __init__(self, setup: Setup, upstream: Upstream, tracing: Tracing, tasks: asyncio.TaskGroup) -> None:
        self._setup, self._tracing, self._tasks = setup, tracing, tasks
        self._fleet = Fleet(upstream.pooled, tasks)
        self._holding = Holding(self._fleet)
        self._metrics = Metrics(self._fleet, self._holding)
        self._dispatcher = Dispatcher(self._fleet, self._holding, upstream, self._metrics)
        # A request takes two descriptors. Half as many connections again may be idle, or be told that it is full.
        max_requests = min(_MAX_REQUESTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)
        self._api = Api(self._dispatcher, self._holding, self._metrics, tracing, max_requests)
        self._api.keys = frozenset() if setup.key_folders else None
        self._listener = Listener(self._api.handle, lambda: self._fleet.routes.server, max_requests * 3 // 2)

    async def run(self, signals: asyncio.Queue[None]) -> None:
        setup, defaults = self._setup, ServerSettings()
        self._tasks.create_task(self._follow_routes())
        self._tasks.create_task(self._tracing.follow(lambda: self._fleet.routes.server.otlp_traces_endpoint))
        if setup.key_folders:
            self._tasks.create_task(self._follow_keys())
        self._tasks.create_task(self._listener.serve(setup.api_socket))
        self._tasks.create_task(
            Listener(self._report, lambda: defaults, _STATUS_CONNECTIONS).serve(setup.status_socket)
        )
        await signals.get()
        logger.info("Stopping once the requests have ended. Another signal cuts them off.")
        self._listener.is_leaving = True
        waits = [self._tasks.create_task(self._drain()), self._tasks.create_task(signals.get())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)

    async def _drain(self) -> None:
        await asyncio.sleep(LEAVE_SECONDS)
        try:
            await asyncio.wait_for(self._listener.drain(), self._fleet.routes.rollout.drain_timeout)
        except TimeoutError:
            self._holding.refuse("The router shut down before a replica could take the request.")
            await asyncio.sleep(_FLUSH_SECONDS)

    def _status(self) -> RouterStatus:
        is_ready = self._fleet.is_ready and self._api.keys != frozenset() and not self._listener.is_leaving
        return RouterStatus(
            ready=is_ready,
            held=self._holding.held,
            running=self._holding.running,
            idle_seconds=self._holding.idle_seconds,
            requests=self._holding.requests,
            routes_id=self._fleet.routes.id,
        )

    async def _report(self, request: web.BaseRequest, should_close: Callable[[], bool]) -> web.Response:
        """The status port."""
        if request.path == "/health":
            return web.json_response({"alive": True})
        if request.path == "/ready":
            return web.json_response({"ready": (is_ready := self._status().ready)}, status=200 if is_ready else 503)
        if request.path == "/metrics":
            return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})
        if request.path == DEMAND_PATH:
            await self._holding.until_demand(DEMAND_SECONDS)
        elif request.path != "/status":
            return web.Response(status=404)
        return web.json_response(self._status().model_dump(mode="json"))

    async def _follow_routes(self) -> NoReturn:
        """Polling sees the kubelet's swap of a symbolic link, which notifications for the file would miss."""
        latest, has_own = b"", False
        while True:
            text = _read(self._setup.routes)
            has_own |= bool(text)
            if not has_own and self._setup.initial_routes:
                text = _read(self._setup.initial_routes)
            if text and text != latest:
                latest = text
                self._set_routes(text)
            await asyncio.sleep(RELOAD_SECONDS)

    def _set_routes(self, text: bytes) -> None:
        try:
            routes = Routes.model_validate_json(text)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the file"
            logger.error("The routes cannot be read, so they stay as they were. In %s: %s.", where, problem["msg"])
        else:
            logger.info("The routes have %d models and %d pods", len(routes.models), len(routes.pods))
            self._dispatcher.set_routes(routes)

    async def _follow_keys(self) -> NoReturn:
        latest: dict[Path, frozenset[bytes]] = {}
        while True:
            for folder in self._setup.key_folders:
                if (digests := read_key_digests(folder)) is not None and digests != latest.get(folder):
                    logger.info("Read %d API keys from %s", len(digests), folder)
                    latest[folder] = digests
                    self._api.keys = frozenset().union(*latest.values())
            await asyncio.sleep(_KEY_RELOAD_SECONDS)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().strip()
    except OSError:
        return b""
