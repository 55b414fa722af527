"""The metrics of a host and its engines."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotseat_engine.api.request import Stats
from hotseat_kernels import BLOCK_SIZE
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.interfaces import EngineHandle, MetricLabels
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.requests import SECONDS, TOKENS, AdapterUse, RequestMetrics, Timer
from hotseat_spec.settings import ServerSettings

_LABELS = ("model_name",)
_GAUGE, _COUNTER = GaugeMetricFamily, CounterMetricFamily
# Each row is a metric's type and name, the field of Stats that it reports, and its help text.
_ENGINE_METRICS = (
    (_GAUGE, "vllm:num_requests_running", "running", "Requests in the batch."),
    (_GAUGE, "vllm:num_requests_waiting", "waiting", "Requests that wait for room in the batch."),
    (_GAUGE, "vllm:kv_cache_usage_perc", "cache_usage", "The share of the KV cache in use, 0 to 1."),
    (_GAUGE, "vllm:gpu_cache_usage_perc", "cache_usage", "The former name of kv_cache_usage_perc."),
    (_COUNTER, "vllm:prompt_tokens", "prompt_tokens", "Prompt tokens, cached or not."),
    (_COUNTER, "vllm:generation_tokens", "generated_tokens", "Generated tokens."),
    (_COUNTER, "vllm:prefix_cache_queries", "prompt_tokens", "Tokens looked for in the prefix cache."),
    (_COUNTER, "vllm:prefix_cache_hits", "cached_tokens", "Tokens found in the prefix cache."),
    (_COUNTER, "vllm:num_preemptions", "preemptions", "Times that a request lost its blocks."),
    (_COUNTER, "vllm:spec_decode_num_draft_tokens", "draft_tokens", "Draft tokens that were proposed."),
    (_COUNTER, "vllm:spec_decode_num_accepted_tokens", "accepted_tokens", "Draft tokens that were accepted."),
)
_COUNTED_FIELDS = {field for kind, _, field, _ in _ENGINE_METRICS if kind is _COUNTER}


class Metrics(Collector):
    def __init__(self, host: Host) -> None:
        self.adapters = AdapterUse()
        self._host = host
        self._engines: dict[EngineHandle, MetricLabels] = {}
        self._of_stopped_engines: defaultdict[MetricLabels, Stats] = defaultdict(Stats)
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
        switches = Counter(
            "hotseat_switches", "Attempts to serve a revision, the first included.", ("result",), registry=registry
        )
        deaths = Counter("hotseat_engine_deaths", "Times that the serving engine died.", registry=registry)
        self._succeeded_switches = switches.labels("succeeded")
        events = host.events
        events.on_engine_start, events.on_engine_stop, events.on_engine_death = self._watch, self._forget, deaths.inc
        events.on_switch, events.on_failed_switch = self._count_switch, switches.labels("failed").inc

    def totals(self, labels: MetricLabels | None = None) -> Stats:
        """The load of the engines that run, and the counters of all that ever ran. `labels` selects one series."""
        running = [engine.stats for engine, theirs in self._engines.items() if labels in (None, theirs)]
        stopped = [stats for theirs, stats in self._of_stopped_engines.items() if labels in (None, theirs)]
        serving = [slot.gate.model for slot in self._host.slots if labels in (None, slot.labels)]
        totals = _sum_counts(running + stopped)
        totals.running = sum(stats.running for stats in running)
        totals.waiting = sum(stats.waiting for stats in running)
        totals.cache_usage = max((model.engine.stats.cache_usage for model in serving if model), default=0.0)
        return totals

    def time_request(
        self, model: LoadedModel, record: RequestRecord, settings: ServerSettings, held_seconds: float
    ) -> Timer:
        # A metric's label names are fixed, so the request metrics start afresh if the owner allows other names.
        if self._requests.custom != settings.metric_labels:
            self._requests = RequestMetrics(settings.metric_labels)
        series = self._requests.series(model.labels.model_name, record.headers.get(settings.metric_labels_header, ""))
        return Timer(series, record.arrived, held_seconds)

    def render(self) -> bytes:
        # The series exist before their first request, so that a dashboard's rate includes it.
        for model_name in {slot.labels.model_name for slot in self._host.slots} - {""}:
            self._requests.series(model_name)
            self._step_tokens.labels(model_name)
        return generate_latest(self._registry) + generate_latest(self._requests.registry)

    def collect(self) -> Iterator[Metric]:
        held = {slot.labels: 0 for slot in self._host.slots}
        for slot in self._host.slots:
            held[slot.labels] += slot.gate.num_held + self._host.policy.num_queued(slot)
        totals = {labels: self.totals(labels) for labels in held}
        for kind, name, field, text in _ENGINE_METRICS:
            family = kind(name, text, labels=_LABELS)
            for labels, stats in totals.items():
                family.add_metric([labels.model_name], getattr(stats, field))
            yield family
        family = _GAUGE("hotseat_held_requests", "Requests held while the model is replaced.", labels=_LABELS)
        for labels, count in held.items():
            family.add_metric([labels.model_name], count)
        yield family
        # These two have no model_name label in vLLM, so they describe the default slot.
        if model := self._host.serving:
            blocks = model.engine.prepared.plan.num_blocks
            cache = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(blocks), "enable_prefix_caching": "True"}
            yield _info("vllm:cache_config_info", "The KV cache's shape.", cache, 1)
        adapters = self.adapters.labels(len(model.adapters) if model else 0)
        yield _info("vllm:lora_requests_info", "The adapters in use, and when that was so.", adapters, time.time())

    def _watch(self, engine: EngineHandle, labels: MetricLabels) -> None:
        def count_step(stats: Stats) -> None:
            if stats.step_tokens and labels.model_name:
                self._step_tokens.labels(labels.model_name).observe(stats.step_tokens)

        self._engines[engine], engine.on_step = labels, count_step

    def _forget(self, engine: EngineHandle) -> None:
        labels = self._engines.pop(engine)
        self._of_stopped_engines[labels] = _sum_counts([self._of_stopped_engines[labels], engine.stats])

    def _count_switch(self, seconds: float) -> None:
        self._succeeded_switches.inc()
        self._switch_seconds.observe(seconds)


def _info(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _sum_counts(parts: Sequence[Stats]) -> Stats:
    return Stats(**{field: sum(getattr(stats, field) for stats in parts) for field in _COUNTED_FIELDS})
