"""What a router knows of one pod: its latest status, and what the router has sent it since. There is no I/O here."""

import math
from collections import Counter
from enum import IntEnum

from hotseat_spec.server_status import ModelState, ModelStatus, ServerPhase, ServerStatus

# A status may have been taken just before a request arrived, so a model counts as wanted there for this much longer.
_STATUS_LAG_SECONDS = 1.0
_LONG_IDLE_SECONDS = 30.0


class Warmth(IntEnum):
    """How soon a request would start, with the soonest first."""

    LOADED = 0
    LOADING = 1
    PARKED = 2
    RELOADING = 3
    """The engine is being replaced or restarted, which takes longer than waking a parked one."""
    UNLOADED = 4


class Room(IntEnum):
    """What it costs a pod to load one more model, with the cheapest first."""

    FREE = 0
    EVICTS_LONG_IDLE = 1
    EVICTS_IDLE = 2
    WAITS_FOR_BUSY = 3


class Replica:
    def __init__(self, name: str, status: ServerStatus, asked_at: float) -> None:
        self.name = name
        self.max_loaded_bytes = 0
        """The most that was ever loaded at once. A status does not say how much would fit, but at least this does."""
        self._sent: Counter[str] = Counter()
        self._last_used: dict[str, float] = {}
        self.update(status, asked_at)

    def update(self, status: ServerStatus, asked_at: float) -> None:
        self.status = status
        self.models = status.models or (_only_model(status),)
        self._by_name = {name: model for model in self.models for name in model.names}
        self._by_name |= {model.name: model for model in self.models}
        self._last_used = {name: at for name, at in self._last_used.items() if at > asked_at - _STATUS_LAG_SECONDS}
        # What the status counts beyond this router's own requests came from other routers.
        counts = ((model.name, model.running + model.waiting - self._sent[model.name]) for model in self.models)
        self._from_others = {name: count for name, count in counts if count > 0}
        self.load = sum(self._from_others.values()) + self._sent.total()
        self._resident = [model for model in self.models if model.state in (ModelState.LOADED, ModelState.LOADING)]
        loaded_bytes = sum(model.bytes for model in self._resident if model.state == ModelState.LOADED)
        self.max_loaded_bytes = max(self.max_loaded_bytes, loaded_bytes)
        self.is_crowded = any(model.state in (ModelState.PARKED, ModelState.UNLOADED) for model in self.models)
        """Some model is out of its memory, so a needless copy of another one has a cost."""

    def find(self, name: str | None) -> ModelStatus | None:
        """The model that would answer to this name. A pod that is too old to give its names may have any."""
        if not name or not self.status.models:
            return self.models[0]
        return next(filter(None, map(self._by_name.get, spellings(name))), None)

    def begin(self, model: str) -> None:
        self._sent[model] += 1
        self.load += 1

    def end(self, model: str, now: float) -> None:
        self._sent[model] -= 1
        self.load -= 1
        self._last_used[model] = now
        if not self._sent[model]:
            del self._sent[model]

    def load_of(self, model: ModelStatus) -> int:
        return self._sent[model.name] + self._from_others.get(model.name, 0)

    def warmth(self, model: ModelStatus) -> Warmth:
        if model.state == ModelState.LOADED:
            return Warmth.LOADED
        if model.state == ModelState.LOADING:
            return Warmth.RELOADING if self.status.restarting or is_switching(model) else Warmth.LOADING
        if self.load_of(model) or model.name in self._last_used:
            return Warmth.LOADING
        return Warmth.PARKED if model.state == ModelState.PARKED else Warmth.UNLOADED

    def room(self, needed: int, capacity: int) -> Room:
        """A model whose size is not known yet is taken to need as much as the new one."""
        resident = {model.name: model for model in self._resident}
        wanted = (*self._sent, *self._from_others, *self._last_used)
        resident |= {name: self._by_name[name] for name in wanted if name in self._by_name}
        free = capacity - sum(model.bytes or needed for model in resident.values())
        if not resident or free >= needed:
            return Room.FREE
        evictable = [model for model in resident.values() if not model.pinned and not self.load_of(model)]
        for room, seconds in ((Room.EVICTS_LONG_IDLE, _LONG_IDLE_SECONDS), (Room.EVICTS_IDLE, 0)):
            if free + sum(each.bytes or needed for each in evictable if self._idle_seconds(each) >= seconds) >= needed:
                return room
        return Room.WAITS_FOR_BUSY

    def _idle_seconds(self, model: ModelStatus) -> float:
        if model.name in self._last_used or model.state == ModelState.LOADING:
            return 0
        return math.inf if model.idle_seconds is None else model.idle_seconds


def spellings(name: str) -> tuple[str, ...]:
    """The name, and what would be the base if it is written as BASE:ADAPTER. Either part may have colons too."""
    return (name, name.rpartition(":")[0], name.partition(":")[0]) if ":" in name else (name,)


def is_switching(model: ModelStatus) -> bool:
    return model.is_busy and bool(model.wanted and model.serving and model.wanted.id != model.serving.id)


def _only_model(status: ServerStatus) -> ModelStatus:
    """The model of a server that is too old to list it."""
    idle = ModelState.FAILED if status.phase == ServerPhase.FAILED else ModelState.LOADING
    return ModelStatus(
        name="",
        state=ModelState.LOADED if status.serving else idle,
        error=status.error,
        accepting=status.ready or status.restarting or status.serving is not None,
        wanted=status.wanted,
        serving=status.serving,
        is_busy=status.phase not in (ServerPhase.SERVING, ServerPhase.FAILED),
    )
