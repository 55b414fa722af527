"""Looks at the cluster, asks for a plan and carries it out. It decides nothing itself."""

import asyncio
import logging
import re
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError

from hotseat_operator.cluster.api import FIELD_MANAGER, KubernetesApi, KubernetesError
from hotseat_operator.cluster.upgrades import Key, Upgrades
from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.planning import pods
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.plan import ReconcilePlan, plan, read_spec
from hotseat_operator.planning.report import Event
from hotseat_operator.workloads import templates
from hotseat_operator.workloads.children import Owner
from hotseat_operator.workloads.names import (
    ASSIGNED_AT_ANNOTATION,
    ASSIGNMENT_ANNOTATION,
    STATUS_PORT,
    Object,
    timestamp,
)
from hotseat_spec import API_VERSION, KIND
from hotseat_spec.admission import CLAIM_NAME
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MAX_STATUS_BYTES = 256 << 10
_RACE_RETRY_SECONDS = 0.2


async def read_status(http: aiohttp.ClientSession, url: str) -> ServerStatus:
    """A pod may run any image, so no more is read than a status can need. What is cut off fails as bad JSON."""
    async with http.get(url, timeout=_STATUS_TIMEOUT, allow_redirects=False, auto_decompress=False) as response:
        body = b""
        while len(body) < _MAX_STATUS_BYTES and (part := await response.content.readany()):
            body += part
    return ServerStatus.model_validate_json(body)


@dataclass(frozen=True)
class Reconciler:
    api: KubernetesApi
    http: aiohttp.ClientSession
    config: OperatorConfig
    phases: dict[Key, str] = field(default_factory=dict)
    """The phase of each ModelServer, by its namespace and name."""
    _upgrades: Upgrades = field(default_factory=Upgrades)

    async def reconcile(self, key: Key) -> float | None:
        """Takes one step for the ModelServer of this namespace and name. Returns the seconds until the next."""
        if self.config.roll_out_server_image:
            await self._upgrades.load(self.api, self.config.namespaces)
        # Everything is read afresh. A cache that lagged behind our own writes could switch two pods at once.
        resource = await self.api.get(KIND, *key)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            self.phases.pop(key, None)
            self._upgrades.end(key)
            return None
        spec = read_spec(resource.get("spec"))
        status = ModelServerStatus.model_validate(resource.get("status", {}))
        observed = await self._observe(resource, spec if isinstance(spec, ModelServerSpec) else None)

        # Nothing is awaited between asking for the turn and taking it.
        observed = replace(observed, may_upgrade=self._upgrades.may_begin(key))
        steps = plan(spec, status, observed)
        if steps.status.upgrading:
            self._upgrades.begin(key)
        if refusal := await self._refusal(steps):
            steps = plan(spec, status, replace(observed, refusal=refusal))
        try:
            await self._execute(steps, resource, observed)
        except KubernetesError as error:
            if error.code not in (404, 409):
                raise
            logger.debug("%s/%s changed under us: %s", *key, error)
            return _RACE_RETRY_SECONDS
        self.phases[key] = steps.status.phase or "Starting"
        if not steps.status.upgrading:
            self._upgrades.end(key)
        return steps.again_in

    async def _refusal(self, steps: ReconcilePlan) -> str | None:
        for child in steps.apply:
            # A switch rewrites our ConfigMap, and nothing in a valid spec can make that fail.
            is_safe = child["kind"] == "ConfigMap" and "uid" in child["metadata"]
            if not is_safe and (refusal := await self.api.refusal(child)):
                return refusal
        return None

    async def _observe(self, resource: Object, spec: ModelServerSpec | None) -> Observed:
        metadata = resource["metadata"]
        owner = Owner(metadata["namespace"], metadata["name"], metadata["uid"])
        kinds = ["Deployment", "Service", *(["PodDisruptionBudget"] if spec and spec.replicas else [])]
        named, config_maps, pod_objects, missing_claim = await asyncio.gather(
            asyncio.gather(*(self.api.get(kind, owner.namespace, owner.name) for kind in kinds)),
            self.api.find("ConfigMap", owner.namespace, labelSelector=owner.selector),
            self.api.find("Pod", owner.namespace, labelSelector=owner.selector),
            self._first_missing(owner.namespace, templates.needed_claims(spec, self.config) if spec else []),
        )
        return Observed(
            owner=owner,
            generation=metadata["generation"],
            now=datetime.now(UTC),
            config=self.config,
            children=(*filter(None, named), *filter(owner.owns, config_maps)),
            pods=tuple(await asyncio.gather(*(self._ask(pod) for pod in pod_objects if not pods.has_ended(pod)))),
            evicted=pods.evictions(pod_objects),
            missing_claim=missing_claim,
        )

    async def _first_missing(self, namespace: str, claims: list[str]) -> str | None:
        for claim in claims:
            # The name goes into a URL.
            if not (re.fullmatch(CLAIM_NAME, claim) and await self.api.get("PersistentVolumeClaim", namespace, claim)):
                return claim
        return None

    async def _ask(self, pod: Object) -> pods.Pod:
        metadata, server = pod["metadata"], None
        if pods.is_being_created(pod):
            about = f"involvedObject.uid={metadata['uid']},reason=FailedMount"
            events = await self.api.find("Event", metadata["namespace"], fieldSelector=about)
            return pods.Pod.of(pod, None, [event.get("message", "") for event in events])
        if ip := pods.address(pod):
            host = f"[{ip}]" if ":" in ip else ip
            url = f"http://{host}:{STATUS_PORT}/status"
            try:
                server = await read_status(self.http, url)
            except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
                logger.debug("Pod %s gave no status: %r", metadata["name"], error)
        return pods.Pod.of(pod, server)

    async def _execute(self, steps: ReconcilePlan, resource: Object, observed: Observed) -> None:
        owner = observed.owner
        if (status := steps.status.to_fields()) != resource.get("status"):
            await self.api.write_status(resource, status)
        for event in steps.events:
            await self._post(event, observed)
        for child in steps.apply:
            await self.api.apply(child)
        for name, assignment in steps.assign.items():
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            annotations = {ASSIGNMENT_ANNOTATION: assignment.to_json(), ASSIGNED_AT_ANNOTATION: now}
            await self.api.annotate("Pod", owner.namespace, name, annotations)
            order = f"pod {name} is to serve {assignment.wanted.id} ({assignment.mode})"
            logger.info("%s/%s: %s", owner.namespace, owner.name, order)
        for child in steps.delete:
            await self.api.delete(child)

    async def _post(self, event: Event, observed: Observed) -> None:
        owner, now = observed.owner, timestamp(observed.now)
        logger.info("%s/%s: %s: %s", owner.namespace, owner.name, event.reason, event.message)
        subject = {"namespace": owner.namespace, "name": owner.name, "uid": owner.uid}
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": owner.namespace, "generateName": f"{owner.name}-"},
            "involvedObject": {"apiVersion": API_VERSION, "kind": KIND} | subject,
            "type": event.type,
            "reason": event.reason,
            "message": event.message,
            "source": {"component": FIELD_MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self.api.create(body)
        except KubernetesError as error:
            logger.warning("%s/%s: could not post an Event: %s", owner.namespace, owner.name, error)
