"""Decides what the routers are told, and which of their pods must be told now."""

from contextlib import suppress
from datetime import timedelta

from pydantic import ValidationError

from hotseat_operator.planning.actions import SendRoutes
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.planning.routers import Router, Routing
from hotseat_operator.workloads import children, names
from hotseat_operator.workloads.router import ROUTES_FILE
from hotseat_spec.routing import Endpoint, ListedModel, Routes
from hotseat_spec.settings import ModelSettings

_MAX_DELIVERY_TIME = timedelta(seconds=1.5)
_ROLLOUT_FIELDS = {"hold_timeout", "max_held_requests", "drain_timeout"}
_SERVER_FIELDS = {
    "allow_credentials",
    "allowed_headers",
    "allowed_methods",
    "allowed_origins",
    "max_connection_age",
    "otlp_traces_endpoint",
    "root_path",
    "send_timeout",
    "timeout_keep_alive",
}


class RoutesRule(Rule):
    CHANGED = "the server pods, the models or the router's settings are not those in its routes"
    OVERDUE = "it has not confirmed its routes in time"


def wanted(rollout: Rollout, observed: Observed, routing: Routing, no_pods: str | None) -> Routes:
    spec = rollout.spec
    fields = {
        "name": observed.owner.name,
        "models": _models(rollout, observed.owner.name),
        "no_pods": no_pods,
        "rollout": spec.rollout.model_dump(exclude_unset=True, include=_ROLLOUT_FIELDS),
        "server": spec.server.model_dump(exclude_unset=True, include=_SERVER_FIELDS),
    }
    return with_pods(Routes.model_validate(fields), observed, routing)


def stored(observed: Observed, routing: Routing) -> Routes | None:
    """The routes that were last written, to the ConfigMap or else to a router."""
    config_map = observed.child("ConfigMap", observed.owner.router_name) or {}
    for text in config_map.get("data", {}).get(ROUTES_FILE, ""), *(router.routes for router in routing.routers):
        with suppress(ValidationError):
            return Routes.model_validate_json(text)
    return None


def with_pods(routes: Routes, observed: Observed, routing: Routing) -> Routes:
    """The routes with today's addresses, and the id that follows from that."""
    name, service = observed.owner.pods_service_name, None
    live = observed.child("Service", name)
    if live and observed.owner.owns(live) and (address := live["spec"].get("clusterIP")):
        service = Endpoint(name=name, address=address, port=children.HTTP_SERVICE_PORT["port"])
    routes = routes.model_copy(update={"id": None, "pods": routing.endpoints, "service": service})
    return routes.model_copy(update={"id": names.digest(routes.to_json())})


def to_send(routes: Routes, observed: Observed, routing: Routing) -> dict[str, SendRoutes]:
    text, writes = routes.to_json(), {}
    for router in routing.routers:
        sent_at = router.pod.assigned_at
        if router.routes != text:
            writes[router.pod.name] = SendRoutes(routes, RoutesRule.CHANGED)
        elif is_awaited(router, routes) and sent_at and observed.now - sent_at > _MAX_DELIVERY_TIME:
            # Now and then the kubelet misses a new annotation until its next sync. Another write wakes it.
            writes[router.pod.name] = SendRoutes(routes, RoutesRule.OVERDUE)
    return writes


def is_awaited(router: Router, routes: Routes) -> bool:
    """Whether the router should soon confirm the routes. One whose kubelet is down will not, and a kubelet need not
    refresh the files of a terminating pod."""
    return router.takes_requests and router.status is not None and not router.follows(routes.id)


def _models(rollout: Rollout, name: str) -> tuple[ListedModel, ...]:
    """On the way between spec.model and a list, pods may have either. The spec's models come first."""
    entries = [entry.listing for entry in rollout.models]
    revisions = [each.revision for each in (rollout.wanted, rollout.last_good) if each and not each.is_list]
    if not revisions:
        return tuple(entries)
    models = filter(None, (*(revision.model for revision in revisions), rollout.previous))
    first, *aliases = dict.fromkeys(each for model in models for each in _names(model, name))
    adapters = dict.fromkeys(adapter.name for revision in revisions for adapter in revision.adapters)
    single = ListedModel(name=first, aliases=tuple(aliases), adapters=tuple(adapters))
    return (*entries, single) if rollout.wanted.is_list else (single, *entries)


def _names(model: ModelSettings, name: str) -> tuple[str, ...]:
    """What spec.model answers to, in a server's order. A model that is not from the hub goes by its folder's name."""
    is_folder = "://" in model.source or model.source.startswith("/")
    folder = model.source.rstrip("/").rpartition("/")[2]
    return *model.aliases, name, folder if is_folder and folder else model.source
