"""The metrics that each request adds to, which may carry the client's own labels."""

import json
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from hotseat_engine.api.request import Delta
from hotseat_server.http.record import Phase

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)
_SHORT_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
_MAX_LABEL_SETS = 64
_MAX_LABEL_LENGTH = 64

_HISTOGRAMS: Mapping[str, tuple[str, tuple[float, ...]]] = {
    "vllm:time_to_first_token_seconds": ("From arrival to first token.", SECONDS),
    "vllm:inter_token_latency_seconds": ("From one token to the next.", _SHORT_SECONDS),
    "vllm:time_per_output_token_seconds": ("The former name of inter_token_latency_seconds.", _SHORT_SECONDS),
    "vllm:request_time_per_output_token_seconds": ("A request's mean time between tokens.", _SHORT_SECONDS),
    "vllm:e2e_request_latency_seconds": ("From arrival to last token.", SECONDS),
    "vllm:request_queue_time_seconds": ("From reaching the engine to the first step.", SECONDS),
    "vllm:request_inference_time_seconds": ("From the first step to the last token.", SECONDS),
    "vllm:request_prefill_time_seconds": ("From the first step to the first token.", SECONDS),
    "vllm:request_decode_time_seconds": ("From the first token to the last.", SECONDS),
    "vllm:request_prompt_tokens": ("Tokens in a prompt.", TOKENS),
    "vllm:request_generation_tokens": ("Tokens in an output.", TOKENS),
    "vllm:request_max_num_generation_tokens": ("Tokens in a request's longest output.", TOKENS),
    "hotseat_request_validation_seconds": ("Reading, checking and tokenizing a request.", _SHORT_SECONDS),
    "hotseat_request_held_seconds": ("How long a request waited for its model to be loaded.", SECONDS),
}


class RequestMetrics:
    def __init__(self, custom: tuple[str, ...]) -> None:
        """`custom` names the labels that a client may set."""
        self.custom = custom
        self.registry = CollectorRegistry()
        labels = ("model_name", *custom)
        self._finished = Counter(
            "vllm:request_success", "Requests that finished.", (*labels, "finished_reason"), registry=self.registry
        )
        self._histograms = {
            name: Histogram(name, text, labels, buckets=buckets, registry=self.registry)
            for name, (text, buckets) in _HISTOGRAMS.items()
        }
        self._series: dict[tuple[str, ...], Series] = {}

    def series(self, model_name: str, header: str = "") -> "Series":
        """Labels that cannot be read are left empty. Past a limit on series, new values count as `other`."""
        try:
            given = dict(json.loads(header)) if header and self.custom else {}
        except (ValueError, TypeError, RecursionError):
            given = {}
        values = [
            str(given.get(name, ""))[:_MAX_LABEL_LENGTH].encode(errors="replace").decode() for name in self.custom
        ]
        is_new = any(values) and (model_name, *values) not in self._series
        if is_new and sum(any(labels[1:]) for labels in self._series) >= _MAX_LABEL_SETS:
            values = ["other"] * len(values)
        labels = (model_name, *values)
        if labels not in self._series:
            self._series[labels] = Series(
                {name: histogram.labels(*labels) for name, histogram in self._histograms.items()},
                {reason: self._finished.labels(*labels, reason) for reason in ("stop", "length", "abort")},
            )
        return self._series[labels]

    def keep_only(self, model_names: Collection[str]) -> None:
        for labels in [labels for labels in self._series if labels[0] not in model_names]:
            for reason in self._series.pop(labels).finished:
                self._finished.remove(*labels, reason)
            for histogram in self._histograms.values():
                histogram.remove(*labels)


@dataclass(frozen=True)
class Series:
    """The metrics of one set of labels."""

    histograms: Mapping[str, Histogram]
    finished: Mapping[str, Counter]


@dataclass(slots=True)
class _SequenceTiming:
    began_at: float
    first_at: float
    last_at: float
    tokens: int = 0
    is_finished: bool = False


class Timer:
    """Follows one request from the moment that it goes to the engine. Times are by time.monotonic."""

    def __init__(self, series: Series, arrived: float, held_seconds: float, first_run: "Timer | None") -> None:
        """`first_run` is the request's timer on an engine that died. What it has counted is not counted again."""
        self.first_token_seconds: float | None = None
        self._series, self._arrived, self._submitted = series, arrived, time.monotonic()
        self._sequences: dict[int, _SequenceTiming] = {}
        self._counted: dict[int, _SequenceTiming] = first_run._sequences if first_run else {}
        self._held_seconds = held_seconds
        self._is_pooled = False
        if first_run is None:
            series.histograms["hotseat_request_validation_seconds"].observe(self._submitted - arrived - held_seconds)

    def count(self, sequence: int, prompt_tokens: int, delta: Delta) -> None:
        now = time.monotonic()
        if timing := self._sequences.get(sequence):
            self._observe("inter_token_latency_seconds", now - timing.last_at)
            self._observe("time_per_output_token_seconds", now - timing.last_at)
        else:
            timing = self._sequences[sequence] = _SequenceTiming(
                min(self._submitted + delta.queue_seconds, now), now, now
            )
            self.first_token_seconds = self.first_token_seconds or now - self._arrived
            if sequence not in self._counted:
                self._observe("time_to_first_token_seconds", now - self._arrived)
        timing.last_at, timing.tokens = now, timing.tokens + (delta.sample is not None)
        if delta.finish_reason is None:
            return
        timing.is_finished = True
        self._is_pooled = delta.embedding is not None
        if sequence in self._counted and self._counted[sequence].is_finished:
            return
        began, decoding = self._submitted + delta.queue_seconds, now - timing.first_at
        self._series.finished[delta.finish_reason].inc()
        self._observe("e2e_request_latency_seconds", now - self._arrived)
        self._observe("request_queue_time_seconds", delta.queue_seconds)
        self._observe("request_inference_time_seconds", now - began)
        self._observe("request_prefill_time_seconds", timing.first_at - began)
        self._observe("request_decode_time_seconds", decoding)
        self._observe("request_prompt_tokens", prompt_tokens)
        self._observe("request_generation_tokens", timing.tokens)
        if timing.tokens > 1:
            self._observe("request_time_per_output_token_seconds", decoding / (timing.tokens - 1))

    def finish(self) -> None:
        self._series.histograms["hotseat_request_held_seconds"].observe(self._held_seconds)
        begun = self._sequences.values()
        if begun and all(timing.is_finished for timing in begun):
            self._observe("request_max_num_generation_tokens", max(timing.tokens for timing in begun))
        else:
            self._series.finished["abort"].inc()

    def phases(self) -> list[Phase]:
        """Of several sequences, the first to begin a phase begins it for the request."""
        if not (timings := self._sequences.values()):
            # The engine tells how long a sequence queued only with its first token.
            return [Phase("queue or prefill", self._submitted, time.monotonic())]
        began, first = min(each.began_at for each in timings), min(each.first_at for each in timings)
        queue, last = Phase("queue", self._submitted, began), max(each.last_at for each in timings)
        if self._is_pooled:
            return [queue, Phase("prefill", began, last)]
        return [queue, Phase("prefill", began, first), Phase("decode", first, last)]

    def _observe(self, name: str, value: float) -> None:
        self._series.histograms[f"vllm:{name}"].observe(value)


class AdapterUse:
    """Tracks the adapters that requests are using. An inference gateway routes by this."""

    def __init__(self) -> None:
        self._requests: dict[Timer, set[str]] = {}

    @contextmanager
    def track(self, names: set[str], timer: Timer) -> Iterator[None]:
        self._requests[timer] = names
        try:
            yield
        finally:
            del self._requests[timer]

    def labels(self, loaded: int) -> dict[str, str]:
        """A request counts as waiting until its first token. All `loaded` adapters can share a batch."""
        running: set[str] = set()
        waiting: set[str] = set()
        for timer, names in self._requests.items():
            (waiting if timer.first_token_seconds is None else running).update(names)
        return {
            "max_lora": str(loaded),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
