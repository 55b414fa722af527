"""Chooses the pod for each request. It does no I/O and reads no clock, so a simulation can drive it.

Routers do not talk to each other. They agree because they read the same statuses, compare pods only in coarse steps,
and break ties by rendezvous hashing.
"""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from hotseat_router.replica import Replica, Room, Warmth, is_switching
from hotseat_spec.server_status import ModelState, ModelStatus, ServerPhase, ServerStatus

BUSY_REQUESTS = 4
"""A model is given another replica when it has had more than this many requests at once for each that it has."""
# A model's demand follows its load quickly upwards and slowly downwards, so that its replicas do not come and go.
_RISE_SECONDS, _FALL_SECONDS = 3.0, 30.0
_GROWTH_PAUSE_SECONDS = 10.0
# A pod is passed over when its load is above factor * (the mean of the others) + slack. Leaving the pod that is known
# to have a conversation costs a prefill, so that bound is looser.
_BOUND, _KNOWN_BOUND = (1.25, 2), (1.5, 4)
_MAX_CONVERSATIONS = 50_000
_MAX_DEMANDS = 4096


class Affinity(StrEnum):
    NONE = "none"
    """The request is part of no conversation."""
    NEW = "new"
    """This router has not seen the conversation before."""
    KEPT = "kept"
    MOVED = "moved"


class _Option(NamedTuple):
    replica: Replica
    model: ModelStatus


@dataclass(frozen=True)
class Choice:
    replica: Replica
    model: ModelStatus
    """As of the pod's latest status. If it is not `accepting`, the pod was chosen to say why the model failed."""
    affinity: Affinity

    @property
    def pod(self) -> str:
        return self.replica.name


@dataclass
class _Demand:
    sampled_at: float
    level: float = 0
    grown_at: float = -math.inf

    def sample(self, load: int, now: float) -> None:
        seconds = _RISE_SECONDS if load > self.level else _FALL_SECONDS
        self.level += (load - self.level) * (1 - math.exp((self.sampled_at - now) / seconds))
        self.sampled_at = now


class Balancer:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}
        self._conversations: OrderedDict[int, str] = OrderedDict()
        self._demands: dict[str, _Demand] = {}

    def update(self, pod: str, status: ServerStatus, asked_at: float) -> None:
        if status.phase == ServerPhase.STOPPING:
            self.remove(pod)
        elif pod in self.replicas:
            self.replicas[pod].update(status, asked_at)
        else:
            self.replicas[pod] = Replica(pod, status, asked_at)

    def remove(self, pod: str) -> None:
        self.replicas.pop(pod, None)

    def has(self, name: str | None) -> bool:
        """Whether some pod has a model of this name, or may have."""
        return any(replica.find(name) for replica in self.replicas.values())

    def ranked(self, name: str | None = None) -> list[Replica]:
        """All pods, with the best first, for a request that does not run the model."""

        def rank(replica: Replica) -> tuple[bool, bool, Warmth, int]:
            model = replica.find(name)
            warmth = replica.warmth(model) if model else Warmth.UNLOADED
            return model is None, not replica.status.ready, warmth, replica.load

        return sorted(self.replicas.values(), key=rank)

    def choose(
        self, name: str | None, now: float, marks: Sequence[int] = (), exclude: Collection[str] = ()
    ) -> Choice | None:
        """The pod for a request, which counts as running there until `finish`. None means that it has to wait.

        `marks` identify its conversation. The first is remembered, and any may match that of an earlier request.
        """
        having = [_Option(each, model) for each in self.replicas.values() if (model := each.find(name))]
        options = [each for each in having if each.model.accepting and each.replica.name not in exclude]
        options = [each for each in options if each.replica.status.ready] or options
        if options:
            (replica, model), affinity = self._choose_among(options, now, marks)
        elif having and all(_has_failed(each.model) for each in having) and having[0].replica.name not in exclude:
            (replica, model), affinity = having[0], Affinity.NONE
        else:
            return None
        replica.begin(model.name)
        return Choice(replica, model, affinity)

    def take(self, pod: str, name: str | None) -> Choice | None:
        """As `choose`, for a request that only this pod can answer, whatever its load and the model's state."""
        if (replica := self.replicas.get(pod)) is None or (model := replica.find(name)) is None:
            return None
        replica.begin(model.name)
        return Choice(replica, model, Affinity.NONE)

    def pods_with(self, name: str | None, *states: ModelState) -> list[str]:
        """The ready pods that have the model in one of these states, with the best first."""
        ready = (each for each in self.ranked(name) if each.status.ready)
        return [each.name for each in ready if (model := each.find(name)) and model.state in states]

    def finish(self, choice: Choice, now: float) -> None:
        choice.replica.end(choice.model.name, now)

    def _choose_among(self, options: list[_Option], now: float, marks: Sequence[int]) -> tuple[_Option, Affinity]:
        # While a model is being renamed, pods differ on its name.
        model = min(each.model.name for each in options)
        demand = self._demand(model, sum(each.replica.load_of(each.model) for each in options), now)
        tiers: dict[Warmth, list[_Option]] = {}
        for each in options:
            tiers.setdefault(each.replica.warmth(each.model), []).append(each)
        warmth = min(tiers)
        best = tiers[warmth]
        keys = [hash((model, mark)) for mark in marks]
        known = next(filter(None, map(self._conversations.get, keys)), None)
        home = next((each for each in best if each.replica.name == known and not is_switching(each.model)), None)
        if home and _is_within(_KNOWN_BOUND, home, _total_load(best), len(best)):
            chosen = home
        elif warmth in (Warmth.PARKED, Warmth.UNLOADED):
            chosen = self._place(model, best)[0]
        else:
            chosen = self._grow(model, tiers, demand, now) or _spread(_in_use(model, best, demand), marks)
        if not keys:
            return chosen, Affinity.NONE
        self._conversations[keys[0]] = chosen.replica.name
        self._conversations.move_to_end(keys[0])
        if len(self._conversations) > _MAX_CONVERSATIONS:
            self._conversations.popitem(last=False)
        if known is None:
            return chosen, Affinity.NEW
        return chosen, Affinity.KEPT if known == chosen.replica.name else Affinity.MOVED

    def _demand(self, model: str, load: int, now: float) -> _Demand:
        if len(self._demands) > _MAX_DEMANDS:
            self._demands.clear()
        demand = self._demands.setdefault(model, _Demand(now))
        demand.sample(load, now)
        return demand

    def _place(self, model: str, options: list[_Option]) -> tuple[_Option, Room]:
        """The pod that should load or wake the model."""
        # Pods come from one template, so what has fitted in one fits in all.
        capacity = max(replica.max_loaded_bytes for replica in self.replicas.values())
        needed = max(each.model.bytes for each in options) or _mean_bytes(options[0].replica) or 1
        total = _total_load(options)

        def cost(each: _Option) -> tuple[Room, bool, bytes]:
            is_overloaded = not _is_within(_BOUND, each, total, len(options))
            return each.replica.room(needed, capacity), is_overloaded, _rendezvous(model, each)

        chosen = min(options, key=cost)
        return chosen, cost(chosen)[0]

    def _grow(self, model: str, tiers: dict[Warmth, list[_Option]], demand: _Demand, now: float) -> _Option | None:
        """A further pod for a busy model. They are added one at a time, and only where no busy model must make way."""
        loaded = tiers.get(Warmth.LOADED)
        if not loaded or Warmth.LOADING in tiers or now - demand.grown_at < _GROWTH_PAUSE_SECONDS:
            return None
        least = min(each.replica.load for each in loaded)
        if demand.level <= BUSY_REQUESTS * len(loaded) or least < BUSY_REQUESTS:
            return None
        for warmth in (Warmth.PARKED, Warmth.UNLOADED):
            if quiet := [each for each in tiers.get(warmth, ()) if 2 * each.replica.load <= least]:
                chosen, room = self._place(model, quiet)
                if room is not Room.WAITS_FOR_BUSY:
                    demand.grown_at = now
                    return chosen
        return None


def _in_use(model: str, options: list[_Option], demand: _Demand) -> list[_Option]:
    """Leaves out copies that the model does not need, where others want the memory, so that they become idle."""
    load = sum(each.replica.load_of(each.model) for each in options)
    # Half of the load that adds a replica keeps it in use.
    needed = max(math.ceil(2 * demand.level / BUSY_REQUESTS), load // BUSY_REQUESTS + 1)
    if needed >= len(options):
        return options
    ordered = sorted(options, key=lambda each: (is_switching(each.model), _rendezvous(model, each)))
    return ordered[:needed] + [each for each in ordered[needed:] if not each.replica.is_crowded or each.model.pinned]


def _spread(options: list[_Option], marks: Sequence[int]) -> _Option:
    """The conversation's first pod that is within the bound on load. The least loaded pod always is."""
    total = _total_load(options)
    within = [each for each in options if _is_within(_BOUND, each, total, len(options))]
    if marks:
        return min(within, key=lambda each: (is_switching(each.model), _rendezvous(marks[0], each)))
    return min(within, key=lambda each: (is_switching(each.model), each.replica.load))


def _is_within(bound: tuple[float, int], option: _Option, total: int, count: int) -> bool:
    (factor, slack), load = bound, option.replica.load
    return count == 1 or load <= factor * (total - load) / (count - 1) + slack


def _total_load(options: list[_Option]) -> int:
    return sum(each.replica.load for each in options)


def _mean_bytes(replica: Replica) -> int:
    sizes = [model.bytes for model in replica.models if model.bytes]
    return sum(sizes) // max(len(sizes), 1)


def _rendezvous(key: str | int, option: _Option) -> bytes:
    return hashlib.blake2b(f"{key}/{option.replica.name}".encode(), digest_size=8).digest()


def _has_failed(model: ModelStatus) -> bool:
    return model.state == ModelState.FAILED and not (model.error and model.error.transient)
