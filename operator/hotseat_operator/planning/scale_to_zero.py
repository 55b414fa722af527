"""Decides how many server pods there are: spec.replicas, none while no request comes, or one to prove an edit.

The rollout's planning is given a spec with that number as its `replicas`, and is told if a pod runs only for a proof.
"""

from dataclasses import dataclass, replace
from datetime import datetime

from hotseat_operator.planning import advance
from hotseat_operator.planning.actions import ChangeObject, PostEvent, ReconcilePlan
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation, Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.planning.routers import Routing
from hotseat_operator.workloads import children
from hotseat_operator.workloads.names import timestamp
from hotseat_spec.routing import RoutingStatus
from hotseat_spec.server_status import Failure
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus, Phase

# However short scaleToZero.after is, a fault gets this long to clear before its pods are given up.
_MIN_STALL_SECONDS = 60
_MIN_POLL_SECONDS = 1
# A request this recent wakes a ModelServer whose scaleToZero.after cannot be read.
_RECENT_SECONDS = 60


class ToZero(Rule):
    IDLE = "no request came within scaleToZero.after"
    GIVEN_UP = "the pods cannot serve the wanted release, and would hold their resources for nothing"


class Wake(Rule):
    REQUEST = "a request came"
    TURNED_OFF = "spec.scaleToZero was removed"
    PARTITIONED = "rollout.partition tries the edit on some replicas, and so needs all of them"


class AtZero(Rule):
    """Why the number of pods changes though no request came."""

    PROOF = "one pod is to prove an edit that was made at zero"
    PROOF_OVER = "nothing is left for a pod to prove"


@dataclass(frozen=True, kw_only=True)
class Scale:
    spec: ModelServerSpec
    """The spec that the rollout is to follow."""
    at_zero: bool = False
    """This stays true while a pod proves an edit."""
    move: ToZero | Wake | None = None
    failure: Failure | None = None
    no_pods: str | None = None
    """Why no request could bring a pod."""
    is_paused: bool = False
    """An edit waits at zero, since rollout.paused or a partition of 0 lets no pod try it."""
    due_in: float | None = None
    """The seconds after which the pods may go, unless a request comes."""

    @property
    def reason(self) -> Rule | None:
        """Why the Deployment's count changes, if spec.replicas is not the cause."""
        return self.move or ((AtZero.PROOF if self.spec.replicas else AtZero.PROOF_OVER) if self.at_zero else None)


def decide(spec: ModelServerSpec, status: ModelServerStatus, observed: Observed, routing: Routing) -> Scale:
    before = status.routing or RoutingStatus()
    if spec.replicas == 0:
        return Scale(spec=spec, no_pods="The ModelServer is off, since its spec.replicas is 0.")
    if spec.scale_to_zero is None:
        return Scale(spec=spec, move=Wake.TURNED_OFF if before.at_zero else None)

    # With the pods left out, this has only what the status records. So a verdict is written before its pod goes.
    pending, after = advance.advance(spec, status, replace(observed, pods=())), spec.scale_to_zero.after
    is_edited = pending.spec_hash != status.spec_hash
    failure = before.failure if pending.needs_proof and not is_edited else None
    nothing_loads = _nothing_loads(pending)
    needs_proof = _needs_pod(pending) and not (failure or nothing_loads)

    def awake(move: Wake | None = None, due_in: float | None = None) -> Scale:
        # Had the Deployment a new template as it grows from zero, all pods would get that, whatever the partition.
        holds = pending.max_updated is not None and _has_yet_to_grow(observed)
        return Scale(spec=_paused(spec) if holds else spec, move=move, due_in=due_in)

    def at_zero(move: ToZero | None, failure: Failure | None, replicas: int = 0) -> Scale:
        # A partition means nothing among so few replicas, so a partition of 0 must become the pause that it is.
        followed = (_paused(spec) if pending.max_updated == 0 else spec).model_copy(update={"replicas": replicas})
        final = f"The model cannot be loaded: {failure.message}" if failure and not failure.transient else None
        return Scale(
            spec=followed,
            at_zero=True,
            move=move,
            failure=failure,
            no_pods=final or nothing_loads,
            is_paused=pending.max_updated == 0 and _has_edit(pending),
        )

    given_up = _given_up(pending, status, observed, after) if needs_proof and not is_edited else None
    if before.at_zero:
        staying = at_zero(None, failure, replicas=1 if needs_proof else 0)
        if staying.no_pods is None and _has_demand(before, observed, routing, after):
            return awake(Wake.REQUEST)
        if needs_proof and pending.max_updated and _has_edit(pending):
            return awake(Wake.PARTITIONED)
        return at_zero(ToZero.GIVEN_UP, given_up) if given_up else staying

    idle = _idle_seconds(before, observed, routing)
    # Requests that can only fail do not keep the pods.
    if given_up and idle is not None and (idle >= after or not given_up.transient):
        return at_zero(ToZero.GIVEN_UP, given_up)
    if nothing_loads and idle is not None and _stalled_seconds(status, observed) >= after:
        return at_zero(ToZero.GIVEN_UP, None)
    if idle is None or needs_proof or any(_is_starting(pod, spec, observed) for pod in observed.replicas):
        return awake()
    return at_zero(ToZero.IDLE, None) if idle >= after else awake(due_in=after - idle)


def _paused(spec: ModelServerSpec) -> ModelServerSpec:
    return spec.model_copy(update={"rollout": spec.rollout.model_copy(update={"paused": True})})


def _needs_pod(rollout: Rollout) -> bool:
    """A pause lets no pod switch in place, so no pod could prove such an edit."""
    is_held = rollout.max_updated == 0 and rollout.is_trying and not rollout.changes_template
    return rollout.needs_proof and not is_held


def _has_edit(rollout: Rollout) -> bool:
    """Whether something is wanted that a pause or a partition would hold back. A new entry is not."""
    edited_entries = (entry.is_trying and entry.last_good for entry in rollout.models)
    return bool(rollout.held_back or rollout.is_trying or any(edited_entries))


def _nothing_loads(rollout: Rollout) -> str | None:
    """Why pods would load no entry of their list. With one that has a last good revision, they would."""
    if not rollout.target.is_list or any(entry.target for entry in rollout.models):
        return None
    causes = filter(None, (entry.failure or entry.missing_pvc for entry in rollout.models))
    return next((f"No model can be loaded: {cause.message}" for cause in causes), None)


def _has_yet_to_grow(observed: Observed) -> bool:
    deployment = observed.deployment
    if deployment is None or observed.replicas:
        return False
    is_seen = deployment.get("status", {}).get("observedGeneration") == deployment["metadata"].get("generation")
    return not (deployment["spec"].get("replicas") and is_seen)


def _has_demand(before: RoutingStatus, observed: Observed, routing: Routing, after: float) -> bool:
    """Whether a request came since the pods went. It counts even if it has ended, or its client has given up."""
    recently = min(after, _seconds_since(before, observed))
    reports = (router.status for router in routing.routers if router.status)
    return any(each.held or each.running or (each.requests and each.idle_seconds < recently) for each in reports)


def _seconds_since(before: RoutingStatus, observed: Observed) -> float:
    return observed.seconds_since(datetime.fromisoformat(before.since)) if before.since else 0


def _idle_seconds(before: RoutingStatus, observed: Observed, routing: Routing) -> float | None:
    """How long it is certain that no request came. None if that is unknown, or if no router could hold the next."""
    running = [router.status for router in routing.routers if router.address and not router.is_lost]
    if not (observed.routers_in_path and routing.ready_routers and before.since and all(running)):
        return None
    # A client that connected before the router came, or that asks a pod directly, shows only in that pod's status.
    servers = (pod.server.idle_seconds for pod in observed.replicas if pod.server)
    routers = (0 if each.held or each.running else each.idle_seconds for each in running if each)
    # `since` was rounded down to a whole second.
    return min([_seconds_since(before, observed) - 1, *routers, *(each for each in servers if each is not None)])


def _is_starting(pod: Pod, spec: ModelServerSpec, observed: Observed) -> bool:
    """A pod is left to finish loading. Clients that give up early and try again might otherwise never meet one."""
    is_loading = not (pod.ready or pod.unschedulable or pod.fault or pod.has_failed)
    return is_loading and observed.seconds_since(pod.created) < spec.rollout.switch_timeout


def _given_up(rollout: Rollout, status: ModelServerStatus, observed: Observed, after: float) -> Failure | None:
    """Ends what a rollout never would: a first model that fails or hangs, a pod that does not start, and a transient
    fault that stays."""
    pods = [pod for pod in observed.replicas if not pod.unschedulable]
    if not pods:
        return None
    undisturbed = min(observed.seconds_since(pod.assigned_at or pod.created) for pod in pods)
    # The condition Stalled says only for how long. Its cause may have gone, or be an entry that is no longer tried.
    fault = next(filter(None, (_fault(pod, rollout) for pod in pods)), None)
    if fault and all(map(_is_stuck, pods)):
        if min(undisturbed, _stalled_seconds(status, observed)) < max(after, _MIN_STALL_SECONDS):
            return None
        is_final = rollout.last_good is None and all(map(_has_verdict, pods))
        return Failure(reason=fault.reason, message=fault.message, transient=not is_final)
    limit = rollout.spec.rollout.switch_timeout
    # With a last good release, the rollout itself times a pod that has started.
    if undisturbed > limit and not any(pod.started if rollout.last_good else pod.ready for pod in pods):
        message = f"No pod loaded the model within rollout.switchTimeout ({limit:g} s)."
        return Failure(reason="Timeout", message=message, transient=True)
    return None


def _fault(pod: Pod, rollout: Rollout) -> Explanation | Failure | None:
    """What keeps the pod from proving what is wanted. An entry's lasting fault is left to its rollback."""
    for entry in rollout.models:
        model = pod.models.get(entry.name)
        if model and model.error and model.error.transient and rollout.tests(entry):
            return Explanation(model.error.reason, f"Model {entry.name}: {model.error.message}")
    return pod.fault or pod.error


def _stalled_seconds(status: ModelServerStatus, observed: Observed) -> float:
    stalled = status.condition("Stalled")
    if stalled is None or stalled.status != "True":
        return 0
    return observed.seconds_since(datetime.fromisoformat(stalled.last_transition_time))


def _is_stuck(pod: Pod) -> bool:
    if pod.server is None:
        return pod.fault is not None
    is_idle = not any(model.is_busy for model in pod.models.values()) if pod.models else pod.is_idle
    return pod.rejects_assignment or is_idle


def _has_verdict(pod: Pod) -> bool:
    """Whether the pod has failed for a cause that lies in the revision, and that another pod would meet again."""
    return pod.has_failed and pod.error is not None and not (pod.error.transient or pod.rejects_assignment)


def describe(phase: Phase, why: Explanation, scale: Scale) -> tuple[Phase, Explanation]:
    """Amends what is said of a rollout that was told to have no replicas, or one."""
    if scale.failure:
        retry = "A request or an edit" if scale.failure.transient else "An edit, as of rollout.nonce,"
        message = f"{scale.failure.message} The pods were removed. {retry} starts them again."
        return "Stalled", Explanation(scale.failure.reason, message)
    if not scale.at_zero or scale.spec.replicas or phase == "Stalled":
        return phase, why
    if scale.is_paused:
        message = "Scaled to zero, with an edit that rollout.paused or rollout.partition lets no pod try."
        return "Paused", Explanation("Paused", message)
    return "Ready", Explanation("ScaledToZero", "No request came, so no pod runs. The next request starts the pods.")


def with_availability(plan: ReconcilePlan, before: ModelServerStatus, now: datetime) -> ModelServerStatus:
    """The plan's status. While a request would start the pods and be answered, the condition Available stays true."""
    status = plan.status
    routing, new, old = status.routing, status.condition("Available"), before.condition("Available")
    has_model = status.last_good and (not status.last_good.is_list or any(each.last_good for each in status.models))
    if not (plan.await_demand and routing and routing.ready_replicas and has_model and new):
        return status
    fields = {"status": "True", "reason": "ScaledToZero", "message": "The router holds a request until a pod answers."}
    fields["last_transition_time"] = old.last_transition_time if old and old.status == "True" else timestamp(now)
    available = new.model_copy(update=fields)
    return status.model_copy(update={"conditions": tuple(available if c is new else c for c in status.conditions)})


def stand_still(
    plan: ReconcilePlan, status: ModelServerStatus, observed: Observed, routing: Routing, no_pods: str | None
) -> ReconcilePlan:
    """While the spec cannot be acted on, a request still brings back the last good pods."""
    before, live = status.routing, observed.deployment
    if before is None:
        return plan
    can_wake = status.last_good is not None and no_pods is None and routing.spec_replicas > 0
    move = (
        Wake.REQUEST
        if before.at_zero and can_wake and _has_demand(before, observed, routing, _RECENT_SECONDS)
        else None
    )
    now = before.model_copy(update={"ready_replicas": routing.ready_routers})
    if move:
        now = RoutingStatus(ready_replicas=routing.ready_routers, at_zero=False, since=timestamp(observed.now))
    is_empty = live is not None and observed.owner.owns(live) and not live["spec"].get("replicas")
    if live and status.last_good and can_wake and is_empty and not now.at_zero:
        owner, template = observed.owner, status.last_good.template
        wanted = children.deployment(owner, template, replicas=routing.spec_replicas, max_unavailable=1, paused=False)
        plan = replace(plan, apply=(*plan.apply, ChangeObject(children.with_uid(wanted, live), Wake.REQUEST)))
    return _record(plan, now, move, observed, routing, awaits_demand=now.at_zero and can_wake)


def record(
    plan: ReconcilePlan, scale: Scale, status: ModelServerStatus, observed: Observed, routing: Routing
) -> ReconcilePlan:
    """Adds to the plan what the next reconcile must know, and what is to prompt it."""
    before = status.routing or RoutingStatus()
    since = None
    if scale.at_zero or (observed.routers_in_path and scale.spec.replicas):
        since = before.since if before.since and scale.at_zero == before.at_zero else timestamp(observed.now)
    now = RoutingStatus(ready_replicas=routing.ready_routers, at_zero=scale.at_zero, since=since, failure=scale.failure)
    if scale.due_in is not None:
        plan = replace(plan, requeue_after=min(plan.requeue_after, max(scale.due_in, _MIN_POLL_SECONDS)))
    return _record(plan, now, scale.move, observed, routing, awaits_demand=scale.at_zero and scale.no_pods is None)


def _record(
    plan: ReconcilePlan,
    now: RoutingStatus,
    move: ToZero | Wake | None,
    observed: Observed,
    routing: Routing,
    *,
    awaits_demand: bool,
) -> ReconcilePlan:
    status = plan.status.model_copy(update={"routing": now})
    addresses = tuple(router.address for router in routing.routers if router.address and awaits_demand)
    plan = replace(plan, status=status, await_demand=addresses)
    if move is None:
        return plan
    reason, verb = ("Waking", "Starting") if isinstance(move, Wake) else ("ScalingToZero", "Removing")
    event = PostEvent("Normal", reason, f"{verb} the server pods, because {move.value}.")
    return replace(plan, events=(event, *plan.events), status_reasons=(*plan.status_reasons, move))
