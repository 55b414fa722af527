"""The event loop of a batch: it sends the requests, with progress and metrics beside them, until done or signalled."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import uvloop
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from rich.console import Console

from hotseat_server.apis.app import make_app
from hotseat_server.batch import progress
from hotseat_server.batch.dispatcher import Dispatcher
from hotseat_server.batch.ledger import Ledger
from hotseat_server.batch.local import LocalServer
from hotseat_server.batch.remote import RemoteServer, allow_connections
from hotseat_server.batch.retries import Retries
from hotseat_server.http.listener import Listener, url_of
from hotseat_server.terminal.console import log_throughput
from hotseat_spec.settings import ServerSettings

logger = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@dataclass(frozen=True)
class SendOptions:
    max_concurrency: int | None
    """None leaves the number to the routes."""
    retry_timeout: float
    metrics_socket: socket.socket | None


def send_remaining(
    ledger: Ledger, dispatcher: Dispatcher, routes: LocalServer | RemoteServer, options: SendOptions
) -> None:
    """Raises BatchError, or SystemExit with the shell's code for the signal that stopped it."""
    handlers = {number: signal.getsignal(number) for number in _STOP_SIGNALS}
    try:
        received = uvloop.run(_until_signal(_send(ledger, dispatcher, routes, options)))
    finally:
        # The loop restores the default handlers. With those, process 1 of a container would ignore a signal during
        # the upload.
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        sys.exit(128 + received)


async def _until_signal(work: Coroutine[Any, Any, None]) -> signal.Signals | None:
    """Returns the signal that cancelled the work, if there was one."""
    received: list[signal.Signals] = []
    task = asyncio.create_task(work)

    def stop(number: signal.Signals) -> None:
        if not received and task.cancel():
            received.append(number)

    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if task.cancelled():
        return received[0]
    task.result()
    return None


async def _send(
    ledger: Ledger, dispatcher: Dispatcher, routes: LocalServer | RemoteServer, options: SendOptions
) -> None:
    tally, console = dispatcher.tally, Console(stderr=True)
    # The bar would be drawn over results that go to the same terminal.
    has_bar = console.is_terminal and not dispatcher.writes_to_terminal
    async with contextlib.AsyncExitStack() as stack:
        if options.metrics_socket is not None:
            render = routes.metrics.render if isinstance(routes, LocalServer) else bytes
            await stack.enter_async_context(_in_background(_serve_metrics(options.metrics_socket, tally, render)))
        if isinstance(routes, LocalServer):
            name, default_concurrency = "The engine", await stack.enter_async_context(routes.loaded())
            stats = log_throughput(routes.metrics.totals, lambda: routes.logs_stats and not has_bar)
            await stack.enter_async_context(_in_background(stats))
        else:
            name, default_concurrency = str(routes.url), routes.default_concurrency
            allow_connections(options.max_concurrency or default_concurrency)
        showing = progress.draw_bar(tally, console) if has_bar else progress.log_lines(tally)
        await stack.enter_async_context(_in_background(showing))
        retries = Retries(routes.send, server_name=name, timeout=options.retry_timeout, tally=tally)
        await dispatcher.run(ledger.remaining(), retries.answer, options.max_concurrency or default_concurrency)


@contextlib.asynccontextmanager
async def _in_background(job: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    task = asyncio.create_task(job)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _serve_metrics(listening: socket.socket, tally: progress.Tally, render_engine: Callable[[], bytes]) -> None:
    router, registry = APIRouter(), CollectorRegistry()
    registry.register(tally)

    @router.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(registry) + render_engine(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    logger.info("Metrics: %s/metrics", url_of(listening))
    settings = ServerSettings()
    await Listener(make_app([router]), lambda: settings).serve([listening])
