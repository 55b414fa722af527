"""One attempt to load the wanted revision: on the old model's engine, beside that engine, or in its place."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from hotseat_engine.api.errors import ModelError, size_text
from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting.checks import checks_of
from hotseat_server.hosting.gate import Gate
from hotseat_server.hosting.history import LoadAttempt
from hotseat_server.hosting.ledger import MemoryLedger
from hotseat_server.hosting.loaded_model import LoadedModel, check_names
from hotseat_server.hosting.states import State, StateMachine
from hotseat_server.hosting.steps import Steps
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.server_status import Strategy

# Leaving the Service takes two failed readiness probes and kube-proxy's update. It is over once requests stop coming.
_MIN_LEAVE_SECONDS = 3.5
_MAX_LEAVE_SECONDS = 15.0
_QUIET_SECONDS = 1.0
_LEAVE_POLL_SECONDS = 0.05


@dataclass(frozen=True, kw_only=True)
class SwitchAttempt:
    assignment: Assignment
    steps: Steps
    machine: StateMachine
    old_gate: Gate
    """The gate of the model that gives way, which may be another slot's."""
    evict_old: Callable[[], None]
    """Makes that gate hold requests."""
    last_good: Revision | None
    is_leaving: Callable[[], bool]

    async def run(self) -> LoadedModel:
        """The wanted revision, loaded and checked. The caller opens the gate, and retires an engine that overlapped."""
        assignment, old, steps = self.assignment, self.old_gate.model, self.steps
        wanted, checks = assignment.wanted, checks_of(assignment)
        check_names(assignment)
        if old is not None and can_share_engine(old.revision, wanted):
            self._write_crash_marker()
            return await steps.adapt(old, assignment, checks)
        has_new_nonce = old is not None and old.revision.nonce != wanted.nonce
        artifacts = await steps.prepare(wanted, assignment, checks, must_resolve=has_new_nonce)
        await steps.wait_for_drains()
        if old is not None:
            strategy = _choose_strategy(assignment.rollout.strategy, steps.engines.ledger, artifacts.prepared.plan)
            steps.history.strategy = strategy
            if strategy == "Replace":
                await self._stop_old(old)
        self._write_crash_marker()
        return await steps.load(wanted, artifacts, checks, assignment.rollout.load_timeout)

    async def _stop_old(self, old: LoadedModel) -> None:
        await self._ensure_rollback_is_possible(old)
        self.machine.move(State.LEAVING)
        await self._leave_service()
        self.machine.move(State.REPLACING)
        self.evict_old()
        self.steps.engines.retire(old, self.assignment.rollout.drain_timeout)
        await self.steps.wait_for_drains()

    async def _ensure_rollback_is_possible(self, old: LoadedModel) -> None:
        if old.engine.prepared.files_intact():
            return
        try:
            await self.steps.prepare(old.revision, self.assignment)
        except ModelError as error:
            problem = "The serving model is not unloaded, because it could not come back if the new one failed."
            raise ModelError(error.reason, f"{problem} Restore its files, or restart the server. {error}") from None

    async def _leave_service(self) -> None:
        """If other replicas can serve, waits until they get the traffic, so that only stragglers have to be held."""
        now = asyncio.get_running_loop().time
        started = now()
        while self.is_leaving() and (elapsed := now() - started) < _MAX_LEAVE_SECONDS:
            if elapsed >= _MIN_LEAVE_SECONDS and now() - self.old_gate.last_arrival >= _QUIET_SECONDS:
                return
            await asyncio.sleep(_LEAVE_POLL_SECONDS)

    def _write_crash_marker(self) -> None:
        wanted, fallback = self.assignment.wanted, self.assignment.fallback
        # A revision that is known to be good is worth another try after a kill.
        if fallback is None or fallback.id != wanted.id:
            self.steps.history.write_crash_marker(LoadAttempt(revision=wanted.id, fallback=self.last_good))


def can_share_engine(loaded: Revision, wanted: Revision) -> bool:
    """Whether the two revisions differ only in their aliases and adapters."""
    if wanted.commit and loaded.commit and wanted.commit != loaded.commit:
        return False
    unnamed = [
        (each.model.model_dump(exclude={"aliases"}), each.engine.model_dump(), each.nonce) for each in (loaded, wanted)
    ]
    return unnamed[0] == unnamed[1]


def _choose_strategy(asked: str, ledger: MemoryLedger, plan: Plan) -> Strategy:
    if asked == "Replace" or (asked == "Auto" and not ledger.fits(plan)):
        return "Replace"
    if not ledger.fits(plan):
        sizes = f"{size_text(ledger.held_bytes)} and {size_text(plan.gpu_bytes or plan.host_bytes)}"
        message = f"The old and the new engine need {sizes}, and do not fit in memory together."
        raise ModelError("OutOfMemory", f"{message} Set rollout.strategy to Auto or Replace.")
    return "Overlap"
