"""Adds to the status which model is where, in what state."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Any

from hotseat_operator.planning.observed import Observed
from hotseat_operator.workloads.names import timestamp
from hotseat_spec.server_status import ModelState
from hotseat_spec.status import MAX_LISTED_PODS, EntryStatus, ModelServerStatus

REFRESH_SECONDS = 5.0
"""Each write of the status wakes the operator, so models that park and wake are not recorded more often than this."""

_MAX_NAMES = 3
_MAX_PLACEMENTS = 12
_BY_PRECEDENCE = (ModelState.LOADED, ModelState.PARKED, ModelState.LOADING, ModelState.FAILED, ModelState.UNLOADED)
_PLACEMENT: dict[str, Any] = {
    **dict.fromkeys(("model", "placement", "placed_at", "last_events"), True),
    "models": {"__all__": {"state", "loaded", "parked", "loaded_replicas", "parked_replicas"}},
}


def add(status: ModelServerStatus, before: ModelServerStatus, observed: Observed) -> ModelServerStatus:
    """For a status with a list of models."""
    age = observed.seconds_since(datetime.fromisoformat(before.placed_at)) if before.placed_at else REFRESH_SECONDS
    if 0 <= age < REFRESH_SECONDS and status.model_dump(exclude=_PLACEMENT) == before.model_dump(exclude=_PLACEMENT):
        return before
    pods: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for pod in observed.replicas:
        for name, model in pod.models.items():
            pods[name][model.state].append(pod.name)
    models = tuple(_placed(model, pods[model.name]) for model in status.models)
    placed_at = before.placed_at if models == before.models else timestamp(observed.now)
    return status.model_copy(update={"models": models, "placement": _placement(models), "placed_at": placed_at})


def summary(models: tuple[EntryStatus, ...]) -> str:
    """For the Model column, as in `chat,code,embed,+9 (4 Loaded, 7 Parked, 1 Failed)`."""
    names = [model.name for model in models[:_MAX_NAMES]]
    names += [f"+{len(models) - _MAX_NAMES}"] * (len(models) > _MAX_NAMES)
    counts = Counter(model.state for model in models)
    return f"{','.join(names)} ({', '.join(f'{counts[state]} {state}' for state in _BY_PRECEDENCE if counts[state])})"


def _placed(model: EntryStatus, pods: dict[str, list[str]]) -> EntryStatus:
    has_failed = model.failure is not None and model.last_good is None
    states = [state for state in _BY_PRECEDENCE if pods[state]]
    loaded, parked = pods[ModelState.LOADED], pods[ModelState.PARKED]
    fields = {
        "state": str(ModelState.FAILED if has_failed else next(iter(states), ModelState.UNLOADED)),
        "loaded": tuple(loaded[:MAX_LISTED_PODS]),
        "parked": tuple(parked[:MAX_LISTED_PODS]),
        "loaded_replicas": len(loaded),
        "parked_replicas": len(parked),
    }
    return model.model_copy(update=fields)


def _placement(models: tuple[EntryStatus, ...]) -> str:
    """As in `chat=Loaded(x7k2p,9qd4m) embed=Parked(x7k2p)`, where each pod goes by the end of its name."""

    def describe(model: EntryStatus) -> str:
        pods, count = model.loaded or model.parked, model.loaded_replicas or model.parked_replicas
        names = [pod.rpartition("-")[2] for pod in pods[:_MAX_NAMES]] + [f"+{count - _MAX_NAMES}"] * (
            count > _MAX_NAMES
        )
        return f"{model.name}={model.state}" + (f"({','.join(names)})" if names else "")

    rest = [f"+{len(models) - _MAX_PLACEMENTS}"] * (len(models) > _MAX_PLACEMENTS)
    return " ".join([*map(describe, models[:_MAX_PLACEMENTS]), *rest])
