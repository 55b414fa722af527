"""Prometheus metrics, under the names that gateways and dashboards know from vLLM. They outlive any one engine."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotseat_engine.process.client import EngineClient
from hotseat_engine.request import Stats
from hotseat_server.switching.gate import Gate

_LABELS = ("model_name",)
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics(Collector):
    def __init__(self, gate: Gate) -> None:
        self.model_name = ""
        """The label on every series. It is the server's own name, so that a switch does not start new series."""
        self._gate = gate
        self._engines: set[EngineClient] = set()
        self._ended = Stats()
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._finished = Counter(
            "vllm:request_success", "Requests that finished.", (*_LABELS, "finished_reason"), registry=registry
        )
        self._first_token = Histogram(
            "vllm:time_to_first_token_seconds",
            "From arrival to first token.",
            _LABELS,
            buckets=_SECONDS,
            registry=registry,
        )
        self._latency = Histogram(
            "vllm:e2e_request_latency_seconds",
            "From arrival to last token.",
            _LABELS,
            buckets=_SECONDS,
            registry=registry,
        )
        self._switches = Counter(
            "hotseat_switches", "Attempts to serve a revision, the first included.", ("result",), registry=registry
        )
        self._deaths = Counter("hotseat_engine_deaths", "Times that the serving engine died.", registry=registry)
        for result in ("succeeded", "failed"):
            self._switches.labels(result)

    def watch(self, engine: EngineClient) -> None:
        self._engines.add(engine)

    def forget(self, engine: EngineClient) -> None:
        if engine in self._engines:
            self._engines.remove(engine)
            self._ended = _with_counts_of(self._ended, engine.stats)

    def totals(self) -> Stats:
        """The load of the engines that run, and the counts of all that ever did."""
        totals = _with_counts_of(self._ended, Stats())
        for engine in self._engines:
            totals = _with_counts_of(totals, engine.stats)
        totals.running = sum(engine.stats.running for engine in self._engines)
        totals.waiting = sum(engine.stats.waiting for engine in self._engines)
        totals.cache_usage = self._gate.served.engine.stats.cache_usage if self._gate.served else 0.0
        return totals

    def count_first_token(self, seconds: float) -> None:
        self._first_token.labels(self.model_name).observe(seconds)

    def count_finished(self, reason: str, seconds: float) -> None:
        self._finished.labels(self.model_name, reason).inc()
        self._latency.labels(self.model_name).observe(seconds)

    def count_switch(self, result: str) -> None:
        self._switches.labels(result).inc()

    def count_death(self) -> None:
        self._deaths.inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        totals, gauge, counter = self.totals(), GaugeMetricFamily, CounterMetricFamily
        for kind, name, value, text in (
            (gauge, "vllm:num_requests_running", totals.running, "Requests in the batch."),
            (gauge, "vllm:num_requests_waiting", totals.waiting, "Requests that wait for room in the batch."),
            (gauge, "vllm:kv_cache_usage_perc", totals.cache_usage, "The share of the KV cache in use, 0 to 1."),
            (gauge, "hotseat_held_requests", self._gate.num_held, "Requests held while the model is replaced."),
            (counter, "vllm:prompt_tokens", totals.prompt_tokens, "Prompt tokens, cached or not."),
            (counter, "vllm:generation_tokens", totals.generated_tokens, "Generated tokens."),
            (counter, "vllm:prefix_cache_queries", totals.prompt_tokens, "Tokens looked for in the prefix cache."),
            (counter, "vllm:prefix_cache_hits", totals.cached_tokens, "Tokens found in the prefix cache."),
            (counter, "vllm:num_preemptions", totals.preemptions, "Times that a request lost its blocks."),
        ):
            family = kind(name, text, labels=_LABELS)
            family.add_metric([self.model_name], value)
            yield family


def _with_counts_of(total: Stats, more: Stats) -> Stats:
    return Stats(
        prompt_tokens=total.prompt_tokens + more.prompt_tokens,
        cached_tokens=total.cached_tokens + more.cached_tokens,
        generated_tokens=total.generated_tokens + more.generated_tokens,
        preemptions=total.preemptions + more.preemptions,
    )
