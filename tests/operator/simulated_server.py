"""A pod's server as the operator sees it, with the supervisor's rules and steps that take a random time.

A source's first word says how it behaves: good, missing (fails in preparation), bad (fails its checks), huge (gets the
container killed), endless (never finishes downloading) or fickle (fails on some pods).
"""

from hotseat_spec.server_status import Failure, RevisionStatus, ServerStatus


class Killed(Exception):
    pass


def kind_of(revision):
    return revision.model.source.partition("/")[0]


class Server:
    def __init__(self, random, hub, assignment, killed_by=None):
        self.random, self.hub, self.assignment = random, hub, assignment
        self.serving = self.good = self.step = self.loading = self.failure = None
        self.accepting = self.has_left = False
        self.stopped_for = None
        """The revision for which it has, as ordered, stopped answering."""
        if killed_by == assignment.wanted.id:
            self._fail("Killed", transient=assignment.fallback is None)

    @property
    def ready(self):
        return self.accepting and not (self.has_left and self.assignment.mode == "leave")

    @property
    def error(self):
        asked = (self.assignment.wanted.id, self.assignment.attempt)
        return self.failure if self.failure and (self.failure.revision, self.failure.attempt) == asked else None

    @property
    def is_idle(self):
        return self.step is None and self.serving is not None

    def status(self):
        at_rest = "Serving" if self.serving else "Failed" if self.failure else "Starting"
        return ServerStatus(
            phase={"Restoring": "Loading", "Overlapping": "Loading"}.get(self.step, self.step) or at_rest,
            ready=self.ready,
            attempt=self.assignment.attempt,
            wanted=_status_of(self.assignment.wanted),
            serving=self.serving and _status_of(self.serving),
            error=self.error,
        )

    def assign(self, assignment):
        if assignment.wanted.id != self.assignment.wanted.id and self.step in ("Preparing", "Overlapping"):
            self.step = None
        self.assignment = assignment

    def lose_engine(self):
        if self.serving and self.step in (None, "Preparing", "Overlapping"):
            self.serving, self.step = None, "Restoring"

    def tick(self):
        if self.step is None:
            self._begin()
        elif self.random.random() < 0.7:
            getattr(self, f"_finish_{self.step.lower()}")()

    def _begin(self):
        wanted, serving = self.assignment.wanted, self.serving
        if serving and serving.id == wanted.id and wanted.commit in (None, serving.commit):
            self.failure = None
        elif serving is None and self.error and self._way_back():
            self.step = "Restoring"
        elif self.error is None or self.error.transient:
            self.step, self.loading, self.order = "Preparing", wanted, self.assignment

    def _finish_preparing(self):
        kind = kind_of(self.loading)
        if kind == "missing":
            self._fail("ModelNotFound", self.order)
        elif not self.hub.is_up and self.loading.commit is None:
            self._fail("HubUnreachable", self.order, transient=True)
        elif kind != "endless":
            self.loading = self.loading.model_copy(update={"commit": self.loading.commit or self.hub.commit})
            if self.serving is None:
                self.step = "Loading"
            elif self.order.rollout.strategy == "Overlap":
                self.step = "Overlapping"
            else:
                self.step, self.has_left, self.stopped_for = "Leaving", True, self.loading

    def _finish_leaving(self):
        self.serving, self.step = None, "Loading"

    def _finish_loading(self):
        kind, fallback = kind_of(self.loading), self.order.fallback
        known_good = fallback is not None and fallback.id == self.loading.id
        if kind == "huge":
            raise Killed
        if kind == "bad" or (kind == "fickle" and not known_good and self.random.random() < 0.4):
            self._fail("CheckFailed", self.order)
        else:
            self._serve(self.loading)

    _finish_overlapping = _finish_loading

    def _finish_restoring(self):
        if revision := self._way_back():
            self._serve(revision)
        self.step = None

    def _way_back(self):
        fallback = self.assignment.fallback
        return self.good or (fallback if fallback and fallback.id != self.assignment.wanted.id else None)

    def _serve(self, revision):
        self.serving = self.good = revision
        self.step, self.stopped_for, self.accepting, self.has_left = None, None, True, False

    def _fail(self, reason, order=None, transient=False):
        order = order or self.assignment
        self.failure = Failure(
            revision=order.wanted.id, attempt=order.attempt, reason=reason, message=reason, transient=transient
        )
        self.step = "Restoring" if self.serving is None and self._way_back() else None


def _status_of(revision):
    return RevisionStatus(id=revision.id, source=revision.model.source, commit=revision.commit)
