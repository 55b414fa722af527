"""Puts a rollout into words: the phase, the conditions and the Events."""

from typing import Any, Literal

from hotseat_operator.planning import actions, failures
from hotseat_operator.planning.models import placement, progress
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads.names import STATUS_PORT, timestamp
from hotseat_spec.assignment import MODEL_LIST
from hotseat_spec.status import Condition, ModelServerStatus, Phase, PodStatus, SwitchStatus


def describe(rollout: Rollout, observed: Observed) -> tuple[Phase, Explanation]:
    """The phase, and the one thing about it that a user most needs to know."""
    if trouble := _trouble(rollout, observed):
        return "Stalled", trouble
    phase, why = _describe_pods(rollout, observed)
    models = progress.describe(progress.statuses(rollout, observed), rollout) if rollout.spec.models else None
    if models is None:
        return phase, why
    if models[0] == "Stalled" or (rollout.spec.replicas and phase == "Ready"):
        return models
    # The pods may only be reading an edit, which the entries tell more about.
    is_vague = why.reason in ("ApplyingSettings", "Starting") and models[0] in ("Switching", "Starting")
    return models if is_vague else (phase, why)


def _describe_pods(rollout: Rollout, observed: Observed) -> tuple[Phase, Explanation]:
    pods, count = observed.replicas, rollout.spec.replicas
    revision = rollout.wanted.revision
    model = f"{revision.model.source} (revision {revision.id})"
    if rollout.wanted.is_list:
        model = f"{len(rollout.models)} model{'s' * (len(rollout.models) > 1)}"
    is_proven = not count or rollout.models_passed(pods)
    if len(pods) == count and is_proven and all(_is_settled(pod, rollout) for pod in pods):
        if count == 0:
            return "Ready", Explanation("ScaledToZero", "No replicas are wanted.")
        return "Ready", Explanation("Serving", f"Serving {model}.")

    if pause := _pause(rollout, pods, model):
        return "Paused", pause

    phase: Phase = "Updating"
    has_switching_pod = any(pod.has_left or pod.serving not in (None, revision.id) for pod in pods)
    if count and rollout.changes_template:
        downtime = " With one replica, nothing serves until the new pod is ready." if count == 1 else ""
        cause = "The chart's server image or defaults" if rollout.upgrading else "The pod template"
        why = Explanation("ReplacingPods", f"{cause} changed, so new pods will serve {model}.{downtime}")
    elif count and (rollout.changes_revision or has_switching_pod):
        phase, why = "Switching", Explanation("Switching", f"Switching to {model}.")
    elif len(pods) > count:
        why = Explanation("ScalingDown", f"Going down to {count} replicas.")
    elif restarting := next((pod for pod in pods if pod.is_restarting), None):
        phase, why = "Starting", Explanation("RestartingEngine", f"Pod {restarting.name} is starting a new engine.")
    elif len(pods) == count and all(pod.ready and rollout.passed(pod) for pod in pods):
        why = Explanation("ApplyingSettings", "Passing the new settings to the pods.")
    else:
        phase, why = "Starting", Explanation("Starting", f"Starting {model}.")
    return phase, _obstacle(observed) or why


def _is_settled(pod: Pod, rollout: Rollout) -> bool:
    return pod.ready and rollout.passed(pod) and pod.server is not None and pod.server.attempt == rollout.attempt


def _pause(rollout: Rollout, pods: list[Pod], model: str) -> Explanation | None:
    """Explains a pause, once every pod that was allowed to move serves the wanted release."""
    count, limit, wanted = rollout.spec.replicas, rollout.max_updated, rollout.wanted
    if limit is None or not count or not (rollout.changes_revision or rollout.changes_template):
        return None
    of_template = [pod for pod in pods if pod.template == wanted.template.id]
    new = [pod for pod in of_template if rollout.changes_template or pod.wants(wanted.revision)]
    passed = sum(_is_settled(pod, rollout) for pod in new)
    if passed < limit or any(pod.wants(wanted.revision) and not _is_settled(pod, rollout) for pod in new):
        return None
    updated = f"{passed} of {count} replicas are updated to {model}."
    if rollout.spec.rollout.paused:
        return Explanation("Paused", f"{updated} Unset rollout.paused to go on.")
    return Explanation("Partitioned", f"{updated} Raise or unset rollout.partition to go on.")


def _trouble(rollout: Rollout, observed: Observed) -> Explanation | None:
    if rollout.failure:
        return Explanation(rollout.failure.reason, rollout.failure.message)
    if missing := failures.missing_pvc(rollout, observed):
        return missing
    template = rollout.wanted.template.id
    for pod in observed.replicas:
        if pod.template != template:
            continue
        if pod.error and (pod.rejects_assignment or rollout.error_of(pod)):
            return Explanation(pod.error.reason, pod.error.message)
        if pod.fault:
            return pod.fault
    return observed.pods_refused(template, rollout.quota_grace_seconds)


def _obstacle(observed: Observed) -> Explanation | None:
    """What holds a rollout up but may well clear by itself, as when a cluster autoscaler adds a node."""
    is_terminating = any(pod.terminating for pod in observed.pods)
    for pod in observed.replicas:
        if pod.unschedulable and not is_terminating:
            return pod.unschedulable
        if pod.ready and pod.server is None:
            return Explanation("PodUnreachable", f"Pod {pod.name} does not answer the operator on port {STATUS_PORT}.")
    return None


def status_of(
    before: ModelServerStatus, observed: Observed, *, phase: Phase, why: Explanation, rollout: Rollout | None
) -> ModelServerStatus:
    """The new status. With no rollout, everything that the old status remembers of one is kept."""
    status = _status_of(before, observed, phase=phase, why=why, rollout=rollout)
    if not status.models:
        return status
    status = placement.add(status, before, observed)
    # While the pods go between a single model and a list, the column shows what is known to work.
    shows_list = status.last_good is None or status.last_good.is_list
    return status.model_copy(update={"model": placement.summary(status.models)}) if shows_list else status


def _status_of(
    before: ModelServerStatus, observed: Observed, *, phase: Phase, why: Explanation, rollout: Rollout | None
) -> ModelServerStatus:
    pods = observed.replicas
    ready = sum(pod.ready for pod in pods)
    fields: dict[str, Any] = {
        "observed_generation": observed.generation,
        "phase": phase,
        "conditions": _conditions(before, observed, phase=phase, why=why, ready=ready),
        "replicas": len(pods),
        "ready_replicas": ready,
        "selector": observed.owner.selector,
    }
    if rollout is None:
        switches = {pod.name: pod.switch for pod in before.pods}
        fields["pods"] = tuple(_pod_status(pod, switches.get(pod.name)) for pod in pods)
        count = before.ready.partition("/")[2] if before.ready else len(pods)
        return before.model_copy(update=fields | {"ready": f"{ready}/{count}"})
    if rollout.models:
        fields["models"] = progress.statuses(rollout, observed)
    release = rollout.last_good if rollout.last_good and rollout.target.is_list else rollout.target
    return ModelServerStatus(
        **fields,
        model=",".join(sorted(set(filter(None, map(_source_of, pods))))) or release.title,
        ready=f"{ready}/{rollout.spec.replicas}",
        updated_replicas=sum(map(rollout.passed, pods)),
        routing=before.routing,
        wanted=None if rollout.wanted.is_list else rollout.wanted.revision.status(),
        pods=tuple(_pod_status(pod, failures.switch_of(pod, rollout, before, observed)) for pod in pods),
        last_good=rollout.last_good,
        previous=rollout.previous,
        vector_space=rollout.vector_space,
        capabilities=rollout.capabilities,
        next_template=rollout.wanted.template if rollout.changes_template else None,
        upgrading=rollout.upgrading and rollout.spec.replicas > 0,
        room=rollout.room,
        failure=rollout.failure,
        attempt=rollout.attempt,
        spec_hash=rollout.spec_hash,
    )


def _source_of(pod: Pod) -> str | None:
    """The source of the pod's only model."""
    serving = pod.server.serving if pod.server else None
    return serving.source if serving and serving.id != MODEL_LIST.id else None


def _pod_status(pod: Pod, switch: SwitchStatus | None) -> PodStatus:
    server = pod.server
    if server is None:
        waiting = "Unreachable" if pod.ready else "Starting" if pod.started else "Pending"
        phase = "Unschedulable" if pod.unschedulable else "Failing" if pod.fault else waiting
        return PodStatus(name=pod.name, phase=phase, ready=pod.ready, switch=switch)
    return PodStatus(
        name=pod.name,
        phase=server.phase,
        ready=pod.ready,
        revision=pod.serving,
        model=_source_of(pod),
        progress=progress.download_text(pod.download),
        switch=switch,
    )


def _conditions(
    before: ModelServerStatus, observed: Observed, *, phase: Phase, why: Explanation, ready: int
) -> tuple[Condition, ...]:
    def condition(type: str, holds: bool, explanation: Explanation) -> Condition:
        old = before.condition(type)
        status: Literal["True", "False"] = "True" if holds else "False"
        since = old.last_transition_time if old and old.status == status else timestamp(observed.now)
        return Condition(
            type=type,
            status=status,
            reason=explanation.reason,
            message=explanation.message,
            observed_generation=observed.generation,
            last_transition_time=since,
        )

    stalled, reconciling, quiet = phase == "Stalled", phase not in ("Ready", "Stalled"), Explanation(phase, "")
    answers = Explanation("PodsReady", "A model answers.") if ready else Explanation("NoPodReady", "No model answers.")
    return (
        condition("Ready", phase == "Ready", why),
        condition("Reconciling", reconciling, why if reconciling else quiet),
        condition("Stalled", stalled, why if stalled else quiet),
        condition("Available", ready > 0, answers),
    )


def events(before: ModelServerStatus, after: ModelServerStatus) -> tuple[actions.PostEvent, ...]:
    ready = after.condition("Ready")
    assert ready is not None
    # A model's stall has its own Event, which an edit of another model must not repeat.
    is_of_a_model = not after.failure and any(model.reason == ready.reason for model in after.models)
    return (*progress.events(before, after), *(() if is_of_a_model else _headline_event(before, after)))


def _headline_event(before: ModelServerStatus, after: ModelServerStatus) -> tuple[actions.PostEvent, ...]:
    """An Event when the phase, the attempt or the Ready condition's reason changes, but not for a new message."""
    old, new = before.condition("Ready"), after.condition("Ready")
    assert new is not None
    if old and (old.reason, before.phase, before.attempt) == (new.reason, after.phase, after.attempt):
        return ()
    message = new.message
    if after.failure and after.last_good and not before.failure:
        message = f"Returning to {after.last_good.title}: {message}"
    warn = after.phase == "Stalled" or new.reason in ("ReplacingPods", "Unschedulable", "PodUnreachable")
    return (actions.PostEvent("Warning" if warn else "Normal", new.reason, message),)
