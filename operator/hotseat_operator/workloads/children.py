"""The objects that a ModelServer owns, and whether the cluster's copies match them."""

import json
from dataclasses import dataclass

from hotseat_operator.workloads import names, templates
from hotseat_operator.workloads.names import APPLIED_ANNOTATION, OWNER_LABEL, ROUTER_LABEL, SERVER_LABEL, Object, digest
from hotseat_spec import API_VERSION, KIND, quantity
from hotseat_spec.assignment import Assignment
from hotseat_spec.status import Template

HTTP_SERVICE_PORT: Object = {"name": "http", "port": 80, "targetPort": "http"}


@dataclass(frozen=True)
class Owner:
    """The identity of a ModelServer."""

    namespace: str
    name: str
    uid: str

    def owns(self, child: Object) -> bool:
        return any(reference["uid"] == self.uid for reference in child["metadata"].get("ownerReferences", ()))

    def predecessor_owns(self, child: Object) -> bool:
        """Whether a deleted ModelServer of the same name has left the object to the garbage collector."""
        return any(
            (reference["apiVersion"], reference["kind"], reference["name"]) == (API_VERSION, KIND, self.name)
            for reference in child["metadata"].get("ownerReferences", ())
        )

    @property
    def labels(self) -> dict[str, str]:
        return {SERVER_LABEL: self.name, OWNER_LABEL: self.uid}

    @property
    def selector(self) -> str:
        return _as_selector(self.labels)

    @property
    def router_labels(self) -> dict[str, str]:
        return {ROUTER_LABEL: self.name, OWNER_LABEL: self.uid}

    @property
    def router_selector(self) -> str:
        return _as_selector(self.router_labels)

    @property
    def router_name(self) -> str:
        """The name of the router's Deployment, ConfigMap and PodDisruptionBudget."""
        return names.suffixed(self.name, "router")

    @property
    def pods_service_name(self) -> str:
        return names.suffixed(self.name, "pods")


def _as_selector(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())


def config_map(owner: Owner, template: Template, assignment: Assignment) -> Object:
    """Holds the assignment that a new pod of this template starts with."""
    data = {templates.ASSIGNMENT_FILE: assignment.to_json()}
    return child(owner, "v1", "ConfigMap", templates.config_map_name(owner.name, template.id), {"data": data})


def service(owner: Owner, *, to_routers: bool = False) -> Object:
    spec = {"selector": {ROUTER_LABEL if to_routers else SERVER_LABEL: owner.name}, "ports": [HTTP_SERVICE_PORT]}
    return child(owner, "v1", "Service", owner.name, {"spec": spec})


def deployment(owner: Owner, template: Template, *, replicas: int, max_unavailable: int, paused: bool) -> Object:
    pod = json.loads(template.manifest)
    pod["metadata"]["labels"] |= owner.labels
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": owner.labels},
        # A surge pod would wait for ever for the GPU that the old pod holds.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": max_unavailable}},
        "paused": paused,
        "revisionHistoryLimit": 1,
        "template": pod,
    }
    return child(owner, "apps/v1", "Deployment", owner.name, {"spec": spec})


def disruption_budget(
    owner: Owner, max_unavailable: int, *, name: str | None = None, labels: dict[str, str] | None = None
) -> Object:
    """With no name and labels, it is that of the server pods."""
    # With minAvailable, a single replica would block the draining of its node. AlwaysAllow lets unready pods go too.
    spec = {
        "selector": {"matchLabels": labels or owner.labels},
        "maxUnavailable": max_unavailable,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return child(owner, "policy/v1", "PodDisruptionBudget", name or owner.name, {"spec": spec})


def child(owner: Owner, api_version: str, kind: str, name: str, content: Object) -> Object:
    reference = {"apiVersion": API_VERSION, "kind": KIND, "name": owner.name, "uid": owner.uid, "controller": True}
    metadata = {
        "namespace": owner.namespace,
        "name": name,
        "labels": owner.labels | {"app.kubernetes.io/managed-by": "hotseat"},
        # In the live object, a field that the operator has dropped looks like a field that another controller added.
        # This hash changes, though, and so the object is applied again.
        "annotations": {APPLIED_ANNOTATION: digest(content)},
        "ownerReferences": [reference],
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata} | content


def with_uid(wanted: Object, live: Object) -> Object:
    """The UID shows that the object is owned, and lets an apply take fields back from other managers."""
    return wanted | {"metadata": wanted["metadata"] | {"uid": live["metadata"]["uid"]}}


def covers(live: object, wanted: object) -> bool:
    """Whether `live` has all that `wanted` says, given that the API server adds, omits and respells values."""
    if live == wanted:
        return True
    if isinstance(wanted, dict):
        fields = {} if live is None else live
        return isinstance(fields, dict) and all(covers(fields.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list):
        items = live if isinstance(live, list) else []
        return all(any(covers(item, value) for item in items) for value in wanted)
    if live is None:
        return not wanted
    # The API server respells a quantity, such as 0.5 as 500m.
    amount = quantity.parse_quantity(live)
    return amount is not None and amount == quantity.parse_quantity(str(wanted).strip())
