"""Looks at the cluster, asks for a plan and carries it out. It decides nothing itself."""

import asyncio
import logging
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError

from hotseat_operator import pods, templates
from hotseat_operator.api import FIELD_MANAGER, Api, ApiError
from hotseat_operator.children import Owner
from hotseat_operator.names import ASSIGNMENT_ANNOTATION, STATUS_PORT, Object
from hotseat_operator.observed import Observed
from hotseat_operator.plan import Plan, plan, read_spec
from hotseat_operator.report import Event
from hotseat_spec import API_VERSION, KIND
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT = aiohttp.ClientTimeout(total=5)
_RACE_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Reconciler:
    api: Api
    http: aiohttp.ClientSession
    default_image: str

    async def reconcile(self, key: tuple[str, str]) -> float | None:
        """Takes one step for the ModelServer of this namespace and name. Returns the seconds until the next."""
        # Everything is read afresh. A cache that lagged behind our own writes could switch two pods at once.
        resource = await self.api.get(KIND, *key)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            return None
        spec = read_spec(resource.get("spec"))
        status = ModelServerStatus.model_validate(resource.get("status", {}))
        claim = templates.claim_of(spec) if isinstance(spec, ModelServerSpec) else None
        observed = await self._observe(resource, claim)

        steps = plan(spec, status, observed)
        for child in steps.apply:
            if refusal := await self.api.refusal(child):
                steps = plan(spec, status, replace(observed, refusal=refusal))
                break
        try:
            await self._execute(steps, resource, observed)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            logger.debug("%s/%s changed under us: %s", *key, error)
            return _RACE_RETRY_SECONDS
        return steps.again_in

    async def _observe(self, resource: Object, claim: str | None) -> Observed:
        metadata = resource["metadata"]
        owner = Owner(metadata["namespace"], metadata["name"], metadata["uid"])
        deployment, service, config_maps, pod_objects = await asyncio.gather(
            self.api.get("Deployment", owner.namespace, owner.name),
            self.api.get("Service", owner.namespace, owner.name),
            self.api.find("ConfigMap", owner.namespace, owner.labels),
            self.api.find("Pod", owner.namespace, owner.labels),
        )
        missing = claim is not None and await self.api.get("PersistentVolumeClaim", owner.namespace, claim) is None
        return Observed(
            owner=owner,
            generation=metadata["generation"],
            now=datetime.now(UTC),
            default_image=self.default_image,
            children=(*filter(None, [deployment, service]), *filter(owner.owns, config_maps)),
            pods=tuple(await asyncio.gather(*(self._ask(pod) for pod in pod_objects if not pods.has_ended(pod)))),
            missing_claim=claim if missing else None,
        )

    async def _ask(self, pod: Object) -> pods.Pod:
        server = None
        if ip := pods.address(pod):
            host = f"[{ip}]" if ":" in ip else ip
            url = f"http://{host}:{STATUS_PORT}/status"
            try:
                async with self.http.get(url, timeout=_STATUS_TIMEOUT, allow_redirects=False) as response:
                    server = ServerStatus.model_validate_json(await response.read())
            except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
                logger.debug("Pod %s gave no status: %r", pod["metadata"]["name"], error)
        return pods.Pod.of(pod, server)

    async def _execute(self, steps: Plan, resource: Object, observed: Observed) -> None:
        owner = observed.owner
        if (status := steps.status.to_fields()) != resource.get("status"):
            await self.api.write_status(resource, status)
        for event in steps.events:
            await self._post(event, observed)
        for child in steps.apply:
            await self.api.apply(child)
        for name, assignment in steps.assign.items():
            await self.api.annotate("Pod", owner.namespace, name, {ASSIGNMENT_ANNOTATION: assignment.to_json()})
            logger.info("%s/%s: pod %s is to serve %s", owner.namespace, owner.name, name, assignment.wanted.id)
        for child in steps.delete:
            await self.api.delete(child)

    async def _post(self, event: Event, observed: Observed) -> None:
        owner, now = observed.owner, f"{observed.now:%Y-%m-%dT%H:%M:%SZ}"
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
        except ApiError as error:
            logger.warning("%s/%s: could not post an Event: %s", owner.namespace, owner.name, error)
