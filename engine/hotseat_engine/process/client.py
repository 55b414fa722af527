"""A loaded engine in another process, for asyncio callers."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Sequence

from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Request, Stats
from hotseat_engine.process import messages
from hotseat_engine.process.adapters import EngineAdapters
from hotseat_engine.process.connection import WorkerConnection
from hotseat_engine.spec.prepared import Prepared


class EngineGone(Exception):
    """The engine died or was stopped before it finished the request."""

    def __init__(self, why: str | None, has_died: bool = False) -> None:
        super().__init__(why)
        self.has_died = has_died
        """False if the engine was stopped on purpose."""


class EngineClient:
    """Comes from `Launcher.load`. Call `stop` even after the engine has died, to wait until its memory is free."""

    def __init__(self, worker: WorkerConnection, asked: Prepared, started: messages.EngineStarted) -> None:
        self.asked = asked
        """What `Launcher.load` was given. Pass it again to load another engine of the same model."""
        self.prepared = replace(asked, plan=started.plan)
        """The same, with the cache size and the context length that the device turned out to have room for."""
        self.backend = started.backend
        """The name of the kernel back end."""
        self.stats = Stats()
        """As of the latest step."""
        self.adapters = EngineAdapters(worker)
        self.gone: str | None = None
        """None while the engine runs. Afterwards, a sentence that says why it ended."""
        self.on_death: Callable[[], None] = lambda: None
        """Called if the engine ends without being stopped, before its requests get EngineGone."""
        self.on_step: Callable[[Stats], None] = lambda stats: None
        """Called after each step, before its deltas are handed out."""
        self._has_died = False
        self._worker = worker
        self._ids = itertools.count()
        # By request id. None in an inbox means that the engine has ended.
        self._inboxes: dict[int, asyncio.Queue[Delta | None]] = {}
        self._listener = asyncio.create_task(self._listen())

    async def generate(
        self, prompts: Sequence[tuple[list[int], SamplingParams]]
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Yields each delta with its prompt's index. Closing the generator aborts the unfinished prompts.

        A prompt that `prepared.check` would refuse ends with an error delta. Raises EngineGone.
        """
        if self.gone is not None:
            raise EngineGone(self.gone, self._has_died)
        inbox: asyncio.Queue[Delta | None] = asyncio.Queue()
        unfinished: dict[int, int] = {}
        try:
            for index, (prompt, params) in enumerate(prompts):
                request = Request(next(self._ids), prompt, params)
                self._worker.send(messages.AddRequest(request))
                self._inboxes[request.id], unfinished[request.id] = inbox, index
            while unfinished:
                if (delta := await inbox.get()) is None:
                    raise EngineGone(self.gone, self._has_died)
                index = unfinished.pop(delta.request_id) if delta.finish_reason else unfinished[delta.request_id]
                yield index, delta
        finally:
            for request_id in unfinished:
                if self._inboxes.pop(request_id, None):
                    self._worker.send(messages.AbortRequest(request_id))

    async def stop(self, why: str) -> None:
        """Kills the process, and waits until its memory is free. Unfinished requests get EngineGone(why)."""
        self._listener.cancel()
        self._fail_requests(why)
        await self._worker.end()

    async def _listen(self) -> None:
        try:
            while True:
                message = await self._worker.receive()
                if isinstance(message, messages.AddAdapterResult):
                    self.adapters.on_loaded(message)
                    continue
                assert isinstance(message, messages.StepOutput)
                self.stats = message.stats
                self.on_step(message.stats)
                for delta in message.deltas:
                    take = self._inboxes.pop if delta.finish_reason else self._inboxes.get
                    if inbox := take(delta.request_id, None):
                        inbox.put_nowait(delta)
        except ModelError as error:
            self.gone, self._has_died = str(error), True
            self.on_death()
            self._fail_requests(self.gone)

    def _fail_requests(self, why: str) -> None:
        self.gone = self.gone or why
        self.adapters.on_end(self.gone)
        self.stats.running, self.stats.waiting, self.stats.cache_usage = 0, 0, 0.0
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
        self._inboxes.clear()
