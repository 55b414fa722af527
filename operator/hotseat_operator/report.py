"""Puts a rollout into words: the phase, the conditions and the Events."""

from dataclasses import dataclass
from typing import Any, Literal

from hotseat_operator.names import STATUS_PORT
from hotseat_operator.observed import Observed
from hotseat_operator.pods import Note, Pod
from hotseat_operator.rollout import Rollout
from hotseat_spec.server_status import RevisionStatus
from hotseat_spec.status import Condition, ModelServerStatus, Phase

# The API server refuses an Event with more.
_MAX_MESSAGE_LENGTH = 1024


@dataclass(frozen=True)
class Event:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str


def describe(rollout: Rollout, observed: Observed) -> tuple[Phase, Note]:
    """The one thing that a user most needs to know."""
    if trouble := _trouble(rollout, observed):
        return "Stalled", trouble
    pods, count = observed.replicas, rollout.spec.replicas
    revision = rollout.wanted.revision
    model = f"{revision.model.source} (revision {revision.id})"
    if len(pods) == count and all(_is_settled(pod, rollout) for pod in pods):
        if count == 0:
            return "Ready", Note("ScaledToZero", "No replicas are wanted.")
        return "Ready", Note("Serving", f"Serving {model}.")

    phase: Phase = "Updating"
    if count and rollout.changes_template:
        downtime = " With one replica, nothing serves until the new pod is ready." if count == 1 else ""
        note = Note("ReplacingPods", f"The pod template changed, so new pods will serve {model}.{downtime}")
    elif count and rollout.changes_revision:
        phase, note = "Switching", Note("Switching", f"Switching to {model}.")
    elif len(pods) > count:
        note = Note("ScalingDown", f"Going down to {count} replicas.")
    elif len(pods) == count and all(pod.ready and rollout.passed(pod) for pod in pods):
        note = Note("ApplyingSettings", "Passing the new settings to the pods.")
    elif any(pod.serving not in (None, revision.id) for pod in pods):
        phase, note = "Switching", Note("Switching", f"Switching to {model}.")
    else:
        phase, note = "Starting", Note("Starting", f"Starting {model}.")
    return phase, _obstacle(observed) or note


def _is_settled(pod: Pod, rollout: Rollout) -> bool:
    return pod.ready and rollout.passed(pod) and pod.server is not None and pod.server.attempt == rollout.attempt


def _trouble(rollout: Rollout, observed: Observed) -> Note | None:
    if rollout.failure:
        return Note(rollout.failure.reason, rollout.failure.message)
    if observed.missing_claim:
        where = f"in namespace {observed.owner.namespace}"
        return Note("ClaimNotFound", f"There is no PersistentVolumeClaim {observed.missing_claim} {where}.")
    template = rollout.wanted.template.id
    for pod in observed.replicas:
        if pod.template != template:
            continue
        error = pod.server.error if pod.server else None
        # An error that names no revision is about an assignment that the server could not read.
        if error and (error.revision is None or rollout.error_of(pod)):
            return Note(error.reason, error.message)
        if pod.fault:
            return pod.fault
    return observed.pods_refused(template)


def _obstacle(observed: Observed) -> Note | None:
    """What holds a rollout up but may well pass by itself, as when a cluster autoscaler adds a node."""
    leaving = any(pod.terminating for pod in observed.pods)
    for pod in observed.replicas:
        if pod.unschedulable and not leaving:
            return pod.unschedulable
        if pod.ready and pod.server is None:
            return Note("PodUnreachable", f"Pod {pod.name} does not answer the operator on port {STATUS_PORT}.")
    return None


def status_of(
    before: ModelServerStatus, observed: Observed, phase: Phase, note: Note, rollout: Rollout | None = None
) -> ModelServerStatus:
    """The new status. With no rollout, what the old one remembers is kept."""
    pods = observed.replicas
    ready = sum(pod.ready for pod in pods)
    fields: dict[str, Any] = {
        "observed_generation": observed.generation,
        "phase": phase,
        "conditions": _conditions(before, observed, phase, note, ready),
        "replicas": len(pods),
        "ready_replicas": ready,
    }
    if rollout is None:
        count = before.ready.partition("/")[2] if before.ready else len(pods)
        return before.model_copy(update=fields | {"ready": f"{ready}/{count}"})
    revision = rollout.wanted.revision
    sources = sorted({pod.server.serving.source for pod in pods if pod.server and pod.server.serving})
    return ModelServerStatus(
        **fields,
        model=",".join(sources) or rollout.target.revision.model.source,
        ready=f"{ready}/{rollout.spec.replicas}",
        updated_replicas=sum(map(rollout.passed, pods)),
        wanted=RevisionStatus(id=revision.id, source=revision.model.source, commit=revision.commit),
        last_good=rollout.good,
        failure=rollout.failure,
        attempt=rollout.attempt,
        spec_hash=rollout.spec_hash,
    )


def _conditions(
    before: ModelServerStatus, observed: Observed, phase: Phase, note: Note, ready: int
) -> tuple[Condition, ...]:
    def condition(type: str, holds: bool, why: Note) -> Condition:
        old = before.condition(type)
        status: Literal["True", "False"] = "True" if holds else "False"
        return Condition(
            type=type,
            status=status,
            reason=why.reason,
            message=why.message,
            observed_generation=observed.generation,
            last_transition_time=(
                old.last_transition_time if old and old.status == status else f"{observed.now:%Y-%m-%dT%H:%M:%SZ}"
            ),
        )

    stalled, reconciling, quiet = phase == "Stalled", phase not in ("Ready", "Stalled"), Note(phase, "")
    answers = Note("PodsReady", "A model answers.") if ready else Note("NoPodReady", "No model answers.")
    return (
        condition("Ready", phase == "Ready", note),
        condition("Reconciling", reconciling, note if reconciling else quiet),
        condition("Stalled", stalled, note if stalled else quiet),
        condition("Available", ready > 0, answers),
    )


def events(before: ModelServerStatus, after: ModelServerStatus) -> tuple[Event, ...]:
    """An Event when the headline changes, but not when only its details do."""
    old, new = before.condition("Ready"), after.condition("Ready")
    assert new is not None
    if old and (old.reason, before.phase, before.attempt) == (new.reason, after.phase, after.attempt):
        return ()
    message = new.message
    if after.failure and after.last_good and not before.failure:
        message = f"Returning to {after.last_good.revision.model.source}: {message}"
    warn = after.phase == "Stalled" or new.reason in ("ReplacingPods", "Unschedulable", "PodUnreachable")
    return (Event("Warning" if warn else "Normal", new.reason, message[:_MAX_MESSAGE_LENGTH]),)
