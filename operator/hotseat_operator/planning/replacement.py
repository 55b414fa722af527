"""Paces the Deployment while it replaces pods, by its maxUnavailable and by pausing it."""

from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.planning.rollout import Rollout


class Pace(Rule):
    """Why the Deployment has the maxUnavailable that it has."""

    TEMPLATE_PROVEN = "a pod of the new template has passed, so rollout.maxUnavailable applies"
    ONE_AT_A_TIME = "pods are replaced one at a time, apart from those that cannot be scheduled"
    BROKEN_POD_IN_THE_WAY = "a broken pod holds the place that its successor waits for"


class Pause(Rule):
    POD_IS_SWITCHING = "the Deployment would count on a ready pod that holds its requests or is about to stop serving"
    AT_PARTITION = "as many pods have the new template as rollout.paused or rollout.partition allows"
    MODELS_FIRST = "a pod with a list is ready after one model, and the others have yet to pass on the new template"


def max_unavailable(rollout: Rollout, observed: Observed) -> tuple[int, Pace]:
    rolls_freely = rollout.is_trying and rollout.changes_template and rollout.max_updated is None
    if rolls_freely and any(map(rollout.passed, observed.replicas)) and rollout.models_passed(observed.replicas):
        count, rule = rollout.max_unavailable, Pace.TEMPLATE_PROVEN
    else:
        count, rule = 1, Pace.ONE_AT_A_TIME
    # The Deployment counts pods that cannot be scheduled as unavailable, and they must not use up the budget.
    count += rollout.excess_replicas

    has_broken_pod = any(not pod.ready and not pod.unschedulable for pod in _pods_to_replace(rollout, observed))
    # This number lets the Deployment remove the broken pod, and no ready one.
    unready = rollout.spec.replicas - sum(pod.ready for pod in observed.replicas)
    if observed.pods_without_room and has_broken_pod and unready > count:
        return unready, Pace.BROKEN_POD_IN_THE_WAY
    return count, rule


def pause(rollout: Rollout, observed: Observed) -> Pause | None:
    if observed.deployment is None or not _pods_to_replace(rollout, observed):
        return None
    if any(map(_only_seems_available, observed.replicas)):
        return Pause.POD_IS_SWITCHING
    if _is_at_partition(rollout, observed):
        return Pause.AT_PARTITION
    # Until a new pod has started, the Deployment may still have to make room for it.
    has_new_pod = any(pod.started for pod in rollout.list_pods(observed.replicas))
    return Pause.MODELS_FIRST if has_new_pod and not rollout.models_passed(observed.replicas) else None


def is_removing_pods(rollout: Rollout, observed: Observed) -> bool:
    """Whether the Deployment is about to remove pods. It does not know which of them a switch would count on."""
    if len(observed.replicas) > rollout.spec.replicas:
        return True
    is_paused = observed.deployment is not None and observed.deployment["spec"].get("paused")
    stays_paused = is_paused and _is_at_partition(rollout, observed)
    return bool(_pods_to_replace(rollout, observed)) and not stays_paused


def _pods_to_replace(rollout: Rollout, observed: Observed) -> list[Pod]:
    return [pod for pod in observed.replicas if pod.template != rollout.target.template.id]


def _is_at_partition(rollout: Rollout, observed: Observed) -> bool:
    if not (rollout.is_trying and rollout.changes_template) or rollout.max_updated is None:
        return False
    return sum(pod.template == rollout.wanted.template.id for pod in observed.replicas) >= rollout.max_updated


def _only_seems_available(pod: Pod) -> bool:
    if pod.server is None:
        return False
    if not pod.serving:
        # A ready pod with no model is holding its requests.
        return pod.ready
    return pod.is_in_transition and not _has_given_up(pod)


def _has_given_up(pod: Pod) -> bool:
    """Whether the pod has failed its latest assignment for good, and so stays on the model that it serves."""
    error = pod.error
    if error is None or error.transient:
        return False
    if pod.assignment is None or pod.rejects_assignment:
        return True
    return (error.revision, error.attempt) == (pod.assignment.wanted.id, pod.assignment.attempt)
