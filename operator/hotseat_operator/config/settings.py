"""How the operator is set up. The chart writes this file from its values."""

from typing import Any, Literal

from pydantic import Field, field_validator

from hotseat_operator.config.policy import Policy
from hotseat_spec.base import Settings
from hotseat_spec.workload import PodSettings

# These lists are merged entry by entry. Each maps to the field that identifies its entries.
_MERGE_KEYS = {"env": "name", "volumes": "name", "volumeMounts": "mountPath"}


class RouterPod(Settings):
    """Fields of every router's pods, with the meaning that they have in a Pod."""

    image_pull_secrets: tuple[dict[str, Any], ...] = ()
    priority_class_name: str = ""
    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: tuple[dict[str, Any], ...] = ()
    affinity: dict[str, Any] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)


class OperatorConfig(Settings):
    server_image: str = Field(min_length=1)
    """The image of a ModelServer with no spec.image."""
    roll_out_server_image: bool = False
    """Also move ModelServers that already serve to `server_image`, one at a time."""
    namespaces: tuple[str, ...] = ()
    """Where to look for ModelServers. Empty means everywhere."""
    pod_defaults: dict[str, Any] = Field(default_factory=dict)
    """Fields of spec.pod, as a manifest spells them. The policy does not apply to them."""
    policy: Policy = Policy()
    router_image: str | None = Field(None, min_length=1)
    """The image that has `hotseat-router`, which is the operator's own."""
    router_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    router_pod: RouterPod = RouterPod()

    @field_validator("pod_defaults")
    @classmethod
    def _are_pod_settings(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return PodSettings.model_validate(fields).as_set()

    def with_defaults(self, pod: PodSettings) -> PodSettings:
        """The pod's own values win. Maps merge by key; variables, volumes and mounts by name or path."""
        fields = self.pod_defaults | pod.as_set()
        for name, default in self.pod_defaults.items():
            if key := _MERGE_KEYS.get(name):
                taken = [entry.get(key) for entry in fields[name]]
                # Defaults go first, so that a variable of the pod's own can refer to them.
                fields[name] = [entry for entry in default if entry.get(key) not in taken] + fields[name]
            elif isinstance(default, dict):
                fields[name] = default | fields[name]
        return PodSettings.model_validate(fields)
