"""What the plan needs to know about a pod, read from the Pod object and the server's own status."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from pydantic import ValidationError

from hotseat_operator.workloads.names import (
    ASSIGNED_AT_ANNOTATION,
    ASSIGNMENT_ANNOTATION,
    CONTAINER,
    TEMPLATE_LABEL,
    Object,
)
from hotseat_spec.assignment import Assignment, Revision, same_revision
from hotseat_spec.server_status import RevisionStatus, ServerStatus

_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAULTS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_KILLED = 137
_MISSING = r'(secret|configmap) "([^"]+)" not found'


@dataclass(frozen=True)
class Explanation:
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
    assigned_at: datetime | None = None
    server: ServerStatus | None = None
    """None if /status did not answer."""
    unschedulable: Explanation | None = None
    fault: Explanation | None = None
    """Why its container cannot start or keep running."""
    deaths: int = 0
    """How often its container has ended."""
    last_exit: str = ""
    """How it last did, as the end of a sentence."""

    @classmethod
    def of(cls, pod: Object, server: ServerStatus | None, mount_failures: Iterable[str] = ()) -> Self:
        metadata, status = pod["metadata"], pod.get("status", {})
        name = metadata["name"]
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        scheduled = conditions.get("PodScheduled", {})
        unschedulable = None
        if scheduled.get("reason") == "Unschedulable":
            # The scheduler goes on to explain why preemption would not help, which only buries the cause.
            cause = scheduled.get("message", "").partition(" preemption:")[0]
            unschedulable = Explanation("Unschedulable", f"Pod {name} cannot be scheduled: {cause}")
        container = _container(pod)
        missing = (_missing(metadata, message) for message in mount_failures)
        # The restart count goes up only when the next container starts.
        state = container.get("state", {})
        is_dead = "terminated" in state or ("waiting" in state and "terminated" in container.get("lastState", {}))
        return cls(
            name=name,
            template=metadata["labels"].get(TEMPLATE_LABEL, ""),
            created=datetime.fromisoformat(metadata["creationTimestamp"]),
            started=status.get("phase") == "Running",
            ready=conditions.get("Ready", {}).get("status") == "True",
            terminating="deletionTimestamp" in metadata,
            assignment=_assignment(metadata),
            assigned_at=_assigned_at(metadata),
            server=server,
            unschedulable=unschedulable,
            fault=None if server else _fault(metadata, container) or next(filter(None, missing), None),
            deaths=container.get("restartCount", 0) + is_dead,
            last_exit=_last_exit(container) if _last_end(container) else "",
        )

    @property
    def serving(self) -> str | None:
        """The id of the revision that it answers with."""
        return self.server.serving.id if self.server and self.server.serving else None

    @property
    def aim(self) -> Revision | RevisionStatus | None:
        """The revision that it was last asked for."""
        if self.assignment:
            return self.assignment.wanted
        return self.server.wanted if self.server else None

    def aims_at(self, revision: Revision) -> bool:
        return self.aim is not None and self.aim.id == revision.id

    def serves(self, revision: Revision | RevisionStatus) -> bool:
        serving = self.server.serving if self.server else None
        return serving is not None and same_revision(serving, revision)

    @property
    def is_moving(self) -> bool:
        """It does not serve what it was asked for, by the operator's account or by its own."""
        aims = (self.aim, self.server.wanted if self.server else None)
        return not all(aim and self.serves(aim) for aim in aims)

    @property
    def takes_requests(self) -> bool:
        """With the revision that it was asked for."""
        return self.ready and self.server is not None and self.server.ready and not self.is_moving

    @property
    def is_steady(self) -> bool:
        """It takes requests, and has no order, read or unread, that would stop it."""
        if self.server is None or not self.takes_requests:
            return False
        return self.assignment is None or self.assignment.attempt == self.server.attempt

    @property
    def has_left(self) -> bool:
        """It was told to leave the Service for a switch, and is not back."""
        return self.assignment is not None and self.assignment.mode == "leave" and not self.is_steady


def has_ended(pod: Object) -> bool:
    """An evicted pod stays in the API, but it is no replica."""
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def evictions(pods: Iterable[Object]) -> tuple[tuple[str, str], ...]:
    evicted = (pod for pod in pods if pod.get("status", {}).get("reason") == "Evicted")
    return tuple((pod["metadata"]["name"], pod["status"].get("message", "").strip()) for pod in evicted)


def is_being_created(pod: Object) -> bool:
    """A pod whose volumes cannot be mounted stays so, and only its Events tell why."""
    return bool(_container(pod).get("state", {}).get("waiting", {}).get("reason") == "ContainerCreating")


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


def _assigned_at(metadata: Object) -> datetime | None:
    try:
        return datetime.fromisoformat(metadata.get("annotations", {}).get(ASSIGNED_AT_ANNOTATION, "")).astimezone()
    except ValueError:
        return None


def _missing(metadata: Object, message: str) -> Explanation | None:
    match = re.search(_MISSING, message)
    # Our own ConfigMap is ours to put back.
    if match is None or match[2].endswith(f"-{metadata['labels'].get(TEMPLATE_LABEL)}"):
        return None
    kind = "Secret" if match[1] == "secret" else "ConfigMap"
    where = f"in namespace {metadata['namespace']}, and pod {metadata['name']} cannot start without it"
    return Explanation(f"{kind}NotFound", f"There is no {kind} {match[2]} {where}.")


def _fault(metadata: Object, container: Object) -> Explanation | None:
    name, state = metadata["name"], container.get("state", {})
    waiting = state.get("waiting", {})
    reason, detail = waiting.get("reason"), waiting.get("message", "")
    if reason in _IMAGE_FAULTS:
        return Explanation("ImageNotPulled", f"Pod {name} cannot pull the image {container['image']}: {detail}")
    if reason in _START_FAULTS:
        return _missing(metadata, detail) or Explanation("PodCannotStart", f"Pod {name} cannot start: {detail}")

    # A crash loop passes through Running and Terminated too, and should read the same throughout.
    end = _last_end(container)
    looping = reason == "CrashLoopBackOff" or (container.get("restartCount", 0) >= 2 and not container.get("ready"))
    if not (end and looping):
        return None
    if end.get("reason") == "OOMKilled":
        return Explanation("OutOfMemory", f"Pod {name} keeps running out of memory. Raise resources.limits.memory.")
    return Explanation("PodCrashing", f"Pod {name} keeps exiting, last {_last_exit(container)}")


def _last_end(container: Object) -> Object:
    states = (container.get("state", {}), container.get("lastState", {}))
    return next((state["terminated"] for state in states if "terminated" in state), {})


def _last_exit(container: Object) -> str:
    end = _last_end(container)
    if end.get("reason") == "OOMKilled":
        return "because memory ran out. Raise resources.limits.memory."
    # What a killed process last logged has nothing to do with its end.
    last_words = "" if end.get("exitCode") == _KILLED else end.get("message", "").strip().rpartition("\n")[2]
    return f"with code {end.get('exitCode')}" + (f": {last_words}" if last_words else ".")
