"""The routes in this process, on an engine of the batch's own. They are called as uvicorn would, with no socket."""

import asyncio
import gc
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from starlette.datastructures import Headers
from starlette.types import Message

from hotseat_engine.process.launcher import Launcher
from hotseat_server.apis.app import make_app
from hotseat_server.apis.openai.embeddings import embedding_routes
from hotseat_server.apis.openai.routes import openai_routes
from hotseat_server.batch.answers import Answer
from hotseat_server.batch.errors import BatchError
from hotseat_server.generation.admission import THREADS
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.host import Host
from hotseat_server.http.record import LogRequests
from hotseat_server.metrics.server import Metrics
from hotseat_server.terminal.console import ProgressDisplay
from hotseat_spec.assignment import Assignment


class LocalServer:
    """Runs the server's own host, so an engine that dies is started again."""

    def __init__(self, launcher: Launcher, assignment: Assignment, logs_requests: bool) -> None:
        self._assignment, self._host = assignment, Host(launcher)
        self._host.events.on_progress = ProgressDisplay()
        self.metrics = Metrics(self._host)
        settings = assignment.server
        self.logs_stats = not settings.disable_log_stats
        if not (logs_requests or settings.log_prompts):
            settings = settings.model_copy(update={"disable_log_requests": True})
        pipeline = Pipeline(self._host, self.metrics, lambda: settings)
        self._app = LogRequests(make_app([openai_routes(pipeline), embedding_routes(pipeline)]), lambda: settings)

    @asynccontextmanager
    async def loaded(self) -> AsyncIterator[int]:
        """Loads the model. Yields the concurrency that keeps the engine busy: a full batch, and another waiting."""
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
        gc.freeze()
        supervising = asyncio.create_task(self._host.run())
        # If the host fails, stopping it releases everything that waits for the model.
        supervising.add_done_callback(lambda _: self._host.stop())
        try:
            if await self._host.default.supervisor.settle(self._assignment):
                # The supervisor has logged the cause.
                raise BatchError("No request was run, because the model did not load.")
            max_num_seqs = self._host.latest().engine.prepared.plan.max_num_seqs
            yield max_num_seqs + min(max_num_seqs, self._assignment.server.max_waiting_requests)
        finally:
            self._host.stop()
            await self._host.engines.close("The batch has stopped.")
            await supervising

    async def send(self, url: str, body: bytes) -> Answer:
        unread: list[Message] = [{"type": "http.request", "body": body}]
        sent: list[Message] = []

        async def receive() -> Message:
            # This client never hangs up.
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": []}
        try:
            await self._app(scope, receive, send)
        except Exception:
            # Starlette answers an unexpected error and then raises it again. The answer has already logged it.
            if not sent:
                raise
        start, *parts = sent
        return Answer.of(start["status"], b"".join(part["body"] for part in parts), Headers(raw=start["headers"]).get)
