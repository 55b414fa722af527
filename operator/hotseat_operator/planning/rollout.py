"""Where a ModelServer stands between its last good release and the one that its spec asks for."""

from dataclasses import dataclass

from hotseat_operator.planning.pods import Pod
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import Failure
from hotseat_spec.settings import ModelServerSpec, ModelSettings
from hotseat_spec.status import Release


@dataclass(frozen=True)
class Rollout:
    spec: ModelServerSpec
    spec_hash: str
    attempt: int
    wanted: Release
    good: Release | None
    failure: Failure | None
    room: int | None = None
    """How many pods could be scheduled before the template changed, if not all."""
    previous: ModelSettings | None = None
    """The names of the revision that was good before `good`."""
    vector_space: str | None = None
    """That of the last good embedding model."""
    held_back: bool = False
    """No pod is to be given up for the wanted release yet."""
    upgrading: bool = False
    """Only the chart's image or defaults make the wanted template differ from the last good one."""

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

    @property
    def is_trying(self) -> bool:
        """The pods are on their way from a good release to an untried one."""
        return (self.changes_template or self.changes_revision) and not (self.failure or self.held_back)

    @property
    def budget(self) -> int:
        """How many replicas may be unavailable."""
        allowed = self.spec.rollout.max_unavailable
        return allowed if isinstance(allowed, int) else max(1, self.spec.replicas * int(allowed[:-1]) // 100)

    @property
    def quota_patience(self) -> float:
        """The pod that makes way counts against a quota until it has drained, and the ReplicaSet then backs off."""
        return self.spec.rollout.drain_timeout + 60 if self.changes_template else 0

    @property
    def surplus(self) -> int:
        """How many replicas are known not to fit in the cluster."""
        return 0 if self.room is None else max(0, self.spec.replicas - self.room)

    @property
    def limit(self) -> int | None:
        """The number of pods beyond which no more are given the wanted release, if the user has set one."""
        settings = self.spec.rollout
        if settings.paused:
            return 0
        partition = settings.partition
        return partition if partition is not None and partition < self.spec.replicas else None

    def passed(self, pod: Pod) -> bool:
        return pod.template == self.wanted.template.id and pod.serves(self.wanted.revision)

    def error_of(self, pod: Pod) -> Failure | None:
        """What the pod reports against the wanted release in this attempt."""
        error = pod.server.error if pod.server else None
        if error is None or pod.template != self.wanted.template.id or self.passed(pod):
            return None
        return error if (error.revision, error.attempt) == (self.wanted.revision.id, self.attempt) else None

    def assignment(self, name: str, release: Release) -> Assignment:
        # A pod of a new template gets no fallback: it would turn ready on it, and the Deployment would roll on.
        fallback = self.good.revision if self.good and self.good.template.id == release.template.id else None
        settings = self.spec.rollout.for_server()
        if release.revision.id != self.wanted.revision.id:
            settings = settings.model_copy(update={"checks": ()})
        assignment = Assignment(
            name=name,
            wanted=release.revision,
            fallback=fallback,
            attempt=self.attempt,
            rollout=settings,
            server=self.spec.server,
        )
        optional = {"cache_size": self.spec.cache.size, "previous": self.previous, "vector_space": self.vector_space}
        return assignment.model_copy(update={name: value for name, value in optional.items() if value})
