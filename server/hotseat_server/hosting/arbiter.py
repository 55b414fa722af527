"""Shares the host's memory among its slots.

An engine takes memory only once its claim is granted, and the ledger has it from then on. After any change, the arbiter
goes through the waiting claims in order. It works out afresh who must give way to each, so a claim that is withdrawn
leaves nothing to undo. What a claim will get is set aside from those behind it, so no model starves.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from hotseat_engine.api.errors import ModelError, size_text
from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting import eviction
from hotseat_server.hosting.claims import Claim, NoRoom, in_order
from hotseat_server.hosting.engines import EnginePool
from hotseat_server.hosting.eviction import Eviction, Plans
from hotseat_server.hosting.job_limit import MAX_JOB_WAIT_SECONDS, JobLimit
from hotseat_server.hosting.ledger import device_bytes, may_fit
from hotseat_server.hosting.parking import park_or_unload, trim_parked
from hotseat_server.hosting.states import Position
from hotseat_spec.settings import SharingSettings

if TYPE_CHECKING:
    from hotseat_server.hosting.residency import Residency

# A prepared model holds its tokenizer while it waits for memory, so only a few preloads are prepared ahead.
_MAX_PREPARED_AHEAD = 2
# Free memory is filled only after a calm, since a model that must be parked again at once only delays a request.
_CALM_SECONDS = 1.0
_CALM_AFTER_EVICTION_SECONDS = 10.0
# Timers may fire this much early.
_CLOCK_SLACK = 1e-6


class Arbiter:
    def __init__(self, engines: EnginePool) -> None:
        self.engines, self.settings = engines, SharingSettings()
        self.residents: dict[Residency, None] = {}
        """The slots whose model is loaded or parked."""
        self.num_working = 0
        """How many supervisors are fetching, loading or checking a revision."""
        self.refill: Callable[[], None] | None = None
        """Called when the host is calm and may have memory to spare."""
        self._ledger = engines.ledger
        self._ledger.on_change = self.stir
        self._claims: list[Claim] = []
        self._loads: list[Claim] = []
        self._load_limit, self._prepare_limit = JobLimit(), JobLimit()
        self._to_prepare: dict[asyncio.Future[None], Residency] = {}
        self._too_large: dict[Residency, Plan] = {}
        self._last_background_turn = -math.inf
        self._refill_at: float | None = None
        self._poked = asyncio.Event()
        self._is_stirred = self._is_stopped = False
        self._now, self._next = 0.0, math.inf

    def configure(self, settings: SharingSettings) -> None:
        if settings != self.settings:
            self.settings = settings
            self.stir()

    def load_one_at_a_time(self) -> None:
        self._load_limit.is_serial = True

    def poke(self) -> None:
        """Has the arbiter look at everything again, once the caller has finished its change."""
        self._poked.set()

    def stir(self) -> None:
        """Like `poke`, for a change after which another model may fit."""
        self._is_stirred = True
        self.poke()

    def forget(self, residency: "Residency") -> None:
        self._too_large.pop(residency, None)

    async def run(self) -> None:
        """Runs until `stop`."""
        loop = asyncio.get_running_loop()
        while not self._is_stopped:
            self._poked.clear()
            self._now, self._next = loop.time() + _CLOCK_SLACK, math.inf
            self._decide()
            timer = loop.call_at(self._next, self.poke) if self._next < math.inf else None
            # Whoever was granted a claim acts on it before the next decision.
            await asyncio.sleep(0)
            await self._poked.wait()
            if timer is not None:
                timer.cancel()

    def stop(self) -> None:
        self._is_stopped = True
        self.poke()

    @asynccontextmanager
    async def preparing(self, residency: "Residency") -> AsyncIterator[None]:
        """Waits for a turn to download and check files."""
        self._to_prepare[turn := asyncio.get_running_loop().create_future()] = residency
        self.poke()
        try:
            await turn
            yield
        finally:
            self._to_prepare.pop(turn, None)
            self._prepare_limit.end(turn)
            self.stir()

    @asynccontextmanager
    async def loading(self, claim: Claim) -> AsyncIterator[None]:
        """Waits like `grant`. The block loads and checks the model, which is not evicted meanwhile."""
        try:
            await self.grant(claim)
            yield
        finally:
            if claim in self._loads:
                self._loads.remove(claim)
            self._load_limit.end(claim)
            self._ledger.release(claim)

    async def grant(self, claim: Claim) -> None:
        """Returns when the ledger has the claim's plan. Raises NoRoom, or ModelError if the plan can never fit."""
        self.forget(claim.residency)
        self._claims.append(claim)
        self.poke()
        try:
            await claim.granted
        finally:
            self._claims.remove(claim)
            self.stir()

    def has_free_room(self, residency: "Residency", plan: Plan) -> bool:
        return plan.fits_beside(*_without(self._ledger.plans, residency.engine).values())

    def can_overlap(self, residency: "Residency", plan: Plan) -> bool:
        """Whether a new engine fits beside the slot's own, if idle models of other slots are parked."""
        plans = self._ledger.outlook() | {residency.engine: residency.plan_when_awake()}
        options = eviction.idle_evictions(self.residents, residency, asyncio.get_running_loop().time())
        return eviction.choose(lambda others: plan.fits_beside(*others.values()), plans, options) is not None

    def check_size(self, residency: "Residency", plan: Plan, spares_own: bool = False) -> Plans:
        """What can never give way to this plan. Raises ModelError if the plan does not fit beside that."""
        fixed = self._pinned_beside(residency)
        if not may_fit(plan, fixed.values()):
            self._too_large[residency] = plan
            taken = size_text(sum(map(device_bytes, fixed.values())))
            problem = f"The model needs {size_text(device_bytes(plan))}, and does not fit beside the pinned models"
            raise ModelError("OutOfMemory", f"{problem}, which take {taken}. Unpin one, or make this one smaller.")
        if spares_own and residency.model is not None:
            fixed[residency.engine] = own = residency.plan_when_awake()
            if not may_fit(plan, fixed.values()):
                sizes = f"{size_text(device_bytes(own))} and {size_text(device_bytes(plan))}"
                problem = f"The old and the new engine need {sizes}, and do not fit in memory together."
                raise ModelError("OutOfMemory", f"{problem} Set rollout.strategy to Auto or Replace.")
        return fixed

    def _pinned_beside(self, residency: "Residency") -> dict[object, Plan]:
        """One plan for each other pinned model that holds memory, even while it overlaps two revisions."""
        held = {claim.residency: (claim.owner, claim.plan) for claim in self._loads if claim.residency.is_pinned}
        awake = (each for each in self.residents if each.is_pinned and each.position is not Position.PARKED)
        held |= {each: (each.engine, each.plan_when_awake()) for each in awake}
        return dict(entry for each, entry in held.items() if each is not residency)

    def _decide(self) -> None:
        for residency, plan in list(self._too_large.items()):
            if may_fit(plan, self._pinned_beside(residency).values()):
                self.forget(residency)
                residency.on_room()
        self._evict([*self._find_idle(), *self._serve_claims()])
        trim_parked(self.residents, self.settings.host_memory)
        self._start_preparing()
        self._refill_if_calm()

    def _has_come(self, time: float) -> bool:
        """If not, the arbiter looks again at that time."""
        if time > self._now:
            self._next = min(self._next, time)
        return time <= self._now

    def _find_idle(self) -> list[Eviction]:
        if (timeout := self.settings.idle_timeout) is None:
            return []
        idle = (each for each in self.residents if each.is_awake and not (each.is_running or each.is_demanded))
        due = (each for each in idle if self._has_come(each.active_at + timeout))
        return [Eviction(each.engine, each.plan_when_parked(), each) for each in due]

    def _serve_claims(self) -> list[Eviction]:
        """Grants what can be granted, and returns the evictions that the other claims need now."""
        waiting = [claim for claim in self._claims if not claim.granted.done()]
        outlook, due = self._ledger.outlook(), list[Eviction]()
        # The claims that memory is set aside for, and those that must let others pass.
        ahead, blocked = list[Claim](), list[Claim]()
        admits_loads = True
        for claim in in_order(waiting, self._now, self._last_background_turn):
            is_load = claim.engine is None
            if is_load and not (admits_loads and self._has_come(self._load_limit.free_at(claim.is_urgent))):
                continue
            try:
                fits = self._fit_test(claim)
            except ModelError as error:
                claim.granted.set_exception(error)
                continue
            others, options = _without(outlook, claim.owner), self._options(claim, outlook, ahead)
            chosen = eviction.choose(fits, others, options)
            if chosen is None and (claim.evicts_only_idle or not claim.residency.may_evict):
                claim.granted.set_exception(NoRoom())
            elif chosen is None:
                # It needs memory that another model is being loaded into, which may take long, so others may pass it.
                # But once only loads that passed it are in its way, no more do, or it would never get its turn.
                passers = [Eviction(each.owner, None) for each in claim.passed_by if each in self._loads]
                admits_loads &= not fits(eviction.after(others, [*options, *passers]))
                blocked.append(claim)
                self._abandon_refills()
            else:
                outlook = eviction.after(others, chosen) | {claim.owner: claim.plan}
                ahead.append(claim)
                if is_load:
                    self._load_limit.start(claim, claim.is_urgent, self._now)
                if not chosen and fits(_without(self._ledger.plans, claim.owner)):
                    self._grant(claim, blocked)
                elif self._has_come(min(max((each.not_before for each in chosen), default=0), claim.patient_until)):
                    due += chosen
                    self._delay_refill()
        for claim in ahead:
            if claim not in self._loads:
                self._load_limit.end(claim)
        return due

    def _fit_test(self, claim: Claim) -> Callable[[Plans], bool]:
        fixed = self.check_size(claim.residency, claim.plan, claim.spares_own)
        # When all else is gone, the generous estimate of a tokenizer is no reason to wait.
        return lambda others: others.keys() <= fixed.keys() or claim.plan.fits_beside(*others.values())

    def _options(self, claim: Claim, outlook: Plans, ahead: list[Claim]) -> list[Eviction]:
        spared = {claim.owner, *(each.owner for each in ahead), claim.spares_own and claim.residency.engine}
        residents = [each for each in self.residents if each.engine in outlook and each.engine not in spared]
        if claim.evicts_only_idle:
            return eviction.idle_evictions(residents, claim.residency, self._now)
        if not claim.residency.may_evict:
            return []
        if not self._has_come(claim.due):
            residents = [each for each in residents if not self._is_in_use(each)]
        return eviction.all_evictions(residents, self.engines.draining, claim.residency, self._now)

    def _is_in_use(self, residency: "Residency") -> bool:
        return residency.gate.num_active > 0 or not self._has_come(residency.gate.last_used + _CALM_SECONDS)

    def _grant(self, claim: Claim, passed: list[Claim]) -> None:
        self._ledger.reserve(claim.owner, claim.plan)
        claim.residency.granted_at = self._now
        if not claim.is_urgent:
            self._last_background_turn = self._now
        if claim.engine is None:
            self._loads.append(claim)
            for each in passed:
                each.passed_by.append(claim)
        claim.granted.set_result(None)

    def _evict(self, evictions: list[Eviction]) -> None:
        victims = {each.victim: each.after is None for each in evictions if each.victim}
        for each in list(self.residents):
            if each not in victims:
                each.reopen()
        for victim, unloads in victims.items():
            if victim.model is None or victim.position is Position.WAKING:
                continue
            victim.close()
            if victim.is_running:
                continue
            if unloads:
                victim.unload("another model needs its memory")
            elif victim.is_awake:
                park_or_unload(victim, self.residents, self.engines, self.settings.host_memory)

    def _start_preparing(self) -> None:
        num_prepared = sum(not claim.is_urgent for claim in self._claims)
        for is_urgent in (True, False) if num_prepared < _MAX_PREPARED_AHEAD else (True,):
            for turn in [turn for turn, each in self._to_prepare.items() if each.is_urgent == is_urgent]:
                if not self._has_come(self._prepare_limit.free_at(is_urgent)):
                    break
                del self._to_prepare[turn]
                if not turn.done():
                    self._prepare_limit.start(turn, is_urgent, self._now)
                    turn.set_result(None)
                    self._is_stirred = True

    def _delay_refill(self) -> None:
        self._refill_at = self._now + _CALM_AFTER_EVICTION_SECONDS

    def _abandon_refills(self) -> None:
        for load in self._loads:
            if load.residency.is_refilling and not load.residency.may_evict:
                self._delay_refill()
                load.residency.abandon_refill()

    def _refill_if_calm(self) -> None:
        if self._is_stirred:
            self._is_stirred, self._refill_at = False, max(self._refill_at or 0.0, self._now + _CALM_SECONDS)
        if self.refill is None or self._refill_at is None or self._claims or self._to_prepare:
            return
        last_start = max(self._prepare_limit.last_start, self._load_limit.last_start)
        if self._has_come(max(self._refill_at, last_start + MAX_JOB_WAIT_SECONDS)):
            self._refill_at = None
            self.refill()


def _without(plans: Plans, owner: object) -> Plans:
    return {each: plan for each, plan in plans.items() if each is not owner}
