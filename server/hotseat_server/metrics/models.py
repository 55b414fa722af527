"""Where each model of a host is, and what has happened to it. These series are few, so every model has them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily

from hotseat_server.hosting.interfaces import MetricLabels, Move
from hotseat_spec.server_status import ModelStatus


@dataclass
class _Counts:
    switches: Counter[str] = field(default_factory=Counter)
    """By result."""
    deaths: int = 0
    moves: dict[Move, tuple[int, float]] = field(default_factory=lambda: dict.fromkeys(get_args(Move), (0, 0.0)))
    """Their number, and their seconds in all."""


class ModelMetrics:
    """A model's counters start at 0 with its first event, which is an attempt to load it."""

    def __init__(self) -> None:
        self._counts: dict[str, _Counts] = {}

    def count_switch(self, labels: MetricLabels, result: str) -> None:
        self._of(labels).switches[result] += 1

    def count_death(self, labels: MetricLabels) -> None:
        self._of(labels).deaths += 1

    def count_move(self, labels: MetricLabels, move: Move, seconds: float) -> None:
        moves = self._of(labels).moves
        count, total = moves[move]
        moves[move] = count + 1, total + seconds

    def keep_only(self, model_names: Collection[str]) -> None:
        self._counts = {name: counts for name, counts in self._counts.items() if name in model_names}

    def collect(self, models: Sequence[ModelStatus]) -> Iterator[Metric]:
        by_name = ["model_name"]
        state = GaugeMetricFamily("hotseat_model_state", "1 for the model's state.", labels=[*by_name, "state"])
        size = GaugeMetricFamily("hotseat_model_bytes", "The memory that the model takes if loaded.", labels=by_name)
        parked = GaugeMetricFamily("hotseat_model_parked_bytes", "Its copy in host memory.", labels=by_name)
        for model in models:
            state.add_metric([model.name, model.state], 1)
            size.add_metric([model.name], model.bytes)
            parked.add_metric([model.name], model.parked_bytes)
        yield from (state, size, parked)

        moves = SummaryMetricFamily(
            "hotseat_model_move_seconds", "Parking, waking, loading and unloading.", labels=[*by_name, "move"]
        )
        switches = CounterMetricFamily(
            "hotseat_model_switches", "Attempts to serve a revision of the model.", labels=[*by_name, "result"]
        )
        deaths = CounterMetricFamily("hotseat_model_engine_deaths", "Times that its engine died.", labels=by_name)
        for name, counts in self._counts.items():
            for move, (count, seconds) in counts.moves.items():
                moves.add_metric([name, move], count, seconds)
            for result in ("succeeded", "failed"):
                switches.add_metric([name, result], counts.switches[result])
            deaths.add_metric([name], counts.deaths)
        yield from (moves, switches, deaths)

    def _of(self, labels: MetricLabels) -> _Counts:
        return self._counts.setdefault(labels.model_name, _Counts())
