"""Sizes an engine to its machine before anything is loaded. This is arithmetic only."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError, need_text, size_text
from hotseat_engine.spec.cache_plan import CachePlan, reusing_caches
from hotseat_engine.spec.config import Dtype, ModelConfig
from hotseat_engine.spec.sharding import Shard
from hotseat_engine.spec.state import blocks_for
from hotseat_kernels import BLOCK_SIZE, INT8_GROUP
from hotseat_spec.settings import EngineSettings

MAX_SCORED_TOKENS = 128
"""The most prompt tokens whose logits one step computes. Each takes a row as wide as the vocabulary."""
MAX_GPU_SHARE = 0.95
"""The most of a GPU that several engines may take together."""
NCCL_BYTES = 512 << 20
"""An estimate of the buffers that NCCL keeps on each GPU, also while the engine is parked."""

# The memory of the HTTP process with no tokenizer, and of the standby process, whose copy of torch an engine shares.
_SERVER_BYTES = 500 << 20
# What the HTTP process takes for each token of a model's vocabulary at its peak, which is when it builds the tokenizer.
_TOKENIZER_BYTES_PER_TOKEN = 1024
# The other estimates have this much to spare, so small adapters can be added to an engine whose cache took all room.
_SPARE_BYTES = 100 << 20
# What an engine's process needs besides tensors: on the host, and for a CUDA context with cuBLAS.
_PROCESS_BYTES = 100 << 20
_CUDA_HOST_BYTES = 1 << 30
_CUDA_CONTEXT_BYTES = 1 << 30
_DEFAULT_CPU_CACHE_BYTES = 2 << 30
# Adapters leave this much of a GPU to its driver and to fragmentation.
_GPU_RESERVE_BYTES = 1 << 30
# When the context is not set, the advice in an OutOfMemory error allows for this many tokens, and neither the
# tokenizer nor adapters shorten the context below it.
_USABLE_CONTEXT = 2048


class Machine(Struct, frozen=True):
    """What an engine may use."""

    memory_bytes: int
    threads: int
    gpu_bytes: int | None = None
    """None if the engine is to run on the CPU."""
    has_bfloat16: bool = True
    gpus: int = 1
    launched_ranks: int | None = None
    """How many ranks torchrun started, on this host and others."""


class Plan(Struct, frozen=True, kw_only=True):
    machine: Machine
    device: Literal["cpu", "cuda"]
    backend: Literal["auto", "cpu", "triton", "reference"]
    dtype: Dtype
    int8: bool
    speculative_tokens: int
    threads: int
    tensor_size: int
    stages: int
    replay: Literal["none", "exact", "padded"]
    """Whether small steps repeat recorded kernel calls, and for which shapes."""
    async_scheduling: bool
    """Tokens are sampled on the device, and a step starts before the host has read those of the step before."""
    torch_compile: bool
    max_model_len: int
    context_is_set: bool
    max_num_seqs: int
    max_num_batched_tokens: int
    cache: CachePlan
    host_bytes: int
    """The model's share of the host's memory, with its cache full and with the HTTP process's copy of its tokenizer."""
    gpu_bytes: int
    """The GPU memory of the rank that takes the most."""
    gpu_budget: int | None
    """If set, the cache's size is an estimate. After loading, the cache gets what the model leaves of this budget."""
    weight_bytes: int = 0
    """The weights of all ranks together."""
    rank_weight_bytes: int = 0
    """The weights and RoPE's tables of the rank that has the most."""
    min_bytes: int = 0
    """The least memory, of a GPU or else of the host, that allows a context of max_model_len."""
    tokenizer_bytes: int = 0
    """The part of host_bytes that is in the HTTP process."""
    adapter_bytes: int = 0
    """The adapters of one rank. They are part of gpu_bytes, or on a CPU of host_bytes."""
    cache_is_automatic: bool = False
    """Whether the cache may shrink to make room."""
    shares_device: bool = False
    """Other engines count on all that this plan does not reserve, so a measured cache may shrink and never grow."""

    @property
    def server_bytes(self) -> int:
        """The host memory of a whole server that runs only this engine."""
        return _SERVER_BYTES + self.host_bytes

    @property
    def num_blocks(self) -> int:
        """In the largest pool."""
        return max((group.num_blocks for group in self.cache.groups), default=0)

    @property
    def cache_bytes(self) -> int:
        return self.cache.num_bytes

    @property
    def ranks(self) -> int:
        return self.tensor_size * self.stages

    @property
    def local_ranks(self) -> int:
        """The ranks that share this host's memory."""
        return 1 if self.machine.launched_ranks else self.ranks

    @property
    def weights(self) -> str:
        return "int8" if self.int8 else self.dtype

    @property
    def max_parked_bytes(self) -> int:
        """The most that a parked copy of this engine can take, on all ranks of this host."""
        return self.min_parked_bytes + self.local_ranks * self.cache_bytes

    @property
    def min_parked_bytes(self) -> int:
        """The same, for a copy with no prefix cache."""
        return self.local_ranks * (self.rank_weight_bytes + self.adapter_bytes)

    def with_parked_copy(self, num_bytes: int, *, is_parked: bool) -> "Plan":
        """What the engine takes with such a copy. On a CPU the copy is a file, whose pages the kernel can reclaim."""
        if self.gpu_bytes:
            gpu_bytes = _CUDA_CONTEXT_BYTES + NCCL_BYTES * (self.ranks > 1) if is_parked else self.gpu_bytes
            return replace(self, gpu_bytes=gpu_bytes, host_bytes=self.host_bytes + num_bytes)
        # The engine's process keeps a tokenizer too, of about half the size that the HTTP process's has at its peak.
        parked_bytes = self.local_ranks * _PROCESS_BYTES + self.tokenizer_bytes * 3 // 2
        return replace(self, host_bytes=min(parked_bytes, self.host_bytes)) if is_parked else self

    def fits_beside(self, *others: "Plan") -> bool:
        """Whether this engine and the others can all be loaded at once."""
        gpu_bytes, taken = self.machine.gpu_bytes, sum(other.gpu_bytes for other in others)
        if gpu_bytes and taken and self.gpu_bytes + taken > MAX_GPU_SHARE * gpu_bytes:
            return False
        return self.server_bytes + sum(other.host_bytes for other in others) <= self.machine.memory_bytes

    def with_cache(self, cache: CachePlan) -> "Plan":
        resized = self._grown(cache.num_bytes - self.cache_bytes)
        return replace(resized, cache=cache, max_model_len=cache.max_context(self.max_model_len))

    def without_tokenizer(self) -> "Plan":
        """The tokenizer's size is a generous guess, so it shapes what Hotseat chooses and is no reason to refuse."""
        return replace(self, host_bytes=self.host_bytes - self.tokenizer_bytes, tokenizer_bytes=0)

    def with_adapters(self, num_bytes: int) -> "Plan":
        """Counts so many bytes of adapters on each rank, in place of those that it counted. The cache stays."""
        added = num_bytes - self.adapter_bytes
        min_bytes = self.min_bytes + added * (1 if self.gpu_bytes else self.local_ranks)
        return replace(self._grown(added), adapter_bytes=num_bytes, min_bytes=min_bytes)

    def adapter_room(self, *others: "Plan") -> int:
        """How many bytes of adapters each rank can hold in all, beside these other engines."""
        return max(self.with_adapters(0).free_bytes(*others), 0) + _SPARE_BYTES

    def free_bytes(self, *others: "Plan") -> int:
        """For each rank, on the device that runs the model. On a GPU, this goes past gpuMemoryUtilization."""
        if self.machine.gpu_bytes is not None:
            return self.machine.gpu_bytes - _GPU_RESERVE_BYTES - sum(plan.gpu_bytes for plan in (self, *others))
        taken = self.server_bytes + sum(other.host_bytes for other in others)
        return (self.machine.memory_bytes - taken) // self.local_ranks

    def _grown(self, rank_bytes: int) -> "Plan":
        if self.gpu_bytes:
            return replace(self, gpu_bytes=self.gpu_bytes + rank_bytes)
        return replace(self, host_bytes=self.host_bytes + self.local_ranks * rank_bytes)


def choose_dtype(asked: Dtype | Literal["auto"], stored: Dtype, machine: Machine, is_encoder: bool = False) -> Dtype:
    if asked == "bfloat16" and not machine.has_bfloat16:
        raise ModelError("DeviceUnavailable", "This GPU has no bfloat16. Set model.dtype to float16.")
    if asked != "auto":
        return asked
    # A CPU computes in float32 anyway, so rounding the weights is the user's choice. Tensor cores need 16 bits.
    if machine.gpu_bytes is None:
        return stored
    # A decoder that was not made for float16 may overflow it, as Gemma does. An encoder gains from the precision.
    needs_range = stored == "bfloat16" or (stored == "float32" and not is_encoder)
    return "bfloat16" if needs_range and machine.has_bfloat16 else "float16"


def make_plan(
    config: ModelConfig,
    dtype: Dtype,
    max_model_len: int | None,
    settings: EngineSettings,
    machine: Machine,
    int8: bool = False,
) -> Plan:
    """Raises ModelError if the model, or the context or cache that the user set, does not fit."""
    if max_model_len and max_model_len > config.max_positions:
        problem = f"maxModelLen is {max_model_len}, but the model's limit is {config.max_positions}."
        raise ModelError("BadConfig", problem)
    on_gpu = machine.gpu_bytes is not None
    shards = _shards(config, settings, machine)
    ranks = len(shards) * settings.tensor_parallel_size
    local_ranks = 1 if machine.launched_ranks else ranks
    step_tokens = settings.max_num_batched_tokens or (8192 if on_gpu else 512)
    item = 4 if dtype == "float32" else 2
    is_cpu_backend = not on_gpu and settings.backend in ("auto", "cpu")
    is_triton = settings.backend == "triton" or (on_gpu and settings.backend == "auto")
    # Only the cpu and triton back ends keep weights quantized, and on a CPU only the first keeps them in 16 bits.
    if config.native and (is_cpu_backend or (on_gpu and is_triton)):
        weights = config.weight_bytes(1 + 2 / INT8_GROUP if int8 else item)
    else:
        weights = config.num_parameters() * (item if on_gpu else 4)
    length, max_sequences = max_model_len or config.max_positions, settings.max_num_seqs
    # An embedding model reads each text in one step.
    step_rows = max(step_tokens, length) if config.pooling else step_tokens
    activations = (item if on_gpu else 4) * step_rows * config.activation_size()
    logits = 0 if config.pooling else 16 * min(max_sequences + MAX_SCORED_TOKENS, step_tokens) * config.vocab_size
    rank_weights = int(weights * max(shard.weight_share() for shard in shards))
    fixed = rank_weights + activations + logits
    if machine.gpu_bytes is None:
        fixed += _PROCESS_BYTES
        limit, where = (machine.memory_bytes - _SERVER_BYTES) // local_ranks, "memory left beside the server"
    else:
        fixed += _CUDA_CONTEXT_BYTES
        limit, where = int(machine.gpu_bytes * settings.gpu_memory_utilization), "GPU memory it may use"

    cache = _plan_cache(config, shards, item, step_tokens, max_model_len, settings, limit - fixed, on_gpu)
    # RoPE's tables grow with the context that the cache allows, and then leave the cache less room.
    rope_bytes = config.rope_table_bytes(cache.max_context(length))
    fixed += rope_bytes
    cache = _plan_cache(config, shards, item, step_tokens, max_model_len, settings, limit - fixed, on_gpu)
    cache_bytes, tokenizer_bytes = cache.num_bytes, _TOKENIZER_BYTES_PER_TOKEN * config.vocab_size

    def min_bytes(context: int) -> int:
        # A context that is not set is what the pools happen to allow, so a windowed pool takes its share first.
        least = cache.for_one_sequence(context) if max_model_len else cache.for_full_batch(context, max_sequences)
        each = fixed + (cache_bytes if config.pooling or settings.kv_cache_memory_bytes else least.num_bytes)
        if on_gpu:
            return math.ceil((each + 1) / settings.gpu_memory_utilization)
        return _SERVER_BYTES + tokenizer_bytes + local_ranks * each

    if fixed + cache_bytes > limit:
        enough = need_text(min_bytes(max_model_len or min(length, _USABLE_CONTEXT)))
        raise ModelError(
            "OutOfMemory",
            f"The model needs {size_text(fixed)} and its KV cache {size_text(cache_bytes)}{_states_text(cache)}, more "
            f"than the {size_text(max(limit, 0))} of {where}. Give it {'a GPU of' if on_gpu else 'a total of'} "
            f"{enough} or more, or choose a smaller model, dtype, context or cache.",
        )

    replay: Literal["none", "exact", "padded"] = "none"
    if config.native and not settings.enforce_eager:
        # A recording on the CPU holds only kernel calls, so it cannot repeat the exchanges between ranks.
        replay = "padded" if is_triton else "exact" if is_cpu_backend and ranks == 1 else "none"
    is_measured = on_gpu and not settings.kv_cache_memory_bytes and not config.pooling
    default_drafts = 5 if is_cpu_backend else 0
    host_bytes = _CUDA_HOST_BYTES + (0 if config.native else weights) if on_gpu else fixed + cache_bytes
    plan = Plan(
        machine=machine,
        device="cuda" if on_gpu else "cpu",
        backend=settings.backend,
        dtype=dtype,
        int8=int8,
        speculative_tokens=default_drafts if settings.speculative_tokens is None else settings.speculative_tokens,
        threads=settings.cpu_threads or max(machine.threads // local_ranks, 1),
        tensor_size=settings.tensor_parallel_size,
        stages=len(shards),
        replay=replay,
        async_scheduling=is_triton,
        torch_compile=settings.torch_compile,
        context_is_set=max_model_len is not None,
        max_model_len=cache.max_context(length),
        max_num_seqs=max_sequences,
        max_num_batched_tokens=step_tokens,
        cache=cache,
        host_bytes=local_ranks * host_bytes + tokenizer_bytes,
        gpu_bytes=fixed + cache_bytes if on_gpu else 0,
        gpu_budget=limit if is_measured else None,
        weight_bytes=weights,
        rank_weight_bytes=rank_weights + rope_bytes,
        tokenizer_bytes=tokenizer_bytes,
        cache_is_automatic=not settings.kv_cache_memory_bytes and not config.pooling,
    )
    plan = plan if on_gpu else _shrink_cache(plan)
    return replace(plan, min_bytes=min_bytes(plan.max_model_len))


def make_room_for_adapters(plan: Plan, num_bytes: int) -> Plan:
    """The plan with so many bytes of adapters on each rank, and a smaller cache if need be. Raises ModelError."""
    if num_bytes == plan.adapter_bytes:
        return plan
    plan = _shrink_cache(plan.with_adapters(num_bytes))
    if num_bytes > (room := plan.adapter_room()):
        raise ModelError(
            "OutOfMemory",
            f"The adapters need {size_text(num_bytes)}, and the model leaves {size_text(room)} of "
            f"{'the GPU' if plan.gpu_bytes else 'memory'}. Give it more memory, or choose fewer or smaller adapters, "
            "or a smaller context or cache.",
        )
    if plan.gpu_budget and plan.machine.gpu_bytes:
        # The engine sizes its cache by this budget before it has any adapter.
        budget = plan.machine.gpu_bytes - _GPU_RESERVE_BYTES - num_bytes
        return replace(plan, gpu_budget=min(plan.gpu_budget, max(budget, plan.gpu_bytes - num_bytes)))
    return plan


def _shrink_cache(plan: Plan) -> Plan:
    """Takes what the device lacks from an automatic cache, as far as the context allows."""
    if not plan.cache_is_automatic or (free := plan.free_bytes()) >= 0:
        return plan
    length, max_sequences = plan.max_model_len, plan.max_num_seqs
    smallest = plan.cache.for_one_sequence(length if plan.context_is_set else min(length, _USABLE_CONTEXT))
    return plan.with_cache(smallest.grown_to(plan.cache_bytes + free, length, max_sequences))


def with_cache_room(plan: Plan, room: int) -> Plan:
    """The plan for a cache of up to `room` bytes. Raises ModelError if a context that the user set does not fit."""
    length, max_sequences = plan.max_model_len, plan.max_num_seqs
    shortest = length if plan.context_is_set else 1
    smallest = plan.cache.for_one_sequence(shortest)
    if smallest.num_bytes > room:
        raise ModelError(
            "OutOfMemory",
            f"The GPU has {size_text(max(room, 0))} left for the KV cache, and {blocks_for(shortest) * BLOCK_SIZE} "
            f"tokens need {size_text(smallest.num_bytes)}{_states_text(smallest)}. Lower maxModelLen or "
            "maxNumBatchedTokens, raise gpuMemoryUtilization, or end what else uses the GPU.",
        )
    if not plan.shares_device:
        resized = plan.with_cache(smallest.grown_to(room, length, max_sequences))
        return replace(resized, gpu_bytes=min((plan.gpu_budget or 0) + plan.adapter_bytes, resized.gpu_bytes))
    if room >= plan.cache_bytes:
        return plan
    # The rest of the engine took more than was estimated, so the smaller cache frees nothing. The context goes first.
    whole = plan.cache.for_one_sequence(length)
    cache = (whole if whole.num_bytes <= room else smallest).grown_to(room, length, max_sequences)
    return replace(plan.with_cache(cache), gpu_bytes=plan.gpu_bytes)


def _plan_cache(
    config: ModelConfig,
    shards: list[Shard],
    item_bytes: int,
    step_tokens: int,
    max_model_len: int | None,
    settings: EngineSettings,
    room: int,
    on_gpu: bool,
) -> CachePlan:
    """A cache of up to `room` bytes, unless the user set its size or a context that needs more."""
    length, max_sequences = max_model_len or config.max_positions, settings.max_num_seqs
    states = config.states(settings.tensor_parallel_size)
    stages = [shard.layers for shard in shards]
    if config.pooling:
        shared = CachePlan.for_layers(reusing_caches(states), stages, item_bytes, step_tokens)
        num_blocks = blocks_for(max(step_tokens, length)) + max_sequences
        return shared.with_blocks([num_blocks] * len(shared.groups), num_slots=1)
    smallest = CachePlan.for_layers(states, stages, item_bytes, step_tokens).for_one_sequence(max_model_len or 1)
    if not settings.kv_cache_memory_bytes:
        # A long context must not take the slots' half of the default, or one sequence would run at a time.
        with_slots = smallest.num_bytes + _DEFAULT_CPU_CACHE_BYTES // 2 if smallest.recurrent else 0
        room = room if on_gpu else min(room, max(_DEFAULT_CPU_CACHE_BYTES, with_slots))
        return smallest.grown_to(room, length, max_sequences)
    if smallest.num_bytes > settings.kv_cache_memory_bytes:
        needs = f"{max_model_len or BLOCK_SIZE} tokens need {smallest.num_bytes} bytes{_states_text(smallest)}"
        raise ModelError("OutOfMemory", f"kvCacheMemoryBytes is {settings.kv_cache_memory_bytes}, but {needs}.")
    return smallest.grown_to(settings.kv_cache_memory_bytes, length, max_sequences, is_automatic=False)


def _states_text(cache: CachePlan) -> str:
    return f" (with {size_text(cache.state_bytes)} of recurrent states)" if cache.recurrent else ""


def _shards(config: ModelConfig, settings: EngineSettings, machine: Machine) -> list[Shard]:
    """The first rank of each stage. Raises ModelError unless the model and the machine allow them."""
    size, stages = settings.tensor_parallel_size, settings.pipeline_parallel_size
    needs = f"tensorParallelSize {size} and pipelineParallelSize {stages} make {size * stages} ranks"
    if machine.launched_ranks is not None and size * stages not in (1, machine.launched_ranks):
        raise ModelError("DeviceUnavailable", f"{needs}, but torchrun started {machine.launched_ranks}.")
    if machine.launched_ranks is None and machine.gpu_bytes is not None and size * stages > machine.gpus:
        raise ModelError("DeviceUnavailable", f"{needs}, but the number of GPUs is {machine.gpus}.")
    Shard(config, size, stages).check()
    return [Shard(config, size, stages, stage * size) for stage in range(stages)]
