"""Takes in what has happened since the status was written: an edit, a failure, or the last pod's success."""

from dataclasses import replace

from hotseat_operator.planning import failures, template_choice
from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads import names, templates
from hotseat_spec.assignment import Revision
from hotseat_spec.settings import ModelServerSpec, ModelSettings
from hotseat_spec.status import ModelServerStatus, Release


class NewAttempt(Rule):
    """Why the attempt number goes up. A server tries a failed revision again only under a new number."""

    SPEC_EDITED = "the spec was edited"
    CHART_CHANGED = "the chart's values call for another pod template"
    ROLLBACK = "the wanted release failed, and the pods return to the last good one"


class Promotion(Rule):
    """Why the wanted release becomes the last good one."""

    ALL_REPLICAS_PASSED = "every replica serves the wanted release"
    ALL_THAT_FIT_PASSED = "every replica that the cluster has room for was replaced, and serves the wanted release"
    ALL_RUNNING_PASSED = "every running pod serves the wanted release"


class HeldBack(Rule):
    """Why the pods stay on the last good release, though the wanted one has not failed."""

    PVC_MISSING = "the spec names a PersistentVolumeClaim that does not exist"
    PAUSED_AT_START = "the rollout was paused before the Deployment got the new pod template"


def advance(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed) -> Rollout:
    rollout = _resume(spec, status, observed)
    if promotion := _promotion(rollout, observed):
        return _promote(rollout, promotion, observed)
    rollout = replace(rollout, held_back=_held_back(rollout, observed))
    # With no last good release there is no rollback. The pods keep the wanted one, and report its faults themselves.
    if rollout.is_trying and (failure := failures.find(rollout, status, observed)):
        # The rollback gets its own attempt number. Two pods may both report the last good revision: one has read the
        # rollback, and the other has yet to receive the failed assignment. Without the number, the second would
        # count as available just before it starts to switch.
        transitions = (*rollout.transitions, NewAttempt.ROLLBACK)
        return replace(rollout, failure=failure, attempt=rollout.attempt + 1, transitions=transitions)
    return rollout


def _resume(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed) -> Rollout:
    """The rollout that the status remembers, or a new attempt if something else is wanted now."""
    last_good, spec_hash = status.last_good, _spec_hash(spec)
    edited = spec_hash != status.spec_hash
    template, template_rule = template_choice.choose_template(spec, status, observed, edited=edited)
    chart_changed = last_good is not None and template.id != (status.next_template or last_good.template).id
    new_attempt = NewAttempt.SPEC_EDITED if edited else NewAttempt.CHART_CHANGED if chart_changed else None
    is_retry = new_attempt is not None and status.failure is not None
    new_template = last_good is not None and template.id != last_good.template.id
    return Rollout(
        spec=spec,
        spec_hash=spec_hash,
        attempt=status.attempt + 1 if new_attempt else status.attempt,
        wanted=Release(revision=_pinned(Revision.of(spec), status, observed, is_retry=is_retry), template=template),
        last_good=last_good,
        failure=None if new_attempt else status.failure,
        previous=status.previous,
        vector_space=status.vector_space,
        capabilities=status.capabilities,
        room=_room(spec, status, observed),
        upgrading=last_good is not None and new_template and templates.fits(last_good.template, spec),
        template_rule=template_rule,
        transitions=(new_attempt,) if new_attempt else (),
    )


def _spec_hash(spec: ModelServerSpec) -> str:
    """Leaves out `replicas` and `rollout.paused`: neither is a reason to try a failed revision again."""
    fields = spec.model_dump(mode="json", exclude_unset=True, exclude={"replicas": True, "rollout": {"paused"}})
    return names.digest({name: value for name, value in fields.items() if value})


def _pinned(revision: Revision, status: ModelServerStatus, observed: Observed, *, is_retry: bool) -> Revision:
    """Adds the hub commits of the first pod that passed the revision, so that the other pods load the same files."""
    candidates = [
        status.last_good.revision if status.last_good else None,
        # A retry resolves the branch again, since its commit may be what failed.
        None if is_retry else status.wanted,
        *(pod.server.serving for pod in observed.replicas if pod.server),
    ]
    for known in candidates:
        if known and known.id == revision.id and (known.commit or known.adapter_commits):
            return revision.pinned(known.commit, known.adapter_commits or {})
    return revision


def _room(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed) -> int | None:
    """How many pods the cluster can schedule, if that is known to be fewer than the spec wants."""
    if status.last_good is None:
        return None
    placed = [pod for pod in observed.pods if not pod.unschedulable and (pod.started or not pod.terminating)]
    if _cluster_is_full(placed, status.last_good.template.id, status, observed):
        return len(placed)
    running = sum(pod.started for pod in observed.replicas)
    return None if status.room is None or running >= spec.replicas else max(status.room, running)


def _cluster_is_full(placed: list[Pod], good_template: str, status: ModelServerStatus, observed: Observed) -> bool:
    """Whether the scheduled pods are as many as the cluster has room for."""
    # Only a pod of the last good template shows that the cluster is full. A new template may fit on no node.
    if not any(pod.unschedulable and pod.template == good_template for pod in observed.replicas):
        return False
    # A terminating pod is about to free its place.
    if any(pod.terminating for pod in placed):
        return False
    if all(pod.template == good_template for pod in placed):
        return True
    # During a rollback, pods of both templates are counted, but only once: each new count would be lower, and would
    # let the Deployment remove another pod.
    is_rolling_back = status.failure is not None or status.next_template is None
    return is_rolling_back and status.room is None and all(pod.ready for pod in placed)


def _promotion(rollout: Rollout, observed: Observed) -> Promotion | None:
    """The wanted release is good once enough pods run, and all of those serve it."""
    replicas = rollout.spec.replicas
    if rollout.failure or (rollout.last_good and rollout.max_updated is not None):
        # After a failure or under a partition, the only pods that run may be those few that passed.
        needed, rule = replicas, Promotion.ALL_REPLICAS_PASSED
    elif rollout.changes_template:
        # Between an old pod's end and its successor's start, the only pods that run may be new ones.
        needed, rule = replicas - rollout.excess_replicas, Promotion.ALL_THAT_FIT_PASSED
    else:
        needed, rule = 1, Promotion.ALL_RUNNING_PASSED
    running = [pod for pod in observed.replicas if pod.started]
    return rule if len(running) >= max(needed, 1) and all(map(rollout.passed, running)) else None


def _promote(rollout: Rollout, rule: Promotion, observed: Observed) -> Rollout:
    previous = rollout.previous
    if rollout.last_good and rollout.changes_revision:
        model_names = rollout.last_good.revision.model.model_dump(include={"source", "aliases"}, exclude_unset=True)
        previous = ModelSettings.model_validate(model_names)
    servers = [pod.server for pod in observed.replicas if pod.server and rollout.passed(pod)]
    spaces = {server.vector_space for server in servers}
    is_new_release = rollout.last_good is None or rollout.changes_revision or rollout.changes_template
    return replace(
        rollout,
        last_good=rollout.wanted,
        previous=previous,
        # A generative model has no vector space. The old one is kept then, since the users' indexes still have it.
        vector_space=(spaces.pop() if len(spaces) == 1 else None) or rollout.vector_space,
        capabilities=servers[0].capabilities or None,
        failure=None,
        upgrading=False,
        transitions=(*rollout.transitions, rule) if is_new_release else rollout.transitions,
    )


def _held_back(rollout: Rollout, observed: Observed) -> HeldBack | None:
    if observed.missing_pvc is not None:
        return HeldBack.PVC_MISSING
    deployment = observed.deployment
    has_template = deployment is not None and template_of(deployment) == rollout.wanted.template.id
    # A Deployment that is created paused makes no pods, so this pause withholds the template instead.
    if rollout.changes_template and rollout.max_updated == 0 and not has_template:
        return HeldBack.PAUSED_AT_START
    return None
