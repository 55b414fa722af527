"""The pure function from a ModelServer's spec, its status and what was observed to the actions of one reconcile."""

from dataclasses import replace

from hotseat_operator.config import policy
from hotseat_operator.planning import (
    advance,
    assignments,
    objects,
    polling,
    report,
    routes,
    routing,
    scale_to_zero,
    server_events,
    template_choice,
)
from hotseat_operator.planning.actions import ReconcilePlan
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.planning.routers import Routing
from hotseat_spec.admission import operator_refusals, unchecked_keys
from hotseat_spec.manifest import SpecError, parse_spec
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus, Phase


def read_spec(fields: object) -> ModelServerSpec | SpecError:
    """The spec, or what is wrong with it that the CRD's schema cannot catch."""
    try:
        spec = parse_spec(fields)
    except SpecError as error:
        return error
    return next(map(SpecError, operator_refusals(spec)), spec)


def make_plan(spec: ModelServerSpec | SpecError, status: ModelServerStatus, observed: Observed) -> ReconcilePlan:
    plan = _plan(spec, status, observed)
    new_status = scale_to_zero.with_availability(plan, status, observed.now)
    new_status = new_status.model_copy(update={"last_events": server_events.last_seen(status, observed)})
    return replace(plan, status=new_status, server_events=server_events.to_post(status, observed))


def _plan(spec: ModelServerSpec | SpecError, status: ModelServerStatus, observed: Observed) -> ReconcilePlan:
    if isinstance(spec, SpecError):
        # Dropping the hash makes even a return to the spec before this one count as an edit.
        status = status.model_copy(update={"spec_hash": None})
        return _stand_still(status, observed, Explanation("InvalidSpec", str(spec)))
    if violation := policy.violation(spec, observed.config.policy):
        return _stand_still(status, observed, Explanation("NotAllowed", violation))
    if refusal := unchecked_keys(spec, observed.config.with_defaults(spec.pod), "the chart's server.pod"):
        return _stand_still(status, observed, Explanation("InvalidSpec", refusal))
    if conflict := _name_conflict(observed):
        phase, why = conflict
        # The other owner's object may not be watched, so its deletion would wake nobody.
        return _stand_still(status, observed, why, phase=phase, interval=polling.WAITING_SECONDS)
    if observed.refusal:
        return _stand_still(status, observed, Explanation("Refused", observed.refusal))
    if observed.routing:
        return _plan_with_router(spec, status, observed, observed.routing)
    rollout = advance.advance(spec, status, observed)
    phase, why = report.describe(rollout, observed)
    plan = _plan_rollout(rollout, status, observed, phase=phase, why=why, pace=phase)
    return replace(plan, apply=tuple(objects.to_apply(rollout, observed)))


def _plan_with_router(
    spec: ModelServerSpec, status: ModelServerStatus, observed: Observed, seen: Routing
) -> ReconcilePlan:
    scale = scale_to_zero.decide(spec, status, observed, seen)
    rollout = advance.advance(scale.spec, status, observed, only_proves=scale.at_zero)
    pace, why = report.describe(rollout, observed)
    phase, why = routing.describe(*scale_to_zero.describe(pace, why, scale), spec, rollout, observed, seen)
    plan = _plan_rollout(rollout, status, observed, phase=phase, why=why, pace=pace)

    current = routes.wanted(rollout, observed, seen, scale.no_pods)
    service = routing.service(spec, rollout, observed, seen, current)
    plan = replace(plan, apply=tuple(objects.to_apply(rollout, observed, service, scale.reason)))
    plan = routing.add_objects(plan, spec, rollout, observed, seen)
    if routing.is_gone(spec, observed, seen):
        return replace(plan, status=plan.status.model_copy(update={"routing": None}))
    # An upgrade that has failed keeps its turn at zero too, so that a bad image reaches no other ModelServer.
    plan = replace(plan, status=plan.status.model_copy(update={"upgrading": rollout.upgrading and spec.replicas > 0}))
    return scale_to_zero.record(routing.add_routes(plan, current, observed, seen), scale, status, observed, seen)


def _plan_rollout(
    rollout: Rollout, status: ModelServerStatus, observed: Observed, *, phase: Phase, why: Explanation, pace: Phase
) -> ReconcilePlan:
    """All but the objects to apply. `pace` is the phase of the server pods alone, which says when to look again."""
    new_status = report.status_of(status, observed, phase=phase, why=why, rollout=rollout)
    assign, waiting = assignments.assign_pods(rollout, observed)
    if rollout.held_back or isinstance(rollout.template_rule, template_choice.UpgradeWait):
        waiting[observed.owner.name] = rollout.held_back or rollout.template_rule
    return ReconcilePlan(
        status=new_status,
        status_reasons=rollout.transitions,
        events=report.events(status, new_status),
        assign=assign,
        delete=tuple(objects.to_delete(rollout, observed)),
        waiting=waiting,
        requeue_after=polling.SWITCHING_SECONDS if assign else polling.interval(pace, rollout, observed),
    )


def _name_conflict(observed: Observed) -> tuple[Phase, Explanation] | None:
    for child in observed.children:
        # A PodDisruptionBudget of the user's own takes the place of the operator's.
        if not observed.owner.owns(child) and child["kind"] != "PodDisruptionBudget":
            what = f"{child['kind']} {child['metadata']['name']}"
            if observed.owner.predecessor_owns(child):
                return "Starting", Explanation("Waiting", f"The old {what} is being deleted.")
            taken = f"{what} exists and does not belong to this ModelServer. Delete it, or choose another name."
            return "Stalled", Explanation("NameTaken", taken)
    return None


def _stand_still(
    status: ModelServerStatus,
    observed: Observed,
    why: Explanation,
    *,
    phase: Phase = "Stalled",
    interval: float = polling.SETTLED_SECONDS,
) -> ReconcilePlan:
    """Reports what is wrong, and leaves whatever runs alone. Routers still learn of pods, and requests still wake."""
    new_status = report.status_of(status, observed, phase=phase, why=why, rollout=None)
    plan = ReconcilePlan(status=new_status, events=report.events(status, new_status), requeue_after=interval)
    seen = observed.routing
    if seen is None or (last := routes.stored(observed, seen)) is None:
        return plan
    plan = routing.add_routes(plan, routes.with_pods(last, observed, seen), observed, seen)
    return scale_to_zero.stand_still(plan, status, observed, seen, last.no_pods)
