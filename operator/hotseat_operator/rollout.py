"""Which release the pods should run, and which of them moves next."""

from dataclasses import dataclass, replace
from datetime import timedelta

from hotseat_operator import templates
from hotseat_operator.names import digest
from hotseat_operator.observed import Observed
from hotseat_operator.pods import Note, Pod
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.server_status import Failure
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus, Release


@dataclass(frozen=True)
class Rollout:
    """Where a ModelServer stands between its last good release and the one that its spec asks for."""

    spec: ModelServerSpec
    spec_hash: str
    attempt: int
    wanted: Release
    good: Release | None
    failure: Failure | None
    held_back: bool = False
    """The wanted release is known to be unable to start for now, so no pod is given up for it."""

    @property
    def target(self) -> Release:
        """What the pods should run now."""
        return self.good if self.good and (self.failure or self.held_back) else self.wanted

    @property
    def changes_template(self) -> bool:
        return self.good is not None and self.good.template.id != self.wanted.template.id

    @property
    def changes_revision(self) -> bool:
        return self.good is not None and self.good.revision.id != self.wanted.revision.id

    def passed(self, pod: Pod) -> bool:
        return (pod.template, pod.serving) == (self.wanted.template.id, self.wanted.revision.id)

    def error_of(self, pod: Pod) -> Failure | None:
        """What the pod reports against the wanted release in this attempt."""
        error = pod.server.error if pod.server else None
        if error is None or pod.template != self.wanted.template.id or self.passed(pod):
            return None
        return error if (error.revision, error.attempt) == (self.wanted.revision.id, self.attempt) else None

    def assignment(self, name: str, release: Release) -> Assignment:
        # A pod of a new template gets no fallback: it would turn ready on it, and the Deployment would roll on.
        fallback = self.good.revision if self.good and self.good.template.id == release.template.id else None
        settings = self.spec.rollout
        if release.revision.id != self.wanted.revision.id:
            settings = settings.model_copy(update={"checks": ()})
        return Assignment(
            name=name,
            wanted=release.revision,
            fallback=fallback,
            attempt=self.attempt,
            rollout=settings,
            server=self.spec.server,
        )


def advance(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed) -> Rollout:
    """Takes in what has happened since the status was written: an edit, a failure, or the last pod's success."""
    good = status.last_good
    template = templates.choose(spec, good.template if good else None, observed.default_image)
    spec_hash = digest([spec.as_set() | {"replicas": None}, template.id])
    edited = spec_hash != status.spec_hash
    rollout = Rollout(
        spec=spec,
        spec_hash=spec_hash,
        attempt=status.attempt + edited,
        wanted=Release(revision=_pinned(Revision.of(spec), status, observed, edited), template=template),
        good=good,
        failure=None if edited else status.failure,
        held_back=observed.missing_claim is not None,
    )
    if _has_succeeded(rollout, observed.replicas):
        return replace(rollout, good=rollout.wanted, failure=None)
    # With nothing to return to, pods keep the wanted release and go on reporting its faults themselves.
    if rollout.failure is None and (rollout.changes_revision or rollout.changes_template):
        return replace(rollout, failure=_find_failure(rollout, observed))
    return rollout


def _pinned(revision: Revision, status: ModelServerStatus, observed: Observed, edited: bool) -> Revision:
    """Adds the hub commit of the first pod that passed the revision, so that the others load the same files."""
    known = [
        status.last_good.revision if status.last_good else None,
        None if edited else status.wanted,
        *(pod.server.serving for pod in observed.replicas if pod.server),
    ]
    commit = next((each.commit for each in known if each and each.id == revision.id and each.commit), None)
    return revision.model_copy(update={"commit": commit}) if commit else revision


def _has_succeeded(rollout: Rollout, pods: list[Pod]) -> bool:
    running = [pod for pod in pods if pod.started]
    # While pods are replaced, or are returning after a failure, those that run are no fair sample.
    needed = rollout.spec.replicas if rollout.failure or rollout.changes_template else 1
    return len(running) >= max(needed, 1) and all(map(rollout.passed, running))


def _find_failure(rollout: Rollout, observed: Observed) -> Failure | None:
    for pod in observed.replicas:
        if (error := rollout.error_of(pod)) and not error.transient:
            return error
    if not rollout.changes_template or rollout.held_back:
        return None
    template = rollout.wanted.template.id
    limit = rollout.spec.rollout.load_timeout
    faults = [_start_fault(pod, observed, limit) for pod in observed.replicas if pod.template == template]
    fault = next(filter(None, [*faults, observed.pods_refused(template)]), None)
    if fault is None:
        return None
    return Failure(
        revision=rollout.wanted.revision.id, attempt=rollout.attempt, reason=fault.reason, message=fault.message
    )


def _start_fault(pod: Pod, observed: Observed, limit: float) -> Note | None:
    if pod.started or (observed.now - pod.created) / timedelta(seconds=1) <= limit:
        return pod.fault
    late = Note("PodNotStarted", f"Pod {pod.name} did not start within rollout.loadTimeout ({limit:g} s).")
    return pod.fault or pod.unschedulable or late


def next_to_assign(assignment: Assignment, pods: list[Pod]) -> list[Pod]:
    """Of the pods of one template, those to give the assignment now. Only one at a time gives up a model."""
    revision = assignment.wanted.id
    now: list[Pod] = []
    waiting: list[Pod] = []
    for pod in pods:
        if pod.assignment == assignment:
            continue
        if revision in (pod.aim, pod.serving) or _has_nothing_to_lose(pod, assignment):
            now.append(pod)
        elif pod.started:
            waiting.append(pod)
    busy = any(pod.started and pod.serving != revision and (pod.aim == revision or pod in now) for pod in pods)
    if waiting and not busy:
        # A pod that is in the middle of an outdated switch is disturbed already.
        now.append(min(waiting, key=lambda pod: (pod.server is None, pod.aim == pod.serving)))
    return now


def _has_nothing_to_lose(pod: Pod, assignment: Assignment) -> bool:
    """A new pod that is loading the last good revision does not count: it should not risk an untried one."""
    if pod.ready or pod.serving:
        return False
    failed = pod.fault is not None or (pod.server is not None and pod.server.phase == "Failed")
    return failed or assignment.fallback is None
