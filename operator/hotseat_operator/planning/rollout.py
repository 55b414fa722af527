"""Where a ModelServer stands between its last good release and the one that its spec asks for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hotseat_operator.planning.entry import MAX_LIST_BYTES, EntryRollout, abridged, size_of
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.workloads import templates
from hotseat_spec.assignment import Assignment, ModelAssignment
from hotseat_spec.server_status import Failure
from hotseat_spec.settings import ModelServerSpec, ModelSettings
from hotseat_spec.status import Release


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Most fields are stored in ModelServerStatus, which describes them."""

    spec: ModelServerSpec
    spec_hash: str
    attempt: int
    wanted: Release
    last_good: Release | None
    failure: Failure | None
    room: int | None
    previous: ModelSettings | None
    vector_space: str | None
    capabilities: tuple[str, ...] | None
    upgrading: bool
    """Only the chart's image or defaults make the wanted template differ from the last good one."""
    template_rule: Rule
    """Why the wanted release has the pod template that it has."""
    transitions: tuple[Rule, ...]
    """What this reconcile found: a new attempt, and then a promotion or a rollback."""
    held_back: Rule | None = None
    """Why no pod may be given up for the wanted release yet."""
    models: tuple[EntryRollout, ...] = ()
    """The entries of spec.models. On the way from a list to spec.model, those of the last good list."""
    only_proves: bool = False
    """The ModelServer is scaled to zero, so a pod is there only to try what has not passed yet."""

    @property
    def target(self) -> Release:
        """What the pods should run now."""
        return self.last_good if self.last_good and (self.failure or self.held_back) else self.wanted

    @property
    def changes_template(self) -> bool:
        return self.last_good is not None and self.last_good.template.id != self.wanted.template.id

    @property
    def changes_revision(self) -> bool:
        return self.last_good is not None and self.last_good.revision.id != self.wanted.revision.id

    @property
    def is_trying(self) -> bool:
        """Whether the pods are on their way from a good release to an untried one."""
        return (self.changes_template or self.changes_revision) and not (self.failure or self.held_back)

    @property
    def needs_proof(self) -> bool:
        """Whether something is wanted that no pod has passed yet, and that has neither failed nor been held back."""
        if self.last_good is None:
            return not self.models or any(entry.target for entry in self.models)
        # A pause holds back an edited entry, but not a new one.
        trying = (entry.is_trying and (entry.last_good is None or self.max_updated != 0) for entry in self.models)
        return self.is_trying or (self.target.is_list and any(trying))

    @property
    def max_unavailable(self) -> int:
        """rollout.maxUnavailable as a number of replicas. This is the rollout's budget."""
        allowed = self.spec.rollout.max_unavailable
        return allowed if isinstance(allowed, int) else max(1, self.spec.replicas * int(allowed[:-1]) // 100)

    @property
    def max_updated(self) -> int | None:
        """The number of pods at which rollout.paused or rollout.partition stops the rollout, if either does."""
        settings = self.spec.rollout
        if settings.paused:
            return 0
        partition = settings.partition
        return partition if partition is not None and partition < self.spec.replicas else None

    @property
    def quota_grace_seconds(self) -> float:
        """How long a quota may refuse a new pod. The old pod counts until it drains, and the ReplicaSet backs off."""
        return self.spec.rollout.drain_timeout + 60 if self.changes_template else 0

    @property
    def excess_replicas(self) -> int:
        """How many replicas are known not to fit in the cluster."""
        return 0 if self.room is None else max(0, self.spec.replicas - self.room)

    def passed(self, pod: Pod) -> bool:
        """Whether the pod serves the wanted release, and so has passed its checks."""
        return pod.template == self.wanted.template.id and pod.serves(self.wanted.revision)

    def error_of(self, pod: Pod) -> Failure | None:
        """What the pod reports against the wanted release in this attempt."""
        error = pod.error
        if error is None or pod.template != self.wanted.template.id or self.passed(pod):
            return None
        return error if (error.revision, error.attempt) == (self.wanted.revision.id, self.attempt) else None

    def is_new_template(self, template_id: str) -> bool:
        return self.last_good is not None and self.last_good.template.id != template_id

    def list_pods(self, pods: Iterable[Pod]) -> list[Pod]:
        """Those of the pods on which the entries roll out."""
        release = next((each for each in (self.target, self.last_good) if each and each.is_list), None)
        return [pod for pod in pods if release and pod.template == release.template.id]

    def tests_template(self, entry: EntryRollout) -> bool:
        """Whether a new template is being tried, which is good only if the entry passes on it."""
        has_worked = entry.last_good is not None and not entry.is_broken
        is_needed = entry.target is not None and (has_worked or entry.replaces_single_model)
        return is_needed and self.is_trying and self.wanted.is_list

    def tests(self, entry: EntryRollout) -> bool:
        """Whether a rollout waits for the entry to pass, be it the entry's own or that of a new template."""
        return entry.is_trying or self.tests_template(entry)

    def needs_home(self, entry: EntryRollout) -> bool:
        """Whether some pod is to load the entry with no request."""
        return entry.target is not None and (self.tests(entry) or not self.only_proves)

    def models_passed(self, pods: Iterable[Pod]) -> bool:
        """Whether no entry has yet to pass on the new template."""
        pods = self.list_pods(pods)
        return all(any(map(entry.passed, pods)) for entry in self.models if self.tests_template(entry))

    def initial_models(self, release: Release) -> list[ModelAssignment]:
        """What a new pod starts with, even while the operator is down: the last good revision, if there is one."""
        models, is_new_template = [], self.is_new_template(release.template.id)
        for entry in self.models:
            if entry.target is None:
                models.append(entry.refusal())
            elif entry.last_good:
                models.append(entry.assignment(entry.last_good, is_new_template=is_new_template))
            else:
                # Every new pod would load a pinned model, and wait for it.
                untried = entry.assignment(entry.wanted, is_new_template=is_new_template)
                models.append(untried.model_copy(update={"pinned": False}) if entry.pinned else untried)
        return models

    def list_assignment(self, name: str, release: Release, models: Sequence[ModelAssignment]) -> Assignment:
        assignment = Assignment(
            name=name,
            wanted=release.revision,
            models=tuple(map(abridged, models) if self._lists_are_long else models),
            attempt=self.attempt,
            rollout=self.spec.rollout.for_server().model_copy(update={"checks": ()} if self.spec.model else {}),
            server=self.spec.server,
        )
        return assignment.model_copy(update=self._pod_settings(release))

    @cached_property
    def _lists_are_long(self) -> bool:
        return sum(max(map(size_of, entry.possible_assignments())) for entry in self.models) > MAX_LIST_BYTES

    def _pod_settings(self, release: Release) -> dict[str, object]:
        """Leaves out what nobody set, so that the assignment of an older server stays as it is."""
        cache_size = self.spec.cache.size or templates.room_for_cache(release.template)
        sharing = self.spec.sharing if self.spec.sharing.as_set() else None
        return {name: value for name, value in (("cache_size", cache_size), ("sharing", sharing)) if value}

    def assignment(self, name: str, release: Release) -> Assignment:
        """What a pod of the ModelServer `name` must be told in order to serve the release."""
        if release.is_list:
            return self.list_assignment(name, release, self.initial_models(release))
        good = self.last_good
        # A pod of a new template gets no fallback: it would turn ready on that, and the Deployment would roll on.
        fallback = good.revision if good and good.template.id == release.template.id else None
        settings = self.spec.rollout.for_server()
        if release.revision.id != self.wanted.revision.id:
            # The spec's checks were written for the wanted revision, and the last good one might fail them.
            settings = settings.model_copy(update={"checks": ()})
        assignment = Assignment(
            name=name,
            wanted=release.revision,
            fallback=fallback,
            attempt=self.attempt,
            rollout=settings,
            server=self.spec.server,
        )
        optional = {
            **self._pod_settings(release),
            "previous": self.previous,
            "vector_space": self.vector_space,
            "capabilities": self.capabilities,
        }
        return assignment.model_copy(update={name: value for name, value in optional.items() if value})
