"""/status and /v1/models on the API port, which speak for all pods as if they were one server."""

import json
import time
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from hotseat_router.fleet import Fleet
from hotseat_spec.server_status import ModelState, ModelStatus, ServerPhase, ServerStatus

Entries = dict[str, dict[str, Any]]

_STATES_BEST_FIRST = (ModelState.LOADED, ModelState.LOADING, ModelState.PARKED, ModelState.UNLOADED, ModelState.FAILED)
_RANKS: dict[str, int] = {state: rank for rank, state in enumerate(_STATES_BEST_FIRST)}
_STARTED = int(time.time())


def best_models(fleet: Fleet) -> list[ModelStatus]:
    """Each model as the pod that has it in the best state reports it, with the requests of all pods."""
    routes, replicas = fleet.routes, fleet.balancer.ranked()
    first = routes.models[0].name if routes.models else routes.name
    reports: dict[str, list[ModelStatus]] = {}
    for replica in replicas:
        for model in replica.models:
            # A server calls its only model by the ModelServer's name, and an old one by none.
            is_only = len(replica.models) == 1 and model.name in ("", routes.name)
            reports.setdefault(first if is_only else model.name, []).append(model)
    if not any(replica.status.ready for replica in replicas):
        for each in routes.models:
            names, is_held = each.aliases + each.adapters, routes.no_pods is None
            absent = ModelStatus(name=each.name, state=ModelState.UNLOADED, names=names, accepting=is_held)
            reports.setdefault(each.name, [absent])
    return [_merged(name, models) for name, models in reports.items()]


def _merged(name: str, models: list[ModelStatus]) -> ModelStatus:
    best = min(models, key=lambda each: _RANKS.get(each.state, len(_RANKS)))
    totals = {
        "name": name,
        "names": tuple(dict.fromkeys(name for each in (best, *models) for name in each.names)),
        "running": sum(each.running for each in models),
        "waiting": sum(each.waiting for each in models),
        "idle_seconds": min((each.idle_seconds for each in models if each.idle_seconds is not None), default=None),
    }
    return best.model_copy(update=totals)


def server_status(fleet: Fleet, idle_seconds: float) -> ServerStatus:
    """With no pod it is ready all the same, if a request would be held until one starts."""
    ranked = fleet.balancer.ranked()
    phase = ServerPhase.STARTING if fleet.routes.pods else ServerPhase.IDLE
    status = ranked[0].status if ranked else ServerStatus(phase=phase, ready=False)
    is_ready = status.ready or (fleet.routes.no_pods is None and status.phase != ServerPhase.FAILED)
    own = {"ready": is_ready, "models": tuple(best_models(fleet)), "hostname": None, "idle_seconds": idle_seconds}
    return status.model_copy(update=own)


def entries_of(answer: web.Response) -> Entries | None:
    """The entries in a pod's answer to /v1/models or /v1/models/NAME. None if it is an error, or cannot be read."""
    try:
        body = json.loads(answer.body if isinstance(answer.body, bytes) else b"")
        return {entry["id"]: entry for entry in body.get("data", [body])}
    except (ValueError, KeyError):
        return None


def model_list(fleet: Fleet, of_pod: Entries, *, is_anthropic: bool) -> Entries:
    """One pod's list, with the models that only others have and with the best states. With no pod, the routes' list."""
    models, entries = best_models(fleet), dict(of_pod)
    listed = {each.name: each for each in fleet.routes.models}
    for model in models:
        if model.name not in entries and not (len(models) == 1 and of_pod):
            others = listed.get(model.name)
            entries |= {name: _entry(name, model) for name in (model.name, *(others.aliases if others else ()))}
            entries |= {name: _entry(name, model, model.name) for name in (others.adapters if others else ())}
    if is_anthropic:
        entries = {name: _anthropic_fields(name) | entry for name, entry in entries.items()}
    states = {name: model.state for model in models for name in (*model.names, model.name)}
    return {name: entry | ({"state": states[name]} if name in states else {}) for name, entry in entries.items()}


def _anthropic_fields(name: str) -> dict[str, Any]:
    created = datetime.fromtimestamp(_STARTED, UTC).isoformat()
    return {
        "type": "model",
        "display_name": name,
        "lifecycle": "active",
        "max_input_tokens": None,
        "created_at": created,
    }


def _entry(name: str, model: ModelStatus, parent: str | None = None) -> dict[str, Any]:
    about = {"object": "model", "created": _STARTED, "owned_by": "hotseat", "max_model_len": None, "parent": parent}
    return {"id": name, **about, "state": model.state}
