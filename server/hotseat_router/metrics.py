"""The router's Prometheus metrics. A model's label is a name from the routes, and never a client's text."""

from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from hotseat_router.fleet import Fleet
from hotseat_router.holding import Holding

_WAIT_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)


class Metrics:
    def __init__(self, fleet: Fleet, holding: Holding) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"hotseat_router_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"hotseat_router_{name}", text, registry=registry)

        self.requests = counter("requests", "Requests for a model that have ended.", "model", "outcome")
        self.affinity = counter("affinity", "Requests by whether their conversation kept its pod.", "model", "result")
        self.retries = counter("retries", "Times that a pod did not take a request.", "reason")
        self.refusals = counter("refusals", "Errors that the router made itself.", "status")
        self.hold_seconds = Histogram(
            "hotseat_router_hold_seconds", "How long held requests waited.", buckets=_WAIT_BUCKETS, registry=registry
        )
        gauge("held_requests", "Requests that no pod can take yet.").set_function(lambda: holding.held)
        gauge("running_requests", "Requests for a model that a pod has.").set_function(lambda: holding.running)
        gauge("idle_seconds", "The time since the last request ended.").set_function(lambda: holding.idle_seconds)
        gauge("ready_pods", "Pods that answer and are ready.").set_function(
            lambda: sum(replica.status.ready for replica in fleet.balancer.replicas.values())
        )

    def keep_only(self, models: Collection[str]) -> None:
        for counter in (self.requests, self.affinity):
            for labels in {tuple(sample.labels.values()) for family in counter.collect() for sample in family.samples}:
                if labels[0] and labels[0] not in models:
                    counter.remove(*labels)

    def render(self) -> bytes:
        return generate_latest(self._registry)
