"""One reconcile of a ModelServer: observe, plan, dry-run and execute."""

import logging
from dataclasses import replace

import aiohttp

from hotseat_operator.cluster.api import KubernetesApi, KubernetesError
from hotseat_operator.cluster.demand import Demand
from hotseat_operator.cluster.execute import execute
from hotseat_operator.cluster.observe import Observer
from hotseat_operator.cluster.upgrades import Upgrades
from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.planning.actions import ReconcilePlan
from hotseat_operator.planning.plan import make_plan, read_spec
from hotseat_operator.workloads.names import Key
from hotseat_spec import KIND
from hotseat_spec.settings import ModelServerSpec
from hotseat_spec.status import ModelServerStatus

logger = logging.getLogger(__name__)

_CONFLICT_RETRY_SECONDS = 0.2


class Reconciler:
    def __init__(self, api: KubernetesApi, http: aiohttp.ClientSession, config: OperatorConfig) -> None:
        self.phases: dict[Key, str] = {}
        """The phase of each ModelServer, for the metrics."""
        self.demand = Demand(http)
        self._api, self._config = api, config
        self._observer = Observer(api, http, config)
        self._upgrades = Upgrades()

    async def reconcile(self, key: Key) -> float | None:
        """Returns the seconds until the next reconcile, or None if the ModelServer is gone."""
        if self._config.roll_out_server_image:
            await self._upgrades.load(self._api, self._config.namespaces)
        resource = await self._api.get(KIND, *key)
        if resource is None or "deletionTimestamp" in resource["metadata"]:
            self.phases.pop(key, None)
            self.demand.watch(key, ())
            self._upgrades.under_way.discard(key)
            return None
        spec = read_spec(resource.get("spec"))
        status = ModelServerStatus.model_validate(resource.get("status", {}))
        observed = await self._observer.observe(resource, spec if isinstance(spec, ModelServerSpec) else None)

        # Nothing is awaited between may_begin and taking the turn, or two ModelServers could both start an upgrade.
        observed = replace(observed, may_upgrade=self._upgrades.may_begin(key))
        plan = make_plan(spec, status, observed)
        if plan.status.upgrading:
            self._upgrades.under_way.add(key)
        if refusal := await self._dry_run(plan):
            plan = make_plan(spec, status, replace(observed, refusal=refusal))
        try:
            await execute(self._api, plan, resource, observed)
        except KubernetesError as error:
            if error.code not in (404, 409):
                raise
            logger.debug("%s/%s changed during its reconcile: %s", *key, error)
            return _CONFLICT_RETRY_SECONDS
        self.demand.watch(key, plan.await_demand)
        self.phases[key] = plan.status.phase or "Starting"
        if not plan.status.upgrading:
            self._upgrades.under_way.discard(key)
        return plan.requeue_after

    async def _dry_run(self, plan: ReconcilePlan) -> str | None:
        """What the API server says against the first of the plan's objects that it would refuse."""
        for change in plan.apply:
            # Every switch rewrites an existing ConfigMap, and nothing in a valid spec can make that fail.
            is_safe = change.child["kind"] == "ConfigMap" and "uid" in change.child["metadata"]
            if not is_safe and (refusal := await self._api.refusal(change.child)):
                return refusal
        return None
