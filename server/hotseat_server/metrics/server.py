"""The metrics of a host and its engines."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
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
from hotseat_server.metrics.models import ModelMetrics
from hotseat_server.metrics.requests import SECONDS, TOKENS, AdapterUse, RequestMetrics, Timer
from hotseat_server.metrics.responses import MAX_REMEMBERED, ResponseCounts
from hotseat_spec.settings import ServerSettings

MAX_IDLE_WITH_HISTOGRAMS = 24
"""A model's histograms are 300 series. Of the models that are not loaded, only this many of the latest keep them."""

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


@dataclass
class _ServedName:
    labels: MetricLabels
    """Those of the slot that served under the name."""
    counts: Counter[str]
    """By field of Stats."""


class Metrics(Collector):
    """Gauges describe a slot as it is now, in one series, since a gateway reads only one.

    Counters and histograms belong to the model that answered. They stay for a while after a switch, and go with their
    slot.
    """

    def __init__(self, host: Host) -> None:
        self.adapters = AdapterUse()
        self.responses = ResponseCounts(lambda: host.default.labels.model_name)
        self._host = host
        self._engines: dict[EngineHandle, _WatchedEngine] = {}
        self._counts: Counter[str] = Counter()
        # In both of these, the name that was used last is at the end.
        self._served: dict[str, _ServedName] = {}
        self._with_histograms: dict[str, None] = {}
        self._preparing: Counter[MetricLabels] = Counter()
        self._requests, self._models = RequestMetrics(()), ModelMetrics()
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
        self._switches = {result: switches.labels(result) for result in ("succeeded", "failed")}
        self._deaths = prometheus_client.Counter(
            "hotseat_engine_deaths", "Times that the serving engine died.", registry=registry
        )
        events = host.events
        events.on_serve, events.on_engine_stop = self._watch, self._forget
        events.on_switch = events.on_failed_switch = self._count_switch
        events.on_engine_death, events.on_move = self._count_death, self._models.count_move

    def totals(self) -> Stats:
        """The load of the whole host, and the counters of all engines that ever served."""
        self._update_counts()
        loads = self._loads().values()
        return Stats(
            running=sum(load.running for load in loads),
            waiting=sum(load.waiting for load in loads),
            cache_usage=max(load.cache_usage for load in loads),
            **self._counts,
        )

    def by_model(self) -> dict[str, Stats]:
        """The load and the counters of each model. A server with one spec.model has its totals under the empty name."""
        if all(slot.history.name is None for slot in self._host.slots):
            return {"": self.totals()}
        self._update_counts()
        loads = self._loads()
        return {name: replace(loads.get(name, Stats()), **each.counts) for name, each in self._served.items()}

    @contextmanager
    def preparing(self, model: LoadedModel | Slot) -> Iterator[None]:
        """Counts a request as waiting while it is neither at a gate nor in an engine, as when it is tokenized."""
        labels = model.labels
        self._preparing[labels] += 1
        try:
            yield
        finally:
            self._preparing[labels] -= 1
            if not self._preparing[labels]:
                del self._preparing[labels]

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
        self._with_histograms[model_name] = self._with_histograms.pop(model_name, None)
        series = self._requests.series(model_name, record.headers.get(settings.metric_labels_header, ""))
        return Timer(series, record.arrived, held_seconds, first_run)

    def render(self) -> bytes:
        # The series exist before their first request, so that a dashboard's rate includes it.
        for model_name in self._loaded_names():
            self._with_histograms.setdefault(model_name)
            self._requests.series(model_name)
            self._step_tokens.labels(model_name)
        self._drop_old_series()
        return generate_latest(self._registry) + generate_latest(self._requests.registry)

    def collect(self) -> Iterator[Metric]:
        self._update_counts()
        loads = self._loads()
        counts = dict.fromkeys(loads, Stats()) | {name: Stats(**each.counts) for name, each in self._served.items()}
        for kind, name, field, text in _ENGINE_METRICS:
            by_name = loads if kind is _GAUGE else counts
            yield _family(kind, name, text, {each: getattr(stats, field) for each, stats in by_name.items()})
        yield _family(_GAUGE, "hotseat_held_requests", "Waiting requests whose model is not loaded.", self._held())
        stalled = dict.fromkeys(loads, 0.0)
        for engine, watched in self._engines.items():
            stalled[watched.labels.model_name] = max(stalled[watched.labels.model_name], engine.stalled_seconds)
        yield _family(_GAUGE, "hotseat_engine_stalled_seconds", "Time with work and no finished step.", stalled)
        serving = list(filter(None, map(_serving, self._host.slots)))
        yield _revision_info(serving)
        yield from self._models.collect(self._host.status().models)
        yield from self.responses.collect(self._with_histograms)
        # These two have no model_name label in vLLM. The first describes the default slot, and the second all slots.
        if model := _serving(self._host.default):
            blocks = model.engine.prepared.plan.num_blocks
            cache = {"block_size": str(BLOCK_SIZE), "num_gpu_blocks": str(blocks), "enable_prefix_caching": "True"}
            yield _info("vllm:cache_config_info", "The KV cache's shape.", cache, 1)
        adapters = self.adapters.labels(sum(len(model.adapters) for model in serving))
        yield _info("vllm:lora_requests_info", "The adapters in use, and when that was so.", adapters, time.time())

    def _held(self) -> Counter[str]:
        held = Counter[str]()
        for slot in self._host.slots:
            held[slot.labels.model_name] += slot.gate.num_held + self._host.policy.num_queued(slot)
        return held

    def _loads(self) -> dict[str, Stats]:
        """The gauges of each slot, and of a removed one while its engine drains, by its present name."""
        loads = {name: Stats(waiting=held) for name, held in self._held().items()}
        for engine, watched in self._engines.items():
            load = loads.setdefault(watched.labels.model_name, Stats())
            load.running += engine.stats.running
            load.waiting += engine.stats.waiting
        for slot in self._host.slots:
            if model := slot.gate.model:
                loads[slot.labels.model_name].cache_usage = model.engine.stats.cache_usage
        for labels, count in self._preparing.items():
            loads.setdefault(labels.model_name, Stats()).waiting += count
        return loads

    def _loaded_names(self) -> set[str]:
        """The default slot counts as loaded, since it is the one that a gateway knows."""
        names = {watched.model_name for engine, watched in self._engines.items() if not engine.is_parked}
        return (names | {self._host.default.labels.model_name}) - {""}

    def _watch(self, model: LoadedModel) -> None:
        """Counting starts when a model serves, so the requests that checked it are left out."""
        engine, model_name = model.engine, model.labels.model_name

        def count_step(stats: Stats) -> None:
            if stats.step_tokens:
                self._step_tokens.labels(model_name).observe(stats.step_tokens)

        self._update_counts()
        self._engines[engine] = _WatchedEngine(model.labels, model_name, counted=replace(engine.stats))
        engine.on_step = count_step
        earlier = self._served.pop(model_name, None)
        self._served[model_name] = _ServedName(model.labels, earlier.counts if earlier else Counter())
        self._with_histograms.setdefault(model_name)
        self._step_tokens.labels(model_name)
        self.responses.add_revision(model.revision.id, model_name, tuple(model.adapters))
        self._drop_old_series()

    def _drop_old_series(self) -> None:
        slots = {slot.labels for slot in self._host.slots}
        former = [
            name for name, each in self._served.items() if each.labels in slots and each.labels.model_name != name
        ]
        kept = {labels.model_name for labels in slots} | {watched.model_name for watched in self._engines.values()}
        kept.update(former[1 - MAX_REMEMBERED :])
        self._served = {name: each for name, each in self._served.items() if name in kept}
        self._models.keep_only(kept)
        self.responses.keep_only(kept)

        loaded = self._loaded_names()
        idle = [name for name in self._with_histograms if name in kept and name not in loaded]
        for model_name in self._with_histograms.keys() - loaded - set(idle[-MAX_IDLE_WITH_HISTOGRAMS:]):
            del self._with_histograms[model_name]
            self._step_tokens.remove(model_name)
        self._requests.keep_only(self._with_histograms)

    def _forget(self, engine: EngineHandle) -> None:
        self._update_counts()
        self._engines.pop(engine, None)

    def _update_counts(self) -> None:
        """Adds what each engine has done since the last call to the totals, which outlive the engine."""
        for engine, watched in self._engines.items():
            added = {field: getattr(engine.stats, field) - getattr(watched.counted, field) for field in _COUNTED_FIELDS}
            watched.counted = replace(engine.stats)
            self._counts.update(added)
            self._served[watched.model_name].counts.update(added)

    def _count_switch(self, labels: MetricLabels, seconds: float | None = None) -> None:
        """A switch that failed has no `seconds`."""
        result = "failed" if seconds is None else "succeeded"
        self._switches[result].inc()
        self._models.count_switch(labels, result)
        if seconds is not None:
            self._switch_seconds.observe(seconds)

    def _count_death(self, labels: MetricLabels) -> None:
        self._deaths.inc()
        self._models.count_death(labels)


def _serving(slot: Slot) -> LoadedModel | None:
    """The model that would answer with no switch, which may be parked."""
    latest = slot.gate.latest
    return latest if latest and latest.engine.is_parked else slot.gate.model


def _revision_info(models: Iterable[LoadedModel]) -> Metric:
    labels = ("model_name", "revision", "source", "commit")
    family = _GAUGE("hotseat_revision_info", "The revision that serves.", labels=labels)
    for model in models:
        revision = model.revision
        family.add_metric((model.labels.model_name, revision.id, revision.model.source, revision.commit or ""), 1)
    return family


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
