"""A loaded engine in another process, for asyncio callers."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Sequence

from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Request, Stats
from hotseat_engine.process import messages
from hotseat_engine.process.adapters import Adapters
from hotseat_engine.process.link import Link
from hotseat_engine.spec.prepared import Prepared


class EngineGone(Exception):
    """The engine died or was stopped before it finished the request."""


class EngineClient:
    def __init__(self, link: Link, asked: Prepared, loaded: messages.IsLoaded) -> None:
        self.asked = asked
        """What it was loaded from, and another can be."""
        self.prepared = replace(asked, plan=loaded.plan)
        self.backend = loaded.backend
        self.stats = Stats()
        self.adapters = Adapters(link)
        self.gone: str | None = None
        """Why the engine takes no more requests."""
        self.on_death: Callable[[], None] = lambda: None
        """Called if the engine ends without being stopped, before its requests hear of it."""
        self.on_step: Callable[[Stats], None] = lambda stats: None
        self._link = link
        self._ids = itertools.count()
        self._inboxes: dict[int, asyncio.Queue[Delta | None]] = {}
        self._listener = asyncio.create_task(self._listen())

    async def generate(
        self, prompts: Sequence[tuple[list[int], SamplingParams]]
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each prompt's deltas, with its index. Closing the generator aborts what is unfinished.

        A prompt that `prepared.check` would refuse ends with an error delta. Raises EngineGone.
        """
        if self.gone is not None:
            raise EngineGone(self.gone)
        inbox: asyncio.Queue[Delta | None] = asyncio.Queue()
        unfinished: dict[int, int] = {}
        try:
            for index, (prompt, params) in enumerate(prompts):
                request = Request(next(self._ids), prompt, params)
                self._link.send(messages.Submit(request))
                self._inboxes[request.id], unfinished[request.id] = inbox, index
            while unfinished:
                if (delta := await inbox.get()) is None:
                    raise EngineGone(self.gone)
                index = unfinished.pop(delta.request_id) if delta.finish_reason else unfinished[delta.request_id]
                yield index, delta
        finally:
            for request_id in unfinished:
                if self._inboxes.pop(request_id, None):
                    self._link.send(messages.Abort(request_id))

    async def stop(self, why: str) -> None:
        """Ends the process. Unfinished requests get EngineGone(why)."""
        self._listener.cancel()
        self._fail_requests(why)
        await self._link.end()

    async def _listen(self) -> None:
        try:
            while True:
                step = await self._link.receive()
                if isinstance(step, messages.AdapterIsLoaded):
                    self.adapters.on_loaded(step)
                    continue
                assert isinstance(step, messages.Step)
                self.stats = step.stats
                self.on_step(step.stats)
                for delta in step.deltas:
                    take = self._inboxes.pop if delta.finish_reason else self._inboxes.get
                    if inbox := take(delta.request_id, None):
                        inbox.put_nowait(delta)
        except ModelError as error:
            self.gone = str(error)
            self.on_death()
            self._fail_requests(self.gone)

    def _fail_requests(self, why: str) -> None:
        self.gone = self.gone or why
        self.adapters.on_end(self.gone)
        self.stats.running, self.stats.waiting, self.stats.cache_usage = 0, 0, 0.0
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
        self._inboxes.clear()
