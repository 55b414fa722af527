"""What planning needs to know about a pod, read from the Pod object and from its server's /status.

The server may be older or newer than the operator. Only this module reads meaning into its `phase`, which is an open
string: a phase that is not named here counts as work in progress, which rollout.switchTimeout bounds.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Self

from pydantic import ValidationError

from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.workloads import names
from hotseat_operator.workloads.names import Object
from hotseat_spec.assignment import MODEL_LIST, Assignment, ModelAssignment, Revision, same_revision
from hotseat_spec.server_status import Failure, ModelStatus, Progress, RevisionStatus, ServerPhase, ServerStatus

_IMAGE_FAULTS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAULTS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_SIGKILL_EXIT_CODE = 137
# The kubelet names a missing Secret or ConfigMap only in its message. No field has the name.
_NOT_FOUND = r'(secret|configmap) "([^"]+)" not found'


@dataclass(frozen=True)
class Pod:
    name: str
    template: str
    """The id of the pod template that the pod was made from."""
    created: datetime
    started: bool = False
    """The container has run, though it may not be running now."""
    ready: bool = False
    terminating: bool = False
    assignment: Assignment | None = None
    """None until the operator annotates the pod. Until then, the pod follows its template's ConfigMap."""
    assigned_at: datetime | None = None
    server: ServerStatus | None = None
    """None if /status did not answer."""
    unschedulable: Explanation | None = None
    fault: Explanation | None = None
    """Why the container cannot start or keep running."""
    deaths: int = 0
    """How often the container has exited."""
    last_exit: str = ""
    """How the container last exited, worded as the end of a sentence."""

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
        missing = (_missing_object(metadata, message) for message in mount_failures)
        # The restart count goes up only when the next container starts.
        state = container.get("state", {})
        is_dead = "terminated" in state or ("waiting" in state and "terminated" in container.get("lastState", {}))
        return cls(
            name=name,
            template=metadata["labels"].get(names.TEMPLATE_LABEL, ""),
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
            last_exit=_last_exit(container) if _last_termination(container) else "",
        )

    @cached_property
    def models(self) -> dict[str, ModelStatus]:
        """What the server says of each entry of its list, by name."""
        server = self.server
        has_list = server is not None and server.wanted is not None and server.wanted.id == MODEL_LIST.id
        return {model.name: model for model in server.models} if server and has_list else {}

    @cached_property
    def assigned_models(self) -> dict[str, ModelAssignment]:
        return {model.name: model for model in self.assignment.models} if self.assignment else {}

    @property
    def serving(self) -> str | None:
        """The id of the revision that answers the pod's requests."""
        return self.server.serving.id if self.server and self.server.serving else None

    @property
    def wanted(self) -> Revision | RevisionStatus | None:
        """The revision that the pod was last asked for."""
        latest = self.assignment or self.server
        return latest.wanted if latest else None

    @property
    def error(self) -> Failure | None:
        error = self.server.error if self.server else None
        if error and error.revision == MODEL_LIST.id and not self.models:
            # Such a server ignores the list, and finds no model at MODEL_LIST's source.
            advice = "Set spec.image to a later release, or unset it to take the chart's."
            message = f"The server image of pod {self.name} is too old for spec.models. {advice}"
            return error.model_copy(update={"reason": "ImageTooOld", "message": message, "transient": False})
        return error

    @property
    def download(self) -> Progress | None:
        progress = self.server.progress if self.server else None
        return progress if progress and progress.step == "Downloading" else None

    def wants(self, revision: Revision) -> bool:
        return self.wanted is not None and self.wanted.id == revision.id

    def serves(self, revision: Revision | RevisionStatus) -> bool:
        serving = self.server.serving if self.server else None
        return serving is not None and same_revision(serving, revision)

    @property
    def has_failed(self) -> bool:
        """Whether the server has no model, and is not loading one. `error` cannot tell: it stays during a retry."""
        return self.server is not None and self.server.phase == ServerPhase.FAILED

    @property
    def is_idle(self) -> bool:
        """Whether the server is taking no step of a switch, as when it waits to retry."""
        return self.has_failed or (self.server is not None and self.server.phase == ServerPhase.SERVING)

    @property
    def is_restarting(self) -> bool:
        """Whether the server's engine has died, and the next does not serve yet."""
        return self.server is not None and self.server.restarting

    @property
    def rejects_assignment(self) -> bool:
        """Whether the server cannot parse its assignment, which is the only error that names no revision."""
        return self.error is not None and self.error.revision is None

    @property
    def has_read_attempt(self) -> bool:
        """Whether the server reports the attempt number that the pod's annotation has."""
        return self.server is not None and (self.assignment is None or self.assignment.attempt == self.server.attempt)

    @property
    def has_read_others_serve(self) -> bool:
        """Whether the server echoes its annotation's `others_serve`, or is too old to know the field."""
        echo = self.server.others_serve if self.server else None
        return echo is None or self.assignment is None or echo == self.assignment.others_serve

    @cached_property
    def has_read_models(self) -> bool:
        """Whether the server reports each entry of its annotation's list, or is too old for lists."""
        if not self.models:
            return True
        read = {(name, model.wanted.id, model.attempt) for name, model in self.models.items() if model.wanted}
        return all((name, model.wanted.id, model.attempt) in read for name, model in self.assigned_models.items())

    @property
    def is_in_transition(self) -> bool:
        """Whether the pod does not serve what it was asked for, going by its annotation or by its own status."""
        revisions = (self.wanted, self.server.wanted if self.server else None)
        return not all(revision and self.serves(revision) for revision in revisions)

    @property
    def answers(self) -> bool:
        """Whether the pod is in the Service and holds no requests, even if it is preparing a switch."""
        return self.ready and self.server is not None and self.server.ready and self.serving is not None

    @property
    def takes_requests(self) -> bool:
        """Whether the pod is in the Service, and answers with the revision that it was asked for."""
        return self.answers and not self.is_in_transition

    @property
    def is_steady(self) -> bool:
        """Whether the pod takes requests, and has no assignment, read or unread, that would stop it."""
        return self.takes_requests and self.has_read_attempt

    @property
    def has_left(self) -> bool:
        """Whether the pod was told to leave the Service for a switch, and is not back yet."""
        return self.assignment is not None and self.assignment.mode == "leave" and not self.is_steady


def has_ended(pod: Object) -> bool:
    """An evicted pod stays in the API, but no longer counts as a replica."""
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def evictions(pods: Iterable[Object]) -> tuple[tuple[str, str], ...]:
    evicted = (pod for pod in pods if pod.get("status", {}).get("reason") == "Evicted")
    return tuple((pod["metadata"]["name"], pod["status"].get("message", "").strip()) for pod in evicted)


def is_being_created(pod: Object) -> bool:
    """A pod whose volumes cannot be mounted stays in ContainerCreating, and only its Events tell why."""
    return bool(_container(pod).get("state", {}).get("waiting", {}).get("reason") == "ContainerCreating")


def address(pod: Object) -> str | None:
    """Where the pod's server listens, if its container runs and the pod is not terminating."""
    if "deletionTimestamp" in pod["metadata"] or "running" not in _container(pod).get("state", {}):
        return None
    ip: str | None = pod["status"].get("podIP")
    return ip


def _container(pod: Object) -> Object:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return next((container for container in containers if container["name"] == names.CONTAINER), {})


def _assignment(metadata: Object) -> Assignment | None:
    try:
        return Assignment.model_validate_json(metadata.get("annotations", {}).get(names.ASSIGNMENT_ANNOTATION, ""))
    except ValidationError:
        return None


def _assigned_at(metadata: Object) -> datetime | None:
    try:
        time = datetime.fromisoformat(metadata.get("annotations", {}).get(names.ASSIGNED_AT_ANNOTATION, ""))
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _missing_object(metadata: Object, message: str) -> Explanation | None:
    match = re.search(_NOT_FOUND, message)
    # The operator recreates the template's own ConfigMap, so its absence is no fault of the pod.
    if match is None or match[2].endswith(f"-{metadata['labels'].get(names.TEMPLATE_LABEL)}"):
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
        return _missing_object(metadata, detail) or Explanation("PodCannotStart", f"Pod {name} cannot start: {detail}")

    # A crash loop also passes through Running and Terminated, and the fault must stay the same throughout.
    end = _last_termination(container)
    looping = reason == "CrashLoopBackOff" or (container.get("restartCount", 0) >= 2 and not container.get("ready"))
    if not (end and looping):
        return None
    if end.get("reason") == "OOMKilled":
        return Explanation("OutOfMemory", f"Pod {name} keeps running out of memory. Raise resources.limits.memory.")
    return Explanation("PodCrashing", f"Pod {name} keeps exiting, last {_last_exit(container)}")


def _last_termination(container: Object) -> Object:
    states = (container.get("state", {}), container.get("lastState", {}))
    return next((state["terminated"] for state in states if "terminated" in state), {})


def _last_exit(container: Object) -> str:
    end = _last_termination(container)
    if end.get("reason") == "OOMKilled":
        return "because memory ran out. Raise resources.limits.memory."
    # The last line that a killed process logged does not explain its exit.
    last_line = "" if end.get("exitCode") == _SIGKILL_EXIT_CODE else end.get("message", "").strip().rpartition("\n")[2]
    return f"with code {end.get('exitCode')}" + (f": {last_line}" if last_line else ".")
