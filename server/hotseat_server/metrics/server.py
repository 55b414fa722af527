"""The metrics of the server and its engines."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotseat_engine.api.request import Stats
from hotseat_engine.process.client import EngineClient
from hotseat_kernels import BLOCK_SIZE
from hotseat_server.hosting.gate import Gate
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.adapters import AdapterUse
from hotseat_server.metrics.requests import SECONDS, TOKENS, RequestMetrics, Timer
from hotseat_spec.settings import ServerSettings

_LABELS = ("model_name",)


class Metrics(Collector):
    def __init__(self, gate: Gate) -> None:
        self.model_name = ""
        """The label on every series. It is the server's own name, so that a switch does not start new series."""
        self.count_held: Callable[[], int] = lambda: gate.num_held
        self.adapters = AdapterUse()
        self._gate = gate
        self._engines: set[EngineClient] = set()
        self._ended = Stats()
        self._requests = RequestMetrics(())
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._step_tokens = Histogram(
            "vllm:iteration_tokens_total", "Tokens in a step of the engine.", _LABELS, buckets=TOKENS, registry=registry
        )
        self._switch_seconds = Histogram(
            "hotseat_switch_seconds",
            "From being asked for a revision to serving it.",
            buckets=SECONDS,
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
        engine.on_step = self._count_step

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

    def time_request(self, record: RequestRecord, settings: ServerSettings, held_seconds: float) -> Timer:
        # A metric's labels are fixed, so these start afresh if the owner allows others.
        if self._requests.custom != settings.metric_labels:
            self._requests = RequestMetrics(settings.metric_labels)
        series = self._requests.series(self.model_name, record.headers.get(settings.metric_labels_header, ""))
        return Timer(series, record.arrived, held_seconds)

    def count_switch(self, seconds: float) -> None:
        self._switches.labels("succeeded").inc()
        self._switch_seconds.observe(seconds)

    def count_failed_switch(self) -> None:
        self._switches.labels("failed").inc()

    def count_death(self) -> None:
        self._deaths.inc()

    def render(self) -> bytes:
        if self.model_name:
            # Dashboards can then take a rate from the first request on.
            self._requests.series(self.model_name)
            self._step_tokens.labels(self.model_name)
        return generate_latest(self._registry) + generate_latest(self._requests.registry)

    def collect(self) -> Iterator[Metric]:
        totals, gauge, counter = self.totals(), GaugeMetricFamily, CounterMetricFamily
        for kind, name, value, text in (
            (gauge, "vllm:num_requests_running", totals.running, "Requests in the batch."),
            (gauge, "vllm:num_requests_waiting", totals.waiting, "Requests that wait for room in the batch."),
            (gauge, "vllm:kv_cache_usage_perc", totals.cache_usage, "The share of the KV cache in use, 0 to 1."),
            (gauge, "vllm:gpu_cache_usage_perc", totals.cache_usage, "The former name of kv_cache_usage_perc."),
            (gauge, "hotseat_held_requests", self.count_held(), "Requests held while the model is replaced."),
            (counter, "vllm:prompt_tokens", totals.prompt_tokens, "Prompt tokens, cached or not."),
            (counter, "vllm:generation_tokens", totals.generated_tokens, "Generated tokens."),
            (counter, "vllm:prefix_cache_queries", totals.prompt_tokens, "Tokens looked for in the prefix cache."),
            (counter, "vllm:prefix_cache_hits", totals.cached_tokens, "Tokens found in the prefix cache."),
            (counter, "vllm:num_preemptions", totals.preemptions, "Times that a request lost its blocks."),
            (counter, "vllm:spec_decode_num_draft_tokens", totals.draft_tokens, "Tokens guessed by prompt lookup."),
            (counter, "vllm:spec_decode_num_accepted_tokens", totals.accepted_tokens, "Those that were right."),
        ):
            family = kind(name, text, labels=_LABELS)
            family.add_metric([self.model_name], value)
            yield family
        if served := self._gate.served:
            blocks = served.engine.prepared.plan.num_blocks
            cache = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(blocks), "enable_prefix_caching": "True"}
            yield _info("vllm:cache_config_info", "The KV cache's shape.", cache, 1)
        adapters = self.adapters.labels(len(served.adapters) if served else 0)
        yield _info("vllm:lora_requests_info", "The adapters in use, and when that was so.", adapters, time.time())

    def _count_step(self, stats: Stats) -> None:
        if stats.step_tokens and self.model_name:
            self._step_tokens.labels(self.model_name).observe(stats.step_tokens)


def _info(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _with_counts_of(total: Stats, more: Stats) -> Stats:
    return Stats(
        prompt_tokens=total.prompt_tokens + more.prompt_tokens,
        cached_tokens=total.cached_tokens + more.cached_tokens,
        generated_tokens=total.generated_tokens + more.generated_tokens,
        preemptions=total.preemptions + more.preemptions,
        draft_tokens=total.draft_tokens + more.draft_tokens,
        accepted_tokens=total.accepted_tokens + more.accepted_tokens,
    )
