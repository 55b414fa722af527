"""Decides what to do about one ModelServer. It does no I/O and reads no clock, so it can be tested as a table."""

from dataclasses import dataclass, field

from hotseat_operator.config import policy
from hotseat_operator.planning import pace, report
from hotseat_operator.planning.advance import advance
from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.pods import Explanation
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads import children, templates
from hotseat_operator.workloads.names import Object
from hotseat_spec.admission import operator_refusals
from hotseat_spec.assignment import Assignment
from hotseat_spec.manifest import SpecError, parse_spec
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus, Phase

# Changes to Kubernetes objects wake the operator by themselves. What a server says at /status does not.
SWITCHING_POLL_SECONDS = 0.25
WAITING_POLL_SECONDS = 3.0
QUEUED_POLL_SECONDS = 10.0
SETTLED_POLL_SECONDS = 30.0
IDLE_POLL_SECONDS = 600.0


@dataclass(frozen=True)
class ReconcilePlan:
    """Carried out in this order. The status comes first, since a pod forgets its failure once it is reassigned."""

    status: ModelServerStatus
    events: tuple[report.Event, ...] = ()
    apply: tuple[Object, ...] = ()
    """An object that exists already has its UID set."""
    assign: dict[str, Assignment] = field(default_factory=dict)
    """By pod name."""
    delete: tuple[Object, ...] = ()
    again_in: float = WAITING_POLL_SECONDS


def read_spec(fields: object) -> ModelServerSpec | SpecError:
    """The spec, or what is wrong with it that the CRD's schema cannot catch."""
    try:
        spec = parse_spec(fields)
    except SpecError as error:
        return error
    return next(map(SpecError, operator_refusals(spec)), spec)


def plan(spec: ModelServerSpec | SpecError, status: ModelServerStatus, observed: Observed) -> ReconcilePlan:
    if isinstance(spec, SpecError):
        # Without the hash, even going back to the spec before this one counts as an edit.
        status = status.model_copy(update={"spec_hash": None})
        return _stand_still(status, observed, "Stalled", Explanation("InvalidSpec", str(spec)))
    if violation := policy.violation(spec, observed.config.policy):
        return _stand_still(status, observed, "Stalled", Explanation("NotAllowed", violation))
    for child in observed.children:
        # Somebody's own disruption budget simply takes the place of ours.
        if not observed.owner.owns(child) and child["kind"] != "PodDisruptionBudget":
            what = f"{child['kind']} {child['metadata']['name']}"
            if observed.owner.namesake_owns(child):
                return _stand_still(
                    status, observed, "Starting", Explanation("Waiting", f"The old {what} is being deleted.")
                )
            taken = f"{what} exists and does not belong to this ModelServer. Delete it, or choose another name."
            return _stand_still(status, observed, "Stalled", Explanation("NameTaken", taken))
    if observed.refusal:
        return _stand_still(status, observed, "Stalled", Explanation("Refused", observed.refusal))

    rollout = advance(spec, status, observed)
    phase, note = report.describe(rollout, observed)
    new_status = report.status_of(status, observed, phase, note, rollout)
    assign = pace.assignments(rollout, observed)
    return ReconcilePlan(
        status=new_status,
        events=report.events(status, new_status),
        apply=_outdated(_wanted_children(rollout, observed), observed),
        assign=assign,
        delete=_unused_config_maps(rollout, observed),
        again_in=SWITCHING_POLL_SECONDS if assign else _poll_interval(phase, rollout, observed),
    )


def _stand_still(status: ModelServerStatus, observed: Observed, phase: Phase, note: Explanation) -> ReconcilePlan:
    """Says what is wrong, and leaves whatever runs alone."""
    new_status = report.status_of(status, observed, phase, note)
    again_in = WAITING_POLL_SECONDS if note.reason in ("Waiting", "NameTaken") else SETTLED_POLL_SECONDS
    return ReconcilePlan(status=new_status, events=report.events(status, new_status), again_in=again_in)


def _wanted_children(rollout: Rollout, observed: Observed) -> list[Object]:
    owner, target, good = observed.owner, rollout.target, rollout.good
    # New pods of the last good template start on the last good revision, whatever is being tried.
    starts = {target.template.id: target} | ({good.template.id: good} if good else {})
    at_once, paused = pace.replaced_at_once(rollout, observed), pace.pauses_deployment(rollout, observed)
    wanted = [
        *(children.config_map(owner, each.template, rollout.assignment(owner.name, each)) for each in starts.values()),
        children.service(owner),
        children.deployment(owner, target.template, rollout.spec.replicas, at_once, paused),
    ]
    budget = observed.child("PodDisruptionBudget", owner.name)
    if rollout.spec.replicas and (budget is None or owner.owns(budget)):
        wanted.append(children.disruption_budget(owner, rollout.budget))
    return wanted


def _outdated(wanted: list[Object], observed: Observed) -> tuple[Object, ...]:
    outdated = []
    for child in wanted:
        live = observed.child(child["kind"], child["metadata"]["name"])
        if live is None:
            outdated.append(child)
        elif not children.covers(live, child):
            outdated.append(child | {"metadata": child["metadata"] | {"uid": live["metadata"]["uid"]}})
    return tuple(outdated)


def _unused_config_maps(rollout: Rollout, observed: Observed) -> tuple[Object, ...]:
    in_use = {pod.template for pod in observed.pods}
    in_use |= {release.template.id for release in (rollout.target, rollout.good) if release}
    in_use |= {template_of(child) for child in observed.children if child["kind"] == "Deployment"}
    names = {templates.config_map_name(observed.owner.name, template) for template in in_use}
    return tuple(c for c in observed.children if c["kind"] == "ConfigMap" and c["metadata"]["name"] not in names)


def _poll_interval(phase: Phase, rollout: Rollout, observed: Observed) -> float:
    config = observed.config
    if phase == "Ready":
        if config.roll_out_server_image and not templates.is_current(rollout.wanted.template, rollout.spec, config):
            return QUEUED_POLL_SECONDS
        return SETTLED_POLL_SECONDS if observed.pods else IDLE_POLL_SECONDS
    if phase == "Paused":
        return SETTLED_POLL_SECONDS
    busy = [
        pod.server
        for pod in observed.replicas
        if pod.server is None
        or pod.is_moving
        or (pod.assignment is not None and pod.assignment.attempt != pod.server.attempt)
    ]
    if rollout.failure and not busy:
        return SETTLED_POLL_SECONDS
    # A download can take an hour, and a stall can last for ever, but the way back from a failure is urgent.
    is_stuck = phase == "Stalled" and not rollout.failure
    if not is_stuck and any(server and _will_change_soon(server) for server in busy):
        return SWITCHING_POLL_SECONDS
    return WAITING_POLL_SECONDS


def _will_change_soon(server: ServerStatus) -> bool:
    downloading = server.progress is not None and server.progress.step == "Downloading"
    rejects_orders = server.error is not None and server.error.revision is None
    return not (downloading or rejects_orders or server.phase == "Failed")
