"""The metrics of a host and its engines."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import prometheus_client
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotseat_engine.api.request import Stats
from hotseat_kernels import BLOCK_SIZE
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.interfaces import EngineHandle, MetricLabels
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.hosting.slot import Slot
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.requests import SECONDS, TOKENS, AdapterUse, RequestMetrics, Timer
from hotseat_server.metrics.responses import MAX_REMEMBERED, ResponseCounts
from hotseat_spec.settings import ServerSettings

_LABELS = ("model_name",)
_GAUGE, _COUNTER = GaugeMetricFamily, CounterMetricFamily
# Each row is a metric's type and name, the field of Stats that it reports, and its help text.
_ENGINE_METRICS = (
    (_GAUGE, "vllm:num_requests_running", "running", "Requests in the batch."),
    (_GAUGE, "vllm:num_requests_waiting", "waiting", "Requests that are held, being prepared, or queued."),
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


@dataclass
class _WatchedEngine:
    labels: MetricLabels
    """Those of its slot, whose model_name moves on with a switch."""
    model_name: str
    """The name that the engine served under last."""
    counted: Stats
    """Its counters when they were last added to the totals."""


class Metrics(Collector):
    """Gauges describe a slot as it is now, in one series, since a gateway reads only one.

    Counters and histograms belong to the model that answered, and stay for a while after a switch.
    """

    def __init__(self, host: Host) -> None:
        self.adapters = AdapterUse()
        self.responses = ResponseCounts(lambda: host.default.labels.model_name)
        self._host = host
        self._engines: dict[EngineHandle, _WatchedEngine] = {}
        self._counts: Counter[str] = Counter()
        # The model that served last is at the end.
        self._counts_by_name: dict[str, Counter[str]] = {}
        self._preparing: Counter[MetricLabels] = Counter()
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
        switches = prometheus_client.Counter(
            "hotseat_switches", "Attempts to serve a revision, the first included.", ("result",), registry=registry
        )
        deaths = prometheus_client.Counter(
            "hotseat_engine_deaths", "Times that the serving engine died.", registry=registry
        )
        self._succeeded_switches = switches.labels("succeeded")
        events = host.events
        failed_switches = switches.labels("failed")
        events.on_serve, events.on_engine_stop = self._watch, self._forget
        events.on_engine_death = lambda labels: deaths.inc()
        events.on_switch = lambda labels, seconds: self._count_switch(seconds)
        events.on_failed_switch = lambda labels: failed_switches.inc()

    def totals(self) -> Stats:
        """The load of the whole host, and the counters of all engines that ever served."""
        self._update_counts()
        return replace(self._load(), **self._counts)

    @contextmanager
    def preparing(self, model: LoadedModel | None = None) -> Iterator[None]:
        """Counts a request as waiting while it is neither at a gate nor in an engine, as when it is tokenized."""
        labels = (model or self._host.default).labels
        self._preparing[labels] += 1
        try:
            yield
        finally:
            self._preparing[labels] -= 1

    def time_request(
        self,
        model: LoadedModel,
        record: RequestRecord,
        settings: ServerSettings,
        held_seconds: float,
        first_run: Timer | None = None,
    ) -> Timer:
        # A metric's label names are fixed, so the request metrics start afresh if the owner allows other names.
        if self._requests.custom != settings.metric_labels:
            self._requests = RequestMetrics(settings.metric_labels)
        model_name = self._engines.get(model.engine, model.labels).model_name
        series = self._requests.series(model_name, record.headers.get(settings.metric_labels_header, ""))
        return Timer(series, record.arrived, held_seconds, first_run)

    def render(self) -> bytes:
        # The series exist before their first request, so that a dashboard's rate includes it.
        for model_name in {slot.labels.model_name for slot in self._host.slots} - {""}:
            self._requests.series(model_name)
            self._step_tokens.labels(model_name)
        return generate_latest(self._registry) + generate_latest(self._requests.registry)

    def collect(self) -> Iterator[Metric]:
        self._update_counts()
        slots = {slot.labels.model_name: slot.labels for slot in self._host.slots}
        loads = {name: self._load(labels) for name, labels in slots.items()}
        counts = dict.fromkeys(slots, Stats()) | {name: Stats(**each) for name, each in self._counts_by_name.items()}
        for kind, name, field, text in _ENGINE_METRICS:
            by_name = loads if kind is _GAUGE else counts
            yield _family(kind, name, text, {each: getattr(stats, field) for each, stats in by_name.items()})
        held = {name: self._num_held(labels) for name, labels in slots.items()}
        yield _family(_GAUGE, "hotseat_held_requests", "Waiting requests whose model is not loaded.", held)
        stalled = {
            name: max((engine.stalled_seconds for engine in self._engines_of(labels)), default=0.0)
            for name, labels in slots.items()
        }
        yield _family(_GAUGE, "hotseat_engine_stalled_seconds", "Time with work and no finished step.", stalled)
        yield self._revision_info()
        yield from self.responses.collect()
        # These two have no model_name label in vLLM, so they describe the default slot.
        if model := self._host.serving:
            blocks = model.engine.prepared.plan.num_blocks
            cache = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(blocks), "enable_prefix_caching": "True"}
            yield _info("vllm:cache_config_info", "The KV cache's shape.", cache, 1)
        adapters = self.adapters.labels(len(model.adapters) if model else 0)
        yield _info("vllm:lora_requests_info", "The adapters in use, and when that was so.", adapters, time.time())

    def _slots(self, labels: MetricLabels | None) -> list[Slot]:
        """None selects the whole host, here and in the methods below."""
        return [slot for slot in self._host.slots if labels in (None, slot.labels)]

    def _engines_of(self, labels: MetricLabels | None) -> list[EngineHandle]:
        return [engine for engine, watched in self._engines.items() if labels in (None, watched.labels)]

    def _num_held(self, labels: MetricLabels | None) -> int:
        return sum(slot.gate.num_held + self._host.policy.num_queued(slot) for slot in self._slots(labels))

    def _load(self, labels: MetricLabels | None = None) -> Stats:
        engines = [engine.stats for engine in self._engines_of(labels)]
        serving = [slot.gate.model.engine.stats for slot in self._slots(labels) if slot.gate.model]
        preparing = self._preparing[labels] if labels else self._preparing.total()
        return Stats(
            running=sum(stats.running for stats in engines),
            waiting=sum(stats.waiting for stats in engines) + self._num_held(labels) + preparing,
            cache_usage=max((stats.cache_usage for stats in serving), default=0.0),
        )

    def _revision_info(self) -> Metric:
        labels = ("model_name", "revision", "source", "commit")
        family = _GAUGE("hotseat_revision_info", "The revision that serves.", labels=labels)
        for model in filter(None, (slot.gate.model for slot in self._host.slots)):
            revision = model.revision
            family.add_metric((model.labels.model_name, revision.id, revision.model.source, revision.commit or ""), 1)
        return family

    def _watch(self, model: LoadedModel) -> None:
        """Counting starts when a model serves, so the requests that checked it are left out."""
        engine, model_name = model.engine, model.labels.model_name

        def count_step(stats: Stats) -> None:
            if stats.step_tokens:
                self._step_tokens.labels(model_name).observe(stats.step_tokens)

        self._update_counts()
        self._engines[engine] = _WatchedEngine(model.labels, model_name, counted=replace(engine.stats))
        engine.on_step = count_step
        self._counts_by_name[model_name] = self._counts_by_name.pop(model_name, Counter())
        self._step_tokens.labels(model_name)
        self.responses.add_revision(model.revision.id, model_name, tuple(model.adapters))
        self._drop_old_series()

    def _drop_old_series(self) -> None:
        loaded = {watched.model_name for watched in self._engines.values()}
        for model_name in set(list(self._counts_by_name)[:-MAX_REMEMBERED]) - loaded:
            del self._counts_by_name[model_name]
            self._step_tokens.remove(model_name)
        kept = {*self._counts_by_name, *(slot.labels.model_name for slot in self._host.slots)}
        self._requests.keep_only(kept)
        self.responses.keep_only(kept)

    def _forget(self, engine: EngineHandle) -> None:
        self._update_counts()
        self._engines.pop(engine, None)

    def _update_counts(self) -> None:
        """Adds what each engine has done since the last call to the totals, which outlive the engine."""
        for engine, watched in self._engines.items():
            added = {field: getattr(engine.stats, field) - getattr(watched.counted, field) for field in _COUNTED_FIELDS}
            watched.counted = replace(engine.stats)
            self._counts.update(added)
            self._counts_by_name[watched.model_name].update(added)

    def _count_switch(self, seconds: float) -> None:
        self._succeeded_switches.inc()
        self._switch_seconds.observe(seconds)


def _family(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, text: str, by_model_name: Mapping[str, float]
) -> Metric:
    family = kind(name, text, labels=_LABELS)
    for model_name, value in by_model_name.items():
        family.add_metric([model_name], value)
    return family


def _info(name: str, text: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(name, text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
