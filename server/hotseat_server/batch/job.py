"""Puts together what runs while requests do, and takes it down at the end or at a signal."""

import argparse
import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from rich.console import Console

from hotseat_server.apis.app import make_app
from hotseat_server.batch import progress
from hotseat_server.batch.arguments import SERVER_CONCURRENCY
from hotseat_server.batch.ledger import Ledger
from hotseat_server.batch.local import Local
from hotseat_server.batch.remote import Remote, allow_connections
from hotseat_server.batch.retries import Retries
from hotseat_server.batch.runner import Runner
from hotseat_server.http.listener import Listener, url_of
from hotseat_server.terminal.console import log_throughput
from hotseat_spec.settings import ServerSettings

logger = logging.getLogger(__name__)


class Job:
    def __init__(self, arguments: argparse.Namespace, ledger: Ledger, runner: Runner, tally: progress.Tally) -> None:
        self._arguments, self._ledger, self._runner, self._tally = arguments, ledger, runner, tally

    async def run(self, routes: Local | Remote, metrics: socket.socket | None) -> signal.Signals | None:
        """Returns the signal that cut it short, if one did."""
        received: list[signal.Signals] = []
        work = asyncio.create_task(self._work(routes, metrics))

        def stop(number: signal.Signals) -> None:
            if not received and work.cancel():
                received.append(number)

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([work])
        if work.cancelled():
            return received[0]
        work.result()
        return None

    async def _work(self, routes: Local | Remote, metrics: socket.socket | None) -> None:
        arguments, console = self._arguments, Console(stderr=True)
        # The bar would be drawn over results that go to the same terminal.
        has_bar = console.is_terminal and not self._runner.writes_to_terminal
        async with contextlib.AsyncExitStack() as stack:
            if metrics is not None:
                render = routes.metrics.render if isinstance(routes, Local) else bytes
                await stack.enter_async_context(_beside(_serve_metrics(metrics, self._tally, render)))
            if isinstance(routes, Local):
                name, most = "The engine", await stack.enter_async_context(routes.loaded())
                stats = log_throughput(routes.metrics.totals, lambda: routes.logs_stats and not has_bar)
                await stack.enter_async_context(_beside(stats))
            else:
                name, most = str(routes.url), SERVER_CONCURRENCY
                allow_connections(arguments.max_concurrency or most)
            showing = progress.draw_bar(self._tally, console) if has_bar else progress.log_lines(self._tally)
            await stack.enter_async_context(_beside(showing))
            retries = Retries(routes.send, name, arguments.retry_timeout, self._tally)
            await self._runner.run(self._ledger.left(), retries.answer, arguments.max_concurrency or most)


@contextlib.asynccontextmanager
async def _beside(job: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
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
