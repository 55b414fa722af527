"""Sizes an engine to its machine before anything is loaded. This is arithmetic only."""

from typing import Literal

from msgspec import Struct

from hotseat_engine.errors import ModelError, size_text
from hotseat_engine.models.config import DecoderConfig, Dtype
from hotseat_engine.scheduler import SCORES_PER_STEP
from hotseat_kernels import BLOCK_SIZE, INT8_GROUP
from hotseat_spec.settings import EngineSettings

# The HTTP process and the standby, which an engine shares torch with.
_SERVER_BYTES = 500 << 20
# What an engine's process needs besides tensors: on the host, and for a CUDA context with cuBLAS.
_PROCESS_BYTES = 100 << 20
_CUDA_HOST_BYTES = 1 << 30
_CUDA_CONTEXT_BYTES = 1 << 30
_DEFAULT_CPU_CACHE_BYTES = 2 << 30
_MOST_GPU_SHARE = 0.95


class Machine(Struct, frozen=True):
    """What an engine may use."""

    memory_bytes: int
    threads: int
    gpu_bytes: int | None = None
    """None if the engine is to run on the CPU."""
    has_bfloat16: bool = True


class Plan(Struct, frozen=True, kw_only=True):
    machine: Machine
    device: Literal["cpu", "cuda"]
    backend: Literal["auto", "cpu", "triton", "reference"]
    dtype: Dtype
    int8: bool
    speculative_tokens: int
    threads: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    cache_bytes: int
    host_bytes: int
    """The engine's share of the host's memory, with its cache full."""
    gpu_bytes: int

    def fits_beside(self, other: "Plan") -> bool:
        """Whether both engines can be loaded at once."""
        gpu_bytes = self.machine.gpu_bytes
        if gpu_bytes and other.gpu_bytes and self.gpu_bytes + other.gpu_bytes > _MOST_GPU_SHARE * gpu_bytes:
            return False
        return _SERVER_BYTES + self.host_bytes + other.host_bytes <= self.machine.memory_bytes


def choose_dtype(asked: Dtype | Literal["auto"], stored: Dtype, machine: Machine) -> Dtype:
    if asked == "bfloat16" and not machine.has_bfloat16:
        raise ModelError("DeviceUnavailable", "This GPU has no bfloat16. Set model.dtype to float16.")
    if asked != "auto":
        return asked
    # A CPU computes in float32 anyway, so rounding the weights is the user's choice. Tensor cores need 16 bits.
    return stored if machine.gpu_bytes is None or (stored == "bfloat16" and machine.has_bfloat16) else "float16"


def make_plan(
    config: DecoderConfig,
    dtype: Dtype,
    max_model_len: int | None,
    settings: EngineSettings,
    machine: Machine,
    int8: bool = False,
) -> Plan:
    """Raises ModelError if the model, or the context or cache that the user set, does not fit."""
    if max_model_len and max_model_len > config.max_positions:
        raise ModelError(
            "BadConfig", f"maxModelLen is {max_model_len}, but the model's limit is {config.max_positions}."
        )
    on_gpu = machine.gpu_bytes is not None
    if int8 and on_gpu:
        raise ModelError(
            "UnsupportedModel", "quantization int8 runs only on a CPU. Unset it, or set engine.device to cpu."
        )
    step_tokens = settings.max_num_batched_tokens or (8192 if on_gpu else 512)
    item = 4 if dtype == "float32" else 2
    # On a CPU, only our C++ multiplies by 16-bit weights.
    is_ours = not on_gpu and settings.backend in ("auto", "cpu")
    weight_item = (1 + 2 / INT8_GROUP if int8 else item) if on_gpu or is_ours else 4
    activations = 4 * step_tokens * (8 * config.hidden_size + 3 * config.mlp_size)
    logits = 16 * min(settings.max_num_seqs + SCORES_PER_STEP, step_tokens) * config.vocab_size
    fixed = int(config.num_parameters() * weight_item) + activations + logits
    if machine.gpu_bytes is None:
        fixed += _PROCESS_BYTES
        limit, where = machine.memory_bytes - _SERVER_BYTES, "memory left beside the server"
    else:
        fixed += _CUDA_CONTEXT_BYTES
        limit, where = int(machine.gpu_bytes * settings.gpu_memory_utilization), "GPU memory it may use"

    block_bytes = 2 * config.layers * config.kv_heads * config.head_size * BLOCK_SIZE * item
    length = max_model_len or config.max_positions
    least_blocks = _blocks(max_model_len or 1)
    if settings.kv_cache_memory_bytes:
        num_blocks = settings.kv_cache_memory_bytes // block_bytes
        if num_blocks < least_blocks:
            needs = f"{max_model_len or BLOCK_SIZE} tokens need {least_blocks * block_bytes} bytes"
            raise ModelError("OutOfMemory", f"kvCacheMemoryBytes is {settings.kv_cache_memory_bytes}, but {needs}.")
    else:
        room = limit - fixed if on_gpu else min(limit - fixed, _DEFAULT_CPU_CACHE_BYTES)
        num_blocks = max(min(room // block_bytes, settings.max_num_seqs * _blocks(length)), least_blocks)
    cache_bytes = num_blocks * block_bytes
    if fixed + cache_bytes > limit:
        raise ModelError(
            "OutOfMemory",
            f"The model needs {size_text(fixed)} and its KV cache {size_text(cache_bytes)}, more than the "
            f"{size_text(max(limit, 0))} of {where}. "
            "Give it more memory, or choose a smaller model, dtype, context or cache.",
        )

    return Plan(
        machine=machine,
        device="cuda" if on_gpu else "cpu",
        backend=settings.backend,
        dtype=dtype,
        int8=int8,
        speculative_tokens=(5 if is_ours else 0)
        if settings.speculative_tokens is None
        else settings.speculative_tokens,
        threads=settings.cpu_threads or machine.threads,
        max_model_len=min(length, num_blocks * BLOCK_SIZE),
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=step_tokens,
        num_blocks=num_blocks,
        cache_bytes=cache_bytes,
        host_bytes=_CUDA_HOST_BYTES if on_gpu else fixed + cache_bytes,
        gpu_bytes=fixed + cache_bytes if on_gpu else 0,
    )


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
