"""Passes the events in the pods' /status on to the ModelServer, each of them once."""

from collections.abc import Iterator

from hotseat_operator.planning.actions import PostEvent
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.workloads.names import digest
from hotseat_spec.server_status import CAPABILITY_LOST, MAX_EVENTS, ServerEvent
from hotseat_spec.status import ModelServerStatus


def to_post(status: ModelServerStatus, observed: Observed) -> tuple[PostEvent, ...]:
    """The events that the status does not record as passed on."""
    return tuple({event.key: event for event in _new_events(status, observed)}.values())


def last_seen(status: ModelServerStatus, observed: Observed) -> dict[str, str] | None:
    """The new value of status.lastEvents. A pod that gives no status keeps its entry, and one that is gone loses it."""
    known = status.last_events or {}
    times = {pod.name: events[-1].time if (events := _events(pod)) else known.get(pod.name) for pod in observed.pods}
    return {name: time for name, time in times.items() if time} or None


def _events(pod: Pod) -> tuple[ServerEvent, ...]:
    """A pod may run any image, so no more events are taken than a server keeps."""
    return pod.server.events[-MAX_EVENTS:] if pod.server else ()


def _new_events(status: ModelServerStatus, observed: Observed) -> Iterator[PostEvent]:
    attempts = {model.name: model.attempt for model in status.models}
    for pod in observed.replicas:
        events, last = _events(pod), (status.last_events or {}).get(pod.name)
        # Times are matched and not compared, since a node's clock may be set back.
        start = max((index + 1 for index, event in enumerate(events) if event.time == last), default=0)
        for event in events[start:]:
            attempt = attempts.get(event.model or "", status.attempt)
            source = [attempt] if event.reason == CAPABILITY_LOST else [pod.name, event.time]
            message = f"Model {event.model}: {event.message}" if event.model else event.message
            key = digest([observed.owner.uid, *source, event.reason, message])
            yield PostEvent("Warning", event.reason, f"Pod {pod.name}: {message}", key)
