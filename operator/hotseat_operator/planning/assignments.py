"""Decides which pods switch in place next, so that enough of them always serve."""

from datetime import datetime, timedelta

from hotseat_operator.planning import replacement
from hotseat_operator.planning.actions import AssignPod
from hotseat_operator.planning.models.turns import assign_lists
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_spec.assignment import MODEL_LIST, Assignment
from hotseat_spec.status import Release

_MAX_DELIVERY_TIME = timedelta(seconds=1.5)


class PodTurn(Rule):
    ALREADY_SERVING = "it serves that revision already"
    ALREADY_SWITCHING = "it is on its way to that revision already"
    NEVER_SERVED = "it serves nothing, and has no fallback to lose"
    BROKEN = "it is broken, and has nothing to lose"
    ALREADY_UNAVAILABLE = "it counts as unavailable whatever it is told"
    CANARY = "it is the canary, which tries the revision alone"
    WITHIN_BUDGET = "the revision is proven, and rollout.maxUnavailable allows another switch"
    ABANDONED_SWITCH = "it was switching for an earlier edit, and waits for its turn on the last good revision"
    NEVER_ASSIGNED = "it waits on the last good revision, and has no annotation to tell it that other pods serve"


class PodWait(Rule):
    UNREACHABLE = "it may well be serving, but gives no status by which to follow a switch"
    NOT_STARTED = "its container has not started"
    AT_PARTITION = "rollout.paused or rollout.partition allows no further switch"
    CANARY_FIRST = "the canary has not passed yet"
    DEPLOYMENT_REMOVES_PODS = "the Deployment is about to remove pods"
    BUDGET_SPENT = "rollout.maxUnavailable allows no further pod to stop"


class Resend(Rule):
    """Why a pod's annotation is written though its revision and settings stay the same."""

    LEAVE_SERVICE = "other pods can take its requests while it switches"
    STAY_IN_SERVICE = "its switch is over, or no other pod can take its requests"
    OTHERS_SERVE = "other pods can take its requests whenever its engine is down"
    NO_OTHER_SERVES = "no other pod can take its requests if its engine is down"
    OVERDUE = "it has not confirmed its assignment in time"


def assign_pods(rollout: Rollout, observed: Observed) -> tuple[dict[str, AssignPod], dict[str, Rule]]:
    """The assignments to write, and why other pods wait, both by pod name."""
    lists, model_waits = assign_lists(rollout, observed)
    writes, waits = ({}, {}) if rollout.target.is_list else _assign_single(rollout, observed)
    for pod in observed.replicas:
        if (due := lists.get(pod.name)) and due.assignment != pod.assignment:
            writes[pod.name] = due
        elif due and _is_overdue(pod, observed.now):
            writes[pod.name] = AssignPod(due.assignment, Resend.OVERDUE)
    return writes, waits | model_waits


def _assign_single(rollout: Rollout, observed: Observed) -> tuple[dict[str, AssignPod], dict[str, Rule]]:
    target = rollout.assignment(observed.owner.name, rollout.target)
    pods, turns = observed.replicas, _turns(target, rollout, observed)
    due = {name: AssignPod(target, rule) for name, rule in turns.items() if isinstance(rule, PodTurn)}
    # No pod goes between a single model and a list without being replaced.
    singles = [pod for pod in pods if not pod.wants(MODEL_LIST)]
    for pod in () if rollout.last_good and rollout.last_good.is_list else singles:
        if pod.name not in due and (release := _release_to_wait_on(pod, rollout)):
            due[pod.name] = AssignPod(rollout.assignment(observed.owner.name, release), PodTurn.ABANDONED_SWITCH)
        elif pod.name not in due and rollout.last_good and _needs_annotation(pod, rollout.last_good):
            due[pod.name] = AssignPod(
                rollout.assignment(observed.owner.name, rollout.last_good), PodTurn.NEVER_ASSIGNED
            )

    will_switch = {pod.name for pod in pods if pod.name in due and not pod.serves(due[pod.name].assignment.wanted)}
    keep_serving = {pod.name for pod in pods if pod.takes_requests} - will_switch
    answering = {pod.name for pod in pods if pod.answers}
    writes = {}
    for pod in singles:
        may_leave, others_serve = bool(keep_serving - {pod.name}), bool(answering - {pod.name})
        if write := _write(pod, due.get(pod.name), observed.now, may_leave=may_leave, others_serve=others_serve):
            writes[pod.name] = write
    return writes, {name: rule for name, rule in turns.items() if isinstance(rule, PodWait)}


def _release_to_wait_on(pod: Pod, rollout: Rollout) -> Release | None:
    """The last good release, if the pod is switching away from it for an earlier edit and can still give that up."""
    last_good = rollout.last_good
    if last_good is None or not (pod.serving and pod.is_in_transition) or pod.wants(last_good.revision):
        return None
    # A pod of a new template has never served the last good revision, so it is not sent there.
    has_new_template = pod.template == rollout.target.template.id and pod.template != last_good.template.id
    return None if has_new_template else last_good


def _needs_annotation(pod: Pod, last_good: Release) -> bool:
    """Whether the pod started during a rollout, still follows its ConfigMap, and could use `others_serve`."""
    is_on_last_good = pod.template == last_good.template.id and pod.serves(last_good.revision)
    return pod.assignment is None and is_on_last_good and pod.server is not None and pod.server.others_serve is not None


def _turns(assignment: Assignment, rollout: Rollout, observed: Observed) -> dict[str, PodTurn | PodWait]:
    """Admits the pods of the target template to the assignment one by one, each using up some of the budget."""
    pods = [pod for pod in observed.replicas if pod.template == rollout.target.template.id]
    turns: dict[str, PodTurn | PodWait] = {pod.name: rule for pod in pods if (rule := _costs_nothing(pod, assignment))}
    admitted = [pod for pod in pods if pod.name in turns]
    unavailable = {pod.name for pod in observed.replicas if not pod.is_steady and not pod.unschedulable}
    budget = rollout.max_unavailable - _pods_to_come(rollout, observed)
    deployment_removes_pods = replacement.is_removing_pods(rollout, observed)
    good_id = rollout.last_good.revision.id if rollout.last_good else None
    is_proven = (good_id is not None and not rollout.is_trying) or any(pod.serves(assignment.wanted) for pod in pods)

    def turn_of(pod: Pod) -> PodTurn | PodWait:
        if pod.server is None and pod.ready:
            return PodWait.UNREACHABLE
        if pod.server is None and not (pod.started or pod.fault):
            return PodWait.NOT_STARTED
        if rollout.is_trying and rollout.max_updated is not None and len(admitted) >= rollout.max_updated:
            return PodWait.AT_PARTITION
        if not pod.ready and (pod.fault or pod.has_failed):
            return PodTurn.BROKEN
        if not is_proven and any(other.started and not other.fault for other in admitted):
            return PodWait.CANARY_FIRST
        if _is_unavailable(pod):
            return PodTurn.ALREADY_UNAVAILABLE
        if deployment_removes_pods:
            return PodWait.DEPLOYMENT_REMOVES_PODS
        if len(unavailable | {pod.name}) > budget:
            return PodWait.BUDGET_SPENT
        return PodTurn.WITHIN_BUDGET if is_proven else PodTurn.CANARY

    # Unavailable pods go first, and then those on a revision that is neither wanted nor the last good one.
    for pod in sorted(pods, key=lambda pod: (not _is_unavailable(pod), pod.serving == good_id)):
        if pod.name not in turns:
            turns[pod.name] = turn_of(pod)
            if isinstance(turns[pod.name], PodTurn):
                admitted.append(pod)
                unavailable.add(pod.name)
    return turns


def _costs_nothing(pod: Pod, assignment: Assignment) -> PodTurn | None:
    if pod.serves(assignment.wanted):
        return PodTurn.ALREADY_SERVING
    if pod.wants(assignment.wanted) and pod.is_in_transition:
        return PodTurn.ALREADY_SWITCHING
    return PodTurn.NEVER_SERVED if assignment.fallback is None and not pod.ready and not pod.serving else None


def _is_unavailable(pod: Pod) -> bool:
    return pod.is_in_transition or pod.server is None or not pod.server.ready


def _pods_to_come(rollout: Rollout, observed: Observed) -> int:
    """How many replicas have no place on a node, but are about to get one. They count against the budget."""
    if observed.pods_refused(rollout.target.template.id):
        return 0
    placed = sum(not pod.unschedulable for pod in observed.replicas)
    return max(0, rollout.spec.replicas - placed - observed.pods_without_room)


def _write(pod: Pod, due: AssignPod | None, now: datetime, *, may_leave: bool, others_serve: bool) -> AssignPod | None:
    """The write that the pod's annotation needs, if any. `due` is None if the pod is to keep its assignment.

    A switch may leave the Service only for a pod that will go on serving. For a dead engine, any that answers will do.
    """
    current = pod.assignment
    assignment = due.assignment if due else current
    if assignment is None:
        return None
    will_stop = pod.serving is not None and not pod.serves(assignment.wanted)
    # A restarting pod first restores the revision that it had, and then stops that for the new one.
    will_stop |= pod.is_restarting and not pod.wants(assignment.wanted)
    if may_leave and (will_stop or pod.has_left):
        assignment = assignment.model_copy(update={"mode": "leave"})
    elif assignment.mode == "leave":
        assignment = assignment.model_copy(update={"mode": "hold"})
    if pod.server is None:
        others_serve = current is not None and current.others_serve
    elif pod.server.others_serve is None:
        # The server is too old to know the field, so a write would gain nothing.
        others_serve = False
    if assignment.others_serve != others_serve:
        assignment = assignment.model_copy(update={"others_serve": others_serve})

    if assignment == current:
        return AssignPod(assignment, Resend.OVERDUE) if _is_overdue(pod, now) else None
    if due and (current is None or _without_peers(assignment) != _without_peers(current)):
        return AssignPod(assignment, due.reason)
    if current and current.mode == assignment.mode:
        return AssignPod(assignment, Resend.OTHERS_SERVE if others_serve else Resend.NO_OTHER_SERVES)
    return AssignPod(assignment, Resend.LEAVE_SERVICE if assignment.mode == "leave" else Resend.STAY_IN_SERVICE)


def _without_peers(assignment: Assignment) -> Assignment:
    """Resets the fields that depend on what the other pods do."""
    return assignment.model_copy(update={"mode": "hold", "others_serve": False})


def _is_overdue(pod: Pod, now: datetime) -> bool:
    """Now and then the kubelet misses a new annotation until its next sync, a minute later. Another write wakes it."""
    assignment, server = pod.assignment, pod.server
    if not (assignment and server and server.wanted and pod.assigned_at):
        return False
    # Another write helps neither a server that cannot parse its assignment, nor a pod whose kubelet is down.
    if pod.rejects_assignment or (server.ready and not pod.ready):
        return False
    is_unread = (server.wanted.id, server.attempt) != (assignment.wanted.id, assignment.attempt)
    return (
        is_unread or not (pod.has_read_others_serve and pod.has_read_models)
    ) and now - pod.assigned_at > _MAX_DELIVERY_TIME
