"""Parks, wakes and unloads the model that a slot serves.

This runs beside the slot's supervisor, so a model gives way and comes back even while its next revision downloads.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting.arbiter import Arbiter
from hotseat_server.hosting.claims import Claim, NoRoom
from hotseat_server.hosting.gate import NOT_LOADED, Gate
from hotseat_server.hosting.history import SlotHistory
from hotseat_server.hosting.interfaces import EngineHandle
from hotseat_server.hosting.loaded_model import LastGood, LoadedModel, adapter_bytes
from hotseat_server.hosting.states import Position

# A busy model stays twice as long as it took to come, so that moving takes at most a third of a busy server's time.
_STAY_PER_COST = 2
_MIN_STAY_SECONDS = 1.0
# Within its stay, a client that has had an answer gets up to this long to send its next request.
_MAX_PAUSE_SECONDS = 0.25
# A park or a wake that hangs is given up after a third of the hold timeout, which leaves time to load the model afresh.
_MOVES_PER_HOLD = 3
_MIN_MOVE_TIMEOUT_SECONDS = 30.0


class Residency:
    def __init__(self, arbiter: Arbiter, history: SlotHistory, is_on_demand: bool) -> None:
        self.arbiter, self.history, self.gate = arbiter, history, Gate(history.name)
        self.gate.on_change = self.update
        self.is_on_demand = is_on_demand
        """The slot holds requests before it has a model, and a failure is retried only once a request comes."""
        self.is_pinned, self.preloads = False, not is_on_demand
        self.is_refilling = False
        """The model is being brought in only because memory is free."""
        self.is_awaited = False
        """A caller waits for the supervisor to settle."""
        self.insists = False
        """The supervisor's work may evict other models even if no request waits."""
        self.model: LoadedModel | None = None
        """The revision that serves, while it has an engine."""
        self.last_good: LastGood | None = None
        self.num_changes = 0
        """How often `last_good` has changed."""
        self.position = Position.UNLOADED
        self.plan: Plan | None = None
        """What the model takes while it is loaded, as last known."""
        self.granted_at = self.changed_at = -math.inf
        """When the slot last got memory, and when it last got a model other than to fill free memory."""
        self.drains: set[asyncio.Task[None]] = set()
        self.on_demand: Callable[[], None] = lambda: None
        """Called while the slot has no model and should have one."""
        self.on_revision: Callable[[], None] = lambda: None
        """Called when `last_good` has changed."""
        self.on_move: Callable[[], None] = lambda: None
        """Called when the model has been parked or woken."""
        self.on_unload: Callable[[], None] = lambda: None
        self.on_room: Callable[[], None] = lambda: None
        """Called when a model that was too large beside the pinned ones no longer is."""
        self.on_abandon: Callable[[], None] = lambda: None
        self._engines, self._ledger = arbiter.engines, arbiter.engines.ledger
        self._move: asyncio.Task[None] | None = None
        self._awake = asyncio.Event()
        self._num_borrowers = 0
        self._stay_ends, self._pause = -math.inf, 0.0
        self._is_stopped = False

    @property
    def engine(self) -> EngineHandle | None:
        return self.model.engine if self.model else None

    @property
    def has_lost_engine(self) -> bool:
        """Whether the engine has died or was replaced, as against being unloaded to free memory."""
        return self.model is None and self.last_good is not None and self.last_good.model is not None

    @property
    def is_awake(self) -> bool:
        return self.position in (Position.LOADED, Position.CLOSING)

    @property
    def is_parked(self) -> bool:
        """From when parking begins until waking has ended."""
        return self.model is not None and not self.is_awake

    @property
    def num_running(self) -> int:
        return self.model.in_flight.count if self.model else 0

    @property
    def is_running(self) -> bool:
        return self.num_running > 0 or (self.is_awake and self._num_borrowers > 0)

    @property
    def is_demanded(self) -> bool:
        """Whether the model should be loaded, if it is not."""
        return self.gate.num_held > 0 or self.is_pinned or self._num_borrowers > 0

    @property
    def is_urgent(self) -> bool:
        return self.gate.num_held > 0 or self.is_pinned or self.is_awaited or not self.is_on_demand

    @property
    def may_evict(self) -> bool:
        return self.is_demanded or self.is_awaited or self.insists

    @property
    def active_at(self) -> float:
        """Where sharing.idleTimeout counts from."""
        return max(self.gate.last_used, self.changed_at)

    @property
    def recency(self) -> tuple[float, float]:
        """Of two models that have had no request, the one that came last gives way, as it is later in the list."""
        return self.gate.last_used, -self.granted_at

    @property
    def evictable_at(self) -> float:
        """The end of the model's least stay, which a pause in its requests cuts short."""
        if self.position is not Position.LOADED:
            return math.inf if self.position is Position.WAKING else -math.inf
        return self._stay_ends if self.is_running else min(self._stay_ends, self.gate.last_used + self._pause)

    @property
    def copy_bytes(self) -> int:
        """What counts against sharing.hostMemory. A model that has woken may keep a part of its copy."""
        if self.model is None:
            return 0
        return self.min_copy_bytes if self.position is Position.PARKING else self.model.engine.parked_bytes

    @property
    def min_copy_bytes(self) -> int:
        assert self.model is not None and self.plan is not None
        return max(self.model.engine.parked_bytes, self.plan.weight_bytes)

    def plan_when_awake(self) -> Plan:
        return self._plan(is_parked=False)

    def plan_while_parking(self, keeps_cache: bool) -> Plan:
        return self._plan(is_parked=False, is_estimate=True, keeps_cache=keeps_cache)

    def plan_when_parked(self) -> Plan:
        """Until then, it is the least that parking can leave, since a prefix cache that has no room is dropped."""
        return self._plan(is_parked=True, is_estimate=self.position is not Position.PARKED)

    def serve(self, model: LoadedModel) -> None:
        """Takes a new engine, and drains the old one. Or takes another revision of the same engine, where that is."""
        is_new = model.engine is not self.engine
        if is_new:
            self.vacate()
        self.model, self.plan = model, model.engine.prepared.plan.with_adapters(adapter_bytes(model.adapters))
        self._remember(LastGood.of(model))
        if is_new:
            self.arbiter.residents[self] = None
            if not self.is_refilling:
                self.changed_at = asyncio.get_running_loop().time()
            self._arrive()
        elif self.position is Position.LOADED:
            self.gate.open(model)
        else:
            self.gate.latest = model

    def trim_adapters(self) -> None:
        """Has the engine and the ledger keep only the adapters of the revision that serves."""
        if self.model is not None and self.is_awake:
            self.model.engine.adapters.keep_only([each.info.key for each in self.model.adapters.values()])
            self._ledger.reserve(self.model.engine, self.plan_when_awake())

    def vacate(self) -> None:
        """Holds new requests. The engine finishes those that run, and ends."""
        model, self.model, self.position = self.model, None, Position.UNLOADED
        if model is None:
            return
        self._cancel_move()
        self._awake.clear()
        self.gate.hold()
        del self.arbiter.residents[self]
        self.drains.add(drain := self._engines.retire(model, self.gate.limits.drain_timeout))
        drain.add_done_callback(self.drains.discard)

    def unload(self, why: str) -> None:
        """Ends the engine, and lets go of the tokenizer. The next request loads the same revision again."""
        if self.model is None or self._is_stopped:
            return
        self.history.log.info("Unloading %s, since %s", self.model.revision.model.source, why)
        self.vacate()
        self.let_go()
        self.gate.rest()
        self._engines.events.on_move(self.history.labels, "unload", 0.0)
        self.on_unload()
        self.update()

    def let_go(self) -> None:
        """Keeps only a summary of a model that has no engine."""
        if self.last_good and self.last_good.model:
            self._remember(replace(self.last_good, model=None))

    def empty(self) -> None:
        """Like `vacate`, and forgets the model."""
        self.vacate()
        self._remember(None)

    def close(self) -> None:
        """Holds new requests, so that the running ones come to an end."""
        if self.position is Position.LOADED:
            self.position = Position.CLOSING
            self.gate.hold(NOT_LOADED)

    def reopen(self) -> None:
        if self.position is Position.CLOSING and self.model is not None:
            self.position = Position.LOADED
            self.gate.open(self.model)

    def park(self, keeps_cache: bool) -> None:
        assert self.model is not None and self.position is Position.CLOSING and not self.is_running
        self.position = Position.PARKING
        self._awake.clear()
        self._ledger.reserve(self.model.engine, self.plan_while_parking(keeps_cache))
        self._ledger.expect(self.model.engine, self._plan(is_parked=True, is_estimate=True, keeps_cache=keeps_cache))
        self._start(self._park(self.model.engine, keeps_cache), "parked")

    def refill(self) -> None:
        self.is_refilling = True
        self.update()

    def abandon_refill(self) -> None:
        self.is_refilling = False
        self.on_abandon()

    @asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """Wakes the model for the supervisor, and keeps it loaded. If it is unloaded first, cancel the caller."""
        self._num_borrowers += 1
        try:
            self.update()
            while not self.is_awake:
                await self._awake.wait()
            yield
        finally:
            self._num_borrowers -= 1
            self.arbiter.poke()

    def update(self) -> None:
        """Starts to bring the model in if something wants it."""
        self.arbiter.poke()
        if self._is_stopped or not (self.is_demanded or self.is_refilling):
            return
        if self.model is None:
            self.on_demand()
        elif self.position is Position.PARKED and self._move is None:
            self._start(self._wake(self.model.engine), "woken")

    async def wait_for_drains(self) -> None:
        """If the call is cancelled, the drains go on."""
        if self.drains:
            await asyncio.wait(self.drains)

    def stop(self) -> None:
        self._is_stopped = True
        self._cancel_move()
        self.arbiter.forget(self)

    def _remember(self, last_good: LastGood | None) -> None:
        self.last_good = last_good
        self.num_changes += 1
        self.on_revision()

    def _plan(self, is_parked: bool, is_estimate: bool = False, keeps_cache: bool = False) -> Plan:
        assert self.model is not None
        plan = self.model.engine.prepared.plan.with_adapters(adapter_bytes(self.model.adapters))
        estimate = plan.max_parked_bytes if keeps_cache else plan.min_parked_bytes
        num_bytes = estimate if is_estimate else self.model.engine.parked_bytes
        return plan.with_parked_copy(num_bytes, is_parked=is_parked)

    def _arrive(self) -> None:
        assert self.model is not None
        now = asyncio.get_running_loop().time()
        cost = max(now - self.granted_at, 0.0)
        self._stay_ends = now + max(_STAY_PER_COST * cost, _MIN_STAY_SECONDS)
        self._pause = min(cost / 2, _MAX_PAUSE_SECONDS)
        self.position, self.is_refilling = Position.LOADED, False
        self._awake.set()
        self.gate.open(self.model)
        self.arbiter.stir()

    def _start(self, move: Coroutine[Any, Any, None], verb: str) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            error = None if task.cancelled() else task.exception()
            if task is not self._move:
                return
            self._move = None
            if error is None:
                self.update()
                return
            why = "It took too long." if isinstance(error, TimeoutError) else one_line(error)
            self.history.warn("ParkingFailed", f"The model could not be {verb}, and will be loaded afresh. {why}")
            self.unload(f"it could not be {verb}")

        self._move = self._engines.loop.create_task(move)
        self._move.add_done_callback(finish)

    def _cancel_move(self) -> None:
        if self._move is not None:
            self._move.cancel()
            self._move = None

    async def _timed(self, call: Callable[[], Coroutine[Any, Any, None]]) -> float:
        now = asyncio.get_running_loop().time
        started = now()
        async with asyncio.timeout(max(self.gate.limits.hold_timeout / _MOVES_PER_HOLD, _MIN_MOVE_TIMEOUT_SECONDS)):
            await call()
        return now() - started

    async def _park(self, engine: EngineHandle, keeps_cache: bool) -> None:
        seconds = await self._timed(lambda: engine.park(keeps_cache))
        self.position = Position.PARKED
        self._ledger.reserve(engine, self.plan_when_parked())
        loss = "" if keeps_cache else ", without its prefix cache, for which host memory has no room"
        self.history.log.info("Parked in %.2f s%s", seconds, loss)
        self._engines.events.on_move(self.history.labels, "park", seconds)
        self.on_move()

    async def _wake(self, engine: EngineHandle) -> None:
        try:
            await self.arbiter.grant(Claim(self, self.plan_when_awake(), engine))
        except NoRoom:
            self.is_refilling = False
            return
        except ModelError:
            self.unload("it does not fit beside the pinned models")
            return
        self.position = Position.WAKING
        seconds = await self._timed(engine.wake)
        self._ledger.reserve(engine, self.plan_when_awake())
        self._arrive()
        self.history.log.info("Woke in %.2f s", seconds)
        self._engines.events.on_move(self.history.labels, "wake", seconds)
        self.on_move()
