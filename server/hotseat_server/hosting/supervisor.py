"""Moves a slot from the revision that serves to the one that is assigned, and back if that fails.

The supervisor is level-triggered: any change wakes one loop, which compares what serves with what is wanted.
"""

import asyncio

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.capabilities import check_template
from hotseat_server.hosting.checks import checks_of
from hotseat_server.hosting.claims import NoRoom
from hotseat_server.hosting.failures import Failures, describe
from hotseat_server.hosting.gate import NO_MODEL, SHUTTING_DOWN, STILL_LOADING
from hotseat_server.hosting.interfaces import EngineHandle
from hotseat_server.hosting.loaded_model import LastGood, LoadedModel, check_names
from hotseat_server.hosting.needs import Needs
from hotseat_server.hosting.requirements import Requirements
from hotseat_server.hosting.restarts import RestartBackoff
from hotseat_server.hosting.states import MOVES, State
from hotseat_server.hosting.steps import Steps, SwitchStep
from hotseat_server.hosting.strategy import can_share_engine, choose_strategy
from hotseat_spec.assignment import Assignment, Revision, same_revision
from hotseat_spec.server_status import Failure

_AT_REST = (State.IDLE, State.SERVING, State.FAILED, State.RESTING, State.STOPPING)


class Supervisor:
    def __init__(self, steps: Steps) -> None:
        self.state = State.STARTING
        self.assignment: Assignment | None = None
        self._steps, self._residency, self._gate = steps, steps.residency, steps.residency.gate
        self._engines, self._history, self._log = steps.engines, steps.history, steps.history.log
        self._failures = Failures(steps.history, steps.engines.events, steps.residency.is_on_demand)
        self._needs, self._restarts = Needs(steps.residency, self._failures), RestartBackoff()
        self._hung_beside_load = False
        self._requirements: Requirements | None = None
        self._incoming: Revision | None = None
        """The wanted revision, from when its files are there until its load has ended."""
        self._changed, self._settled = asyncio.Event(), asyncio.Event()
        self._work: asyncio.Task[None] | None = None
        # Whether the work needs the serving engine, and whether a request for the unloaded model should interrupt it.
        self._uses_engine = self._yields_to_requests = False
        self._residency.on_demand, self._residency.on_unload = self._on_demand, self._on_unload
        self._residency.on_room, self._residency.on_abandon = self._on_room, self._abandon
        self._residency.on_move = self._keep_files

    @property
    def last_good(self) -> LastGood | None:
        return self._residency.last_good

    @property
    def failure(self) -> Failure | None:
        """The latest failure, which may be of an earlier assignment."""
        return self._failures.latest

    @property
    def error(self) -> Failure | None:
        """Why the latest assignment does not serve."""
        return (self.assignment.failure or self._failures.of(self.assignment)) if self.assignment else None

    @property
    def is_busy(self) -> bool:
        is_new = self.assignment is not None and not self._settled.is_set() and self._needs.has_news(self.assignment)
        return is_new or self.state not in _AT_REST

    @property
    def is_restarting(self) -> bool:
        """Whether requests are held because the serving engine has died."""
        is_holding = self._gate.accepting and self._residency.has_lost_engine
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
        before, self.assignment = self.assignment, assignment
        self._wake()
        if assignment is None or assignment.failure:
            self._restarts.skip()
            self._cancel_work()
            return
        self._gate.limits = assignment.rollout
        self._engines.loader.step_timeout = assignment.server.step_timeout
        if not assignment.chosen_by_request:
            self._steps.arbiter.configure(assignment.sharing)
        self._history.labels.model_name = self._history.labels.model_name or assignment.name or ""
        tried = None if before is None or before.failure else (before.wanted.id, before.attempt)
        if tried != (assignment.wanted.id, assignment.attempt):
            self._failures.start_over()
            self._hung_beside_load = False
            self._restarts.skip()
            self._accept_again()
        if before and before.wanted.id != assignment.wanted.id and self._residency.model is None:
            self._residency.plan = None
        if self._requirements and same_revision(self._requirements.assignment.wanted, assignment.wanted):
            self._requirements.amend(assignment)
        elif download := self._steps.download_for(assignment.wanted):
            # Only aliases or adapters have changed. The switch begins anew once it can find the model in the cache.
            download.add_done_callback(lambda _: self._cancel_outdated_work())
        else:
            self._cancel_work()

    async def settle(self, assignment: Assignment | None, loads: bool = True) -> Failure | None:
        """Assigns, and waits until the revision serves or has failed. Unless it `loads`, an unloaded model stays so."""
        self._residency.is_awaited = loads
        self.assign(assignment)
        try:
            while not self._settled.is_set() and self.state is not State.STOPPING:
                await self._settled.wait()
        finally:
            self._residency.is_awaited = False
        return Failure(reason="Stopping", message=SHUTTING_DOWN) if self.state is State.STOPPING else self.error

    async def run(self) -> None:
        """Runs until `stop`."""
        while self.state is not State.STOPPING:
            retries = self.assignment is not None and self._needs.retries(self.assignment, self.state)
            try:
                await asyncio.wait_for(self._changed.wait(), self._failures.backoff_seconds if retries else None)
            except TimeoutError:
                self._failures.lengthen_backoff()
                self._accept_again()
            if self.state is State.CRASHED:
                await self._restarts.wait()
            await self._do_work()

    def stop(self) -> None:
        """Gives up any switch, at any step. Running requests go on, and held requests are refused."""
        self.state = State.STOPPING
        self._changed.set()
        self._settled.set()
        self._restarts.skip()
        self._residency.stop()
        if self._work is not None:
            self._work.cancel()
        if self._gate.model is None:
            self._gate.refuse(SHUTTING_DOWN)

    def remove(self, why: str) -> None:
        """Like `stop`, but the model is unloaded and forgotten. Held requests are refused with `why`."""
        self._unload(why)
        self._history.erase()
        self.stop()

    @property
    def _last_good_revision(self) -> Revision | None:
        return self.last_good.revision if self.last_good else None

    def _accept_again(self) -> None:
        """A slot that loads on demand holds requests from the start, and again once a failure may have passed."""
        if self._residency.is_on_demand and self.state in (State.STARTING, State.FAILED, State.IDLE):
            self._gate.rest()
            self._move(State.RESTING)

    def _on_demand(self) -> None:
        if self.state is State.RESTING:
            self._wake()
        elif self._yields_to_requests and self._gate.num_held and self._steps.current is SwitchStep.PREPARE:
            # The download may take long, so the last good revision answers meanwhile.
            self._cancel_work()
            self._wake()

    def _on_unload(self) -> None:
        self._keep_files()
        if self._uses_engine:
            self._cancel_work()
            self._wake()
        elif self.state is State.SERVING:
            self._move(State.RESTING)
        else:
            self._yields_to_requests = self.assignment is not None and self._needs.has_stand_in(self.assignment)

    def _on_room(self) -> None:
        if self.failure and self.failure.reason == "OutOfMemory":
            self._failures.clear()
            self._accept_again()
            self._wake()

    def _abandon(self) -> None:
        if self._work is not None:
            self._work.cancel()

    def _keep_files(self) -> None:
        """Of several models, the weight cache may evict the parked and unloaded. Only a load needs their files."""
        good, assignment, residency = self.last_good, self.assignment, self._residency
        is_in_use = good and good.model and (self._uses_engine or not residency.is_parked)
        is_kept = is_in_use or not residency.is_on_demand
        kept = [self._last_good_revision, self._needs.fallback(assignment)] if assignment and is_kept else []
        self._engines.keep_files(self, [*kept, self._incoming])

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

    async def _do_work(self) -> None:
        if self.state is State.STOPPING:
            return
        self._changed.clear()
        self._settled.clear()
        if self.assignment is None or self.assignment.failure:
            self._move(State.IDLE)
            self._unload(self._refusal() or NO_MODEL)
        else:
            self._failures.fail_if_killed_before(self.assignment)
            # A slot that loads on demand leaves FAILED only by a new attempt or at the end of its backoff.
            has_given_up = self.state is State.FAILED and self._residency.is_on_demand
            if not has_given_up and (self.state is not State.RESTING or self._needs.needs_model(self.assignment)):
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
        residency = self._residency
        self._steps.finish()
        self._uses_engine = self._yields_to_requests = residency.insists = False
        if residency.model is None:
            residency.is_refilling = False
        if self.state is State.FAILED and residency.is_on_demand:
            self._give_up()
        elif residency.model or (self._residency.has_lost_engine and self._gate.accepting):
            self._move(State.SERVING if residency.model else State.CRASHED)
        elif self._gate.accepting:
            self._move(State.RESTING)
            residency.update()
        else:
            self._move(State.FAILED if self.failure else State.STARTING)
        self._keep_files()
        residency.trim_adapters()
        self._failures.unmark_load()
        self._engines.events.on_release()

    def _give_up(self) -> None:
        if refusal := self._refusal():
            self._gate.refuse(refusal)
        else:
            self._accept_again()  # The assignment has changed meanwhile.
            self._wake()

    def _refusal(self) -> str | None:
        if (assignment := self.assignment) is None or self.error is None:
            return None
        name = assignment.name if assignment.is_entry else assignment.wanted.model.source
        return f"{name} cannot be loaded. {self.error.message}"

    def _unload(self, refusal: str) -> None:
        if good := self.last_good:
            self._log.info("Unloading %s", describe(good.revision))
        self._failures.clear()
        self._residency.empty()
        self._gate.refuse(refusal)
        self._engines.keep_files(self, ())

    async def _reconcile(self, requirements: Requirements) -> None:
        """`requirements.assignment` is read anew after each wait, since an edit may have amended it."""
        assignment, residency = requirements.assignment, self._residency
        residency.arbiter.num_working += 1
        try:
            self._keep_files()
            residency.insists = not residency.is_on_demand or (
                residency.preloads and not self._needs.has_passed(assignment)
            )
            if self._needs.restores_first(assignment):
                await self._restore(assignment)
                if requirements.assignment is not self.assignment:
                    return  # Another revision was assigned meanwhile, which has woken the loop again.
            if self.state is State.CRASHED:
                return  # The restored engine has died at once, which has woken the loop again.
            assignment = requirements.assignment
            if self._needs.has_served(assignment):
                if residency.model is not None:
                    await self._keep_serving(residency.model, assignment)
            elif self._failures.allows_try(assignment):
                await self._switch_or_go_back(requirements)
        except NoRoom:
            self._residency.let_go()
            self._gate.rest()
        finally:
            residency.arbiter.num_working -= 1
            self._finish_work()

    async def _switch_or_go_back(self, requirements: Requirements) -> None:
        try:
            await self._switch(requirements)
        except NoRoom:
            raise
        except Exception as error:
            assignment, residency = requirements.assignment, self._residency
            # Models on their way into memory hold room in the weight cache, which is free again once they are parked.
            is_full = isinstance(error, ModelError) and error.reason == "DiskFull"
            may_pass = is_full and residency.is_on_demand and self._steps.arbiter.num_working > 1
            self._failures.record(assignment, error, self._steps.took_memory, transient=may_pass)
            self._uses_engine = self._yields_to_requests = False
            residency.insists = not residency.is_on_demand or (residency.preloads and self.last_good is None)
            may_rest = self.state is not State.REPLACING and self._needs.earlier_revisions(assignment)
            if self._needs.needs_model(assignment) or not may_rest:
                await self._restore(assignment)

    async def _keep_serving(self, model: LoadedModel, assignment: Assignment) -> None:
        """The wanted revision serves. Runs any checks that were added since it loaded. A failure is only reported."""
        model, checks = self._serve(model, assignment), checks_of(assignment)
        if self._residency.model and any(check not in model.passed_checks for check in checks):
            self._move(State.VERIFYING)
            self._uses_engine = True
            try:
                async with self._residency.awake():
                    self._serve(await self._steps.checker.run(model, checks), assignment)
            except Exception as error:
                self._failures.record(assignment, error, took_memory=False)

    async def _switch(self, requirements: Requirements) -> None:
        now, residency, assignment = asyncio.get_running_loop().time, self._residency, requirements.assignment
        started, wanted, has_old = now(), describe(assignment.wanted), residency.model is not None
        self._move(State.SWITCHING)
        if not (residency.is_on_demand or self._gate.accepting):
            self._gate.refuse(STILL_LOADING)
        residency.insists |= has_old
        self._yields_to_requests = not self._gate.num_held and self._needs.has_stand_in(assignment)
        self._log.info("%s %s", "Switching to" if has_old else "Starting", wanted)
        requirements.succeed(self.last_good)
        new = await self._load_wanted(requirements)
        is_new_engine, self._uses_engine = new.engine is not residency.engine, False
        new = self._serve(new, requirements.assignment)
        if is_new_engine:
            self._steps.report_losses(new, requirements.capabilities_in_use)
        self._engines.events.on_switch(self._history.labels, now() - started)
        names = ", ".join((*new.names, *new.adapters))
        self._log.info("Serving %s after %.1f s, as: %s", wanted, now() - started, names)

    async def _load_wanted(self, requirements: Requirements) -> LoadedModel:
        """Loads and checks the wanted revision: on the old model's engine, beside that engine, or in its place.

        The old model may be parked, woken or unloaded during any wait.
        """
        steps, residency, old = self._steps, self._residency, self._last_good_revision
        wanted = requirements.assignment.wanted

        def mark_load() -> None:
            self._failures.mark_load(requirements.assignment, old)

        check_names(requirements.assignment)
        if old is not None and can_share_engine(old, wanted):
            if residency.model is not None:
                mark_load()
                if adapted := await self._adapt(residency.model, requirements):
                    return adapted
            # An edit of the adapters must not move the model to a newer commit.
            wanted = wanted.pinned(old.commit, wanted.adapter_commits)
        artifacts = await steps.prepare(
            wanted, requirements, must_resolve=old is not None and old.nonce != wanted.nonce
        )
        self._yields_to_requests = False
        if requirements.needs_template:
            check_template(artifacts.prepared)
        await steps.wait_for_drains()
        asked = requirements.assignment.rollout.strategy
        spares_own = residency.is_awake and (asked == "Overlap" or residency.is_pinned)
        try:
            if residency.model is not None:
                self._history.strategy = choose_strategy(asked, residency, artifacts.prepared.plan)
                if self._history.strategy == "Replace":
                    # The old revision may have to be downloaded again, which must not evict the new one.
                    self._incoming = artifacts.pin(wanted)
                    self._keep_files()
                    await self._stop_old(residency.model, requirements)
            return await steps.load(wanted, artifacts, requirements, spares_own=spares_own, on_start=mark_load)
        finally:
            self._incoming = None

    async def _adapt(self, model: LoadedModel, requirements: Requirements) -> LoadedModel | None:
        """The wanted revision on the model's engine, or None if it needs a new one."""
        self._uses_engine = True
        self._keep_files()
        # Adapters are checked against the model's files, which the weight cache may have evicted while it was parked.
        may_lack_files = self._residency.is_on_demand and model.revision.commit
        needs_files = may_lack_files and requirements.assignment.wanted.adapters
        has_files = not needs_files or await asyncio.to_thread(model.engine.prepared.files_intact)
        if has_files and (adapted := await self._steps.adapt(model, requirements)):
            return adapted
        self._uses_engine = False
        self._residency.trim_adapters()
        return None

    async def _stop_old(self, old: LoadedModel, requirements: Requirements) -> None:
        await self._steps.ensure_reloadable(old, requirements.assignment)
        self._move(State.LEAVING)
        await self._gate.wait_for_traffic_to_leave(lambda: self.is_leaving)
        self._move(State.REPLACING)
        self._residency.vacate()
        await self._steps.wait_for_drains()

    async def _restore(self, assignment: Assignment) -> None:
        """If no model serves, loads the last good revision, or else the fallback."""
        if self._residency.model is not None:
            return
        self._move(State.ROLLING_BACK if self.state is State.REPLACING else State.RESTORING)
        now, is_move = asyncio.get_running_loop().time, self._gate.accepting and not self._residency.has_lost_engine
        started = now()
        for revision in self._needs.earlier_revisions(assignment):
            try:
                earlier = self.last_good if revision is self._last_good_revision else None
                self._serve(await self._steps.reload(revision, earlier, assignment), assignment)
            except NoRoom:
                raise
            except Exception as error:
                if revision.id == assignment.wanted.id:
                    self._failures.record(assignment, error, self._steps.took_memory, transient=True)
                else:
                    problem = self._failures.explain(error, self._steps.took_memory)
                    self._log.error("The last good revision, %s, failed too: %s", describe(revision), problem)
                continue
            if is_move:
                self._log.info("Loaded %s in %.1f s", describe(revision), now() - started)
                self._engines.events.on_move(self._history.labels, "load", now() - started)
            else:
                self._log.warning("Serving the last good revision, %s", describe(revision))
            return
        if self._residency.is_on_demand:
            # Held requests may yet get the wanted revision, so they are refused only when the work is over.
            self._residency.let_go()
        else:
            failure = self._failures.of(assignment)
            self._gate.refuse(f"No model is loaded. {failure.message if failure else ''}".strip())
        self._move(State.FAILED)

    def _serve(self, model: LoadedModel, assignment: Assignment) -> LoadedModel:
        if model.engine is not self._residency.engine:
            self._restarts.engine_started()
        model = model.named_for(assignment, predecessor=self.last_good)
        if model.revision.id == assignment.wanted.id:
            self._failures.clear()
        model.labels.model_name = assignment.name or model.names[0]
        self._engines.events.on_serve(model)
        self._history.remember_vector_space(model.engine.prepared.vector_space)
        self._move(State.SERVING)
        self._residency.serve(model)
        model.engine.on_death = self._check_engine
        self._check_engine()
        return model

    def _check_engine(self) -> None:
        """Holds requests if the serving engine has died. The death of an engine that was being drained is no loss."""
        engine = self._residency.engine
        if engine is None or engine.gone is None or self.state is State.STOPPING:
            return
        self._engines.events.on_engine_death(self._history.labels)
        if not self._residency.is_awake:
            self._history.warn("EngineDied", f"{engine.gone} It was parked, and is loaded again when it is needed.")
            self._residency.unload("its engine has died")
            return
        delay = self._restarts.engine_died()
        message = f"{engine.gone} Starting another{f' in {delay} s' if delay else ''}."
        self._log.error("%s", message)
        self._history.record_event("EngineDied", message)
        self._residency.vacate()
        self._abort_switch(engine)
        if self.state is State.SERVING:
            self._move(State.CRASHED)

    def _abort_switch(self, engine: EngineHandle) -> None:
        """Called when the engine that a switch was to overlap or replace has died."""
        is_loading = self.state is State.SWITCHING and self._steps.current in (SwitchStep.LOAD, SwitchStep.CHECK)
        is_loading &= self._steps.took_memory or self._uses_engine
        if is_loading and engine.has_hung and not self._hung_beside_load:
            # A hang need not be the new revision's doing, so that gets one more try.
            self._hung_beside_load = True
        elif is_loading and self.assignment is not None:
            # If the two engines did not fit after all, another try would only get the old engine killed again.
            problem = f"The serving model died while this one was loaded beside it. {engine.gone}"
            self._failures.record(self.assignment, ModelError("Killed", problem), took_memory=True)
        self._cancel_work()
        self._wake()
