"""The event loop of a batch: it sends the requests, with progress and metrics beside them, until done or signalled."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any

import uvloop
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from rich.console import Console

from hotseat_server.apis.app import make_app
from hotseat_server.batch import progress
from hotseat_server.batch.dispatcher import Dispatcher
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.ledger import Ledger
from hotseat_server.batch.local import LocalServer
from hotseat_server.batch.model_groups import ModelGroups
from hotseat_server.batch.remote import RemoteServer, allow_connections
from hotseat_server.batch.requests import BatchRequest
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
    server_name = "The engine" if isinstance(routes, LocalServer) else str(routes.url)

    async def send(requests: Iterable[BatchRequest], default_concurrency: int) -> None:
        async with _in_background(progress.draw_bar(tally, console) if has_bar else progress.log_lines(tally)):
            retries = Retries(routes.send, server_name=server_name, timeout=retry_timeout, tally=tally)
            await dispatcher.run(requests, retries.answer, max_concurrency or default_concurrency)

    async with contextlib.AsyncExitStack() as stack:
        if metrics_socket is not None:
            render = routes.metrics.render if isinstance(routes, LocalServer) else bytes
            await stack.enter_async_context(_in_background(_serve_metrics(metrics_socket, tally, render)))
        if isinstance(routes, RemoteServer):
            allow_connections(max_concurrency or routes.default_concurrency)
            await send(ledger.remaining(), routes.default_concurrency)
            return
        await stack.enter_async_context(routes.running())
        stats = log_throughput(routes.metrics.by_model, lambda: routes.logs_stats and not has_bar)
        await stack.enter_async_context(_in_background(stats))
        if routes.assignment.models:
            await _send_by_model(ledger, dispatcher, routes, send)
        elif concurrency := await routes.load(routes.assignment):
            await send(ledger.remaining(), concurrency)
        else:
            raise BatchError("No request was run, because the model did not load.")


async def _send_by_model(
    ledger: Ledger,
    dispatcher: Dispatcher,
    routes: LocalServer,
    send: Callable[[Iterable[BatchRequest], int], Awaitable[None]],
) -> None:
    """A model that does not load leaves its requests for --resume, and the other models still run theirs."""
    models, failed = ModelGroups(routes.assignment), []
    for index, requests in ledger.remaining_by_model(models.index_of):
        if index is None:
            await dispatcher.run(requests, models.refuse, 1)
        elif concurrency := await routes.load(models.assignments[index]):
            await send(map(models.addressed, requests), concurrency)
        else:
            failed.append(str(models.assignments[index].name))
    if failed:
        raise BatchError(f"No request was run for {', '.join(failed)}, which did not load.")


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
