"""Takes in what has happened since the status was written: an edit, a failure, or the last pod's success."""

from dataclasses import replace

from hotseat_operator.planning import failures, template_choice
from hotseat_operator.planning.models import homes, outcomes, resume
from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads import names, templates
from hotseat_spec.assignment import MODEL_LIST, Revision
from hotseat_spec.server_status import Failure
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus, Release, Template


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


def advance(
    spec: ModelServerSpec, status: ModelServerStatus, observed: Observed, *, only_proves: bool = False
) -> Rollout:
    rollout = _resume(spec, status, observed)
    rollout = _mount(replace(rollout, held_back=_held_back(rollout, observed), only_proves=only_proves))
    rollout, model_failure = outcomes.roll_back(rollout, status, observed)
    rollout = _mount(_conclude(rollout, status, observed, model_failure))
    return homes.place(outcomes.promote(rollout, observed), observed)


def _mount(rollout: Rollout) -> Rollout:
    """Tells the entries which claims their pods have."""
    release = rollout.target if rollout.target.is_list else rollout.wanted
    return replace(rollout, models=resume.on_template(rollout.models, release.template)) if release.is_list else rollout


def _conclude(
    rollout: Rollout, status: ModelServerStatus, observed: Observed, model_failure: Failure | None
) -> Rollout:
    """Promotes the wanted release or gives it up, if its time has come."""
    if not model_failure and (promotion := _promotion(rollout, observed)):
        return _promote(rollout, promotion, observed)
    # With no last good release there is no rollback. The pods keep the wanted one, and report its faults themselves.
    if rollout.is_trying and (failure := model_failure or failures.find(rollout, status, observed)):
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
    has_list = bool(spec.models) or (last_good is not None and last_good.is_list)
    models = resume.entries(spec, status, observed, attempt=status.attempt + 1) if has_list else ()
    pvcs = resume.claims(models, observed) if spec.models else templates.source_pvcs(spec)
    template, template_rule = template_choice.choose_template(spec, status, observed, pvcs, edited=edited)
    chart_changed = last_good is not None and template.id != (status.next_template or last_good.template).id
    new_attempt = NewAttempt.SPEC_EDITED if edited else NewAttempt.CHART_CHANGED if chart_changed else None
    is_retry = new_attempt is not None and status.failure is not None
    new_template = last_good is not None and template.id != last_good.template.id
    revision = MODEL_LIST if spec.models else _pinned(Revision.of(spec), status, observed, is_retry=is_retry)
    # After a list, spec.model goes on with the entry that had its source, or else with the first.
    heirs = [entry for entry in models if entry.wanted.model.source == revision.model.source] or models
    before = heirs[0] if spec.model and heirs else status
    if is_retry:
        # An entry's failure may have undone the template, and a server tries again only under a new number.
        models = tuple(entry if entry.failure else replace(entry, attempt=entry.attempt + 1) for entry in models)
    return Rollout(
        spec=spec,
        spec_hash=spec_hash,
        attempt=status.attempt + 1 if new_attempt else status.attempt,
        wanted=Release(revision=revision, template=template),
        last_good=last_good,
        failure=None if new_attempt else status.failure,
        previous=status.previous,
        vector_space=before.vector_space,
        capabilities=before.capabilities,
        room=_room(spec, status, observed),
        upgrading=last_good is not None and new_template and _is_upgrade(last_good.template, spec, pvcs, observed),
        template_rule=template_rule,
        transitions=(new_attempt,) if new_attempt else (),
        models=models,
    )


def _is_upgrade(last_good: Template, spec: ModelServerSpec, pvcs: tuple[str, ...], observed: Observed) -> bool:
    return templates.fits(last_good, spec, pvcs) and not templates.is_current(last_good, spec, observed.config)


def _spec_hash(spec: ModelServerSpec) -> str:
    """Leaves out the settings that are no reason to try a failed revision again."""
    others = dict.fromkeys(("replicas", "router", "scale_to_zero", "sharing"), True)
    fields = spec.model_dump(mode="json", exclude_unset=True, exclude={**others, "rollout": {"paused"}})
    return names.digest({name: value for name, value in fields.items() if value})


def _pinned(revision: Revision, status: ModelServerStatus, observed: Observed, *, is_retry: bool) -> Revision:
    """Adds the hub commits of the first pod that passed the revision, so that the other pods load the same files."""
    candidates = [
        status.last_good.revision if status.last_good else None,
        # A retry resolves the branch again, since its commit may be what failed.
        None if is_retry else status.wanted,
        *(entry.last_good for entry in status.models),
        *(pod.server.serving for pod in observed.replicas if pod.server),
    ]
    return resume.with_commits(revision, candidates)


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
    # A pod with a list is ready though some of its models fail, so it proves nothing of a template that was given up.
    is_given_up = rollout.wanted.is_list and rollout.changes_template and not rollout.is_trying
    if is_given_up or not rollout.models_passed(observed.replicas):
        return None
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
        has_list = rollout.last_good.is_list or rollout.wanted.is_list
        previous = None if has_list else outcomes.names_of(rollout.last_good.revision)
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
        held_back=None,
        upgrading=False,
        models=rollout.models if rollout.wanted.is_list else (),
        transitions=(*rollout.transitions, rule) if is_new_release else rollout.transitions,
    )


def _held_back(rollout: Rollout, observed: Observed) -> HeldBack | None:
    if failures.missing_pvc(rollout, observed):
        return HeldBack.PVC_MISSING
    deployment = observed.deployment
    has_template = deployment is not None and template_of(deployment) == rollout.wanted.template.id
    # A Deployment that is created paused makes no pods, so this pause withholds the template instead.
    if rollout.changes_template and rollout.max_updated == 0 and not has_template:
        return HeldBack.PAUSED_AT_START
    return None
