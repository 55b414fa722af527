"""Says how the entries of spec.models share a replica, by the rules of the server's own ledger."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from hotseat_engine.api.errors import ModelError, need_text, size_text
from hotseat_engine.preview import Preview, ample_machine, machine_for
from hotseat_engine.spec.plan import MAX_GPU_SHARE, Plan
from hotseat_server.check.findings import Finding, failure, unchecked
from hotseat_server.check.fit import size_on_device
from hotseat_server.check.gpus import GPU_GIBIBYTES, Gpu
from hotseat_spec.settings import EngineSettings, ModelServerSpec

_MAX_NAMES = 5


@dataclass(frozen=True, eq=False)
class Sized:
    """A model that can be planned. Entries with the same settings share one, so that it is planned once."""

    preview: Preview
    on_gpu: bool


@dataclass(frozen=True)
class _Entry:
    name: str
    is_pinned: bool
    engine: EngineSettings
    plan: Plan


def check_sharing(
    spec: ModelServerSpec, models: Mapping[str, Sized], gpus: Sequence[Gpu], memory: int | None
) -> Iterator[Finding]:
    """`models` has the entries whose size is known, by name."""
    if not any(model.on_gpu for model in models.values()):
        where = f"On a CPU with {size_text(memory) if memory else 'no memory limit'}"
        yield from _report(spec, _planned(spec, models, None, memory), where)
        return
    if not gpus:
        if (smallest := _smallest_gpu(spec, models)) is None:
            yield unchecked(
                "No known GPU has room for each model beside the pinned ones. --gpu checks the one you have."
            )
            return
        yield Finding("sharing", f"{smallest.name} is the smallest known GPU on which each model gets all its context.")
        gpus = [smallest]
    for gpu in gpus:
        yield from _report(spec, _planned(spec, models, gpu, memory), f"On {gpu.name} ({size_text(gpu.size)})")


def _planned(spec: ModelServerSpec, models: Mapping[str, Sized], gpu: Gpu | None, memory: int | None) -> list[_Entry]:
    """Leaves out the entries that do not fit even alone. Their own findings say so."""
    plans = {}
    for model in set(models.values()):
        gpu_bytes = gpu.size if gpu and model.on_gpu else None
        with contextlib.suppress(ModelError):
            plans[model] = model.preview.plan(machine_for(model.preview.engine, gpu_bytes, memory))
    known = [(entry, models[entry.name]) for entry in spec.models if models.get(entry.name) in plans]
    return [_Entry(entry.name, entry.pinned, model.preview.engine, plans[model]) for entry, model in known]


def _smallest_gpu(spec: ModelServerSpec, models: Mapping[str, Sized]) -> Gpu | None:
    previews = [model.preview for model in set(models.values()) if model.on_gpu]
    least = max(preview.plan(ample_machine(preview.engine, on_gpu=True)).min_bytes for preview in previews)
    for name, gibibytes in GPU_GIBIBYTES.items():
        if (gpu := Gpu(name, int(gibibytes * 2**30))).size >= least:
            entries = _planned(spec, models, gpu, memory=None)
            pinned = [entry for entry in entries if entry.is_pinned]
            if _can_load(pinned) and all(_can_load([each, *pinned]) for each in entries if not each.is_pinned):
                return gpu
    return None


def _report(spec: ModelServerSpec, entries: list[_Entry], where: str) -> Iterator[Finding]:
    if not entries:
        return
    counted = {entry.name for entry in entries}
    if unknown := [entry.name for entry in spec.models if entry.name not in counted]:
        yield Finding("sharing", f"{where}: what follows does not count {_listed(unknown)}.")
    pinned = [entry for entry in entries if entry.is_pinned]
    others = sorted((entry for entry in entries if not entry.is_pinned), key=lambda entry: _weight(entry.plan))
    if not _can_load(pinned):
        yield failure(f"{where}: the pinned models do not fit together. {_too_much(pinned)}")
        yield from _advice(pinned, where)
        return
    if stuck := [entry for entry in others if not _can_load([entry, *pinned])]:
        problem = f"{where}: {_listed(entry.name for entry in stuck)} could never load beside the pinned models."
        yield failure(f"{problem} {_too_much([stuck[-1], *pinned])}")
        yield from _advice([*pinned, stuck[-1]], where)
        return
    fewest = _count_loaded(pinned, others[::-1], rest_is_parked=True)
    most = _count_loaded(pinned, others, rest_is_parked=False)
    if most == len(others):
        yield Finding("sharing", f"{where}: all stay loaded at once. {_takes(entries)}.")
    else:
        count = " to ".join(str(len(pinned) + each) for each in sorted({fewest, most}))
        of_them = f", {len(pinned)} of them pinned" if pinned else ""
        yield Finding("sharing", f"{where}: {count} of the {len(entries)} models can be loaded at once{of_them}.")
        yield from _advice(entries, where)
    # The copies are largest while the small models are the ones that are loaded.
    if parked := others if spec.sharing.idle_timeout is not None else others[fewest:]:
        yield from _parking(spec, parked, pinned, others, where)
    if len({entry.plan.ranks for entry in entries if entry.plan.gpu_bytes}) > 1:
        yield Finding("warning", "Every model starts at the first GPU, so those with fewer ranks leave the last idle.")


def _parking(
    spec: ModelServerSpec, parked: list[_Entry], pinned: list[_Entry], others: list[_Entry], where: str
) -> Iterator[Finding]:
    """`others` are all entries that are not pinned, the largest last."""
    copies, limit = sum(entry.plan.max_parked_bytes for entry in parked), spec.sharing.host_memory
    yield Finding("sharing", f"{where}: parked models' weights and caches take up to {need_text(copies)} on the host.")
    outcome = "so the least recently used may be unloaded, and then take longer to answer."
    if limit is not None and copies > limit:
        yield Finding("warning", f"{where}: sharing.hostMemory is only {size_text(limit)}, {outcome}")
        return
    loaded = [entry.plan for entry in (*pinned, others[-1])]
    resting = [entry.plan.with_parked_copy(entry.plan.max_parked_bytes, is_parked=True) for entry in others[:-1]]
    if not _fit([*loaded, *resting]):
        need = f"With {others[-1].name} loaded and the others parked, a replica takes {_total([*loaded, *resting])}"
        yield Finding("warning", f"{where}: not all can stay parked, {outcome} {need}.")


def _advice(entries: Iterable[_Entry], where: str) -> Iterator[Finding]:
    """For the entries that take most of the device, and would take much less with another setting."""
    by_advice: dict[str, list[str]] = {}
    for entry in entries:
        plan = entry.plan
        size, device = plan.gpu_bytes or plan.host_bytes, plan.machine.gpu_bytes or plan.machine.memory_bytes
        cache = plan.cache_bytes * (1 if plan.gpu_bytes else plan.local_ranks)
        if size > device / 2 and cache > size / 5 and (plan.cache_is_automatic or entry.engine.kv_cache_memory_bytes):
            advice = f"takes {size / device:.0%} of the memory, and its KV cache {size_text(cache)}. {_remedy(entry)}"
            by_advice.setdefault(advice, []).append(entry.name)
    for advice, names in by_advice.items():
        yield Finding("warning", f"{where}: {'each of ' if len(names) > 1 else ''}{_listed(names)} {advice}")


def _remedy(entry: _Entry) -> str:
    plan = entry.plan
    if entry.engine.kv_cache_memory_bytes:
        return "Lower its engine.kvCacheMemoryBytes."
    if plan.gpu_bytes and "gpu_memory_utilization" in entry.engine.model_fields_set:
        return "Lower or unset its engine.gpuMemoryUtilization."
    one = plan.cache.for_one_sequence(plan.max_model_len).num_bytes
    needs = f"Its context of {plan.max_model_len:,} tokens needs {need_text(one)}."
    # Otherwise the cache has its size from the weights, and a shorter context would not shrink it.
    if one > 0.9 * plan.cache_bytes:
        return f"{needs} Set a lower maxModelLen."
    return f"{needs} Set a smaller engine.kvCacheMemoryBytes, and for less than that a lower maxModelLen too."


def _count_loaded(pinned: list[_Entry], others: list[_Entry], rest_is_parked: bool) -> int:
    """How many of the others fit, taken in this order. One always does, since each can load."""

    def overflows(count: int) -> bool:
        parked = [entry.plan.with_parked_copy(0, is_parked=True) for entry in others[count:] if rest_is_parked]
        return not _fit([*(entry.plan for entry in (*pinned, *others[:count])), *parked])

    return min(bisect.bisect_left(range(2, len(others) + 1), True, key=overflows) + 1, len(others))


def _can_load(entries: Sequence[_Entry]) -> bool:
    """As in the server, the tokenizers are no reason to refuse, and one model loads if it has a plan."""
    return len(entries) < 2 or _fit([entry.plan.without_tokenizer() for entry in entries])


def _fit(plans: Sequence[Plan]) -> bool:
    # Only a plan for a GPU knows the GPU's size, so such a plan must be the one that is asked.
    first, *rest = sorted(plans, key=_weight, reverse=True)
    return first.fits_beside(*rest)


def _weight(plan: Plan) -> tuple[int, int]:
    return plan.gpu_bytes, plan.host_bytes


def _takes(entries: Sequence[_Entry]) -> str:
    total = _total([entry.plan for entry in entries])
    return f"With {_listed(entry.name for entry in entries)} loaded, a replica takes {total}"


def _too_much(entries: Sequence[_Entry]) -> str:
    on_gpu = any(entry.plan.gpu_bytes for entry in entries)
    share = f" Models may take {MAX_GPU_SHARE:.0%} of a GPU together." if on_gpu else ""
    return f"{_takes(entries)}.{share} Pin fewer, or add memory."


def _total(plans: Sequence[Plan]) -> str:
    host_bytes = plans[0].server_bytes + sum(plan.host_bytes for plan in plans[1:])
    return size_on_device(sum(plan.gpu_bytes for plan in plans), host_bytes)


def _listed(names: Iterable[str]) -> str:
    *first, last = every = list(names)
    if len(every) > _MAX_NAMES:
        return f"{', '.join(every[: _MAX_NAMES - 1])} and {len(every) - _MAX_NAMES + 1} more"
    return f"{', '.join(first)} and {last}" if first else last
