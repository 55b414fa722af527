"""Moves from the revision that serves to the one that is assigned, and back if that fails.

It is level-triggered: any news wakes one loop, which compares what is with what is wanted.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from hotseat_engine.api.errors import ModelError, one_line, size_text
from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting.checks import run_checks
from hotseat_server.hosting.gate import NO_MODEL, STILL_LOADING, Gate
from hotseat_server.hosting.loaded_model import LoadedModel, check_names, names_of
from hotseat_server.hosting.loader import Artifacts, Loader
from hotseat_server.hosting.note import Attempt, AttemptNote
from hotseat_server.metrics.server import Metrics
from hotseat_spec.assignment import Assignment, Revision, same_revision
from hotseat_spec.server_status import Failure, Phase, ServerStatus
from hotseat_spec.settings import Check, RolloutSettings

logger = logging.getLogger(__name__)

Strategy = Literal["Overlap", "Replace"]

_FIRST_RETRY_SECONDS = 1.0
_LONGEST_RETRY_SECONDS = 60.0
# Leaving the Service takes two failed probes and kube-proxy's update. Then it is over when requests stop coming.
_LEAST_LEAVE_SECONDS = 3.5
_QUIET_SECONDS = 1.0
_MOST_LEAVE_SECONDS = 15.0
_SHUTTING_DOWN = "The server is shutting down."


class Supervisor:
    def __init__(self, loader: Loader, gate: Gate, note: AttemptNote, metrics: Metrics) -> None:
        self.assignment: Assignment | None = None
        self._settled = asyncio.Event()
        self._loader, self._gate, self._note, self._metrics = loader, gate, note, metrics
        self._interrupted = note.read()
        # The last revision that served. Its engine is gone while the gate is not open.
        self._good: LoadedModel | None = None
        self._failure: Failure | None = None
        self._unreadable: Failure | None = None
        self._strategy: Strategy | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._news = asyncio.Event()
        self._work: asyncio.Task[None] | None = None
        self._may_cancel = False
        self._replacing = False
        self._stopping = False

    @property
    def is_leaving(self) -> bool:
        """Whether clients had better go to another replica."""
        return self._stopping or (self._replacing and self.assignment is not None and self.assignment.mode == "leave")

    async def settle(self, assignment: Assignment | None) -> Failure | None:
        """Assigns, and waits until the revision serves or has failed. None unloads the model."""
        self.assign(assignment)
        if not self._stopping:
            await self._settled.wait()
        if self._stopping:
            return Failure(reason="Stopping", message=_SHUTTING_DOWN)
        return self._failure_of(assignment) if assignment else None

    def assign(self, assignment: Assignment | None) -> None:
        before, self.assignment, self._unreadable = self.assignment, assignment, None
        self._settled.clear()
        self._news.set()
        if assignment is None:
            self._cancel_switch()
            return
        self._gate.limits = assignment.rollout
        self._loader.vector_space.follow(assignment)
        if before is None or (before.wanted.id, before.attempt) != (assignment.wanted.id, assignment.attempt):
            self._retry_seconds = _FIRST_RETRY_SECONDS
        if before and (before.wanted.id, before.rollout) != (assignment.wanted.id, assignment.rollout):
            self._cancel_switch()

    def reject(self, message: str) -> None:
        """Reports an assignment that could not be read. The one before it stays in force."""
        logger.error("%s", message)
        self._unreadable = Failure(reason="InvalidSpec", message=message)

    def status(self) -> ServerStatus:
        served, assignment = self._gate.served, self.assignment
        at_rest: Phase = "Serving" if served else "Failed" if self._failure else "Starting"
        if self._gate.is_empty:
            at_rest = "Idle"
        elif served and self._loader.is_draining:
            at_rest = "Draining"
        return ServerStatus(
            phase="Stopping" if self._stopping else self._loader.phase or at_rest,
            ready=self._gate.accepting and not self.is_leaving,
            attempt=assignment.attempt if assignment else 0,
            wanted=assignment and assignment.wanted.status(),
            serving=served and served.revision.status(),
            strategy=self._strategy,
            progress=self._loader.progress,
            device=served and served.engine.prepared.plan.device,
            backend=served and served.engine.backend,
            adapters=tuple(served.adapters) if served else (),
            vector_space=served and served.engine.prepared.vector_space,
            error=self._unreadable or (assignment and self._failure_of(assignment)),
        )

    async def run(self) -> None:
        """Runs until `stop`."""
        while not self._stopping:
            retry = self._failure is not None and (self._failure.transient or self._gate.served is None)
            try:
                await asyncio.wait_for(self._news.wait(), self._retry_seconds if retry else None)
            except TimeoutError:
                self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)
            self._news.clear()
            if not self._stopping:
                assignment = self.assignment
                self._work = asyncio.create_task(self._reconcile(assignment) if assignment else self._unload())
                await asyncio.wait([self._work])
                if not self._work.cancelled():
                    self._work.result()
                    if assignment is self.assignment:
                        self._settled.set()

    def stop(self) -> None:
        """Gives up any switch, at any step. Running requests go on, and held ones are refused."""
        self._stopping = True
        self._news.set()
        self._settled.set()
        if self._work is not None:
            self._work.cancel()
        if self._gate.served is None:
            self._gate.refuse(_SHUTTING_DOWN)

    async def _unload(self) -> None:
        good, self._good, self._failure = self._good, None, None
        self._gate.refuse(NO_MODEL)
        if good is not None:
            logger.info("Unloading %s", _describe(good.revision))
            self._loader.retire(good, self._gate.limits.drain_timeout)
        await self._loader.wait_for_drains()
        self._loader.keep_files([], None)
        self._loader.phase = None

    async def _reconcile(self, assignment: Assignment) -> None:
        spare = self._recall_interrupted(assignment) or assignment.fallback

        def keep_files() -> None:
            self._loader.keep_files([self._good.revision if self._good else None, spare], assignment.cache_size)

        try:
            keep_files()
            if self._good is not None or self._failure_of(assignment):
                await self._restore(assignment, spare)
            failure = self._failure_of(assignment)
            if self._good is not None and same_revision(self._good.revision, assignment.wanted):
                if self._gate.served is not None:
                    await self._keep(self._gate.served, assignment)
            elif failure is None or failure.transient:
                try:
                    await self._switch(assignment)
                except Exception as error:
                    self._fail(assignment, _as_model_error(error))
                    await self._restore(assignment, spare)
        finally:
            keep_files()
            if good := self._good:
                good.engine.adapters.keep_only([each.info.key for each in good.adapters.values()])
            self._loader.phase, self._replacing = None, False
            self._note.clear()

    async def _keep(self, served: LoadedModel, assignment: Assignment) -> None:
        """The wanted revision serves. If it fails checks that came after it, all that can be done is to say so."""
        self._serve(served, assignment)
        checks = _checks_of(assignment)
        if not set(checks) <= set(served.checks):
            try:
                with self._cancellable():
                    self._serve(await run_checks(served, checks), assignment)
            except ModelError as error:
                self._fail(assignment, error)

    async def _switch(self, assignment: Assignment) -> None:
        wanted, rollout, old, started = assignment.wanted, assignment.rollout, self._gate.served, time.monotonic()
        checks = _checks_of(assignment)
        logger.info("%s %s", "Switching to" if old else "Starting", _describe(wanted))

        if old is None:
            self._gate.refuse(STILL_LOADING)

        check_names(assignment)

        async def load(artifacts: Artifacts) -> LoadedModel:
            self._note_attempt(assignment)
            return await self._loader.load(wanted, artifacts, checks, rollout.load_timeout)

        new = None
        with self._cancellable():
            if old is not None and _same_model(old.revision, wanted):
                self._note_attempt(assignment)
                new = await self._loader.adapt(old, wanted, checks, rollout.load_timeout)
            else:
                new_nonce = old is not None and old.revision.nonce != wanted.nonce
                artifacts = await self._loader.prepare(wanted, checks, must_resolve=new_nonce)
                await self._loader.wait_for_drains()
                if old is not None:
                    self._strategy = _choose(rollout.strategy, old.engine.prepared.plan, artifacts.prepared.plan)
                if old is None or self._strategy == "Overlap":
                    new = await load(artifacts)
                else:
                    await self._ensure_way_back(old)
                    await self._leave()
        if new is None:
            assert old is not None
            self._gate.hold()
            self._loader.retire(old, rollout.drain_timeout)
            await self._loader.wait_for_drains()
            new, old = await load(artifacts), None
        names = (*self._serve(new, assignment).names, *new.adapters)
        self._note.clear()
        self._metrics.count_switch(time.monotonic() - started)
        logger.info("Serving %s after %.1f s, as: %s", _describe(wanted), time.monotonic() - started, ", ".join(names))
        if old is not None and old.engine is not new.engine:
            self._loader.retire(old, rollout.drain_timeout)

    def _note_attempt(self, assignment: Assignment) -> None:
        if not _is_known_good(assignment):
            self._note.write(Attempt(revision=assignment.wanted.id, fallback=self._good and self._good.revision))

    async def _leave(self) -> None:
        """If others can serve, waits until they get the traffic, so that only stragglers have to be held."""
        self._replacing, started = True, time.monotonic()
        while self.is_leaving and (elapsed := time.monotonic() - started) < _MOST_LEAVE_SECONDS:
            if elapsed >= _LEAST_LEAVE_SECONDS and time.monotonic() - self._gate.last_arrival >= _QUIET_SECONDS:
                return
            self._loader.phase = "Leaving"
            await asyncio.sleep(0.05)

    async def _ensure_way_back(self, old: LoadedModel) -> None:
        if old.engine.prepared.files_intact():
            return
        try:
            await self._loader.prepare(old.revision)
        except ModelError as error:
            problem = "The serving model is not unloaded, because it could not come back if the new one failed."
            raise ModelError(error.reason, f"{problem} Restore its files, or restart the server. {error}") from None

    async def _restore(self, assignment: Assignment, spare: Revision | None) -> None:
        """If no model serves, loads the last good one."""
        if self._gate.served is not None:
            return
        good = self._good
        if good is not None:
            await self._loader.discard(good)
        candidates = {each.id: each for each in (good.revision if good else None, spare) if each is not None}
        if good is None:
            # It has just failed, or will be tried in its turn.
            candidates.pop(assignment.wanted.id, None)
        # The edit that failed may be the one that made the deadline too short.
        seconds = max(assignment.rollout.load_timeout, RolloutSettings().load_timeout)
        for revision in candidates.values():
            try:
                known = good if good is not None and revision is good.revision else None
                self._serve(await self._loader.reload(revision, known, seconds), assignment)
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

    def _serve(self, served: LoadedModel, assignment: Assignment) -> LoadedModel:
        good, names = self._good, names_of(served.revision.model, assignment)
        unchanged = good is not None and (good.revision.id, good.names) == (served.revision.id, names)
        former = () if good is None else good.former_names if unchanged else good.names
        # Clients cannot choose their replica, so each answers to what the others may.
        others = (assignment.fallback.model if assignment.fallback else None, assignment.previous)
        shared = tuple(name for model in others if model for name in names_of(model, assignment))
        settings = good.settings if good and served.revision.id != assignment.wanted.id else assignment.server
        self._good = replace(served, names=names, former_names=former, shared_names=shared, settings=settings)
        if served.revision.id == assignment.wanted.id:
            self._failure, self._retry_seconds = None, _FIRST_RETRY_SECONDS
        self._metrics.model_name = assignment.name or self._metrics.model_name or names[0]
        self._loader.vector_space.note(served.engine.prepared)
        self._replacing = False
        self._gate.open(self._good)
        served.engine.on_death = self._on_death
        self._on_death()
        return self._good

    def _on_death(self) -> None:
        """Holds requests if the serving engine is gone. One that was being drained is no loss."""
        served = self._gate.served
        if served is None or served.engine.gone is None or self._stopping:
            return
        logger.error("%s Starting another.", served.engine.gone)
        self._metrics.count_death()
        self._gate.hold()
        # If the two did not fit after all, trying again would only get it killed again.
        if self._may_cancel and self._loader.phase in ("Loading", "Checking") and self.assignment is not None:
            problem = f"The serving model died while this one was loaded beside it. {served.engine.gone}"
            self._fail(self.assignment, ModelError("Killed", problem))
        self._cancel_switch()
        self._news.set()

    def _fail(self, assignment: Assignment, error: ModelError, transient: bool = False) -> None:
        logger.error("%s failed. %s", _describe(assignment.wanted), error)
        self._metrics.count_failed_switch()
        self._failure = Failure(
            revision=assignment.wanted.id,
            attempt=assignment.attempt,
            reason=error.reason,
            message=str(error),
            transient=transient or error.transient,
        )

    def _failure_of(self, assignment: Assignment) -> Failure | None:
        failure, current = self._failure, (assignment.wanted.id, assignment.attempt)
        return failure if failure and (failure.revision, failure.attempt) == current else None

    def _recall_interrupted(self, assignment: Assignment) -> Revision | None:
        """Fails the wanted revision if our last run was killed while loading it. Returns what served then."""
        attempt, self._interrupted = self._interrupted, None
        if attempt is None or attempt.revision != assignment.wanted.id:
            return None
        fallback = attempt.fallback or assignment.fallback
        error = ModelError(
            "Killed", "The server was killed while it loaded this model, most likely because memory ran out."
        )
        # With nothing else to serve, another try costs nothing.
        self._fail(assignment, error, transient=fallback is None or fallback.id == attempt.revision)
        return fallback

    @contextlib.contextmanager
    def _cancellable(self) -> Iterator[None]:
        """For the steps that leave the old engine serving."""
        self._may_cancel = True
        try:
            yield
        finally:
            self._may_cancel = False

    def _cancel_switch(self) -> None:
        if self._may_cancel and self._work is not None:
            self._may_cancel = False
            self._work.cancel()


def _is_known_good(assignment: Assignment) -> bool:
    return assignment.fallback is not None and assignment.fallback.id == assignment.wanted.id


def _checks_of(assignment: Assignment) -> tuple[Check, ...]:
    return () if _is_known_good(assignment) else assignment.rollout.checks


def _choose(asked: str, old: Plan, new: Plan) -> Strategy:
    if asked == "Replace" or (asked == "Auto" and not new.fits_beside(old)):
        return "Replace"
    if not new.fits_beside(old):
        sizes = " and ".join(size_text(plan.gpu_bytes or plan.host_bytes) for plan in (old, new))
        message = f"The old and the new engine need {sizes}, and do not fit in memory together."
        raise ModelError("OutOfMemory", f"{message} Set rollout.strategy to Auto or Replace.")
    return "Overlap"


def _same_model(loaded: Revision, wanted: Revision) -> bool:
    """Whether `loaded` would be `wanted` but for its aliases and adapters."""
    if wanted.commit and loaded.commit and wanted.commit != loaded.commit:
        return False
    unnamed = [
        (each.model.model_dump(exclude={"aliases"}), each.engine.model_dump(), each.nonce) for each in (loaded, wanted)
    ]
    return unnamed[0] == unnamed[1]


def _as_model_error(error: Exception) -> ModelError:
    """A fault of our own must end in the last good revision too."""
    if isinstance(error, ModelError):
        return error
    logger.error("The switch failed unexpectedly", exc_info=error)
    return ModelError("EngineFailed", f"The switch failed unexpectedly: {one_line(error)}.")


def _describe(revision: Revision) -> str:
    return f"{revision.model.source} (revision {revision.id})"
