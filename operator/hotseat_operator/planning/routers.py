"""What planning needs to know about a ModelServer's router pods, as plain data."""

from dataclasses import dataclass, replace
from typing import Self

from hotseat_operator.planning import pods
from hotseat_operator.planning.pods import Pod
from hotseat_operator.workloads.names import ROUTES_ANNOTATION, Object
from hotseat_spec.routing import Endpoint, RouterStatus


@dataclass(frozen=True)
class Router:
    pod: Pod
    address: str | None = None
    """Set while its container runs, even in a terminating pod, which may still hold requests."""
    routes: str = ""
    """The pod's annotation. While that is empty, the router follows the ConfigMap."""
    status: RouterStatus | None = None
    """None if /status did not answer."""

    @classmethod
    def of(cls, pod: Object, status: RouterStatus | None) -> Self:
        seen, routes = Pod.of(pod, server=None), pod["metadata"].get("annotations", {}).get(ROUTES_ANNOTATION, "")
        return cls(replace(seen, fault=None) if status else seen, address(pod), routes, status)

    @property
    def takes_requests(self) -> bool:
        return self.pod.ready and not self.pod.terminating

    @property
    def is_lost(self) -> bool:
        """A pod on a node that has died stays terminating for as long as that node exists."""
        return self.pod.terminating and not self.pod.ready and self.status is None

    def follows(self, routes_id: str | None) -> bool:
        return self.status is not None and self.status.routes_id == routes_id


@dataclass(frozen=True)
class Routing:
    """What is read only for a ModelServer that has a router, or is to get one."""

    routers: tuple[Router, ...] = ()
    endpoints: tuple[Endpoint, ...] = ()
    """The server pods that have an address and are not terminating."""
    spec_replicas: int = 1
    """spec.replicas, which is known even if the rest of the spec is invalid."""

    @property
    def ready_routers(self) -> int:
        return sum(router.takes_requests for router in self.routers)


def address(pod: Object) -> str | None:
    return pods.address(pod | {"metadata": {}})


def endpoints(server_pods: list[Object]) -> tuple[Endpoint, ...]:
    live = (pod for pod in server_pods if "deletionTimestamp" not in pod["metadata"] and not pods.has_ended(pod))
    addresses = {pod["metadata"]["name"]: pod.get("status", {}).get("podIP") for pod in live}
    return tuple(Endpoint(name=name, address=ip) for name, ip in sorted(addresses.items()) if ip)
