"""What a plan asks the reconciler to do, as plain data. Every action says why."""

from dataclasses import dataclass, field
from typing import Literal

from hotseat_operator.planning.reasons import Rule
from hotseat_operator.workloads.names import Object
from hotseat_spec.assignment import Assignment
from hotseat_spec.routing import Routes
from hotseat_spec.status import ModelServerStatus


@dataclass(frozen=True)
class PostEvent:
    type: Literal["Normal", "Warning"]
    reason: str
    message: str
    key: str | None = None
    """It goes into the Event's name, so that the API server refuses a second Event with the same key."""


@dataclass(frozen=True)
class ChangeObject:
    """To apply or delete an owned object. Its UID is set if it exists."""

    child: Object
    reason: Rule


@dataclass(frozen=True)
class AssignPod:
    assignment: Assignment
    reason: Rule


@dataclass(frozen=True)
class SendRoutes:
    routes: Routes
    reason: Rule


@dataclass(frozen=True, kw_only=True)
class ReconcilePlan:
    """The actions run in this order. The status precedes assignments, since a reassigned pod forgets its failure."""

    send_routes: dict[str, SendRoutes] = field(default_factory=dict)
    """The new routes, by the name of the router's pod. They come first, since requests may be waiting for them."""
    server_events: tuple[PostEvent, ...] = ()
    """These precede the status that records them as posted, so that none is lost if the operator dies in between."""
    status: ModelServerStatus
    status_reasons: tuple[Rule, ...] = ()
    """The new attempt, promotion or rollback that the status records. With none, it only reports what was observed."""
    events: tuple[PostEvent, ...] = ()
    apply: tuple[ChangeObject, ...] = ()
    assign: dict[str, AssignPod] = field(default_factory=dict)
    """The new assignments, by pod name."""
    delete: tuple[ChangeObject, ...] = ()
    waiting: dict[str, Rule] = field(default_factory=dict)
    """What does not move yet and why, by the name of the pod, or of the ModelServer if its whole rollout waits."""
    await_demand: tuple[str, ...] = ()
    """The addresses of the routers at which a request is to prompt the next reconcile."""
    requeue_after: float
    """The seconds until the next reconcile, unless a watched object changes sooner."""
