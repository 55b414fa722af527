"""Lets one ModelServer at a time move to the chart's new server image."""

import asyncio

from hotseat_operator.cluster.api import KubernetesApi
from hotseat_operator.workloads.names import Key
from hotseat_spec import KIND


class Upgrades:
    """The ModelServers whose status says `upgrading`. They are listed once, as only this process writes that field."""

    def __init__(self) -> None:
        self.under_way: set[Key] = set()
        self._loaded = False
        self._loading = asyncio.Lock()

    async def load(self, api: KubernetesApi, namespaces: tuple[str, ...]) -> None:
        async with self._loading:
            if self._loaded:
                return
            for namespace in namespaces or (None,):
                for resource in await api.find(KIND, namespace):
                    if resource.get("status", {}).get("upgrading"):
                        self.under_way.add((resource["metadata"]["namespace"], resource["metadata"]["name"]))
            self._loaded = True

    def may_begin(self, key: Key) -> bool:
        return self.under_way <= {key}
