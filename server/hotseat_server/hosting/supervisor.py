"""Moves a slot from the revision that serves to the one that is assigned, and back if that fails.

The supervisor is level-triggered: any change wakes one loop, which compares what serves with what is wanted.
"""

import asyncio
import logging

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_server.hosting.capabilities import check_template
from hotseat_server.hosting.checks import checks_of
from hotseat_server.hosting.gate import NO_MODEL, SHUTTING_DOWN, STILL_LOADING, Gate
from hotseat_server.hosting.history import LoadAttempt
from hotseat_server.hosting.interfaces import EngineHandle
from hotseat_server.hosting.loaded_model import LoadedModel, adapter_bytes, check_names
from hotseat_server.hosting.requirements import Requirements
from hotseat_server.hosting.restarts import RestartBackoff
from hotseat_server.hosting.states import MOVES, State
from hotseat_server.hosting.steps import Steps, SwitchStep
from hotseat_server.hosting.strategy import can_share_engine, choose_strategy
from hotseat_spec.assignment import Assignment, Revision, same_revision
from hotseat_spec.server_status import Failure

logger = logging.getLogger(__name__)

_MIN_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0


class Supervisor:
    def __init__(self, gate: Gate, steps: Steps) -> None:
        self.state = State.STARTING
        self.assignment: Assignment | None = None
        self.failure: Failure | None = None
        """The latest failure, which may be of an earlier assignment."""
        self._gate, self._steps, self._engines, self._history = gate, steps, steps.engines, steps.history
        # The last model that served. Its engine is gone while the gate is not open.
        self._last_good: LoadedModel | None = None
        self._rejection: Failure | None = None
        self._backoff_seconds = _MIN_BACKOFF_SECONDS
        self._restarts = RestartBackoff()
        self._hung_beside_load = False
        # The wanted revision's load that got an earlier process killed, until that revision is asked for anew.
        self._fatal_load: LoadAttempt | None = None
        self._requirements: Requirements | None = None
        self._changed, self._settled = asyncio.Event(), asyncio.Event()
        self._work: asyncio.Task[None] | None = None
        # While one slot takes the place of another, these link the two supervisors. Otherwise both are this one.
        self._outgoing = self._incoming = self

    @property
    def error(self) -> Failure | None:
        """Why the latest assignment could not be read, or does not serve."""
        return self._rejection or (self._failure_of(self.assignment) if self.assignment else None)

    @property
    def is_restarting(self) -> bool:
        """Whether requests are held because the serving engine has died."""
        is_holding = self._gate.accepting and self._gate.model is None
        return is_holding and self.state in (State.CRASHED, State.CANCELLING, State.RESTORING)

    @property
    def is_leaving(self) -> bool:
        """Whether the server reports itself unready, so that clients go to another replica."""
        if self.state in (State.LEAVING, State.REPLACING, State.ROLLING_BACK):
            return self.assignment is not None and self.assignment.mode == "leave"
        if self.is_restarting:
            return self.assignment is not None and self.assignment.others_serve
        return self.state is State.STOPPING

    def assign(self, assignment: Assignment | None) -> None:
        """None unloads the model, once its running requests have finished."""
        before, self.assignment, self._rejection = self.assignment, assignment, None
        self._wake()
        if assignment is None:
            self._restarts.skip()
            self._cancel_work()
            return
        self._gate.limits = assignment.rollout
        self._engines.loader.step_timeout = assignment.server.step_timeout
        self._history.labels.model_name = self._history.labels.model_name or assignment.name or ""
        if before is None or (before.wanted.id, before.attempt) != (assignment.wanted.id, assignment.attempt):
            self._backoff_seconds, self._fatal_load, self._hung_beside_load = _MIN_BACKOFF_SECONDS, None, False
            self._restarts.skip()
        if self._requirements and same_revision(self._requirements.assignment.wanted, assignment.wanted):
            self._requirements.amend(assignment)
        elif download := self._steps.download_for(assignment.wanted):
            # Only aliases or adapters have changed. The switch begins anew once it can find the model in the cache.
            download.add_done_callback(lambda _: self._cancel_outdated_work())
        else:
            self._cancel_work()

    async def settle(self, assignment: Assignment | None, outgoing: "Supervisor | None" = None) -> Failure | None:
        """Assigns, and waits until the revision serves or has failed.

        The model of an `outgoing` slot is overlapped or evicted as this slot's own would be. Afterwards the caller
        gives that slot an assignment, which unloads or restores its model.
        """
        outgoing = outgoing or self
        self._outgoing, outgoing._incoming = outgoing, self
        self.assign(assignment)
        # The switch waits for the outgoing slot, whose backoff would only hold it up.
        outgoing._restarts.skip()
        try:
            await self._wait_until_settled()
        finally:
            self._outgoing, outgoing._incoming = self, outgoing
        if self.state is State.STOPPING:
            return Failure(reason="Stopping", message=SHUTTING_DOWN)
        if self.state is State.FAILED and outgoing is not self:
            # A retry would compete for memory with the outgoing model, which is about to be restored.
            self._move(State.SUSPENDED)
        return self.error

    def reject(self, message: str) -> None:
        """Reports an assignment that could not be read. The assignment before it stays in force."""
        logger.error("%s", message)
        self._rejection = Failure(reason="InvalidSpec", message=message)

    async def run(self) -> None:
        """Runs until `stop`."""
        while self.state is not State.STOPPING:
            retries = self.failure is not None and (self.failure.transient or self._gate.model is None)
            try:
                await asyncio.wait_for(self._changed.wait(), self._backoff_seconds if retries else None)
            except TimeoutError:
                self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
            if self.state is State.CRASHED:
                await self._restarts.wait()
            if self._changed.is_set() or self.state is not State.SUSPENDED:
                await self._do_work()

    def stop(self) -> None:
        """Gives up any switch, at any step. Running requests go on, and held requests are refused."""
        self.state = State.STOPPING
        self._changed.set()
        self._settled.set()
        self._restarts.skip()
        if self._work is not None:
            self._work.cancel()
        if self._gate.model is None:
            self._gate.refuse(SHUTTING_DOWN)

    @property
    def _last_good_revision(self) -> Revision | None:
        return self._last_good.revision if self._last_good else None

    def _move(self, to: State) -> None:
        """STOPPING is final, so work that is still being undone then changes nothing."""
        if self.state in (to, State.STOPPING):
            return
        if to not in MOVES[self.state]:
            raise RuntimeError(f"A supervisor cannot move from {self.state.name} to {to.name}.")
        self.state = to

    def _wake(self) -> None:
        self._settled.clear()
        self._changed.set()

    async def _wait_until_settled(self) -> None:
        while not self._settled.is_set() and self.state is not State.STOPPING:
            await self._settled.wait()

    async def _do_work(self) -> None:
        if self.state is State.STOPPING:
            return
        self._changed.clear()
        self._settled.clear()
        if self.assignment is None:
            self._unload()
        else:
            self._requirements = Requirements(self.assignment)
            self._work = asyncio.create_task(self._reconcile(self._requirements))
            await asyncio.wait([self._work])
            if not self._work.cancelled():
                self._work.result()
        if not self._changed.is_set():
            self._settled.set()

    def _cancel_work(self) -> None:
        if self._work is not None and State.CANCELLING in MOVES[self.state]:
            self._move(State.CANCELLING)
            self._work.cancel()

    def _cancel_outdated_work(self) -> None:
        if self._requirements is not None and self._requirements.assignment is not self.assignment:
            self._cancel_work()

    def _finish_work(self) -> None:
        self._engines.events.on_release()
        self._steps.current = None
        if self._gate.accepting:
            self._move(State.SERVING if self._gate.model else State.CRASHED)
        else:
            self._move(State.FAILED if self.failure else State.STARTING)

    def _unload(self) -> None:
        self._move(State.IDLE)
        model, self._last_good, self.failure = self._last_good, None, None
        self._gate.refuse(NO_MODEL)
        self._engines.keep_files(self, ())
        if model is not None:
            logger.info("Unloading %s", _describe(model.revision))
            self._engines.retire(model, self._gate.limits.drain_timeout)

    async def _reconcile(self, requirements: Requirements) -> None:
        """`requirements.assignment` is read anew after each wait, since an edit may have amended it."""
        assignment = requirements.assignment
        self._fail_if_killed_before(assignment)
        fallback = (self._fatal_load and self._fatal_load.fallback) or assignment.fallback

        def keep_files() -> None:
            self._engines.keep_files(self, [self._last_good_revision, fallback])

        try:
            keep_files()
            if self._last_good is not None or self._failure_of(assignment):
                await self._restore(assignment, fallback)
                if requirements.assignment is not self.assignment:
                    return  # Another revision was assigned meanwhile, which has woken the loop again.
            if self.state is State.CRASHED:
                return  # The restored engine has died at once, which has woken the loop again.
            assignment = requirements.assignment
            failure = self._failure_of(assignment)
            if self._last_good is not None and same_revision(self._last_good.revision, assignment.wanted):
                if self._gate.model is not None:
                    await self._keep_serving(self._gate.model, assignment)
            elif failure is None or failure.transient:
                try:
                    await self._switch(requirements)
                except Exception as error:
                    self._fail(requirements.assignment, _as_model_error(error))
                    await self._restore(requirements.assignment, fallback)
        finally:
            keep_files()
            if model := self._last_good:
                model.engine.adapters.keep_only([each.info.key for each in model.adapters.values()])
            if self._fatal_load is None:
                self._history.clear_crash_marker()
            self._finish_work()

    async def _keep_serving(self, model: LoadedModel, assignment: Assignment) -> None:
        """The wanted revision serves. Runs any checks that were added since it loaded. A failure is only reported."""
        model, checks = self._serve(model, assignment), checks_of(assignment)
        if any(check not in model.passed_checks for check in checks):
            self._move(State.VERIFYING)
            try:
                self._serve(await self._steps.checker.run(model, checks), assignment)
            except Exception as error:
                self._fail(assignment, _as_model_error(error))

    async def _switch(self, requirements: Requirements) -> None:
        assignment = requirements.assignment
        now, outgoing, wanted = asyncio.get_running_loop().time, self._outgoing, _describe(assignment.wanted)
        self._move(State.SWITCHING)
        if self._gate.model is None:
            self._gate.refuse(STILL_LOADING)
        if outgoing is not self:
            await outgoing._wait_until_settled()
            outgoing._gate.limits = assignment.rollout
        old, started = outgoing._gate.model, now()
        if old is None:
            outgoing._evict()
        logger.info("%s %s", "Switching to" if old else "Starting", wanted)
        requirements.succeed(outgoing._last_good)
        new = self._serve(await self._load_wanted(requirements, old), requirements.assignment)
        if old is None or old.engine is not new.engine:
            self._steps.report_losses(new, requirements.capabilities_in_use)
        self._engines.events.on_switch(self._history.labels, now() - started)
        logger.info("Serving %s after %.1f s, as: %s", wanted, now() - started, ", ".join((*new.names, *new.adapters)))
        if outgoing is self and old is not None and old.engine is not new.engine:
            self._engines.retire(old, requirements.assignment.rollout.drain_timeout)

    async def _load_wanted(self, requirements: Requirements, old: LoadedModel | None) -> LoadedModel:
        """Loads and checks the wanted revision: on the old model's engine, beside that engine, or in its place."""
        steps, wanted = self._steps, requirements.assignment.wanted
        check_names(requirements.assignment)
        if old is not None and can_share_engine(old.revision, wanted):
            self._write_crash_marker(requirements.assignment)
            if adapted := await steps.adapt(old, requirements):
                return adapted
            # An edit of the adapters must not move the model to a newer commit.
            wanted = wanted.pinned(old.revision.commit, wanted.adapter_commits)
        has_new_nonce = old is not None and old.revision.nonce != wanted.nonce
        artifacts = await steps.prepare(wanted, requirements, must_resolve=has_new_nonce)
        if requirements.needs_template:
            check_template(artifacts.prepared)
        await steps.wait_for_drains()
        if old is not None:
            asked = requirements.assignment.rollout.strategy
            self._history.strategy = strategy = choose_strategy(asked, self._engines.ledger, artifacts.prepared.plan)
            if strategy == "Replace":
                await self._stop_old(old, requirements)
        self._write_crash_marker(requirements.assignment)
        return await steps.load(wanted, artifacts, requirements)

    async def _stop_old(self, old: LoadedModel, requirements: Requirements) -> None:
        await self._steps.ensure_reloadable(old, requirements.assignment)
        self._move(State.LEAVING)
        await self._gate.wait_for_traffic_to_leave(lambda: self.is_leaving)
        self._move(State.REPLACING)
        self._outgoing._evict()
        self._engines.retire(old, requirements.assignment.rollout.drain_timeout)
        await self._steps.wait_for_drains()

    def _evict(self) -> None:
        """Holds requests for the model that comes next, or refuses them if none has served."""
        if self._gate.model is not None:
            self._gate.hold()
        else:
            self._gate.refuse(STILL_LOADING)
        if self._incoming is not self:
            self._move(State.SUSPENDED)

    async def _restore(self, assignment: Assignment, fallback: Revision | None) -> None:
        """If no model serves, loads the last good revision, or else the fallback."""
        if self._gate.model is not None:
            return
        self._move(State.ROLLING_BACK if self.state is State.REPLACING else State.RESTORING)
        last_good = self._last_good
        if last_good is not None:
            await self._engines.stop(last_good.engine, "The engine was restarted.")
        candidates = {each.id: each for each in (self._last_good_revision, fallback) if each is not None}
        if last_good is None:
            # The wanted revision has just failed, or is tried next by a switch.
            candidates.pop(assignment.wanted.id, None)
        for revision in candidates.values():
            try:
                earlier = last_good if revision is self._last_good_revision else None
                self._serve(await self._steps.reload(revision, earlier, assignment), assignment)
                logger.warning("Serving the last good revision, %s", _describe(revision))
                return
            except Exception as error:
                problem = _as_model_error(error)
                if revision.id == assignment.wanted.id:
                    self._fail(assignment, problem, transient=True)
                else:
                    logger.error("The last good revision, %s, failed too: %s", _describe(revision), problem)
        failure = self._failure_of(assignment)
        self._gate.refuse(f"No model is loaded. {failure.message if failure else ''}".strip())
        self._move(State.FAILED)

    def _serve(self, model: LoadedModel, assignment: Assignment) -> LoadedModel:
        if self._last_good is None or self._last_good.engine is not model.engine:
            self._restarts.engine_started()
        self._last_good = model = model.named_for(assignment, predecessor=self._last_good)
        if model.revision.id == assignment.wanted.id:
            self.failure, self._backoff_seconds = None, _MIN_BACKOFF_SECONDS
        model.labels.model_name = assignment.name or model.names[0]
        self._engines.events.on_serve(model)
        self._engines.ledger.count_adapters(model.engine, adapter_bytes(model.adapters))
        self._history.remember_vector_space(model.engine.prepared.vector_space)
        self._move(State.SERVING)
        self._gate.open(model)
        model.engine.on_death = self._check_engine
        self._check_engine()
        return model

    def _check_engine(self) -> None:
        """Holds requests if the serving engine has died. The death of an engine that was being drained is no loss."""
        model = self._gate.model
        if model is None or model.engine.gone is None or self.state is State.STOPPING:
            return
        delay = self._restarts.engine_died()
        message = f"{model.engine.gone} Starting another{f' in {delay} s' if delay else ''}."
        logger.error("%s", message)
        self._history.record_event("EngineDied", message)
        self._engines.events.on_engine_death(self._history.labels)
        self._gate.hold()
        self._incoming._abort_switch(model.engine)
        self._cancel_work()
        if self.state is State.SERVING:
            self._move(State.CRASHED)
        self._wake()

    def _abort_switch(self, engine: EngineHandle) -> None:
        """Called when the engine that this switch was to overlap or replace has died."""
        is_loading = self.state is State.SWITCHING and self._steps.current in (SwitchStep.LOAD, SwitchStep.CHECK)
        if is_loading and engine.has_hung and not self._hung_beside_load:
            # A hang need not be the new revision's doing, so that gets one more try.
            self._hung_beside_load = True
        elif is_loading and self.assignment is not None:
            # If the two engines did not fit after all, another try would only get the old engine killed again.
            problem = f"The serving model died while this one was loaded beside it. {engine.gone}"
            self._fail(self.assignment, ModelError("Killed", problem))
        self._cancel_work()
        self._wake()

    def _fail(self, assignment: Assignment, error: ModelError, transient: bool = False) -> None:
        logger.error("%s failed. %s", _describe(assignment.wanted), error)
        self._engines.events.on_failed_switch(self._history.labels)
        self._backoff_seconds = max(self._backoff_seconds, error.retry_after)
        self.failure = Failure(
            revision=assignment.wanted.id,
            attempt=assignment.attempt,
            reason=error.reason,
            message=str(error),
            transient=transient or error.transient,
        )

    def _failure_of(self, assignment: Assignment) -> Failure | None:
        failure, current = self.failure, (assignment.wanted.id, assignment.attempt)
        return failure if failure and (failure.revision, failure.attempt) == current else None

    def _write_crash_marker(self, assignment: Assignment) -> None:
        # A revision that is known to be good is worth another try after a kill.
        if assignment.fallback is None or assignment.fallback.id != assignment.wanted.id:
            fallback, strategy = self._outgoing._last_good_revision, assignment.rollout.strategy
            attempt = LoadAttempt(revision=assignment.wanted.id, fallback=fallback, strategy=strategy)
            self._history.write_crash_marker(attempt)

    def _fail_if_killed_before(self, assignment: Assignment) -> None:
        """Fails the wanted revision if an earlier process was killed while loading it in the same way."""
        attempt = self._history.take_interrupted_load()
        if attempt is None or not attempt.is_repeated_by(assignment):
            return
        fallback = attempt.fallback or assignment.fallback
        problem = "The server was killed while it loaded this model, most likely because memory ran out."
        # With nothing else to serve, another try costs nothing.
        is_fatal = fallback is not None and fallback.id != attempt.revision
        self._fail(assignment, ModelError("Killed", problem), transient=not is_fatal)
        self._fatal_load = attempt if is_fatal else None


def _as_model_error(error: Exception) -> ModelError:
    """Wraps an unexpected error, so that a bug in the server is rolled back like a bad model."""
    if isinstance(error, ModelError):
        return error
    logger.error("The switch failed unexpectedly", exc_info=error)
    return ModelError("EngineFailed", f"The switch failed unexpectedly: {one_line(error)}.")


def _describe(revision: Revision) -> str:
    return f"{revision.model.source} (revision {revision.id})"
