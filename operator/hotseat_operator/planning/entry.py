"""Where one entry of spec.models stands between its last good revision and the one that the spec asks for."""

from dataclasses import dataclass

from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_spec.assignment import ModelAssignment, Revision, same_revision
from hotseat_spec.checks import Check
from hotseat_spec.routing import ListedModel
from hotseat_spec.server_status import Failure, ModelState
from hotseat_spec.settings import ModelSettings
from hotseat_spec.status import EntrySwitch

MAX_LIST_BYTES = 220 * 1024
"""All of a pod's annotations together may hold 256 KiB."""

_ABRIDGED_MESSAGE_LENGTH = 100
_RESIDENT = (ModelState.LOADED, ModelState.PARKED, ModelState.LOADING)


@dataclass(frozen=True, kw_only=True)
class EntryRollout:
    """Most fields are stored in EntryStatus, which describes them, or come from the entry."""

    name: str
    spec_hash: str | None
    attempt: int
    wanted: Revision
    last_good: Revision | None
    failure: Failure | None = None
    previous: ModelSettings | None
    vector_space: str | None
    capabilities: tuple[str, ...] | None
    is_broken: bool
    home: str | None
    switches: tuple[EntrySwitch, ...] = ()
    pinned: bool
    checks: tuple[Check, ...] = ()
    allow_embedding_change: bool = False
    replaces_single_model: bool = False
    """The clients of the last good spec.model will depend on this entry, so its failure undoes the change to a list."""
    missing_pvc: Explanation | None = None
    is_mounted: bool = True
    """The pods' template has every PersistentVolumeClaim that the wanted revision needs."""

    @property
    def is_new(self) -> bool:
        """Whether the wanted revision is not the last good one."""
        return self.last_good is None or self.last_good.id != self.wanted.id

    @property
    def is_trying(self) -> bool:
        """Whether the pods are on their way to an untried revision."""
        return self.is_new and self.is_mounted and not self.failure

    @property
    def target(self) -> Revision | None:
        """What the pods should run now. None if there is nothing that they could."""
        if self.is_new and not self.is_trying:
            return self.last_good
        return self.wanted if self.is_mounted else None

    @property
    def listing(self) -> ListedModel:
        """The names that some pod may answer to."""
        revisions = list(filter(None, (self.wanted, self.last_good)))
        models = filter(None, (*(revision.model for revision in revisions), self.previous))
        aliases = dict.fromkeys(alias for model in models for alias in model.aliases if alias != self.name)
        adapters = dict.fromkeys(adapter.name for revision in revisions for adapter in revision.adapters)
        optional = {name: tuple(names) for name, names in (("aliases", aliases), ("adapters", adapters)) if names}
        return ListedModel(name=self.name, **optional)

    def assigned(self, pod: Pod) -> Revision | None:
        """The revision in the pod's annotation."""
        entry = pod.assigned_models.get(self.name)
        return entry.wanted if entry and not entry.failure else None

    def is_assigned(self, pod: Pod) -> bool:
        assigned, target = self.assigned(pod), self.target
        return assigned is not None and target is not None and assigned.id == target.id

    def has_read(self, pod: Pod) -> bool:
        """Whether the server wants the target, in this attempt."""
        model, target = pod.models.get(self.name), self.target
        return bool(model and model.wanted and target and (model.wanted.id, model.attempt) == (target.id, self.attempt))

    def serves(self, pod: Pod) -> bool:
        """Whether the target is what last passed its checks on the pod. It may have been parked or unloaded since."""
        model, target = pod.models.get(self.name), self.target
        return bool(model and model.serving and target and same_revision(model.serving, target))

    def is_resident(self, pod: Pod) -> bool:
        """Whether some revision of the model takes memory in the pod, or is about to."""
        model = pod.models.get(self.name)
        return model is not None and model.state in _RESIDENT

    def error_of(self, pod: Pod) -> Failure | None:
        """What the pod reports against the target in this attempt."""
        model, target = pod.models.get(self.name), self.target
        if not (model and model.error and target):
            return None
        error = model.error
        # Elsewhere only a request would try again, so a fault that has long gone could be reported for ever.
        retries = self.pinned or pod.name == self.home or model.state in (ModelState.LOADED, ModelState.PARKED)
        if error.transient and error.reason != "Killed" and not retries:
            return None
        return error if (error.revision, error.attempt) == (target.id, self.attempt) else None

    def passed(self, pod: Pod) -> bool:
        return self.serves(pod) and self.has_read(pod) and not self.error_of(pod)

    def is_switching(self, pod: Pod) -> bool:
        """Whether the pod is to load the target now, and has neither passed it nor come to rest after a fault."""
        if not self.is_assigned(pod) or self.passed(pod):
            return False
        model = pod.models.get(self.name)
        if model is None:
            return pod.name == self.home or any(switch.pod == pod.name for switch in self.switches)
        return model.is_busy or (not self.error_of(pod) and (pod.name == self.home or self.is_resident(pod)))

    def has_arrived(self, pod: Pod) -> bool:
        """Whether the pod has passed the target, or will load that when a request needs the model."""
        return self.is_assigned(pod) and self.has_read(pod) and not (self.is_switching(pod) or self.error_of(pod))

    def assignment(self, revision: Revision, *, preload: bool = False, is_new_template: bool) -> ModelAssignment:
        """What a pod must be told in order to serve the revision. Only what is set takes room in its annotation."""
        is_good = self.last_good is not None and self.last_good.id == revision.id
        optional = {
            # A server forgives the last good revision a failed trial, which on a new template must count.
            "is_last_good": is_good and not is_new_template,
            "fallback": None if is_good else self.last_good,
            "previous": self.previous,
            "vector_space": self.vector_space,
            "capabilities": self.capabilities,
            # The checks were written for the wanted revision, and the last good one might fail them.
            "checks": self.checks if revision.id == self.wanted.id else (),
            "allow_embedding_change": self.allow_embedding_change,
            "pinned": self.pinned,
            "preload": preload,
        }
        entry = ModelAssignment(name=self.name, wanted=revision, attempt=self.attempt)
        return entry.model_copy(update={name: value for name, value in optional.items() if value})

    def possible_assignments(self) -> list[ModelAssignment]:
        """The last good one, if any, and then the target."""
        revisions = {each.id: each for each in (self.last_good, self.target) if each}.values()
        assignments = [self.assignment(each, preload=True, is_new_template=False) for each in revisions]
        return assignments if self.target else [self.refusal()]

    def refusal(self) -> ModelAssignment:
        """For an entry with no target. The pods load nothing for it, and answer its requests with the cause."""
        why = self.failure or self.missing_pvc
        why = why or Explanation("ClaimNotMounted", "No pod has mounted the model's PersistentVolumeClaim yet.")
        failure = Failure(revision=self.wanted.id, attempt=self.attempt, reason=why.reason, message=why.message)
        return ModelAssignment(name=self.name, wanted=self.wanted, attempt=self.attempt, failure=failure)


def abridged(model: ModelAssignment) -> ModelAssignment:
    """For a list that would not fit otherwise. Until it restarts, a server remembers what it last served."""
    failure = model.failure
    failure = failure and failure.model_copy(update={"message": failure.message[:_ABRIDGED_MESSAGE_LENGTH]})
    fields = {"fallback": None, "previous": None, "failure": failure}
    return model.model_copy(update={name: value for name, value in fields.items() if getattr(model, name)})


def size_of(model: ModelAssignment) -> int:
    return len(model.model_dump_json(exclude_unset=True).encode())
