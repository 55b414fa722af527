"""Puts the parts of a server together, runs them, and takes them down in order."""

import asyncio
import gc
import logging
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter
from starlette.types import ASGIApp

from hotseat_engine.process.launcher import Launcher
from hotseat_server.apis.about import about_routes, status_routes
from hotseat_server.apis.admin.adapters import adapter_routes
from hotseat_server.apis.admin.guard import AdminGuard
from hotseat_server.apis.admin.routes import admin_routes
from hotseat_server.apis.app import make_api, make_app
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.apis.trials import TrialRoutes
from hotseat_server.cli.setup import Setup
from hotseat_server.generation.admission import THREADS
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.heap import HeapTrimmer
from hotseat_server.hosting.history import StateFolder
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.inline import InlineLoading
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.http.connections import Recycle
from hotseat_server.http.descriptors import Capacity
from hotseat_server.http.forwarded import Routers
from hotseat_server.http.listener import Listener, url_of
from hotseat_server.metrics.server import Metrics
from hotseat_server.metrics.traces import with_traces
from hotseat_server.terminal.console import ProgressDisplay, log_throughput
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ServerSettings, SharingSettings
from hotseat_tracing.switch import Tracing

logger = logging.getLogger(__name__)

# At shutdown, the requests that were cut off get this long to send their clients an error.
_FLUSH_SECONDS = 2
# An engine that has not ended by then is killed with the launcher.
_CLOSE_SECONDS = 5
# A client of a full server has this long for its TLS handshake and its request's head. A probe may wait as long.
_MIN_IDLE_SECONDS = 0.5


async def serve(launcher: Launcher, setup: Setup) -> bool:
    """Returns True after SIGTERM or SIGINT, and False if the server cannot go on."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    host, key_folder = Host(launcher, StateFolder(setup.state), TrialRoutes()), setup.keys.folder
    host.events.on_progress, host.events.on_release = ProgressDisplay(), HeapTrimmer().trim_soon
    host.hostname = socket.gethostname() if setup.is_in_pod else None
    metrics, manager = Metrics(host), ModelManager(host, setup.first)
    host.arbiter.configure(SharingSettings.model_validate(setup.overrides.get("sharing", {})))
    if setup.catalog is not None:
        host.policy = InlineLoading(host, manager, setup.catalog)
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)

    by_flags = ServerSettings.model_validate(setup.overrides.get("server", {}))

    def settings() -> ServerSettings:
        """The owner's settings, and never those of a model that a client asked for."""
        assignment = host.assignment if setup.follow else manager.chosen
        return assignment.server if assignment else by_flags

    def status() -> ServerStatus:
        if key_folder and key_folder.failure:
            return host.status().model_copy(update={"ready": False, "error": key_folder.failure})
        return host.status()

    pipeline = Pipeline(host, metrics, settings)
    capacity, tracing = Capacity.of_process(), Tracing("hotseat")
    app = with_traces(_api(pipeline, manager, setup, status_routes(status, metrics), capacity.api_requests), tracing)
    recycling = Recycle(app, lambda: 0 if host.default.supervisor.is_leaving else settings().max_connection_age)
    routers = Routers()
    api = Listener(
        routers.believe(recycling),
        settings,
        max_connections=capacity.api_connections,
        min_idle_seconds=_MIN_IDLE_SECONDS,
        tls=setup.tls,
    )
    probes = Listener(
        routers.notice(make_app([status_routes(status, metrics)])),
        settings,
        max_connections=capacity.status_connections,
    )
    listeners = [asyncio.create_task(api.listen(setup.api_socket))]
    url = url_of(setup.api_socket, setup.tls is not None)
    if setup.status_socket is not None:
        listeners.append(asyncio.create_task(probes.listen(setup.status_socket)))
    if not settings().no_ui:
        logger.info("Web page: %s/", url)
    for dialect in DIALECTS:
        logger.info("%s: %s%s", dialect.title, url, dialect.base_path)
    logger.info("Documentation: %s/docs", url)
    logger.info(
        "Probes: %s/health, /ready, /status and /metrics", url_of(setup.status_socket) if setup.status_socket else url
    )
    # Without the freeze, full garbage collections are slow and rare, and the cycles of failed requests pile up.
    gc.freeze()
    supervising = asyncio.create_task(host.run())
    jobs = [
        setup.follow(host) if setup.follow else manager.start(),
        log_throughput(metrics.by_model, lambda: not settings().disable_log_stats),
        tracing.follow(lambda: settings().otlp_traces_endpoint),
        *([key_folder.follow()] if key_folder else []),
    ]
    background = [asyncio.create_task(job) for job in jobs]
    told_to_stop = asyncio.create_task(signals.get())
    ended, _ = await asyncio.wait(
        [told_to_stop, supervising, *background, *listeners], return_when=asyncio.FIRST_COMPLETED
    )

    failures = [error for task in ended if (error := task.exception())]
    for error in failures:
        logger.error("The server stops, since a part of it failed", exc_info=error)

    host.stop()
    for task in background:
        task.cancel()
    api.should_exit = True
    if running := metrics.totals().running:
        logger.info("Stopping once %d running requests finish. Another signal cuts them off.", running)
    told_again = asyncio.create_task(signals.get())
    await asyncio.wait(
        [listeners[0], told_again], timeout=host.default.gate.limits.drain_timeout, return_when=asyncio.FIRST_COMPLETED
    )
    closing = asyncio.create_task(host.engines.close("The server shut down before the request finished."))
    await asyncio.wait([closing], timeout=_CLOSE_SECONDS)
    probes.should_exit = True
    await asyncio.wait([supervising, *listeners], timeout=_FLUSH_SECONDS)
    await tracing.close()
    return told_to_stop in ended and not failures


def _api(pipeline: Pipeline, manager: ModelManager, setup: Setup, status: APIRouter, max_requests: int) -> ASGIApp:
    guard = AdminGuard(bool(setup.keys.admin), setup.manifest)
    routers = [
        admin_routes(manager, setup.overrides, guard),
        adapter_routes(manager, guard),
        about_routes(pipeline.settings, pipeline.host, setup.keys.is_needed),
        status,
    ]
    return make_api(pipeline, routers, setup.keys, setup.middleware, max_requests)
