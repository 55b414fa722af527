"""The status of a ModelServer. It is also the operator's only memory."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from hotseat_spec.assignment import MODEL_LIST, Revision
from hotseat_spec.base import KEYED_BY_NAME, Record
from hotseat_spec.routing import RoutingStatus
from hotseat_spec.server_status import Failure, RevisionStatus
from hotseat_spec.settings import ModelSettings

Phase = Literal["Starting", "Switching", "Updating", "Paused", "Ready", "Stalled"]
MAX_LISTED_PODS = 8
"""This keeps the status of 256 models on any number of pods well within what the API server stores."""

_Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]
_OPAQUE = WithJsonSchema({"type": "object", "additionalProperties": True})


class Condition(Record):
    """One fact about the ModelServer."""

    type: str
    """Ready, Reconciling, Stalled or Available."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Why, in one CamelCase word."""
    message: str
    """Why, in a sentence."""
    observed_generation: int
    """The generation of the spec that the condition describes."""
    last_transition_time: _Time
    """When `status` last changed."""


class Template(Record):
    """A pod template: everything that cannot change in a running pod."""

    id: str
    spec_hash: str
    """A hash of what the spec contributed."""
    chart_hash: str
    """A hash of the image and the pod settings, with the chart's defaults filled in."""
    claims: tuple[str, ...] = ()
    """The PersistentVolumeClaims that are mounted for pvc:// sources."""
    manifest: str
    """The template as JSON. It is stored, since a later operator might render it differently and replace the pods."""


class Release(Record):
    """A revision, and the template of the pods that run it."""

    revision: Revision
    template: Template

    @property
    def is_list(self) -> bool:
        return self.revision.id == MODEL_LIST.id

    @property
    def title(self) -> str:
        """What messages call the revision."""
        return "the list of models" if self.is_list else self.revision.model.source


class SwitchStatus(Record):
    """A pod's move to the wanted revision, while it lasts."""

    attempt: int
    """The attempt that the switch belongs to."""
    since: _Time
    """When the switch began. rollout.switchTimeout counts from here."""
    deaths: int | None = None
    """How often the container had exited by then. Unset if the pod served no model when the switch began."""


class PodStatus(Record):
    """What one pod is doing."""

    name: str
    """The pod's name."""
    phase: str
    """The server's phase, or else Pending, Unschedulable, Starting, Failing or Unreachable. Others may be added."""
    ready: bool
    """Whether the Service sends requests to the pod."""
    revision: str | None = None
    """The revision that the pod serves."""
    model: str | None = None
    """That revision's source."""
    progress: str | None = None
    """The progress of the pod's download, in steps of 10%."""
    switch: SwitchStatus | None = None


class EntrySwitch(Record):
    """A pod's move to a revision of one model, while it lasts."""

    pod: str
    """The pod's name."""
    since: _Time
    """When the switch was assigned or began, or the pod last ended another. rollout.switchTimeout counts from here."""
    deaths: int
    """How often the container had exited by then."""
    has_begun: bool = False
    """The pod has been seen to fetch or load the model, which no longer just waits for its turn."""


class EntryStatus(Record):
    """One entry of spec.models."""

    name: str
    """The entry's name."""
    phase: Phase | None = None
    """How far the entry's own rollout is. Ready means that the wanted revision has passed, even if it is parked."""
    reason: str | None = None
    """Why the entry is Stalled, in one CamelCase word."""
    message: str | None = None
    """Why the entry is Stalled, in a sentence."""
    state: str | None = None
    """The first of Loaded, Parked, Loading, Failed and Unloaded that holds in some pod. Others may be added."""
    revision: str | None = None
    """The id of the last good revision."""
    source: str | None = None
    """The source of the last good revision, or of the wanted one while there is none."""
    loaded: tuple[str, ...] = ()
    """The first eight pods where the model is loaded."""
    parked: tuple[str, ...] = ()
    """The first eight pods where the model is parked."""
    loaded_replicas: int = 0
    """The number of pods where the model is loaded."""
    parked_replicas: int = 0
    """The number of pods where the model is parked."""
    home: str | None = None
    """The pod that loads the model with no request, and that tries a new revision first."""
    progress: str | None = None
    """The progress of that pod's download, in steps of 10%."""
    pinned: bool = False
    """The entry's `pinned`, for a return to the list after a change to spec.model has failed."""
    wanted: RevisionStatus | None = None
    """The revision that the entry asks for."""
    last_good: Annotated[Revision, _OPAQUE] | None = None
    """The revision that last passed, and that the pods return to after a failure."""
    previous: Annotated[ModelSettings, _OPAQUE] | None = None
    """The source and aliases of the revision that was good before lastGood. The aliases still answer."""
    vector_space: str | None = None
    """A fingerprint of the last good embedding model. A switch to another needs allowEmbeddingChange."""
    capabilities: tuple[str, ...] | None = None
    """What the last good revision offers, such as chat."""
    is_broken: bool = False
    """The last good revision no longer loads on the last good pod template, so no new template is blamed for that."""
    failure: Failure | None = None
    """Why the wanted revision was given up. An edit of the entry, or of a setting that it inherits, clears it."""
    attempt: int = 0
    """Goes up with each such edit and each failure."""
    spec_hash: str | None = None
    """A hash of what the current attempt asks for, by which the next edit is noticed."""
    switches: tuple[EntrySwitch, ...] = ()
    """The first few pods that are switching to the revision."""


class ModelServerStatus(Record):
    """What the operator last saw."""

    observed_generation: int = -1
    """The generation of the spec that this status describes; -1 until the operator has seen the spec."""
    phase: Phase | None = None
    """Switching changes the model in running pods, and Updating replaces the pods. Paused means that rollout.paused
    or rollout.partition holds the rest back."""
    conditions: tuple[Condition, ...] = Field(
        (), json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    )
    """Ready: the wanted revision serves on all replicas. Reconciling: it is on its way. Stalled: it needs help.
    Available: some model answers, or would be started by a request."""
    model: str | None = None
    """The source of the model that answers, or of the wanted one while none does. With a list, the first names and
    the number of models in each state."""
    models: tuple[EntryStatus, ...] = Field((), json_schema_extra=KEYED_BY_NAME)
    """The entries of spec.models."""
    placement: str | None = None
    """The state of the first twelve models, each with the ends of the names of the pods where it is in that state."""
    placed_at: _Time | None = None
    """When `models` last changed. Parking and waking alone change it at most once in five seconds."""
    replicas: int = 0
    """The number of pods."""
    ready_replicas: int = 0
    """The number of pods that take requests."""
    updated_replicas: int = 0
    """The number of pods that serve the wanted revision."""
    ready: str | None = None
    """Ready and wanted replicas, as in 2/3."""
    selector: str | None = None
    """The label selector of the pods, for autoscalers."""
    pods: tuple[PodStatus, ...] = ()
    """The pods that are not terminating."""
    routing: RoutingStatus | None = None
    wanted: RevisionStatus | None = None
    """The revision that the spec asks for. Responses carry its id as system_fingerprint. Unset with a list."""
    last_good: Annotated[Release, _OPAQUE] | None = None
    """The revision and pod template that all running replicas last passed, and return to after a failure."""
    previous: Annotated[ModelSettings, _OPAQUE] | None = None
    """The source and aliases of the revision that was good before lastGood. These names still answer."""
    vector_space: str | None = None
    """A fingerprint of the last good embedding model. A switch to another needs rollout.allowEmbeddingChange."""
    capabilities: tuple[str, ...] | None = None
    """What the last good revision offers, such as chat. A switch that loses some of it gets a Warning Event."""
    next_template: Annotated[Template, _OPAQUE] | None = None
    """The wanted pod template, while it is not the last good one."""
    upgrading: bool = False
    """The pods are moving to the chart's new server image or defaults, and other ModelServers wait their turn."""
    room: int | None = None
    """How many pods the cluster had room for, if that was fewer than wanted."""
    failure: Failure | None = None
    """Why the wanted revision was given up. Any edit clears it, except one of `replicas`, `rollout.paused`, `router`,
    `scaleToZero` or `sharing`."""
    attempt: int = 0
    """Goes up with each such edit and each failure. Pods echo it to confirm their latest assignment."""
    spec_hash: str | None = None
    """A hash of what the current attempt asks for, by which the next edit is noticed."""
    last_events: dict[str, str] | None = None
    """By pod, the time of its latest event that has been posted as an Event of the ModelServer."""

    def condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def to_fields(self) -> dict[str, Any]:
        """The status as JSON. Settings that the user did not set stay unset."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
