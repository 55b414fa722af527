"""The operator's own port: the liveness probe and the metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from hotseat_operator.cluster.watch import Watches
from hotseat_operator.cluster.work_queue import WorkQueue
from hotseat_operator.monitoring.metrics import OperatorMetrics

# Three periods let a watch lose one connection, and then prove that the next one works.
_MAX_SILENT_PERIODS = 3
# Each call that a reconcile makes times out within 30 s, so a reconcile that takes this long is stuck.
_STUCK_SECONDS = 600


def problems(watches: Watches, queue: WorkQueue, stuck_after: float = _STUCK_SECONDS) -> list[str]:
    """The faults that restarting the operator might fix, each as a sentence."""
    silent = [
        f"The watch of {plural} in {namespace or 'all namespaces'} has been silent for {seconds:.0f} s."
        for (plural, namespace), seconds in watches.silences().items()
        if seconds > _MAX_SILENT_PERIODS * watches.period
    ]
    stuck = [
        f"Reconciling {'/'.join(key)} has taken {seconds:.0f} s."
        for key, seconds in queue.running().items()
        if seconds > stuck_after
    ]
    return silent + stuck


@asynccontextmanager
async def serve(
    host: str | None, port: int, watches: Watches, queue: WorkQueue, metrics: OperatorMetrics
) -> AsyncIterator[None]:
    """Answers GET /health and GET /metrics. No host means every address, IPv4 and IPv6."""

    async def health(_: web.Request) -> web.Response:
        found = problems(watches, queue)
        return _closing(web.Response(status=503 if found else 200, text="\n".join(found) or "ok"))

    async def scrape(_: web.Request) -> web.Response:
        body = metrics.render(watches, queue)
        return _closing(web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST}))

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/metrics", scrape)])
    runner = web.AppRunner(app, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


def _closing(response: web.Response) -> web.Response:
    """An open connection is a task, which kopf would wait for on its way out."""
    response.force_close()
    return response
