"""Carries out a plan, and logs each action with its reason."""

import logging
from datetime import UTC, datetime

from hotseat_operator.cluster.api import FIELD_MANAGER, KubernetesApi, KubernetesError
from hotseat_operator.planning.actions import PostEvent, ReconcilePlan
from hotseat_operator.planning.observed import Observed
from hotseat_operator.workloads.names import (
    ASSIGNED_AT_ANNOTATION,
    ASSIGNMENT_ANNOTATION,
    ROUTES_ANNOTATION,
    Object,
    timestamp,
)
from hotseat_spec import API_VERSION, KIND

logger = logging.getLogger(__name__)

# The API server refuses an Event with a longer message or reason.
_MAX_MESSAGE_LENGTH = 1024
_MAX_REASON_LENGTH = 128


async def execute(api: KubernetesApi, plan: ReconcilePlan, resource: Object, observed: Observed) -> None:
    owner = observed.owner

    def log(message: str, level: int = logging.INFO) -> None:
        logger.log(level, "%s/%s: %s", owner.namespace, owner.name, message)

    async def post(event: PostEvent) -> bool:
        """Whether the Event exists afterwards. No rollout waits for one."""
        log(f"{event.reason}: {event.message}")
        try:
            await api.create(_event_object(event, observed))
        except KubernetesError as error:
            if error.code != 409:
                log(f"could not post an Event: {error}", logging.WARNING)
                return False
        return True

    async def annotate(pod: str, name: str, text: str) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        await api.annotate("Pod", owner.namespace, pod, {name: text, ASSIGNED_AT_ANNOTATION: now})

    for pod, send in plan.send_routes.items():
        await annotate(pod, ROUTES_ANNOTATION, send.routes.to_json())
        log(f"router {pod} is to follow routes {send.routes.id} ({len(send.routes.pods)} pods), because {send.reason}")
    new_status = plan.status
    if not all([await post(event) for event in plan.server_events]):
        # The next reconcile posts them again.
        new_status = new_status.model_copy(update={"last_events": resource.get("status", {}).get("lastEvents")})
    if (status := new_status.to_fields()) != resource.get("status"):
        await api.write_status(resource, status)
        for reason in plan.status_reasons:
            log(f"wrote the status of attempt {plan.status.attempt}, because {reason}")
    for event in plan.events:
        await post(event)
    for change in plan.apply:
        await api.apply(change.child)
        log(f"applied {change.child['kind']} {change.child['metadata']['name']}, because {change.reason}")
    for pod, action in plan.assign.items():
        assignment = action.assignment
        await annotate(pod, ASSIGNMENT_ANNOTATION, assignment.to_json())
        log(f"pod {pod} is to serve {assignment.wanted.id} ({assignment.mode}), because {action.reason}")
    for change in plan.delete:
        await api.delete(change.child)
        log(f"deleted {change.child['kind']} {change.child['metadata']['name']}, because {change.reason}")
    for name, reason in plan.waiting.items():
        log(f"{name} waits, because {reason}", logging.DEBUG)


def _event_object(event: PostEvent, observed: Observed) -> Object:
    owner, now = observed.owner, timestamp(observed.now)
    subject = {"namespace": owner.namespace, "name": owner.name, "uid": owner.uid}
    name = {"name": f"{owner.name}-{event.key}"} if event.key else {"generateName": f"{owner.name}-"}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": owner.namespace} | name,
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND} | subject,
        "type": event.type,
        "reason": event.reason[:_MAX_REASON_LENGTH],
        "message": event.message[:_MAX_MESSAGE_LENGTH],
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
