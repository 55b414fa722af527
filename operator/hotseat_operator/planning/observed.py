"""All that planning may know of one ModelServer, as plain data."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.planning.routers import Routing
from hotseat_operator.workloads.children import Owner
from hotseat_operator.workloads.names import ROUTER_LABEL, TEMPLATE_LABEL, Object


@dataclass(frozen=True)
class Observed:
    owner: Owner
    generation: int
    now: datetime
    config: OperatorConfig
    children: tuple[Object, ...] = ()
    """The owned ConfigMaps, and any Deployment, Service or PodDisruptionBudget with a name that the plan needs."""
    pods: tuple[Pod, ...] = ()
    evicted: tuple[tuple[str, str], ...] = ()
    """The name of each pod that a kubelet has evicted, and the kubelet's message."""
    missing_pvcs: tuple[str, ...] = ()
    """The PersistentVolumeClaims that the spec names, but that do not exist."""
    refusal: str | None = None
    """What the API server said against an object that the plan wants to apply."""
    may_upgrade: bool = False
    """No other ModelServer is moving to the chart's new server image."""
    routing: Routing | None = None
    """None if the ModelServer neither has a router nor is to get one."""

    @property
    def missing_pvc(self) -> str | None:
        return next(iter(self.missing_pvcs), None)

    @property
    def routers_in_path(self) -> bool:
        """Whether the ModelServer's Service selects the routers."""
        service = self.child("Service", self.owner.name) or {}
        return ROUTER_LABEL in service.get("spec", {}).get("selector", {})

    @cached_property
    def replicas(self) -> list[Pod]:
        """The pods that are not terminating, in a fixed order."""
        return sorted((pod for pod in self.pods if not pod.terminating), key=lambda pod: pod.name)

    @property
    def pods_without_room(self) -> int:
        """How many pods cannot be scheduled, leaving out those that only wait for a terminating pod's place."""
        waiting = sum(pod.unschedulable is not None for pod in self.replicas)
        return max(0, waiting - sum(pod.terminating and pod.started for pod in self.pods))

    @property
    def deployment(self) -> Object | None:
        return self.child("Deployment", self.owner.name)

    def seconds_since(self, time: datetime) -> float:
        return (self.now - time).total_seconds()

    def child(self, kind: str, name: str) -> Object | None:
        return next((c for c in self.children if (c["kind"], c["metadata"]["name"]) == (kind, name)), None)

    def pods_refused(self, template_id: str, quota_grace: float = 0, name: str | None = None) -> Explanation | None:
        """Why pods of this template cannot even be created. An exceeded quota counts after `quota_grace` seconds.

        `name` is the Deployment's, if that is not the one of the server pods.
        """
        deployment = self.child("Deployment", name or self.owner.name)
        if not deployment or template_of(deployment) != template_id:
            return None
        status = deployment.get("status", {})
        if status.get("observedGeneration") != deployment["metadata"].get("generation"):
            return None
        for condition in status.get("conditions", ()):
            if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
                # Every refusal has the reason FailedCreate, so only the message tells a quota from the rest.
                if quota_grace and "exceeded quota" in condition.get("message", ""):
                    lasted = self.seconds_since(datetime.fromisoformat(condition["lastTransitionTime"]))
                    if lasted < quota_grace or any(pod.terminating for pod in self.pods):
                        return None
                return Explanation("PodsRefused", f"Pods cannot be created: {condition.get('message')}")
        return None


def template_of(deployment: Object) -> str:
    return str(deployment["spec"]["template"]["metadata"]["labels"].get(TEMPLATE_LABEL, ""))
