"""The routes in this process, on an engine of the batch's own. They are called as uvicorn would, with no socket."""

import asyncio
import gc
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import httpx

from hotseat_engine.process.launcher import Launcher
from hotseat_server.apis.app import make_app
from hotseat_server.apis.openai.embeddings import embedding_routes
from hotseat_server.apis.openai.routes import openai_routes
from hotseat_server.apis.rerank.routes import rerank_routes
from hotseat_server.apis.responses.routes import response_routes
from hotseat_server.apis.trials import TrialRoutes
from hotseat_server.batch.answers import Answer
from hotseat_server.batch.requests import URLS
from hotseat_server.generation.admission import THREADS
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.heap import HeapTrimmer
from hotseat_server.hosting.host import Host
from hotseat_server.http.record import LogRequests
from hotseat_server.metrics.responses import CountResponses
from hotseat_server.metrics.server import Metrics
from hotseat_server.terminal.console import ProgressDisplay
from hotseat_spec.assignment import Assignment


class LocalServer:
    """Runs the server's own host, so an engine that dies is started again."""

    def __init__(self, launcher: Launcher, assignment: Assignment, logs_requests: bool) -> None:
        self.assignment, self._host = assignment, Host(launcher, routes=TrialRoutes())
        self._host.events.on_progress, self._host.events.on_release = ProgressDisplay(), HeapTrimmer().trim_soon
        self.metrics = Metrics(self._host)
        # No request of a file can know the id of another's response, so none is kept.
        settings = assignment.server.model_copy(update={"response_store_size": 0})
        self.logs_stats = not settings.disable_log_stats
        if not (logs_requests or settings.log_prompts):
            settings = settings.model_copy(update={"disable_log_requests": True})
        pipeline = Pipeline(self._host, self.metrics, lambda: settings)
        routes = make_app(
            [make(pipeline) for make in (openai_routes, response_routes, embedding_routes, rerank_routes)]
        )
        app = CountResponses(LogRequests(routes, lambda: settings), routes, self.metrics.responses, URLS)
        # Starlette answers an unexpected error and then raises it again. The answer has already logged it.
        self._transport = httpx.ASGITransport(app, raise_app_exceptions=False)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        gc.freeze()
        supervising = asyncio.create_task(self._host.run())
        # If the host fails, stopping it releases everything that waits for the model.
        supervising.add_done_callback(lambda _: self._host.stop())
        try:
            yield
        finally:
            self._host.stop()
            await self._host.engines.close("The batch has stopped.")
            await supervising

    async def load(self, assignment: Assignment) -> int | None:
        """Loads one model, once any other has been unloaded. After a failure, the log has the cause and this is None.

        Otherwise it is the concurrency that keeps the engine busy: a full batch, and another waiting.
        """
        supervisor = self._host.default.supervisor
        if supervisor.assignment is not None:
            await supervisor.settle(None)
            await self._host.default.residency.wait_for_drains()
        if await supervisor.settle(assignment):
            return None
        max_num_seqs = self._host.latest().engine.prepared.plan.max_num_seqs
        return max_num_seqs + min(max_num_seqs, assignment.server.max_waiting_requests)

    async def send(self, route: str, body: bytes) -> Answer:
        request = httpx.Request("POST", f"http://localhost{route}", content=body)
        response = await self._transport.handle_async_request(request)
        await response.aread()
        return Answer(response)
