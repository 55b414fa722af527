"""Starts, drains and stops the engines of all slots, and keeps the ledger in step with them."""

import asyncio
import logging
from collections.abc import Iterable

from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_server.hosting.interfaces import EngineHandle, HostEvents, Loader
from hotseat_server.hosting.ledger import MemoryLedger
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_spec.assignment import Revision

logger = logging.getLogger(__name__)


class EnginePool:
    loop: asyncio.AbstractEventLoop
    """The loop on which the engines were started."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.ledger = MemoryLedger()
        self.events = HostEvents()
        self._running: set[EngineHandle] = set()
        self.draining: dict[EngineHandle, asyncio.Task[None]] = {}
        self._kept_revisions: dict[object, list[Revision]] = {}

    def keep_files(self, owner: object, revisions: Iterable[Revision | None]) -> None:
        """Says which revisions the weight cache must keep for this owner, besides those prepared from now on."""
        before, kept = self._kept_revisions.pop(owner, []), list(filter(None, revisions))
        if kept:
            self._kept_revisions[owner] = kept
        if kept or before:
            self.loader.keep_only([revision for each in self._kept_revisions.values() for revision in each])

    async def start(self, prepared: Prepared, on_progress: OnProgress, reservation: object) -> EngineHandle:
        """The engine takes the place of the reservation in the ledger."""
        self.loop = asyncio.get_running_loop()
        engine = await self.loader.load(prepared, on_progress)
        self.ledger.release(reservation)
        # On a GPU, the size of the KV cache was an estimate until the engine measured what is free.
        self.ledger.reserve(engine, engine.prepared.plan)
        self._running.add(engine)
        return engine

    def retire(self, model: LoadedModel, drain_seconds: float) -> asyncio.Task[None]:
        """In the background, lets the model's running requests finish and then stops its engine."""
        engine, in_flight = model.engine, model.in_flight

        async def drain() -> None:
            if engine.gone is None and in_flight.count:
                await in_flight.wait_until_none(drain_seconds)
            late = f"the request did not finish within the {drain_seconds:g} s that it was given"
            await self.stop(engine, f"The model was switched, and {late}.")

        if engine in self._running and not (engine.gone is None and in_flight.count):
            self.ledger.expect(engine, None)
        task = self.draining[engine] = self.loop.create_task(drain())
        task.add_done_callback(lambda _: self.draining.pop(engine))
        return task

    async def stop(self, engine: EngineHandle, why: str) -> None:
        """Returns when the engine's memory is free. Requests that still run on it fail with `why`."""
        if engine not in self._running:
            return
        self._running.remove(engine)
        self.ledger.expect(engine, None)
        try:
            self.events.on_engine_stop(engine)
        except Exception:
            # An observer's fault must not leave the engine running.
            logger.exception("The end of an engine could not be recorded")
        try:
            await engine.stop(why)
        finally:
            self.ledger.release(engine)
            self.events.on_release()

    async def close(self, why: str) -> None:
        """Ends every process, and with them the requests that still run."""
        await asyncio.gather(*(self.stop(engine, why) for engine in list(self._running)))
        self.loader.close()
