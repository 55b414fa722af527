"""The event loop of a batch: it sends the requests, with progress and metrics beside them, until done or signalled."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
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


def run_until_signal(work: Awaitable[None]) -> None:
    """If a signal comes, cancels the work and raises SystemExit with the shell's code for that signal."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    received: list[int] = []

    def stop(task: asyncio.Future[None], number: int) -> None:
        if not received and task.cancel():
            received.append(number)

    async def main() -> None:
        task = asyncio.ensure_future(work)
        for number in handlers:
            asyncio.get_running_loop().add_signal_handler(number, stop, task, number)
        await task

    try:
        uvloop.run(main())
    except asyncio.CancelledError:
        sys.exit(128 + received[0])
    finally:
        # The loop restores the default handlers. With those, process 1 of a container would ignore a signal during
        # the upload.
        for number, handler in handlers.items():
            signal.signal(number, handler)


async def send_remaining(
    ledger: Ledger,
    dispatcher: Dispatcher,
    *,
    routes: LocalServer | RemoteServer,
    max_concurrency: int | None,
    retry_timeout: float,
    metrics_socket: socket.socket | None,
) -> None:
    tally, console = dispatcher.tally, Console(stderr=True)
    # The bar would be drawn over results that go to the same terminal.
    has_bar = console.is_terminal and not dispatcher.output.is_terminal
    async with contextlib.AsyncExitStack() as stack:
        if metrics_socket is not None:
            render = routes.metrics.render if isinstance(routes, LocalServer) else bytes
            await stack.enter_async_context(_in_background(_serve_metrics(metrics_socket, tally, render)))
        if isinstance(routes, LocalServer):
            name, default_concurrency = "The engine", await stack.enter_async_context(routes.loaded())
            stats = log_throughput(routes.metrics.totals, lambda: routes.logs_stats and not has_bar)
            await stack.enter_async_context(_in_background(stats))
        else:
            name, default_concurrency = str(routes.url), routes.default_concurrency
            allow_connections(max_concurrency or default_concurrency)
        showing = progress.draw_bar(tally, console) if has_bar else progress.log_lines(tally)
        await stack.enter_async_context(_in_background(showing))
        retries = Retries(routes.send, server_name=name, timeout=retry_timeout, tally=tally)
        await dispatcher.run(ledger.remaining(), retries.answer, max_concurrency or default_concurrency)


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
    await Listener(make_app([router]), lambda: settings).listen(listening)
