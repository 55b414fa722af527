"""The sections of the spec that shape a ModelServer's pods, and not what runs in them."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from hotseat_spec.base import Bytes, Seconds, Settings


class CacheSettings(Settings):
    """Where downloaded models are kept."""

    size: Bytes | None = None
    """The most disk space for downloads, such as 200Gi. Unused models are evicted first. Unset means what
    the disk and the pod's limit on ephemeral-storage have room for."""
    claim_name: str | None = Field(None, min_length=1)
    """A PersistentVolumeClaim (PVC) for the cache, which pods may share. Unset means an emptyDir. Editing it replaces
    the pods."""


class AuthSettings(Settings):
    """Who may call the API."""

    secret_name: str | None = Field(None, min_length=1)
    """A Secret whose values are the API keys, one to a line. Changes to the Secret apply with no restart, but
    naming another replaces the pods. Unset means that no key is needed."""


class CredentialsSettings(Settings):
    """How the pods authenticate to a model's source. Editing it replaces the pods."""

    secret_name: str | None = Field(None, min_length=1)
    """A Secret whose entries become environment variables: HF_TOKEN for the hub, or AWS_ACCESS_KEY_ID and
    AWS_SECRET_ACCESS_KEY for S3."""


class PodSettings(Settings):
    """Additions to the pods, with the meaning that they have in a Pod. Editing them replaces the pods."""

    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that a node must have."""
    tolerations: tuple[dict[str, Any], ...] = ()
    """Taints that the pods tolerate."""
    affinity: dict[str, Any] = Field(default_factory=dict)
    """Scheduling constraints."""
    env: tuple[dict[str, Any], ...] = ()
    """Environment variables of the server's container."""
    volumes: tuple[dict[str, Any], ...] = ()
    """More volumes."""
    volume_mounts: tuple[dict[str, Any], ...] = ()
    """Where those volumes appear in the server's container."""
    image_pull_secrets: tuple[dict[str, Any], ...] = ()
    """Secrets for pulling the image, each as {name: NAME}."""
    runtime_class_name: str | None = Field(None, min_length=1)
    """The container runtime's class, such as nvidia."""
    priority_class_name: str | None = Field(None, min_length=1)
    """The pods' PriorityClass."""
    service_account_name: str | None = Field(None, min_length=1)
    """The pods' service account, as for a cloud's workload identity. Its API token is not mounted."""
    labels: dict[str, str] = Field(default_factory=dict)
    """More labels for the pods."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """More annotations for the pods."""
    security_context: dict[str, Any] = Field(default_factory=dict)
    """Fields of the pods' security context, such as runAsUser or fsGroup, on top of the restricted defaults."""


# The amounts are left untyped, since int-or-string would refuse `cpu: 0.5`, which a Pod accepts.
_AMOUNTS = {"type": "object", "additionalProperties": {"x-kubernetes-preserve-unknown-fields": True}}
RESOURCES_SCHEMA = {
    "type": "object",
    "properties": {
        "requests": {"description": "What the scheduler sets aside for the container.", **_AMOUNTS},
        "limits": {"description": "The most that the container may use, and its GPUs.", **_AMOUNTS},
    },
}


class RouterSettings(Settings):
    """The router sends each request to the best replica. It runs if this, models or scaleToZero is set."""

    replicas: int = Field(2, ge=1)
    """The number of router pods."""
    resources: Annotated[dict[str, Any], WithJsonSchema(RESOURCES_SCHEMA)] = Field(default_factory=dict)
    """The router container's requests and limits, in place of the defaults."""


class ScaleToZeroSettings(Settings):
    """Removes the server pods while no request comes. The router holds the next request until a pod has started."""

    after: Seconds
    """How long after the last request the pods go, such as 30m."""
