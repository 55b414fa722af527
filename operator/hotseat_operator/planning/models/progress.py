"""Puts the entries' rollouts into words: status.models, and their part of the conditions and Events."""

from collections.abc import Sequence

from hotseat_operator.planning.actions import PostEvent
from hotseat_operator.planning.entry import EntryRollout
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.planning.rollout import Rollout
from hotseat_spec.server_status import Progress
from hotseat_spec.status import EntryStatus, ModelServerStatus, Phase

_MAX_NAMES = 5
_MAX_MESSAGE_LENGTH = 600


def statuses(rollout: Rollout, observed: Observed) -> tuple[EntryStatus, ...]:
    """All but where each model is, which `placement` adds."""
    pods = rollout.list_pods(observed.replicas)
    return tuple(_status(entry, pods, rollout) for entry in rollout.models)


def describe(models: Sequence[EntryStatus], rollout: Rollout) -> tuple[Phase, Explanation] | None:
    """What a user most needs to know of the entries. None if all are Ready."""
    if stalled := _in_phase(models, "Stalled"):
        return "Stalled", _stall(stalled[0], stalled)
    if switching := _in_phase(models, "Switching"):
        return "Switching", Explanation("Switching", f"Switching {_names(switching)}.")
    if starting := _in_phase(models, "Starting"):
        return "Starting", Explanation("Starting", f"Starting {_names(starting)}.")
    if paused := _in_phase(models, "Paused"):
        held = f"The rollout of {_names(paused)} is held back."
        if rollout.spec.rollout.paused:
            return "Paused", Explanation("Paused", f"{held} Unset rollout.paused to go on.")
        return "Paused", Explanation("Partitioned", f"{held} Raise or unset rollout.partition to go on.")
    if _in_phase(models, "Updating"):
        return "Updating", Explanation("ApplyingSettings", "Passing the new settings to the pods.")
    return None


def events(before: ModelServerStatus, after: ModelServerStatus) -> tuple[PostEvent, ...]:
    """A Warning for each of the first few models that have newly stalled, or have failed again."""
    known = {model.name: (model.reason, model.failure) for model in _in_phase(before.models, "Stalled")}
    stalled = _in_phase(after.models, "Stalled")
    found = []
    for model in [each for each in stalled if known.get(each.name) != (each.reason, each.failure)][:_MAX_NAMES]:
        why, good = _stall(model, stalled), model.last_good
        returning = f"Returning {model.name} to {good.model.source}: " if good and model.failure else ""
        found.append(PostEvent("Warning", why.reason, returning + why.message))
    return tuple(found)


def download_text(download: Progress | None) -> str | None:
    """Moves in steps of 10%, since each change is a write to the API server."""
    if download is None or download.total_bytes <= 0:
        return None
    total = download.total_bytes
    size = f"{total / 2**30:.1f} GiB" if total >= 2**30 else f"{total / 2**20:.0f} MiB"
    return f"Downloaded {download.done_bytes * 10 // total * 10}% of {size}"


def _in_phase(models: Sequence[EntryStatus], phase: Phase) -> list[EntryStatus]:
    return [model for model in models if model.phase == phase]


def _names(models: Sequence[EntryStatus]) -> str:
    names = ", ".join(model.name for model in models[:_MAX_NAMES])
    rest = f" and {len(models) - _MAX_NAMES} more" if len(models) > _MAX_NAMES else ""
    return f"model{'s' * (len(models) > 1)} {names}{rest}"


def _stall(model: EntryStatus, stalled: Sequence[EntryStatus]) -> Explanation:
    others = [each for each in stalled if each is not model]
    further = f" Also stalled ({len(others)}): {_names(others)}." if others else ""
    return Explanation(model.reason or "Stalled", f"Model {model.name}: {model.message}{further}")


def _status(entry: EntryRollout, pods: list[Pod], rollout: Rollout) -> EntryStatus:
    why = entry.failure or entry.missing_pvc or next(filter(None, map(entry.error_of, pods)), None)
    trouble = Explanation(why.reason, why.message).shortened(_MAX_MESSAGE_LENGTH) if why else None
    answering = entry.last_good or entry.wanted
    status = EntryStatus(
        name=entry.name,
        phase="Stalled" if trouble else _phase(entry, pods, rollout),
        source=answering.model.source,
        wanted=entry.wanted.status(),
        attempt=entry.attempt,
    )
    optional = {
        "reason": trouble and trouble.reason,
        "message": trouble and trouble.message,
        "revision": entry.last_good and entry.last_good.id,
        "home": entry.home,
        "progress": download_text(_download_at_home(entry, pods)),
        "pinned": entry.pinned,
        "last_good": entry.last_good,
        "previous": entry.previous,
        "vector_space": entry.vector_space,
        "capabilities": entry.capabilities,
        "is_broken": entry.is_broken,
        "failure": entry.failure,
        "spec_hash": entry.spec_hash,
        "switches": entry.switches,
    }
    return status.model_copy(update={name: value for name, value in optional.items() if value})


def _download_at_home(entry: EntryRollout, pods: list[Pod]) -> Progress | None:
    model = next((pod.models.get(entry.name) for pod in pods if pod.name == entry.home), None)
    return model.progress if model and model.progress and model.progress.step == "Downloading" else None


def _phase(entry: EntryRollout, pods: list[Pod], rollout: Rollout) -> Phase:
    if entry.last_good is None:
        return "Starting"
    if entry.is_new:
        limit, admitted = rollout.max_updated, [pod for pod in pods if entry.is_assigned(pod)]
        is_held = limit is not None and len(admitted) >= limit and all(map(entry.has_arrived, admitted))
        return "Paused" if is_held or not entry.is_mounted else "Switching"
    if rollout.spec.replicas and not rollout.only_proves and not any(map(entry.serves, pods)):
        return "Starting"
    running = [pod for pod in pods if pod.server]
    # A request may load the model in a pod at any time, which is no part of a rollout.
    if any(entry.is_resident(pod) and pod.models[entry.name].serving and not entry.serves(pod) for pod in running):
        return "Switching"
    return "Ready" if all(map(entry.has_read, running)) else "Updating"
