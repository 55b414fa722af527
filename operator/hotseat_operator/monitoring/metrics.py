"""The operator's Prometheus metrics."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from hotseat_operator.cluster.watch import Watches
from hotseat_operator.cluster.work_queue import Job, WorkQueue
from hotseat_operator.workloads.names import Key


class OperatorMetrics:
    def __init__(self, phases: Mapping[Key, str]) -> None:
        """`phases` holds each ModelServer's phase by its namespace and name, and is read at every scrape."""
        self._phases = phases
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._phase = Gauge(
            "hotseat_modelserver_phase",
            "1 for the phase that a ModelServer is in.",
            ("namespace", "name", "phase"),
            registry=registry,
        )
        self._reconciles = Counter("hotseat_operator_reconciles", "Reconciles.", ("result",), registry=registry)
        self._succeeded, self._failed = self._reconciles.labels("succeeded"), self._reconciles.labels("failed")
        self._duration = Histogram("hotseat_operator_reconcile_seconds", "A reconcile's duration.", registry=registry)
        self._depth = Gauge("hotseat_operator_queue_depth", "ModelServers that wait for a worker.", registry=registry)
        self._silence = Gauge(
            "hotseat_operator_watch_silence_seconds",
            "Since a watch last proved to work, in the namespace where that is longest ago.",
            ("resource",),
            registry=registry,
        )

    def counted(self, reconcile: Job) -> Job:
        async def job(key: Key) -> float | None:
            with self._duration.time(), self._failed.count_exceptions():
                delay = await reconcile(key)
            self._succeeded.inc()
            return delay

        return job

    def render(self, watches: Watches, queue: WorkQueue) -> bytes:
        self._phase.clear()
        for (namespace, name), phase in self._phases.items():
            self._phase.labels(namespace, name, phase).set(1)
        self._depth.set(queue.depth())
        # Each namespace overwrites the resource's gauge, so the longest silence must come last.
        for (plural, _), seconds in sorted(watches.silences().items(), key=lambda item: item[1]):
            self._silence.labels(plural).set(seconds)
        return generate_latest(self._registry)
