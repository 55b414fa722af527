"""Which pods move next, in place or by being replaced, so that enough of them always serve."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.rollout import Rollout
from hotseat_spec.assignment import Assignment

_DELIVERY_TIME = timedelta(seconds=1.5)


def assignments(rollout: Rollout, observed: Observed) -> dict[str, Assignment]:
    """What to tell which pod now, by its name."""
    target, good, name = rollout.target, rollout.good, observed.owner.name
    assignment = rollout.assignment(name, target)
    orders = {pod.name: assignment for pod in _next_to_assign(assignment, rollout, observed)}
    # Until their turn comes, the others give up any switch that an earlier edit began.
    for pod in observed.replicas:
        is_astray = good is not None and pod.serving and pod.is_moving and not pod.aims_at(good.revision)
        is_untried = pod.template == target.template.id and assignment.fallback is None
        if good and is_astray and not is_untried and pod.name not in orders:
            orders[pod.name] = rollout.assignment(name, good)

    staying = {
        pod.name
        for pod in observed.replicas
        if pod.takes_requests and (pod.name not in orders or pod.serves(orders[pod.name].wanted))
    }
    changes = {}
    for pod in observed.replicas:
        if order := orders.get(pod.name, pod.assignment):
            order = _with_mode(order, pod, others_serve=bool(staying - {pod.name}))
            if order != pod.assignment or _is_overdue(pod, observed.now):
                changes[pod.name] = order
    return changes


def _is_overdue(pod: Pod, now: datetime) -> bool:
    """Now and then the kubelet misses a new annotation until its next round, a minute later. Another one wakes it."""
    order, server = pod.assignment, pod.server
    if not (order and server and server.wanted and pod.assigned_at):
        return False
    # Saying it again helps neither a server that cannot read it, nor one whose kubelet is down.
    if (server.error and server.error.reason == "InvalidSpec") or (server.ready and not pod.ready):
        return False
    is_unread = (server.wanted.id, server.attempt) != (order.wanted.id, order.attempt)
    return is_unread and now - pod.assigned_at > _DELIVERY_TIME


def _with_mode(order: Assignment, pod: Pod, others_serve: bool) -> Assignment:
    will_stop = pod.serving is not None and not pod.serves(order.wanted)
    if others_serve and (will_stop or pod.has_left):
        return order.model_copy(update={"mode": "leave"})
    return order.model_copy(update={"mode": "hold"}) if order.mode == "leave" else order


def _next_to_assign(assignment: Assignment, rollout: Rollout, observed: Observed) -> Iterator[Pod]:
    revision = assignment.wanted
    pods = [pod for pod in observed.replicas if pod.template == rollout.target.template.id]
    # Some pods lose nothing by the assignment: they have its revision, are on their way to it, or have never served.
    chosen = [
        pod
        for pod in pods
        if pod.serves(revision)
        or (pod.aims_at(revision) and pod.is_moving)
        or (assignment.fallback is None and not pod.ready and not pod.serving)
    ]
    yield from chosen

    limit = rollout.limit if rollout.is_trying else None
    proven = (rollout.good is not None and not rollout.is_trying) or any(pod.serves(revision) for pod in pods)
    down = {pod.name for pod in observed.replicas if not pod.is_steady and not pod.unschedulable}
    spare = 0 if _must_wait(rollout, observed) else rollout.budget - _absent(rollout, observed)
    # A ready pod that does not answer us may well be serving, and we could not follow its switch.
    known = [pod for pod in pods if pod.server or (not pod.ready and (pod.started or pod.fault))]
    waiting = [pod for pod in known if pod not in chosen]
    good_id = rollout.good.revision.id if rollout.good else None
    # First those that are disturbed already, then those left on a revision that nobody wants any more.
    for pod in sorted(waiting, key=lambda pod: (not _is_disturbed(pod), pod.serving == good_id)):
        if limit is not None and len(chosen) >= limit:
            return
        has_canary = any(each.started and not each.fault for each in chosen)
        may_try = proven or not has_canary
        if _is_broken(pod) or (may_try and (_is_disturbed(pod) or len(down | {pod.name}) <= spare)):
            chosen.append(pod)
            down.add(pod.name)
            yield pod


def _is_broken(pod: Pod) -> bool:
    return not pod.ready and (pod.fault is not None or (pod.server is not None and pod.server.phase == "Failed"))


def _is_disturbed(pod: Pod) -> bool:
    """It counts as unavailable whatever it is told."""
    return pod.is_moving or pod.server is None or not pod.server.ready


def _absent(rollout: Rollout, observed: Observed) -> int:
    """Replicas that have no place on a node, but are about to get one."""
    if observed.pods_refused(rollout.target.template.id):
        return 0
    placed = sum(not pod.unschedulable for pod in observed.replicas)
    return max(0, rollout.spec.replicas - placed - observed.unplaced)


def _must_wait(rollout: Rollout, observed: Observed) -> bool:
    """The Deployment is about to take pods away, and does not know which of them we count on."""
    paused = observed.deployment is not None and observed.deployment["spec"].get("paused")
    rolling = _has_strangers(rollout, observed) and not (paused and is_at_limit(rollout, observed))
    return rolling or len(observed.replicas) > rollout.spec.replicas


def _has_strangers(rollout: Rollout, observed: Observed) -> bool:
    return any(pod.template != rollout.target.template.id for pod in observed.replicas)


def is_at_limit(rollout: Rollout, observed: Observed) -> bool:
    """Whether as many pods have the new template as the user allows."""
    count = sum(pod.template == rollout.wanted.template.id for pod in observed.replicas)
    return rollout.is_trying and rollout.changes_template and rollout.limit is not None and count >= rollout.limit


def pauses_deployment(rollout: Rollout, observed: Observed) -> bool:
    if observed.deployment is None or not _has_strangers(rollout, observed):
        return False
    return any(map(_only_seems_available, observed.replicas)) or is_at_limit(rollout, observed)


def _only_seems_available(pod: Pod) -> bool:
    """The Deployment would count on it, though it holds its requests or is about to stop serving."""
    if pod.server is None:
        return False
    return pod.is_moving and not _has_given_up(pod) if pod.serving else pod.ready


def _has_given_up(pod: Pod) -> bool:
    error = pod.server.error if pod.server else None
    if error is None or error.transient:
        return False
    if pod.assignment is None:
        return True
    asked = (pod.assignment.wanted.id, pod.assignment.attempt)
    return error.revision is None or (error.revision, error.attempt) == asked


def replaced_at_once(rollout: Rollout, observed: Observed) -> int:
    """The Deployment's maxUnavailable. It counts pods that cannot be scheduled, so those are added."""
    proven = rollout.is_trying and rollout.limit is None and any(map(rollout.passed, observed.replicas))
    count = (rollout.budget if proven and rollout.changes_template else 1) + rollout.surplus
    strangers = [pod for pod in observed.replicas if pod.template != rollout.target.template.id]
    if observed.unplaced and any(not pod.ready and not pod.unschedulable for pod in strangers):
        # A broken pod holds the place that its successor waits for. This is enough to remove it, and no ready one.
        return max(count, rollout.spec.replicas - sum(pod.ready for pod in observed.replicas))
    return count
