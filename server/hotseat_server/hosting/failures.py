"""Why a slot's wanted revision does not serve, and when it is tried again."""

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_server.hosting.history import LoadAttempt, SlotHistory
from hotseat_server.hosting.interfaces import HostEvents
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.server_status import Failure

_MIN_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
# In a shared host each load may evict other models, so a load that failed, or a lasting fault, is tried more rarely.
_MIN_SHARED_BACKOFF_SECONDS = 30.0
_MAX_SHARED_BACKOFF_SECONDS = 900.0


class Failures:
    def __init__(self, history: SlotHistory, events: HostEvents, is_on_demand: bool) -> None:
        self.latest: Failure | None = None
        """It may be of an earlier assignment."""
        self.backoff_seconds = _MIN_BACKOFF_SECONDS
        self.fatal_load: LoadAttempt | None = None
        """The wanted revision's load that got an earlier process killed, until that revision is asked for anew."""
        self._history, self._events, self._is_on_demand = history, events, is_on_demand
        self._max_backoff_seconds = _MAX_BACKOFF_SECONDS
        self._has_killed = False

    def of(self, assignment: Assignment) -> Failure | None:
        failure, current = self.latest, (assignment.wanted.id, assignment.attempt)
        return failure if failure and (failure.revision, failure.attempt) == current else None

    def allows_try(self, assignment: Assignment) -> bool:
        """Whether the wanted revision may be loaded, once any backoff has passed."""
        failure = self.of(assignment)
        # Nobody makes a new attempt for a model that is in a catalog, or that has already been rolled out.
        has_no_other_try = self._is_on_demand and (assignment.wants_last_good or assignment.chosen_by_request)
        return failure is None or failure.transient or (has_no_other_try and self.fatal_load is None)

    def record(self, assignment: Assignment, error: Exception, took_memory: bool, transient: bool = False) -> None:
        problem = self.explain(error, took_memory)
        self._history.log.error("%s failed. %s", describe(assignment.wanted), problem)
        self._events.on_failed_switch(self._history.labels)
        self.backoff_seconds = max(self.backoff_seconds, problem.retry_after)
        self.latest = Failure(
            revision=assignment.wanted.id,
            attempt=assignment.attempt,
            reason=problem.reason,
            message=str(problem),
            transient=transient or problem.transient,
        )

    def explain(self, error: Exception, took_memory: bool) -> ModelError:
        """Sets the backoff. An unexpected error is wrapped, so that a bug is rolled back like a bad model."""
        if not isinstance(error, ModelError):
            self._history.log.error("The switch failed unexpectedly", exc_info=error)
            error = ModelError("EngineFailed", f"The switch failed unexpectedly: {one_line(error)}.")
        if self._is_on_demand and (took_memory or not error.transient):
            self.backoff_seconds = max(self.backoff_seconds, _MIN_SHARED_BACKOFF_SECONDS)
            self._max_backoff_seconds = _MAX_SHARED_BACKOFF_SECONDS if took_memory else _MAX_BACKOFF_SECONDS
        return error

    def lengthen_backoff(self) -> None:
        self.backoff_seconds = min(2 * self.backoff_seconds, self._max_backoff_seconds)

    def start_over(self) -> None:
        """For a new revision or attempt."""
        self.backoff_seconds, self._max_backoff_seconds = _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS
        self.fatal_load, self._has_killed = None, False

    def clear(self) -> None:
        self.latest = None
        self.start_over()

    def mark_load(self, assignment: Assignment, last_good: Revision | None) -> None:
        # A revision that is known to be good is worth another try after a kill.
        if not assignment.wants_last_good:
            strategy, is_repeat = assignment.rollout.strategy, self._has_killed
            attempt = LoadAttempt(
                revision=assignment.wanted.id, fallback=last_good, strategy=strategy, is_repeat=is_repeat
            )
            self._history.write_crash_marker(attempt)

    def unmark_load(self) -> None:
        if self.fatal_load is None:
            self._history.clear_crash_marker()

    def fail_if_killed_before(self, assignment: Assignment) -> None:
        """Fails the wanted revision if an earlier process was killed while loading it in the same way."""
        attempt, self._history.interrupted_load = self._history.interrupted_load, None
        if attempt is None or not attempt.is_repeated_by(assignment):
            return
        self._has_killed = True
        if self._history.shares_blame:
            self._history.log.warning("The server was killed while it loaded this model and others. Trying it alone.")
            self._history.clear_crash_marker()
            return
        fallback = attempt.fallback or assignment.fallback
        problem = "The server was killed while it loaded this model, most likely because memory ran out."
        # With nothing else to serve, another try costs nothing. It does cost the other models of a list, though.
        is_fatal = (fallback is not None and fallback.id != attempt.revision) or (
            assignment.is_entry and attempt.is_repeat
        )
        self.record(assignment, ModelError("Killed", problem), took_memory=False, transient=not is_fatal)
        self.fatal_load = attempt if is_fatal else None
        if is_fatal and assignment.is_entry:
            # The marker stays, and must not be taken for one of several suspects after another kill.
            self._history.write_crash_marker(attempt.model_copy(update={"is_repeat": True}))


def describe(revision: Revision) -> str:
    return f"{revision.model.source} (revision {revision.id})"
