"""Decides which of the router's objects exist, and whether the ModelServer's Service selects routers or servers."""

from collections.abc import Iterator
from dataclasses import replace

from hotseat_operator.planning import objects, polling, routes
from hotseat_operator.planning.actions import ChangeObject, ReconcilePlan
from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.reasons import Explanation, Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.planning.routers import Routing
from hotseat_operator.workloads import children, router
from hotseat_operator.workloads.names import STATUS_PORT, Object
from hotseat_spec.routing import Routes
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import Phase

_CONFIRMING_SECONDS = 0.5


class ToRouters(Rule):
    """Why the Service selects the routers."""

    ROUTER_READY = "a router is ready and has its routes"
    ALREADY_IN_PATH = "the routers take the requests"
    SERVERS_NOT_READY = "the router is no longer wanted, but the server pods cannot take over yet"


class ToServers(Rule):
    """Why the Service selects the server pods."""

    ROUTER_NOT_READY = "no router is ready with its routes"
    ROUTER_UNWANTED = "the spec no longer calls for a router"


class RouterObject(Rule):
    ROUTES = "new routers are to start with other routes"
    SETTINGS = "the spec, the API keys' Secret or the chart calls for other routers"
    OUT_OF_PATH = "the spec calls for no router, and the Service selects the server pods"
    ROUTERS_GONE = "the last router has drained"


def service(spec: ModelServerSpec, rollout: Rollout, observed: Observed, routing: Routing, now: Routes) -> ChangeObject:
    rule = _selection(spec, rollout, observed, routing, now)
    return ChangeObject(children.service(observed.owner, to_routers=isinstance(rule, ToRouters)), rule)


def _selection(
    spec: ModelServerSpec, rollout: Rollout, observed: Observed, routing: Routing, now: Routes
) -> ToRouters | ToServers:
    servers_answer = any(pod.answers for pod in observed.replicas)
    if not spec.runs_router:
        # While the pods are replaced, the only one that answers may be about to go.
        can_take_over = servers_answer and all(pod.template == rollout.target.template.id for pod in observed.replicas)
        if observed.routers_in_path and routing.ready_routers and spec.replicas and not can_take_over:
            return ToRouters.SERVERS_NOT_READY
        return ToServers.ROUTER_UNWANTED
    if observed.routers_in_path and (routing.ready_routers or not servers_answer):
        return ToRouters.ALREADY_IN_PATH
    if any(each.takes_requests and each.follows(now.id) for each in routing.routers):
        return ToRouters.ROUTER_READY
    return ToServers.ROUTER_NOT_READY


def add_objects(
    plan: ReconcilePlan, spec: ModelServerSpec, rollout: Rollout, observed: Observed, routing: Routing
) -> ReconcilePlan:
    """The Service must have been seen to select the server pods before the routers are deleted."""
    owner = observed.owner
    if spec.runs_router:
        wanted = [router.pods_service(owner), *filter(None, [_deployment(spec, rollout, observed)])]
        budget = observed.child("PodDisruptionBudget", owner.router_name)
        if budget is None or owner.owns(budget):
            wanted.append(router.disruption_budget(owner))
        changes = objects.out_of_date((ChangeObject(child, RouterObject.SETTINGS) for child in wanted), observed)
        return replace(plan, apply=(*plan.apply, *changes))
    return plan if observed.routers_in_path else replace(plan, delete=(*plan.delete, *_unused(observed, routing)))


def _deployment(spec: ModelServerSpec, rollout: Rollout, observed: Observed) -> Object | None:
    if observed.config.router_image is None:
        return None
    servers = [release.template for release in (rollout.target, rollout.last_good) if release]
    return router.deployment(observed.owner, spec, observed.config, servers)


def _unused(observed: Observed, routing: Routing) -> Iterator[ChangeObject]:
    owner = observed.owner
    first = [observed.child(kind, owner.router_name) for kind in ("PodDisruptionBudget", "Deployment")]
    yield from (ChangeObject(child, RouterObject.OUT_OF_PATH) for child in first if child)
    if not (any(first) or routing.routers):
        last = observed.child("Service", owner.pods_service_name), observed.child("ConfigMap", owner.router_name)
        yield from (ChangeObject(child, RouterObject.ROUTERS_GONE) for child in last if child)


def is_gone(spec: ModelServerSpec, observed: Observed, routing: Routing) -> bool:
    """Whether no router is wanted, and nothing of one is left after this plan."""
    left = (observed.child(kind, observed.owner.router_name) for kind in ("PodDisruptionBudget", "Deployment"))
    return not (spec.runs_router or observed.routers_in_path or routing.routers or any(left))


def add_routes(plan: ReconcilePlan, now: Routes, observed: Observed, routing: Routing) -> ReconcilePlan:
    """The ConfigMap is applied first, since a new router pod cannot start without it."""
    config_map = ChangeObject(router.config_map(observed.owner, now), RouterObject.ROUTES)
    interval = plan.requeue_after
    if any(routes.is_awaited(each, now) for each in routing.routers):
        interval = min(interval, _CONFIRMING_SECONDS)
    elif any(each.takes_requests and each.status is None for each in routing.routers):
        interval = min(interval, polling.WAITING_SECONDS)
    return replace(
        plan,
        send_routes=routes.to_send(now, observed, routing),
        apply=(*objects.out_of_date([config_map], observed), *plan.apply),
        requeue_after=interval,
    )


def describe(
    phase: Phase, why: Explanation, spec: ModelServerSpec, rollout: Rollout, observed: Observed, routing: Routing
) -> tuple[Phase, Explanation]:
    """Amends what is said of the server pods. Their own trouble goes first, and Ready waits for the router."""
    if phase == "Stalled":
        return phase, why
    if not spec.runs_router:
        removing = Explanation("RemovingRouter", "The Service is moving back to the server pods.")
        return ("Updating", removing) if phase == "Ready" and observed.routers_in_path else (phase, why)
    wanted = _deployment(spec, rollout, observed)
    if wanted is None:
        missing = "The spec needs a router, but the operator has no image for it. Give the operator --router-image."
        return "Stalled", Explanation("NoRouterImage", missing)
    template, pods = template_of(wanted), [each.pod for each in routing.routers if not each.pod.terminating]
    faults = (pod.fault for pod in pods if pod.template == template)
    if fault := next(filter(None, faults), None) or observed.pods_refused(template, name=observed.owner.router_name):
        return "Stalled", _of_router(fault)
    if phase != "Ready":
        return phase, why

    waiting: Phase = "Updating" if observed.routers_in_path else "Starting"
    if unschedulable := next((pod.unschedulable for pod in pods if pod.unschedulable), None):
        return waiting, _of_router(unschedulable)
    if silent := next((each.pod for each in routing.routers if each.takes_requests and each.status is None), None):
        problem = f"Pod {silent.name} does not answer the operator on port {STATUS_PORT}."
        return waiting, Explanation("RouterUnreachable", problem)
    count, ready = wanted["spec"]["replicas"], sum(pod.ready and pod.template == template for pod in pods)
    if not (observed.routers_in_path and ready == len(pods) == count):
        return waiting, Explanation("StartingRouter", f"{ready} of {count} routers are up to date and ready.")
    return phase, why


def _of_router(fault: Explanation) -> Explanation:
    message = fault.message.replace("Raise resources.", "Raise router.resources.")
    return Explanation(f"Router{fault.reason}", message)
