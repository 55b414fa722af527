"""Reports the server's own memory plan: the memory that a model needs, and the context that it gets on a machine."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hotseat_engine.api.errors import ModelError, need_text, size_text
from hotseat_engine.preview import Preview, ample_machine, machine_for
from hotseat_engine.spec.plan import Machine, Plan
from hotseat_kernels import BLOCK_SIZE
from hotseat_server.check.findings import Finding, failure, unchecked
from hotseat_server.check.gpus import GPU_GIBIBYTES, Gpu


def on_cpu(preview: Preview, memory: int | None) -> Iterator[Finding]:
    plan = preview.plan(ample_machine(preview.engine, on_gpu=False))
    full = f", and {need_text(plan.server_bytes)} with a full KV cache" if plan.server_bytes > plan.min_bytes else ""
    yield _weights(preview, plan)
    yield Finding("memory", f"{need_text(plan.min_bytes)} for {plan.max_model_len:,} tokens of context{full}")
    where = f"On a CPU with {size_text(memory) if memory else 'no memory limit'}"
    yield from _context(preview, machine_for(preview.engine, None, memory), where)


def on_gpus(preview: Preview, gpus: Sequence[Gpu], memory: int | None) -> Iterator[Finding]:
    plan = preview.plan(ample_machine(preview.engine, on_gpu=True))
    times = f"{plan.ranks} x " if plan.ranks > 1 else ""
    yield _weights(preview, plan)
    needs = f"{times}{need_text(plan.min_bytes)} of GPU for {plan.max_model_len:,} tokens of context"
    yield Finding("memory", f"{needs}, and {need_text(plan.server_bytes)} on the host")
    if memory and memory < plan.server_bytes:
        yield Finding("warning", f"The memory limit is only {size_text(memory)}, so the server may be killed.")
    for gpu in gpus:
        where = f"On {times}{gpu.name} ({size_text(gpu.size)})"
        yield from _context(preview, machine_for(preview.engine, gpu.size), where)
    if gpus:
        return
    advice = "--gpu checks the GPU that you have."
    if smallest := next((name for name, size in GPU_GIBIBYTES.items() if size * 2**30 >= plan.min_bytes), None):
        yield Finding("context", f"All of it fits on {times}{smallest} and larger GPUs. {advice}")
    else:
        # This is no failure, since the context may shrink to fit, and there may be a larger GPU than those listed.
        yield unchecked(f"No known GPU holds all of it. {advice}")


def size_on_device(gpu_bytes: int, host_bytes: int) -> str:
    host = need_text(host_bytes)
    return f"{need_text(gpu_bytes)} of GPU and {host} on the host" if gpu_bytes else host


def _weights(preview: Preview, plan: Plan) -> Finding:
    scheme = preview.config.quantization
    return Finding("weights", f"{size_text(plan.weight_bytes)} in {scheme.method if scheme else plan.weights}")


def _context(preview: Preview, machine: Machine, where: str) -> Iterator[Finding]:
    try:
        plan = preview.plan(machine)
    except ModelError as error:
        longest = _longest(preview, machine)
        yield failure(f"{where}: {error}" + (f" A maxModelLen of {longest:,} fits." if longest else ""))
        return
    limit, room = preview.config.max_positions, plan.num_blocks * BLOCK_SIZE
    cache = (
        f", and a KV cache of {room:,} tokens for all requests together" if room and not preview.config.pooling else ""
    )
    yield Finding("context", f"{where}: {plan.max_model_len:,} of the model's {limit:,} tokens{cache}")
    if plan.cache.recurrent and not preview.config.pooling:
        yield _states(plan, where)
    if plan.shares_device:
        yield Finding("loaded", f"{where}: it takes {size_on_device(plan.gpu_bytes, plan.host_bytes)}")
    if plan.device == "cpu" and plan.server_bytes > machine.memory_bytes:
        yield Finding("warning", "The tokenizer and any adapters pass the memory limit, so the server may be killed.")
    if not plan.context_is_set and plan.max_model_len < limit:
        advice = f"Set maxModelLen to insist on a length; up to {_longest(preview, machine):,} fits."
        yield Finding("warning", f"The KV cache shortens the context. {advice}")


def _states(plan: Plan, where: str) -> Finding:
    slots, running = plan.cache.num_slots, min(plan.max_num_seqs, plan.cache.max_sequences)
    states = f"{slots:,} recurrent states of {size_text(plan.cache.state_bytes // slots)} each"
    return Finding("context", f"{where}: {states}, for the prefix cache and up to {running:,} requests at once")


def _longest(preview: Preview, machine: Machine) -> int:
    """The largest maxModelLen that the server would take, or 0."""

    def is_refused(length: int) -> bool:
        try:
            replace(preview, model=preview.model.model_copy(update={"max_model_len": length})).plan(machine)
        except ModelError:
            return True
        return False

    return bisect.bisect_left(range(1, preview.config.max_positions + 1), True, key=is_refused)
