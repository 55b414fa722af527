"""The objects that a ModelServer with a router owns in addition."""

import json
import math
from collections.abc import Sequence

from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.workloads import children, names, templates
from hotseat_operator.workloads.children import Owner
from hotseat_operator.workloads.names import Object
from hotseat_spec import admission
from hotseat_spec.routing import Routes
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import Template
from hotseat_spec.workload import RouterSettings

ROUTES_FILE = "routes.json"

_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "512Mi"}}
_MIN_GRACE_SECONDS = 300
# A router goes on accepting for some seconds after SIGTERM, and only then drains.
_GRACE_MARGIN_SECONDS = 30


def config_map(owner: Owner, routes: Routes) -> Object:
    """Holds the routes that a new router pod starts with."""
    return children.child(owner, "v1", "ConfigMap", owner.router_name, {"data": {ROUTES_FILE: routes.to_json()}})


def pods_service(owner: Owner) -> Object:
    """A router reaches the server pods through this Service when its list of them is out of date."""
    ports = [children.HTTP_SERVICE_PORT, {"name": "status", "port": names.STATUS_PORT, "targetPort": "status"}]
    spec = {"selector": {names.SERVER_LABEL: owner.name}, "ports": ports}
    return children.child(owner, "v1", "Service", owner.pods_service_name, {"spec": spec})


def disruption_budget(owner: Owner) -> Object:
    return children.disruption_budget(owner, 1, name=owner.router_name, labels=owner.router_labels)


def deployment(owner: Owner, spec: ModelServerSpec, config: OperatorConfig, servers: Sequence[Template]) -> Object:
    """`servers` has the templates of the pods that the routers may send requests to."""
    settings = spec.router or RouterSettings()
    content = {
        "replicas": settings.replicas,
        "selector": {"matchLabels": owner.router_labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "25%", "maxUnavailable": 0}},
        "revisionHistoryLimit": 1,
        "template": _template(owner, spec, config, _key_secrets(servers), settings.resources or _RESOURCES),
    }
    return children.child(owner, "apps/v1", "Deployment", owner.router_name, {"spec": content})


def _key_secrets(servers: Sequence[Template]) -> list[str]:
    """The Secrets whose keys a router accepts. It must let in whoever some server pod would, so that a rollout to
    another Secret locks nobody out. With an empty list it checks no key, and leaves that to the server pods."""
    secrets = []
    for template in servers:
        pod = json.loads(template.manifest)["spec"]
        volume: Object = next((each for each in pod["volumes"] if each.get("name") == names.KEYS_VOLUME), {})
        name = volume.get("secret", {}).get("secretName")
        if name is None or admission.key_variable(pod["containers"][0].get("env", ()), has_secret=True):
            return []
        secrets.append(name)
    return sorted(set(secrets))


def _template(
    owner: Owner, spec: ModelServerSpec, config: OperatorConfig, secrets: Sequence[str], resources: Object
) -> Object:
    # The server's node selector, tolerations, affinity and runtime class would put a router on a GPU's node.
    server, own = config.with_defaults(spec.pod), config.router_pod
    pull_secrets = {each.get("name"): each for each in (*server.image_pull_secrets, *own.image_pull_secrets)}
    placement = {
        "imagePullSecrets": list(pull_secrets.values()),
        "priorityClassName": own.priority_class_name or server.priority_class_name,
        "nodeSelector": own.node_selector,
        "tolerations": list(own.tolerations),
        "affinity": own.affinity,
    }
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    volumes = _volumes(owner, secrets)
    grace = max(_MIN_GRACE_SECONDS, math.ceil(spec.rollout.drain_timeout) + _GRACE_MARGIN_SECONDS)
    env = _tracing_env(server.env)
    pod = {name: value for name, value in placement.items() if value} | {
        "containers": [_container(config, list(volumes), resources) | ({"env": env} if env else {})],
        "volumes": [{"name": name} | source for name, source in volumes.items()],
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": owner.router_labels}}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        | server.security_context,
    }
    labels = server.labels | own.labels | owner.router_labels
    labels[names.TEMPLATE_LABEL] = names.digest([labels, own.annotations, pod])
    return {"metadata": {"labels": labels} | ({"annotations": own.annotations} if own.annotations else {}), "spec": pod}


def _tracing_env(env: Sequence[Object]) -> list[Object]:
    """A trace starts in the router, so that needs the servers' sampler and their headers for the collector."""

    def is_shared(name: str) -> bool:
        # A router has a service name of its own, and none of the servers' files.
        return name.startswith("OTEL_") and not name.endswith(("_SERVICE_NAME", "_CERTIFICATE", "_CLIENT_KEY"))

    # A value may refer to another variable, as in http://$(NODE_IP):4318.
    values = " ".join(str(each.get("value", "")) for each in env if is_shared(str(each.get("name"))))
    return [each for each in env if is_shared(str(each.get("name"))) or f"$({each.get('name')})" in values]


def _volumes(owner: Owner, secrets: Sequence[str]) -> dict[str, Object]:
    annotation = {"fieldPath": f"metadata.annotations['{names.ROUTES_ANNOTATION}']"}
    # As for the servers, a missing Secret does not keep the pod from starting.
    keys = {f"keys-{index}": {"secret": {"secretName": name, "optional": True}} for index, name in enumerate(secrets)}
    return keys | {
        "current": {"downwardAPI": {"items": [{"path": ROUTES_FILE, "fieldRef": annotation}]}},
        "initial": {"configMap": {"name": owner.router_name}},
    }


def _container(config: OperatorConfig, volumes: Sequence[str], resources: Object) -> Object:
    return templates.container_basics() | {
        "name": names.CONTAINER,
        "image": config.router_image,
        "imagePullPolicy": config.router_pull_policy,
        "command": ["hotseat-router"],
        "args": [
            f"--routes=/etc/hotseat/current/{ROUTES_FILE}",
            f"--initial-routes=/etc/hotseat/initial/{ROUTES_FILE}",
            "--host=::",
            f"--port={names.HTTP_PORT}",
            f"--status-port={names.STATUS_PORT}",
            *(f"--api-keys-dir=/etc/hotseat/{name}" for name in volumes if name.startswith("keys-")),
        ],
        "resources": resources,
        "volumeMounts": [{"name": name, "mountPath": f"/etc/hotseat/{name}", "readOnly": True} for name in volumes],
    }
