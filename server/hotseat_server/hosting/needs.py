"""Says whether a slot should load something now, and what. The supervisor acts on the answers."""

from hotseat_server.hosting.checks import checks_of
from hotseat_server.hosting.failures import Failures
from hotseat_server.hosting.residency import Residency
from hotseat_server.hosting.states import State
from hotseat_spec.assignment import Assignment, Revision, same_revision


class Needs:
    def __init__(self, residency: Residency, failures: Failures) -> None:
        self._residency, self._gate, self._failures = residency, residency.gate, failures

    def has_served(self, assignment: Assignment) -> bool:
        """Whether the wanted revision is the last good one of this slot."""
        good = self._residency.last_good
        return good is not None and same_revision(good.revision, assignment.wanted)

    def has_passed(self, assignment: Assignment) -> bool:
        passed = self._residency.last_good.passed_checks if self._residency.last_good else ()
        return self.has_served(assignment) and all(check in passed for check in checks_of(assignment))

    def has_news(self, assignment: Assignment) -> bool:
        """Whether the assignment asks for work that has been neither done nor given up."""
        if self.has_passed(assignment) or assignment.failure or self._failures.of(assignment):
            return False
        return self._residency.preloads or self._residency.model is not None

    def needs_model(self, assignment: Assignment) -> bool:
        """Whether anything is to be loaded or kept, as against waiting for a request."""
        residency = self._residency
        if residency.model or residency.has_lost_engine or not (residency.is_on_demand or self._gate.accepting):
            return True
        if residency.is_demanded or residency.is_refilling or residency.is_awaited:
            return True
        if not residency.preloads or self.has_passed(assignment):
            return False
        has_failed_check = self.has_served(assignment) and self._failures.of(assignment) is not None
        return residency.last_good is None or (self._failures.allows_try(assignment) and not has_failed_check)

    def restores_first(self, assignment: Assignment) -> bool:
        """Whether an earlier revision is loaded before the wanted one is looked at."""
        has_failed, residency = self._failures.of(assignment) is not None, self._residency
        if residency.has_lost_engine or self.has_served(assignment):
            return True
        if not self._gate.accepting or not self._failures.allows_try(assignment):
            return has_failed or residency.last_good is not None
        # A request does not wait for a revision that has failed, or that may be on trial here, if another can answer.
        is_unproven = has_failed or residency.preloads or residency.is_awaited
        return is_unproven and self._gate.num_held > 0 and self.has_stand_in(assignment)

    def fallback(self, assignment: Assignment) -> Revision | None:
        fatal = self._failures.fatal_load
        return (fatal and fatal.fallback) or assignment.fallback

    def earlier_revisions(self, assignment: Assignment) -> list[Revision]:
        """What may serve in place of the wanted revision, or as the wanted revision with no checks, the best first."""
        good, fallback = self._residency.last_good, self.fallback(assignment)
        if good is None:
            # The wanted revision has just failed, or is tried next by a switch.
            return [fallback] if fallback and fallback.id != assignment.wanted.id else []
        if fallback is None or fallback.id != good.revision.id:
            return [good.revision, *filter(None, [fallback])]
        # An unloaded model comes back on the commit that it had, even if the fallback names none.
        return [good.revision if good.model is None and same_revision(good.revision, fallback) else fallback]

    def has_stand_in(self, assignment: Assignment) -> bool:
        """In a rollback, the revision that served here last may be the very one that was given up."""
        return not assignment.wants_last_good and bool(self.earlier_revisions(assignment))

    def retries(self, assignment: Assignment, state: State) -> bool:
        """Whether there is something to try once the backoff has passed."""
        if (failure := self._failures.latest) is None:
            return False
        if state is State.FAILED and self._residency.is_on_demand:
            return self._failures.allows_try(assignment) or bool(self.earlier_revisions(assignment))
        if state is State.RESTING:
            return failure.transient and self.needs_model(assignment)
        return failure.transient or self._residency.model is None
