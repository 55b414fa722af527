"""The decoder that every family is a setting of. It is written in kernels, and runs on any back end."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hotseat_engine.models.checkpoint import Checkpoint
from hotseat_engine.models.config import DecoderConfig, Rope
from hotseat_kernels.interface import Kernels, KVCache, Matrix, Sequences


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's input. The tensors are int32, with one entry for each token unless said otherwise."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    sequences: Sequences
    output_rows: Tensor
    """The tokens whose logits are wanted."""


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: tuple[Tensor, Tensor | None]
    qkv: tuple[Matrix, Tensor | None]
    out: tuple[Matrix, Tensor | None]
    mlp_norm: tuple[Tensor, Tensor | None]
    up: tuple[Matrix, Tensor | None]
    down: tuple[Matrix, Tensor | None]


class Decoder:
    def __init__(
        self,
        config: DecoderConfig,
        checkpoint: Checkpoint,
        kernels: Kernels,
        max_length: int,
        int8: bool,
        on_loaded: Callable[[int], None],
    ) -> None:
        """Loads the weights, and tells `on_loaded` how many numbers each one had."""
        self.config = config
        self.kernels = kernels

        def read(name: str) -> Tensor:
            weight = checkpoint.read(name)
            on_loaded(weight.numel())
            return weight

        def vector(name: str) -> Tensor:
            return read(name).to(kernels.device, kernels.activation_dtype, copy=True)

        def bias(module: str) -> Tensor | None:
            return vector(f"{module}.bias") if f"{module}.bias" in checkpoint else None

        def norm(module: str) -> tuple[Tensor, Tensor | None]:
            return vector(f"{module}.weight"), bias(module)

        def linear(module: str) -> tuple[Matrix, Tensor | None]:
            pack = kernels.pack_int8 if int8 and module != "positions" else kernels.pack
            return pack(read(f"{module}.weight")), bias(module)

        self._embedding, _ = linear("embedding")
        self._positions = linear("positions")[0] if config.rope is None else None
        self._rope = rope_table(config.rope, config.head_size, max_length).to(kernels.device) if config.rope else None
        self._layers = [
            _Layer(
                norm(f"{index}.attention_norm"),
                linear(f"{index}.qkv"),
                linear(f"{index}.out"),
                norm(f"{index}.mlp_norm"),
                linear(f"{index}.up"),
                linear(f"{index}.down"),
            )
            for index in range(config.layers)
        ]
        self._final_norm = norm("final_norm")
        self._head = self._embedding if config.tied_head else linear("head")[0]

    def forward(self, batch: Batch, caches: list[KVCache]) -> Tensor:
        """Writes the batch's keys and values to the caches, and returns float32 logits for its output rows."""
        config, kernels = self.config, self.kernels
        norm_kind = (config.norm_eps, config.layer_norm)
        # Each block leaves its result in x, and the next norm adds that to the residual stream.
        residual = kernels.embed(batch.tokens, self._embedding)
        x = None if self._positions is None else kernels.embed(batch.positions, self._positions)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = kernels.add_norm(residual, x, *layer.attention_norm, *norm_kind)
            x = self._attend(kernels.linear(x, *layer.qkv), batch, cache)
            if layer is self._layers[-1]:
                # The cache has all that later steps need of the other tokens.
                residual, x = kernels.take(residual, batch.output_rows), kernels.take(x, batch.output_rows)
            x = kernels.linear(x, *layer.out)
            x = kernels.add_norm(residual, x, *layer.mlp_norm, *norm_kind)
            x = kernels.activate(kernels.linear(x, *layer.up), config.activation, config.gated)
            x = kernels.linear(x, *layer.down)
        x = kernels.add_norm(residual, x, *self._final_norm, *norm_kind)
        return kernels.linear(x, self._head).float()

    def _attend(self, qkv: Tensor, batch: Batch, cache: KVCache) -> Tensor:
        config, kernels = self.config, self.kernels
        heads = qkv.view(qkv.shape[0], -1, config.head_size)
        if self._rope is not None:
            kernels.rope(heads[:, : config.heads + config.kv_heads], batch.positions, self._rope)
        queries, keys, values = heads.split_with_sizes((config.heads, config.kv_heads, config.kv_heads), 1)
        kernels.write_kv(cache, keys, values, batch.slots)
        return kernels.attention(queries, cache, batch.sequences, config.attention_scale).flatten(1)


def rope_table(rope: Rope, head_size: int, length: int) -> Tensor:
    """Each position's cosines and sines, in float32 as the models were trained."""
    speeds = 1.0 / rope.theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
    kept = torch.zeros_like(speeds)
    if rope.band is not None:
        fast, slow = (2 * math.pi / wavelength for wavelength in rope.band)
        kept = ((speeds - slow) / (fast - slow)).clamp(0, 1)
    speeds = kept * speeds + (1 - kept) * speeds / rope.factor
    angles = torch.outer(torch.arange(length, dtype=torch.float32), speeds)
    return torch.cat([angles.cos(), angles.sin()], -1)
