"""Takes in what has happened since the status was written: an edit, a failure, or the last pod's success."""

from dataclasses import replace

from hotseat_operator.planning import failures
from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads import templates
from hotseat_operator.workloads.names import digest
from hotseat_spec.assignment import Revision
from hotseat_spec.settings import ModelServerSpec, ModelSettings
from hotseat_spec.status import ModelServerStatus, Release, Template


def advance(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed) -> Rollout:
    good, spec_hash = status.last_good, _hash(spec)
    edited = spec_hash != status.spec_hash
    template = _choose_template(spec, status, observed, edited)
    edited |= good is not None and template.id != (status.next_template or good.template).id
    rollout = Rollout(
        spec=spec,
        spec_hash=spec_hash,
        attempt=status.attempt + edited,
        wanted=Release(revision=_pinned(Revision.of(spec), status, observed, edited), template=template),
        good=good,
        failure=None if edited else status.failure,
        previous=status.previous,
        vector_space=status.vector_space,
        room=_room(spec, status, observed),
        upgrading=good is not None and template.id != good.template.id and templates.fits(good.template, spec),
    )
    if _has_succeeded(rollout, observed):
        rollout = replace(rollout, previous=_previous(rollout), vector_space=_vector_space(rollout, observed))
        return replace(rollout, good=rollout.wanted, failure=None, upgrading=False)
    rollout = replace(rollout, held_back=observed.missing_claim is not None or _is_paused_at_start(rollout, observed))
    # With nothing to return to, pods keep the wanted release and go on reporting its faults themselves.
    if rollout.is_trying and (failure := failures.find(rollout, status, observed)):
        # The new number tells a pod that has read its way back from one that has yet to read the order to go.
        return replace(rollout, failure=failure, attempt=rollout.attempt + 1)
    return rollout


def _previous(rollout: Rollout) -> ModelSettings | None:
    if rollout.good is None or not rollout.changes_revision:
        return rollout.previous
    model = rollout.good.revision.model
    return ModelSettings.model_validate(model.model_dump(include={"source", "aliases"}, exclude_unset=True))


def _vector_space(rollout: Rollout, observed: Observed) -> str | None:
    """It outlasts a time with a model that generates, as the users' indexes do."""
    spaces = {pod.server.vector_space for pod in observed.replicas if pod.server and rollout.passed(pod)}
    return (spaces.pop() if len(spaces) == 1 else None) or rollout.vector_space


def _hash(spec: ModelServerSpec) -> str:
    """Neither scaling nor pausing is a reason to try a failed revision again."""
    fields = spec.model_dump(mode="json", exclude_unset=True, exclude={"replicas": True, "rollout": {"paused"}})
    return digest({name: value for name, value in fields.items() if value})


def _choose_template(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed, edited: bool) -> Template:
    """One that was made earlier if it will do, so that upgrading the chart replaces no pod unless it is asked to."""
    config, begun = observed.config, status.next_template
    good = status.last_good.template if status.last_good else None
    if good and templates.fits(good, spec):
        if not config.roll_out_server_image or templates.is_current(good, spec, config):
            return good
        is_at_rest = status.phase == "Ready" and not edited
        is_held = spec.rollout.paused or spec.rollout.partition is not None
        under_way = begun is not None and begun.spec_hash == good.spec_hash
        if not (under_way or (is_at_rest and not is_held and (observed.may_upgrade or not observed.pods))):
            return good
        return templates.make(observed.owner.name, spec, config)
    # A retry takes the chart as it is now, as does a ModelServer that has no pod to lose.
    is_bound = not edited if status.failure else bool(observed.pods)
    if begun and templates.fits(begun, spec) and is_bound:
        return begun
    return templates.make(observed.owner.name, spec, config)


def _pinned(revision: Revision, status: ModelServerStatus, observed: Observed, edited: bool) -> Revision:
    """Adds the hub commits of the first pod that passed the revision, so that the others load the same files."""
    known = [
        status.last_good.revision if status.last_good else None,
        None if edited and status.failure else status.wanted,
        *(pod.server.serving for pod in observed.replicas if pod.server),
    ]
    first = next(
        (each for each in known if each and each.id == revision.id and (each.commit or each.adapter_commits)), None
    )
    return revision.pinned(first.commit, first.adapter_commits or {}) if first else revision


def _room(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed) -> int | None:
    """Measured only on pods of the last good template, since a new one may fit nowhere."""
    if status.last_good is None:
        return None
    template = status.last_good.template.id
    placed = [pod for pod in observed.pods if not pod.unschedulable and (pod.started or not pod.terminating)]
    lacks_room = any(pod.unschedulable and pod.template == template for pod in observed.replicas)
    if lacks_room and not any(pod.terminating for pod in placed):
        # On the way back, once is enough: each new measure would let the Deployment give up another pod.
        is_returning = status.room is None and (status.failure is not None or status.next_template is None)
        if all(pod.template == template for pod in placed) or (is_returning and all(pod.ready for pod in placed)):
            return len(placed)
    running = sum(pod.started for pod in observed.replicas)
    return None if status.room is None or running >= spec.replicas else max(status.room, running)


def _is_paused_at_start(rollout: Rollout, observed: Observed) -> bool:
    """A Deployment that is created paused makes no pods, so it does not get the new template at all."""
    deployment = observed.deployment
    has_it = deployment is not None and template_of(deployment) == rollout.wanted.template.id
    return rollout.changes_template and rollout.limit == 0 and not has_it


def _has_succeeded(rollout: Rollout, observed: Observed) -> bool:
    running = [pod for pod in observed.replicas if pod.started]
    # Those that run are no fair sample while pods return after a failure, are held back, or are being replaced.
    needed = 1
    if rollout.failure or (rollout.good and rollout.limit is not None):
        needed = rollout.spec.replicas
    elif rollout.changes_template:
        needed = rollout.spec.replicas - rollout.surplus
    return len(running) >= max(needed, 1) and all(map(rollout.passed, running))
