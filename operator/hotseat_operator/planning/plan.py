"""The pure function from a ModelServer's spec, its status and what was observed to the actions of one reconcile."""

from dataclasses import replace

from hotseat_operator.config import policy
from hotseat_operator.planning import advance, assignments, objects, polling, report, server_events, template_choice
from hotseat_operator.planning.actions import ReconcilePlan
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.reasons import Explanation
from hotseat_spec.admission import operator_refusals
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
    plan = _plan_rollout(spec, status, observed)
    new_status = plan.status.model_copy(update={"last_events": server_events.last_seen(status, observed)})
    return replace(plan, status=new_status, server_events=server_events.to_post(status, observed))


def _plan_rollout(spec: ModelServerSpec | SpecError, status: ModelServerStatus, observed: Observed) -> ReconcilePlan:
    if isinstance(spec, SpecError):
        # Dropping the hash makes even a return to the spec before this one count as an edit.
        status = status.model_copy(update={"spec_hash": None})
        return _stand_still(status, observed, Explanation("InvalidSpec", str(spec)))
    if violation := policy.violation(spec, observed.config.policy):
        return _stand_still(status, observed, Explanation("NotAllowed", violation))
    if conflict := _name_conflict(observed):
        phase, why = conflict
        # The other owner's object may not be watched, so its deletion would wake nobody.
        return replace(_stand_still(status, observed, why, phase=phase), requeue_after=polling.WAITING_SECONDS)
    if observed.refusal:
        return _stand_still(status, observed, Explanation("Refused", observed.refusal))

    rollout = advance.advance(spec, status, observed)
    phase, why = report.describe(rollout, observed)
    new_status = report.status_of(status, observed, phase=phase, why=why, rollout=rollout)
    assign, waiting = assignments.assign_pods(rollout, observed)
    if rollout.held_back or isinstance(rollout.template_rule, template_choice.UpgradeWait):
        waiting[observed.owner.name] = rollout.held_back or rollout.template_rule
    return ReconcilePlan(
        status=new_status,
        status_reasons=rollout.transitions,
        events=report.events(status, new_status),
        apply=tuple(objects.to_apply(rollout, observed)),
        assign=assign,
        delete=tuple(objects.to_delete(rollout, observed)),
        waiting=waiting,
        requeue_after=polling.SWITCHING_SECONDS if assign else polling.interval(phase, rollout, observed),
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
    status: ModelServerStatus, observed: Observed, why: Explanation, *, phase: Phase = "Stalled"
) -> ReconcilePlan:
    """Reports what is wrong, and leaves whatever runs alone."""
    new_status = report.status_of(status, observed, phase=phase, why=why, rollout=None)
    events = report.events(status, new_status)
    return ReconcilePlan(status=new_status, events=events, requeue_after=polling.SETTLED_SECONDS)
