"""Owns one rank's part of the model and of its KV cache, and turns steps into logits."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from hotseat_engine.adapters.loaded import LoadedAdapters, dummy_lora
from hotseat_engine.api.errors import ModelError
from hotseat_engine.distributed.group import Group
from hotseat_engine.execution.gpu_memory import GpuMemory
from hotseat_engine.execution.layout import Shape, Step, dummy_step
from hotseat_engine.execution.parking.state import Parking
from hotseat_engine.execution.replay import Recordings, padded_shapes
from hotseat_engine.execution.transfer import upload
from hotseat_engine.loading.weight_loader import WeightLoader
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.models.batch import Batch, LayerCache, LoraBatch
from hotseat_engine.models.decoder import Decoder
from hotseat_engine.spec.cache_plan import CachePlan
from hotseat_engine.spec.plan import MAX_SCORED_TOKENS, with_cache_room
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_engine.spec.stamps import check_unchanged, stamp_copies, unchanged
from hotseat_kernels.interface import Sequences
from hotseat_kernels.select import select_kernels

# After waking, so many steps with outputs record nothing. With async scheduling, the second delivers the first token.
_FIRST_TOKEN_STEPS = 2
# An engine that is never idle settles a little once in so many steps.
_STEPS_PER_SETTLE = 8


class Model(Protocol):
    def forward(self, batch: Batch, caches: list[LayerCache | None]) -> Tensor: ...


class Runner:
    """Every rank has a runner and makes the same calls on it, the constructor included."""

    def __init__(self, prepared: Prepared, group: Group, on_progress: OnProgress) -> None:
        self.plan = plan = prepared.plan
        """With the size of cache that there turned out to be room for."""
        self._config, self._group = prepared.config, group
        self._num_groups = plan.cache.num_groups
        try:
            self.kernels = select_kernels(plan.backend, group.device, getattr(torch, plan.dtype), plan.threads)
        except ValueError as error:
            raise ModelError("DeviceUnavailable", f"engine.backend cannot be used: {error}.") from None
        # NCCL waits for the graphs that hold its kernels, and an error's traceback would keep them alive.
        group.users.callback(self.kernels.end_recordings)
        memory = GpuMemory(group.device) if plan.gpu_budget else None
        # Another rank may be on a host that has its own copy of the weights, and nothing else.
        stamps = stamp_copies(prepared.for_reloading().file_stamps) if group.shard.rank else prepared.file_stamps
        check_unchanged(stamps)
        with unchanged(stamps):
            self._model = self._load(Path(prepared.folder), on_progress)
        self._adapters = LoadedAdapters(self.kernels, group.shard)
        self._recordings = Recordings(self.kernels, plan)
        self._parking, self._steps_awake = Parking(group.device, self._num_groups), 0
        self._unrecorded: list[Shape] = []
        with torch.inference_mode():
            if memory is not None and plan.gpu_budget:
                self._caches = self._new_caches(plan.cache.for_one_sequence(1))
                room = memory.room_for_cache(plan.gpu_budget, self._run_largest_step, plan.shares_device)
                self.plan = with_cache_room(plan, group.min_over_ranks(room))
            self._caches = self._new_caches(self.plan.cache)
            if group.device.type == "cuda":
                self._warm_up()

    def run(self, step: Step, sampled: Tensor | None = None) -> Tensor:
        """The logits of the step's outputs, or an embedding model's states, valid until the next call.

        Only rank 0 has the tokens that the step before `sampled`, and only its result means anything.
        """
        self._parking.restore_for(step)
        if step.output_rows:
            self._steps_awake += 1
            self._recordings.is_paused &= self._steps_awake <= _FIRST_TOKEN_STEPS
            if self._steps_awake % _STEPS_PER_SETTLE == 0:
                self._parking.settle()
        shape = step.shape()
        recorded = None if step.soft_prompts else self._recordings.shape_for(shape)
        return self._run(step, recorded or shape, recorded is not None, sampled)

    def put_adapter(self, number: int, tensors: Mapping[str, Tensor]) -> None:
        """With no tensors, it frees the number."""
        self._recordings.forget_lora()
        self._parking.forget(self._adapters)
        self._adapters.put(number, tensors)

    @torch.inference_mode()
    def park(self, kept: Sequence[Sequence[int]], head: object = None) -> int:
        """Frees the device's memory. `kept` has the blocks or slots to keep, for each cache group.

        `head` holds any weights that the caller runs itself. It returns when every rank is done, with the size of the
        largest rank's copy, as `wake` does.
        """
        self._adapters.modules = {}
        self._parking.park((self._model, self._adapters, head), self._caches, kept)
        del self._caches, self._recordings
        self.kernels.release_memory()
        self._parking.release_memory()
        return self._max_over_ranks(self._parking.num_bytes)

    @torch.inference_mode()
    def wake(self) -> int:
        """Does only what the next step needs, and leaves the rest to `settle`."""
        self._caches = self._new_caches(self.plan.cache)
        self._parking.wake(self._caches)
        self._adapters.pack_modules()
        self._recordings = Recordings(self.kernels, self.plan)
        self._recordings.is_paused, self._steps_awake = True, 0
        self._unrecorded = padded_shapes(self.plan) if self.plan.replay == "padded" else []
        return self._max_over_ranks(self._parking.num_bytes)

    @torch.inference_mode()
    def settle(self) -> bool:
        """Does a small part of what `wake` left for later, such as recording a graph. False if no rank had any left."""
        if not self._unrecorded:
            return bool(self._max_over_ranks(self._parking.settle()))
        shape, was_paused = self._unrecorded.pop(0), self._recordings.is_paused
        self._recordings.is_paused = False
        self._run(dummy_step(1, shape.outputs, self.plan.cache), shape, replays=True)
        self._recordings.is_paused = was_paused
        return True

    def _max_over_ranks(self, number: int) -> int:
        return -self._group.min_over_ranks(-number)

    def _run(self, step: Step, shape: Shape, replays: bool, sampled: Tensor | None = None) -> Tensor:
        fixed = self._recordings.inputs if replays else None
        inputs = upload(step.pack(shape), self.kernels.device, fixed)
        if count := len(step.pending_rows):
            if sampled is not None:
                rows, sources = inputs[-2 * count :].view(2, count)
                # A request whose output was no number has no token, and ends when the host hears of it.
                inputs.index_copy_(0, rows.long(), sampled.index_select(0, sources).clamp_(min=0))
            self._group.broadcast(inputs[: shape.tokens])
        has_lora = self._adapters.count > 0 and any(map(self._adapters.is_low_rank, set(step.adapters)))

        def batch() -> Batch:
            return self._batch(inputs if fixed is None else fixed, shape, step, has_lora)

        def work() -> Tensor:
            return self._model.forward(batch(), self._caches)

        out = (self._recordings.run(shape, has_lora, work) if replays else work())[: len(step.output_rows)]
        if isinstance(self._model, Decoder) and self._config.pooling is None and self._group.shard.is_first_stage:
            return self._model.logits(out, batch().lora if has_lora else None)
        return out

    def _batch(self, inputs: Tensor, shape: Shape, step: Step, has_lora: bool) -> Batch:
        """Views of the array that `Step.pack` made."""
        lengths = shape.lengths(self._num_groups)
        *lists, blocks = inputs.split_with_sizes([*lengths.values(), len(inputs) - sum(lengths.values())])
        part, adapters, lora = dict(zip(lengths, lists, strict=True)), self._adapters, None
        if has_lora:
            lora = LoraBatch(adapters.modules, adapters.count, part["adapters"], part["output_adapters"])
        return Batch(
            tokens=part["tokens"],
            positions=part["positions"],
            slots=part["slots"].chunk(self._num_groups),
            sequences=[
                Sequences(part["query_starts"], part["context_lens"], block_starts, blocks, shape.max_query_len)
                for block_starts in part["block_starts"].chunk(self._num_groups)
            ],
            output_rows=part["output_rows"],
            lora=lora,
            soft_prompts=[(row, adapters.soft_prompts[each][start:end]) for row, each, start, end in step.soft_prompts],
        )

    def _load(self, folder: Path, on_progress: OnProgress) -> Model:
        config, plan, kernels, shard = self._config, self.plan, self.kernels, self._group.shard
        loaded, total = 0, int(config.num_parameters() * shard.weight_share())
        total_bytes = int(config.weight_bytes(kernels.dtype.itemsize) * shard.weight_share())

        def on_loaded(count: int) -> None:
            nonlocal loaded
            loaded += count
            on_progress("Loading", total_bytes * min(loaded, total) // total, total_bytes)

        if not config.native:
            from hotseat_engine.models.transformers_backend.model import TransformersModel  # it is slow to import

            return TransformersModel(config, folder, kernels, plan.torch_compile, on_loaded)
        with closing(WeightLoader(CheckpointWeights(folder, config), kernels, shard, plan.int8, on_loaded)) as weights:
            return Decoder(config, weights, kernels, self._group, plan.max_model_len)

    def _new_caches(self, plan: CachePlan) -> list[LayerCache | None]:
        """One for each of this rank's layers, or None for a layer with no mixer."""
        layers, kernels, caches = self._group.shard.layers, self.kernels, {}
        for index, group in enumerate(plan.groups):
            for layer in set(group.layers).intersection(layers):
                if group.state.latent_size:
                    kv = kernels.new_latent_cache(group.num_blocks, group.state.latent_size, group.state.head_size)
                else:
                    kv = kernels.new_cache(group.num_blocks, group.state.kv_heads, group.state.head_size)
                caches[layer] = LayerCache(kv, index)
        for layer in layers:
            if plan.recurrent and (state := plan.recurrent.states.get(layer)):
                sizes = state.channels, state.width, state.heads, state.key_size, state.value_size
                caches[layer] = LayerCache(kernels.new_states(plan.num_slots, *sizes), len(plan.groups))
            elif layer in plan.shared:
                caches[layer] = caches[plan.shared[layer]]
        return [caches.get(layer) for layer in layers]

    def _run_largest_step(self) -> Tensor:
        plan = self.plan
        tokens = plan.max_num_batched_tokens
        outputs = tokens if self._config.pooling else min(tokens, plan.max_num_seqs + MAX_SCORED_TOKENS)
        step = dummy_step(tokens, outputs, self.plan.cache)
        return self._run(step, step.shape(), replays=False)

    def _warm_up(self) -> None:
        """Compiles every kernel that a request can need, and records the graphs of steps that have no LoRA."""
        for shape in padded_shapes(self.plan) if isinstance(self._model, Decoder) else ():
            self._run(dummy_step(1, shape.outputs, self.plan.cache), shape, replays=self.plan.replay == "padded")
        # The experts' tiles grow with the step.
        has_experts = any(weight.experts for weight in self._config.weights().values())
        for tokens in range(1024, self.plan.max_num_batched_tokens, 2048) if has_experts else ():
            self.run(dummy_step(tokens, 1, self.plan.cache))
        if not self.plan.gpu_budget:
            self._run_largest_step()
        if isinstance(self._model, Decoder) and self._config.pooling is None:
            self.put_adapter(0, dummy_lora(self._config))
            for tokens in (1, self.plan.max_num_batched_tokens):
                step = dummy_step(tokens, 1, self.plan.cache, adapter=0)
                self._run(step, step.shape(), replays=False)
            self.put_adapter(0, {})
