"""Reads all that planning may know of one ModelServer: its objects, its pods, and each server's /status."""

import asyncio
import logging
import re
from dataclasses import dataclass
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError

from hotseat_operator.cluster.api import KubernetesApi
from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.planning import pods
from hotseat_operator.planning.observed import Observed
from hotseat_operator.workloads import children, templates
from hotseat_operator.workloads.names import STATUS_PORT, Object
from hotseat_spec.admission import PVC_NAME
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ModelServerSpec

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MAX_STATUS_BYTES = 256 << 10


async def read_status(http: aiohttp.ClientSession, url: str) -> ServerStatus:
    """A pod may run any image, so no more is read than a status can need. A body that is cut off fails as bad JSON."""
    async with http.get(url, timeout=_STATUS_TIMEOUT, allow_redirects=False, auto_decompress=False) as response:
        body = b""
        while len(body) < _MAX_STATUS_BYTES and (part := await response.content.readany()):
            body += part
    return ServerStatus.model_validate_json(body)


@dataclass(frozen=True)
class Observer:
    """Reads everything afresh. A cache that lagged behind the operator's own writes could switch two pods at once."""

    api: KubernetesApi
    http: aiohttp.ClientSession
    config: OperatorConfig

    async def observe(self, resource: Object, spec: ModelServerSpec | None) -> Observed:
        metadata = resource["metadata"]
        owner = children.Owner(namespace=metadata["namespace"], name=metadata["name"], uid=metadata["uid"])
        kinds = ["Deployment", "Service", *(["PodDisruptionBudget"] if spec and spec.replicas else [])]
        named, config_maps, pod_objects, missing_pvc = await asyncio.gather(
            asyncio.gather(*(self.api.get(kind, owner.namespace, owner.name) for kind in kinds)),
            self.api.find("ConfigMap", owner.namespace, labelSelector=owner.selector),
            self.api.find("Pod", owner.namespace, labelSelector=owner.selector),
            self._first_missing(owner.namespace, templates.needed_pvcs(spec, self.config) if spec else []),
        )
        return Observed(
            owner=owner,
            generation=metadata["generation"],
            now=datetime.now(UTC),
            config=self.config,
            children=(*filter(None, named), *filter(owner.owns, config_maps)),
            pods=tuple(await asyncio.gather(*(self._read_pod(pod) for pod in pod_objects if not pods.has_ended(pod)))),
            evicted=pods.evictions(pod_objects),
            missing_pvc=missing_pvc,
        )

    async def _first_missing(self, namespace: str, pvcs: list[str]) -> str | None:
        for pvc in pvcs:
            # The name is checked first, because it becomes part of a URL.
            if not (re.fullmatch(PVC_NAME, pvc) and await self.api.get("PersistentVolumeClaim", namespace, pvc)):
                return pvc
        return None

    async def _read_pod(self, pod: Object) -> pods.Pod:
        metadata, server = pod["metadata"], None
        if pods.is_being_created(pod):
            about = f"involvedObject.uid={metadata['uid']},reason=FailedMount"
            events = await self.api.find("Event", metadata["namespace"], fieldSelector=about)
            return pods.Pod.of(pod, server=None, mount_failures=[event.get("message", "") for event in events])
        if ip := pods.address(pod):
            host = f"[{ip}]" if ":" in ip else ip
            try:
                server = await read_status(self.http, f"http://{host}:{STATUS_PORT}/status")
            except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
                logger.debug("Pod %s gave no status: %r", metadata["name"], error)
        return pods.Pod.of(pod, server)
