"""What a ModelServer may ask of its pods.

The operator makes pods on behalf of people who may not be allowed to, so it must not lend them its rights.
Where a field can name anything, the policy is an allowlist, so that an unknown type or key is refused.
"""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from hotseat_spec import GROUP
from hotseat_spec.base import Settings
from hotseat_spec.settings import ModelServerSpec

_PLAIN_PROJECTIONS = ("configMap", "secret", "downwardAPI", "clusterTrustBundle")


class Policy(Settings):
    """The chart's `policy` values. An entry of any list may hold the wildcard *."""

    volume_types: tuple[str, ...] = (
        "configMap",
        "downwardAPI",
        "emptyDir",
        "image",
        "persistentVolumeClaim",
        "projected",
        "secret",
    )
    mount_propagation: bool = False
    service_accounts: tuple[str, ...] = ()
    runtime_classes: tuple[str, ...] = ()
    priority_classes: tuple[str, ...] = ()
    security_context_fields: tuple[str, ...] = (
        "fsGroup",
        "fsGroupChangePolicy",
        "runAsGroup",
        "runAsNonRoot",
        "runAsUser",
        "supplementalGroups",
    )
    run_as_root: bool = False
    labels: tuple[str, ...] = ("app.kubernetes.io/*",)
    annotations: tuple[str, ...] = ("prometheus.io/*",)
    images: tuple[str, ...] = ("*",)
    denied_env: tuple[str, ...] = ("NVIDIA_*",)
    """Variables that pod.env may not set. With NVIDIA_*, the container runtime would expose unallocated GPUs."""


def violation(spec: ModelServerSpec, policy: Policy) -> str | None:
    """The first thing in the spec that the policy forbids, in a sentence that says how to allow it."""
    pod = spec.pod.as_set()
    for check in _volumes, _mounts, _security_context, _metadata, _env:
        if sentence := next(check(pod, policy), None):
            return sentence
    for field, name, allowed, value in (
        ("pod.serviceAccountName", pod.get("serviceAccountName"), policy.service_accounts, "serviceAccounts"),
        ("pod.runtimeClassName", pod.get("runtimeClassName"), policy.runtime_classes, "runtimeClasses"),
        ("pod.priorityClassName", pod.get("priorityClassName"), policy.priority_classes, "priorityClasses"),
        ("image", spec.image, policy.images, "images"),
    ):
        if name and not _matches(name, allowed):
            return _unlisted(f"spec.{field} is {name}", value)
    return None


def _volumes(pod: dict[str, Any], policy: Policy) -> Iterator[str]:
    for index, volume in enumerate(pod.get("volumes", ())):
        field = f"spec.pod.volumes[{index}]"
        for kind in volume:
            if kind != "name" and not _matches(kind, policy.volume_types):
                yield _unlisted(f"{field} is of the type {kind}", "volumeTypes")
        # With no account named, a projected credential would be the default account's, which the policy never saw.
        if not pod.get("serviceAccountName"):
            for kind in _projections(volume):
                if kind not in _PLAIN_PROJECTIONS:
                    yield (
                        f"{field} projects a {kind}, which needs a spec.pod.serviceAccountName "
                        "that the chart value policy.serviceAccounts lists."
                    )


def _projections(volume: dict[str, Any]) -> list[str]:
    """The kinds of a projected volume's sources. Any other shape is for the API server to refuse."""
    match volume:
        case {"projected": {"sources": list(sources)}}:
            return [kind for source in sources if isinstance(source, dict) for kind in source]
    return []


def _mounts(pod: dict[str, Any], policy: Policy) -> Iterator[str]:
    own = [volume.get("name") for volume in pod.get("volumes", ())]
    for index, mount in enumerate(pod.get("volumeMounts", ())):
        field = f"spec.pod.volumeMounts[{index}]"
        # The chart may mount a host folder read-only or in part. A second mount of its volume could lift that limit.
        if mount.get("name") not in own:
            yield f"{field} names the volume {mount.get('name')}, which is not in spec.pod.volumes."
        if mount.get("mountPropagation") not in (None, "None") and not policy.mount_propagation:
            yield f"{field} sets mountPropagation, which needs the chart value policy.mountPropagation."


def _security_context(pod: dict[str, Any], policy: Policy) -> Iterator[str]:
    context = pod.get("securityContext", {})
    for name in context:
        if not _matches(name, policy.security_context_fields):
            yield _unlisted(f"spec.pod.securityContext sets {name}", "securityContextFields")
    # A null runAsNonRoot counts too, since it would replace the operator's own `true`.
    may_be_root = context.get("runAsUser") == 0 or context.get("runAsNonRoot", True) is not True
    if may_be_root and not policy.run_as_root:
        yield "spec.pod.securityContext lets the server run as root, which needs the chart value policy.runAsRoot."


def _metadata(pod: dict[str, Any], policy: Policy) -> Iterator[str]:
    for field, allowed in ("labels", policy.labels), ("annotations", policy.annotations):
        for key in pod.get(field, ()):
            if key.startswith(f"{GROUP}/"):
                yield f"spec.pod.{field} has the key {key}, but those under {GROUP}/ are the operator's own."
            # Runtimes, network plugins and webhooks act on keys that have a domain, such as AppArmor's.
            elif ("." in key or "/" in key) and not _matches(key, allowed):
                yield _unlisted(f"spec.pod.{field} has the key {key}", field)


def _env(pod: dict[str, Any], policy: Policy) -> Iterator[str]:
    for index, variable in enumerate(pod.get("env", ())):
        if _matches(name := str(variable.get("name")), policy.denied_env):
            yield f"spec.pod.env[{index}] sets {name}, which the chart value policy.deniedEnv forbids."


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _unlisted(what: str, value: str) -> str:
    return f"{what}, which the chart value policy.{value} does not list."
