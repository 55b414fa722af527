"""What the plan needs to know about a pod, read from the Pod object and the server's own status."""

from dataclasses import dataclass
from datetime import datetime
from typing import Self

from pydantic import ValidationError

from hotseat_operator.names import ASSIGNMENT_ANNOTATION, CONTAINER, TEMPLATE_LABEL, Object
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import ServerStatus

_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAULTS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


@dataclass(frozen=True)
class Note:
    """A CamelCase reason and a sentence, as conditions and Events have them."""

    reason: str
    message: str


@dataclass(frozen=True)
class Pod:
    name: str
    template: str
    """The id of the template that it was made from."""
    created: datetime
    started: bool = False
    """Its container has run, though it may not be running now."""
    ready: bool = False
    terminating: bool = False
    assignment: Assignment | None = None
    """None until the operator has given it one; till then it follows its template's ConfigMap."""
    server: ServerStatus | None = None
    """None if /status did not answer."""
    unschedulable: Note | None = None
    fault: Note | None = None
    """Why its container cannot start or keep running."""

    @classmethod
    def of(cls, pod: Object, server: ServerStatus | None) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        name = metadata["name"]
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        scheduled = conditions.get("PodScheduled", {})
        unschedulable = None
        if scheduled.get("reason") == "Unschedulable":
            # The scheduler goes on to explain why preemption would not help, which only buries the cause.
            cause = scheduled.get("message", "").partition(" preemption:")[0]
            unschedulable = Note("Unschedulable", f"Pod {name} cannot be scheduled: {cause}")
        container = _container(pod)
        return cls(
            name=name,
            template=metadata["labels"].get(TEMPLATE_LABEL, ""),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            started=status.get("phase") == "Running",
            ready=conditions.get("Ready", {}).get("status") == "True",
            terminating="deletionTimestamp" in metadata,
            assignment=_assignment(metadata),
            server=server,
            unschedulable=unschedulable,
            fault=None if server else _fault(name, container),
        )

    @property
    def serving(self) -> str | None:
        """The id of the revision that it answers with."""
        return self.server.serving.id if self.server and self.server.serving else None

    @property
    def aim(self) -> str | None:
        """The id of the revision that it was last asked for."""
        if self.assignment:
            return self.assignment.wanted.id
        return self.server.wanted.id if self.server and self.server.wanted else None


def has_ended(pod: Object) -> bool:
    """An evicted pod stays in the API, but it is no replica."""
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def address(pod: Object) -> str | None:
    """Where the pod's server listens, if it runs and is not on its way out."""
    if "deletionTimestamp" in pod["metadata"] or "running" not in _container(pod).get("state", {}):
        return None
    ip: str | None = pod["status"].get("podIP")
    return ip


def _container(pod: Object) -> Object:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return next((container for container in containers if container["name"] == CONTAINER), {})


def _assignment(metadata: Object) -> Assignment | None:
    try:
        return Assignment.model_validate_json(metadata.get("annotations", {}).get(ASSIGNMENT_ANNOTATION, ""))
    except ValidationError:
        return None


def _fault(name: str, container: Object) -> Note | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason, detail = waiting.get("reason"), waiting.get("message", "")
    if reason in _IMAGE_FAULTS:
        return Note("ImageNotPulled", f"Pod {name} cannot pull the image {container['image']}: {detail}")
    if reason in _START_FAULTS:
        return Note("PodCannotStart", f"Pod {name} cannot start: {detail}")

    # A crash loop passes through Running and Terminated too, and should read the same throughout.
    end = state.get("terminated") or container.get("lastState", {}).get("terminated")
    looping = reason == "CrashLoopBackOff" or (container.get("restartCount", 0) >= 2 and not container.get("ready"))
    if not (end and looping):
        return None
    if end.get("reason") == "OOMKilled":
        return Note("OutOfMemory", f"Pod {name} keeps running out of memory. Raise resources.limits.memory.")
    last_words = end.get("message", "").strip().rpartition("\n")[2]
    ending = f": {last_words}" if last_words else "."
    return Note("PodCrashing", f"Pod {name} keeps exiting, last with code {end.get('exitCode')}{ending}")
