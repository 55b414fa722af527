"""Reads all that planning may know of one ModelServer: its objects, its pods, and each pod's /status."""

import asyncio
import logging
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TypeVar

import aiohttp
from pydantic import ValidationError

from hotseat_operator.cluster.api import KubernetesApi
from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.planning import pods, routers
from hotseat_operator.planning.observed import Observed
from hotseat_operator.workloads import children, templates
from hotseat_operator.workloads.names import STATUS_PORT, Object
from hotseat_spec.admission import PVC_NAME
from hotseat_spec.base import Record
from hotseat_spec.routing import RouterStatus
from hotseat_spec.server_status import ServerStatus
from hotseat_spec.settings import ModelServerSpec

logger = logging.getLogger(__name__)

_STATUS_TIMEOUT = aiohttp.ClientTimeout(total=5)
_MAX_STATUS_BYTES = 2 << 20

_Answer = TypeVar("_Answer", bound=Record)


async def ask_pod(
    http: aiohttp.ClientSession,
    kind: type[_Answer],
    address: str,
    *,
    port: int = STATUS_PORT,
    path: str = "/status",
    limit: aiohttp.ClientTimeout = _STATUS_TIMEOUT,
) -> _Answer | None:
    """A pod may run any image, so no more is read than a status can need. A body that is cut off fails as bad JSON."""
    url = f"http://[{address}]:{port}{path}" if ":" in address else f"http://{address}:{port}{path}"
    try:
        async with http.get(url, timeout=limit, allow_redirects=False, auto_decompress=False) as response:
            body = b""
            while len(body) < _MAX_STATUS_BYTES and (part := await response.content.readany()):
                body += part
        return kind.model_validate_json(body)
    except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
        logger.debug("%s gave no answer: %r", url, error)
        return None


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
        named, config_maps, pod_objects, missing_pvcs = await asyncio.gather(
            asyncio.gather(*(self.api.get(kind, owner.namespace, owner.name) for kind in kinds)),
            self.api.find("ConfigMap", owner.namespace, labelSelector=owner.selector),
            self.api.find("Pod", owner.namespace, labelSelector=owner.selector),
            self._missing(owner.namespace, templates.needed_pvcs(spec, self.config) if spec else []),
        )
        observed = Observed(
            owner=owner,
            generation=metadata["generation"],
            now=datetime.now(UTC),
            config=self.config,
            children=(*filter(None, named), *filter(owner.owns, config_maps)),
            evicted=pods.evictions(pod_objects),
            missing_pvcs=missing_pvcs,
        )
        servers = asyncio.gather(*(self._read_pod(pod) for pod in pod_objects if not pods.has_ended(pod)))
        wants_router = spec is not None and spec.runs_router
        # The router's ConfigMap is made first and deleted last, so it shows what a lost status would not.
        has_router = "routing" in resource.get("status", {}) or observed.child("ConfigMap", owner.router_name)
        if not (wants_router or has_router or observed.routers_in_path):
            return replace(observed, pods=tuple(await servers))

        server_pods, router_pods, objects = await asyncio.gather(
            servers, self._read_routers(owner), self._router_objects(owner)
        )
        routing = routers.Routing(router_pods, routers.endpoints(pod_objects), resource["spec"].get("replicas", 1))
        # An object of somebody else's matters only if its name is needed.
        objects = [each for each in objects if wants_router or owner.owns(each)]
        return replace(observed, pods=tuple(server_pods), children=(*observed.children, *objects), routing=routing)

    async def _missing(self, namespace: str, pvcs: list[str]) -> tuple[str, ...]:
        async def exists(pvc: str) -> bool:
            # The name is checked first, because it becomes part of a URL.
            return bool(re.fullmatch(PVC_NAME, pvc) and await self.api.get("PersistentVolumeClaim", namespace, pvc))

        found = await asyncio.gather(*map(exists, pvcs))
        return tuple(pvc for pvc, is_there in zip(pvcs, found, strict=True) if not is_there)

    async def _read_pod(self, pod: Object) -> pods.Pod:
        metadata = pod["metadata"]
        if pods.is_being_created(pod):
            about = f"involvedObject.uid={metadata['uid']},reason=FailedMount"
            events = await self.api.find("Event", metadata["namespace"], fieldSelector=about)
            return pods.Pod.of(pod, server=None, mount_failures=[event.get("message", "") for event in events])
        address = pods.address(pod)
        return pods.Pod.of(pod, await ask_pod(self.http, ServerStatus, address) if address else None)

    async def _router_objects(self, owner: children.Owner) -> list[Object]:
        router = owner.router_name
        names = {"Deployment": router, "PodDisruptionBudget": router, "Service": owner.pods_service_name}
        found = await asyncio.gather(*(self.api.get(kind, owner.namespace, name) for kind, name in names.items()))
        return list(filter(None, found))

    async def _read_routers(self, owner: children.Owner) -> tuple[routers.Router, ...]:
        async def read(pod: Object) -> routers.Router:
            address = routers.address(pod)
            return routers.Router.of(pod, await ask_pod(self.http, RouterStatus, address) if address else None)

        found = await self.api.find("Pod", owner.namespace, labelSelector=owner.router_selector)
        return tuple(await asyncio.gather(*(read(pod) for pod in found if not pods.has_ended(pod))))
