"""The status of a ModelServer. It is also the operator's only memory."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from hotseat_spec.assignment import Revision
from hotseat_spec.base import Record
from hotseat_spec.server_status import Failure, RevisionStatus
from hotseat_spec.settings import PodSettings

Phase = Literal["Starting", "Switching", "Updating", "Ready", "Stalled"]


class Condition(Record):
    """One fact about the ModelServer."""

    type: str
    """Ready, Reconciling, Stalled or Available."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in one CamelCase word."""
    message: str
    """Why, in a sentence."""
    observed_generation: int
    """The generation of the spec that it speaks of."""
    last_transition_time: Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]
    """When `status` last changed."""


class Template(Record):
    """What a pod template is made from: all that cannot change in a running pod."""

    id: str
    image: str
    image_from_spec: bool = False
    """False if the image is the chart's."""
    resources: dict[str, Any] = Field(default_factory=dict)
    pod: PodSettings = PodSettings()
    claims: tuple[str, ...] = ()
    """The PersistentVolumeClaims that are mounted for pvc:// sources."""
    grace_seconds: int


class Release(Record):
    """A revision, and the pods that it runs in."""

    revision: Revision
    template: Template


class ModelServerStatus(Record):
    """What the operator last saw."""

    observed_generation: int = -1
    """The generation of the spec that this status speaks of; -1 until the operator has seen it."""
    phase: Phase | None = None
    """Switching changes the model in running pods, and Updating replaces the pods."""
    conditions: tuple[Condition, ...] = Field(
        (), json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Ready: the wanted revision serves on all replicas. Reconciling: it is on its way. Stalled: it needs help.
    Available: some model answers."""
    model: str | None = None
    """The source of the model that answers, or of the wanted one while none does."""
    replicas: int = 0
    """The number of pods."""
    ready_replicas: int = 0
    """The number of pods that take requests."""
    updated_replicas: int = 0
    """The number of pods that serve the wanted revision."""
    ready: str | None = None
    """Ready and wanted replicas, as in 2/3."""
    wanted: RevisionStatus | None = None
    """The revision that the spec asks for. Responses carry its id as system_fingerprint."""
    last_good: Annotated[Release, WithJsonSchema({"type": "object", "additionalProperties": True})] | None = None
    """The revision and pod template that all running replicas last passed, and return to after a failure."""
    failure: Failure | None = None
    """Why the wanted revision was given up. Any edit of the spec but `replicas` clears it."""
    attempt: int = 0
    """Counts the edits of the spec, other than of `replicas`."""
    spec_hash: str | None = None
    """A hash of what the current attempt asks for, by which the next edit is noticed."""

    def condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def to_fields(self) -> dict[str, Any]:
        """As JSON. Settings that the user did not set stay unset."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
