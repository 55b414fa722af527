"""The pod template. The model is never in it, so that a change of model replaces no pod."""

import json
import math

from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.workloads import names
from hotseat_operator.workloads.names import Object, digest
from hotseat_spec import admission, assignment, resources
from hotseat_spec.quantity import parse_quantity
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import Template
from hotseat_spec.workload import PodSettings

ASSIGNMENT_FILE = "assignment.json"

_GROUP_ID = 65532
_CACHE_FOLDER = "/var/cache/hotseat"
_PRE_STOP_SECONDS = 5
_MIN_GRACE_SECONDS = 300
# The rest of a pod's ephemeral storage is for its logs and compiled kernels.
_CACHE_PERCENT = 95


def config_map_name(name: str, template_id: str) -> str:
    return f"{name}-{template_id}"


def source_pvcs(spec: ModelServerSpec) -> tuple[str, ...]:
    return tuple(sorted(set(admission.pvcs_by_field(spec).values())))


def revision_pvcs(revision: assignment.Revision) -> set[str]:
    sources = (revision.model.source, revision.model.tokenizer or "", *(each.source for each in revision.adapters))
    return {found[0] for found in map(assignment.split_pvc_source, sources) if found}


def needed_pvcs(spec: ModelServerSpec, config: OperatorConfig) -> list[str]:
    """Every PersistentVolumeClaim without which a pod of this spec could not start."""
    return list(dict.fromkeys([*source_pvcs(spec), *volume_pvcs(spec, config)]))


def volume_pvcs(spec: ModelServerSpec, config: OperatorConfig) -> list[str]:
    """The PersistentVolumeClaims that the pods need whatever their models are."""
    pvcs = list(filter(None, [spec.cache.claim_name]))
    for volume in config.with_defaults(spec.pod).volumes:
        match volume:
            case {"persistentVolumeClaim": {"claimName": str(name)}}:
                pvcs.append(name)
    return pvcs


def fits(template: Template, spec: ModelServerSpec, pvcs: tuple[str, ...]) -> bool:
    """Whether the template's pods can run the spec, even if they have older chart defaults or a PVC to spare."""
    return template.spec_hash == _spec_hash(spec) and set(pvcs) <= set(template.claims)


def is_current(template: Template, spec: ModelServerSpec, config: OperatorConfig) -> bool:
    """Whether the chart would give this spec the image and defaults that the template has."""
    return template.chart_hash == _chart_hash(spec, config)


def make(name: str, spec: ModelServerSpec, config: OperatorConfig, pvcs: tuple[str, ...] | None = None) -> Template:
    """`pvcs` are mounted for pvc:// sources. By default they are all that the spec names."""
    pod, pvcs = config.with_defaults(spec.pod), source_pvcs(spec) if pvcs is None else pvcs
    spec_hash, chart_hash = _spec_hash(spec), _chart_hash(spec, config)
    id = digest([spec_hash, chart_hash, pvcs])
    manifest = {
        "metadata": _without_empty({"labels": pod.labels | {names.TEMPLATE_LABEL: id}, "annotations": pod.annotations}),
        "spec": _pod_spec(spec, pod, spec.image or config.server_image, config_map_name(name, id), pvcs),
    }
    text = json.dumps(manifest, separators=(",", ":"), sort_keys=True)
    return Template(id=id, spec_hash=spec_hash, chart_hash=chart_hash, claims=pvcs, manifest=text)


def room_for_cache(template: Template) -> int | None:
    """The bytes that the limit on ephemeral storage leaves for the cache, if the cache counts against such a limit.

    A server cannot find this out, since it sees the whole disk of its node.
    """
    pod = json.loads(template.manifest)["spec"]
    container = pod["containers"][0]
    limit = parse_quantity((container.get("resources", {}).get("limits") or {}).get("ephemeral-storage"))
    is_own = {"name": "hotseat-cache", "emptyDir": {}} in pod["volumes"]
    return int(limit * _CACHE_PERCENT // 100) if limit and is_own else None


def _spec_hash(spec: ModelServerSpec) -> str:
    references = [spec.cache.claim_name, spec.auth.secret_name, spec.credentials.secret_name]
    # The pods of a single model may have an image that is too old for a list.
    kind = ["models"] if spec.models else []
    return digest([spec.image, spec.resources, _without_empty(spec.pod.as_set()), *references, *kind])


def _chart_hash(spec: ModelServerSpec, config: OperatorConfig) -> str:
    return digest([spec.image or config.server_image, _without_empty(config.with_defaults(spec.pod).as_set())])


def _without_empty(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value}


def _pod_spec(spec: ModelServerSpec, pod: PodSettings, image: str, config_map: str, pvcs: tuple[str, ...]) -> Object:
    volumes, mounts = _storage(spec, pod, config_map, pvcs)
    security: Object = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if spec.cache.claim_name:
        # A new volume belongs to root. OnRootMismatch saves the kubelet from walking a full cache at each start.
        security |= {"fsGroup": _GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    merged_elsewhere = {"env", "volumes", "volume_mounts", "labels", "annotations", "security_context"}
    passed_on = pod.model_dump(mode="json", exclude=merged_elsewhere)
    # A long grace period costs nothing, since the server exits once it has drained. The minimum leaves room to raise
    # drainTimeout without replacing the pods.
    grace = max(_MIN_GRACE_SECONDS, math.ceil(spec.rollout.drain_timeout) + _PRE_STOP_SECONDS + 25)
    return _without_empty(passed_on) | {
        "containers": [_container(spec, pod) | {"image": image, "volumeMounts": mounts}],
        "volumes": volumes,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace,
        "securityContext": security | pod.security_context,
    }


def _container(spec: ModelServerSpec, pod: PodSettings) -> Object:
    args = [
        "serve",
        f"--assignment=/etc/hotseat/current/{ASSIGNMENT_FILE}",
        f"--initial-assignment=/etc/hotseat/initial/{ASSIGNMENT_FILE}",
        "--host=::",
        f"--port={names.HTTP_PORT}",
        f"--status-port={names.STATUS_PORT}",
        "--state-dir=/var/lib/hotseat",
        f"--cache-dir={_CACHE_FOLDER}",
    ]
    if spec.auth.secret_name:
        args.append(f"--api-keys-dir={admission.KEYS_FOLDER}")
    env: list[Object] = [{"name": "HOME", "value": "/tmp"}]
    if resources.count_gpus(spec) != 0:
        args.append("--require-gpu")
    else:
        # Some container runtimes show every GPU of the node to a pod that asked for none.
        env.append({"name": "CUDA_VISIBLE_DEVICES", "value": ""})
    if "memory" in (spec.resources.get("limits") or {}):
        # The kubelet turns any spelling of the quantity into bytes.
        env.append({"name": "MEMORY_LIMIT", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}})
        args.append("--memory-limit=$(MEMORY_LIMIT)")
    overridden = [variable.get("name") for variable in pod.env]
    credentials = spec.credentials.secret_name
    return ({"envFrom": [{"secretRef": {"name": credentials}}]} if credentials else {}) | {
        **container_basics(),
        "name": names.CONTAINER,
        "args": args,
        "env": [variable for variable in env if variable["name"] not in overridden] + list(pod.env),
        "resources": spec.resources,
        # The server stops accepting at SIGTERM, so the Service must have dropped the pod by then.
        "lifecycle": {"preStop": {"sleep": {"seconds": _PRE_STOP_SECONDS}}},
    }


def container_basics() -> Object:
    """What a server's container and a router's have in common."""
    return {
        "ports": [
            {"name": "http", "containerPort": names.HTTP_PORT},
            {"name": "status", "containerPort": names.STATUS_PORT},
        ],
        # /health answers while a model loads, so no probe has to guess how long that takes.
        "startupProbe": _probe("/health", period=1, failures=120),
        "livenessProbe": _probe("/health", period=10, failures=6),
        "readinessProbe": _probe("/ready", period=1, failures=2),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def _probe(path: str, period: int, failures: int) -> Object:
    request = {"path": path, "port": "status"}
    return {"httpGet": request, "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures}


def _storage(
    spec: ModelServerSpec, pod: PodSettings, config_map: str, pvcs: tuple[str, ...]
) -> tuple[list[Object], list[Object]]:
    """The pod's volumes and the container's mounts. A user's mount replaces the operator's at the same path."""
    annotation = {"fieldPath": f"metadata.annotations['{names.ASSIGNMENT_ANNOTATION}']"}
    downward = {"items": [{"path": ASSIGNMENT_FILE, "fieldRef": annotation}]}
    cache_pvc = spec.cache.claim_name
    cache: Object = {"persistentVolumeClaim": {"claimName": cache_pvc}} if cache_pvc else {"emptyDir": {}}
    # NCCL needs some hundred megabytes for each rank. A size limit reserves no memory.
    shm_limit = {"sizeLimit": f"{gpus}Gi"} if (gpus := resources.count_gpus(spec) or 0) > 1 else {}
    # Each row has a volume's name, its mount path, whether the mount is read-only, and the volume's source.
    managed: list[tuple[str, str, bool, Object | None]] = [
        ("current", "/etc/hotseat/current", True, {"downwardAPI": downward}),
        ("initial", "/etc/hotseat/initial", True, {"configMap": {"name": config_map}}),
        ("state", "/var/lib/hotseat", False, {"emptyDir": {}}),
        ("cache", _CACHE_FOLDER, False, cache),
        ("tmp", "/tmp", False, {"emptyDir": {}}),
        # A container's default /dev/shm is 64 MB, too small for CUDA's libraries to share buffers in.
        ("shm", "/dev/shm", False, {"emptyDir": {"medium": "Memory"} | shm_limit}),
    ]
    if spec.auth.secret_name:
        # The volume is optional. Until the Secret exists, the server starts, refuses all requests and says why.
        secret = {"secretName": spec.auth.secret_name, "optional": True}
        managed.append(("keys", admission.KEYS_FOLDER, True, {"secret": secret}))
    for index, pvc in enumerate(pvcs):
        path = str(assignment.PVC_MOUNT_FOLDER / pvc)
        if pvc == cache_pvc:
            # A pod that names one PVC in two volumes never starts, so the cache's volume is mounted a second time.
            managed.append(("cache", path, True, None))
        else:
            source = {"persistentVolumeClaim": {"claimName": pvc, "readOnly": True}}
            managed.append((f"claim-{index}", path, True, source))

    volumes, mounts = list(pod.volumes), list(pod.volume_mounts)
    taken = [mount.get("mountPath") for mount in mounts]
    mounts += [
        {"name": f"hotseat-{name}", "mountPath": path, "readOnly": read_only}
        for name, path, read_only, _ in managed
        if path not in taken
    ]
    used = [mount.get("name") for mount in mounts]
    volumes += [
        {"name": f"hotseat-{name}"} | each for name, _, _, each in managed if each and f"hotseat-{name}" in used
    ]
    return volumes, mounts
