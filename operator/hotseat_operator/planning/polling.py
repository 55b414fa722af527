"""Decides when to look again. A change to a Kubernetes object wakes the operator, but a change of /status does not."""

from hotseat_operator.planning.models import placement
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads import templates
from hotseat_spec.status import Phase

SWITCHING_SECONDS = 0.25
WAITING_SECONDS = 3.0
QUEUED_SECONDS = 10.0
SETTLED_SECONDS = 30.0
IDLE_SECONDS = 600.0
# A reconcile takes time for each model in each pod, so a large list is polled less often.
_SECONDS_PER_MODEL = 0.0005


def interval(phase: Phase, rollout: Rollout, observed: Observed) -> float:
    seconds = _pod_interval(phase, rollout, observed)
    if not (pods := rollout.list_pods(observed.replicas)):
        return seconds
    # Models park and wake at any time.
    seconds = min(seconds, SWITCHING_SECONDS if _a_model_changes_soon(rollout, pods) else placement.REFRESH_SECONDS)
    return max(seconds, len(pods) * len(rollout.models) * _SECONDS_PER_MODEL)


def _a_model_changes_soon(rollout: Rollout, pods: list[Pod]) -> bool:
    for pod in pods:
        if not pod.models or pod.rejects_assignment:
            continue
        if pod.ready and not (pod.has_read_attempt and pod.has_read_models):
            return True
        switching = [pod.models.get(entry.name) for entry in rollout.models if entry.is_switching(pod)]
        # A download can take an hour, and other models may wait behind it.
        steps = {model.progress.step for model in switching if model and model.progress}
        if switching and steps != {"Downloading"}:
            return True
    return False


def _pod_interval(phase: Phase, rollout: Rollout, observed: Observed) -> float:
    config = observed.config
    if phase == "Ready":
        if config.roll_out_server_image and not templates.is_current(rollout.wanted.template, rollout.spec, config):
            return QUEUED_SECONDS
        return SETTLED_SECONDS if observed.pods else IDLE_SECONDS
    # With no pod and none to come, only a claim can appear unannounced.
    if not (observed.pods or rollout.spec.replicas or observed.missing_pvcs):
        return IDLE_SECONDS
    busy = [pod for pod in observed.replicas if pod.is_in_transition or not pod.has_read_attempt]
    # Whether such a pod belongs in the Service depends on the others, whose engines may die or return unannounced.
    if any(pod.is_restarting for pod in busy):
        return SWITCHING_SECONDS if any(map(_will_change_soon, busy)) else WAITING_SECONDS
    if phase == "Paused" or (rollout.failure and not busy):
        return SETTLED_SECONDS
    # A stall can last for ever. A rollback is Stalled too, but it is urgent.
    if phase == "Stalled" and not rollout.failure:
        return WAITING_SECONDS
    return SWITCHING_SECONDS if any(map(_will_change_soon, busy)) else WAITING_SECONDS


def _will_change_soon(pod: Pod) -> bool:
    """A download can take an hour, and a failure or a rejected assignment lasts until somebody fixes its cause."""
    if pod.is_restarting:
        # Engines may keep dying for ever, and the pod returns to the Service by itself.
        return not pod.has_read_others_serve
    return pod.server is not None and not (pod.download or pod.has_failed or pod.rejects_assignment)
