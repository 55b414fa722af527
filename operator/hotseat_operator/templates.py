"""The pod template. The model is never in it, so that a change of model replaces no pod."""

import math

from hotseat_operator.names import ASSIGNMENT_ANNOTATION, CONTAINER, HTTP_PORT, STATUS_PORT, Object, digest
from hotseat_spec.assignment import CLAIMS_FOLDER, split_claim
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import Template

ASSIGNMENT_FILE = "assignment.json"

_GPU = "nvidia.com/gpu"
_PRE_STOP_SECONDS = 5
_MIN_GRACE_SECONDS = 300


def claim_of(spec: ModelServerSpec) -> str | None:
    claim_and_folder = split_claim(spec.model.source)
    return claim_and_folder[0] if claim_and_folder else None


def choose(spec: ModelServerSpec, good: Template | None, default_image: str) -> Template:
    """The last good template if it can run this spec, or else a new one.

    So neither a new default image nor a claim that is no longer needed costs a restart.
    """
    claim = claim_of(spec)
    if (
        good
        and spec.image == (good.image if good.image_from_spec else None)
        and spec.resources == good.resources
        and spec.pod == good.pod
        and (claim is None or claim in good.claims)
    ):
        return good
    template = Template(
        id="",
        image=spec.image or default_image,
        image_from_spec=spec.image is not None,
        resources=spec.resources,
        pod=spec.pod,
        claims=(claim,) if claim else (),
        # The server exits as soon as it has drained. The slack lets drainTimeout grow without new pods.
        grace_seconds=max(_MIN_GRACE_SECONDS, math.ceil(spec.rollout.drain_timeout) + _PRE_STOP_SECONDS + 25),
    )
    return template.model_copy(update={"id": digest(template.model_dump(mode="json", exclude_defaults=True))})


def pod_spec(template: Template, config_map: str) -> Object:
    volumes, mounts = _storage(template, config_map)
    spec = {
        "containers": [_container(template) | {"volumeMounts": mounts}],
        "volumes": volumes,
        "nodeSelector": template.pod.node_selector,
        "tolerations": list(template.pod.tolerations),
        "affinity": template.pod.affinity,
    }
    return {field: value for field, value in spec.items() if value} | {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": template.grace_seconds,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }


def _container(template: Template) -> Object:
    args = [
        "serve",
        f"--assignment=/etc/hotseat/current/{ASSIGNMENT_FILE}",
        f"--initial-assignment=/etc/hotseat/initial/{ASSIGNMENT_FILE}",
        "--host=0.0.0.0",
        f"--port={HTTP_PORT}",
        f"--status-port={STATUS_PORT}",
        "--state-dir=/var/lib/hotseat",
    ]
    env: list[Object] = [{"name": "HOME", "value": "/tmp"}, {"name": "HF_HOME", "value": "/var/cache/hotseat"}]
    limits, requests = template.resources.get("limits") or {}, template.resources.get("requests") or {}
    if str((requests | limits).get(_GPU, 0)) != "0":
        args.append("--require-gpu")
    else:
        # Some container runtimes show every GPU of the node to a pod that asked for none.
        env.append({"name": "CUDA_VISIBLE_DEVICES", "value": ""})
    if "memory" in limits:
        # The kubelet turns any spelling of the quantity into bytes.
        env.append({"name": "MEMORY_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}})
        args.append("--memory-limit=$(MEMORY_LIMIT)")
    overridden = [variable.get("name") for variable in template.pod.env]
    return {
        "name": CONTAINER,
        "image": template.image,
        "args": args,
        "env": [variable for variable in env if variable["name"] not in overridden] + list(template.pod.env),
        "ports": [{"name": "http", "containerPort": HTTP_PORT}, {"name": "status", "containerPort": STATUS_PORT}],
        "resources": template.resources,
        # /health answers while a model loads, so no probe has to guess how long that takes.
        "startupProbe": _probe("/health", period=1, failures=120),
        "livenessProbe": _probe("/health", period=10, failures=6),
        "readinessProbe": _probe("/ready", period=1, failures=2),
        # The server stops accepting at SIGTERM, so the Service must have dropped the pod by then.
        "lifecycle": {"preStop": {"sleep": {"seconds": _PRE_STOP_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _probe(path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "status"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _storage(template: Template, config_map: str) -> tuple[list[Object], list[Object]]:
    """The pod's volumes and the container's mounts. A mount of the user's replaces ours at the same path."""
    annotation = {"fieldPath": f"metadata.annotations['{ASSIGNMENT_ANNOTATION}']"}
    downward = {"items": [{"path": ASSIGNMENT_FILE, "fieldRef": annotation}]}
    ours: list[tuple[str, str, Object]] = [
        ("current", "/etc/hotseat/current", {"downwardAPI": downward}),
        ("initial", "/etc/hotseat/initial", {"configMap": {"name": config_map}}),
        ("state", "/var/lib/hotseat", {"emptyDir": {}}),
        ("cache", "/var/cache/hotseat", {"emptyDir": {}}),
        ("tmp", "/tmp", {"emptyDir": {}}),
    ]
    for index, claim in enumerate(template.claims):
        source = {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
        ours.append((f"claim-{index}", str(CLAIMS_FOLDER / claim), source))

    volumes, mounts = list(template.pod.volumes), list(template.pod.volume_mounts)
    taken = [mount.get("mountPath") for mount in mounts]
    for name, path, volume in ours:
        if path not in taken:
            volumes.append({"name": f"hotseat-{name}"} | volume)
            mounts.append({"name": f"hotseat-{name}", "mountPath": path, "readOnly": "emptyDir" not in volume})
    return volumes, mounts
