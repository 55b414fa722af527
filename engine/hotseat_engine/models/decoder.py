"""The decoder that every family is a setting of. It is written in kernels, and runs on any back end."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hotseat_engine.distributed.group import Group
from hotseat_engine.models.batch import Batch, LayerCache, LoraBatch
from hotseat_engine.models.rope import rope_table
from hotseat_engine.models.weights import Linear, Norm, Weights
from hotseat_engine.spec.config import ModelConfig, Rope
from hotseat_kernels.interface import Attention, Experts, HeadNorms, Kernels, Rotation

_Project = Callable[[Tensor, Linear], Tensor]


@dataclass(frozen=True, slots=True)
class _Dense:
    up: Linear
    down: Linear


@dataclass(frozen=True, slots=True)
class _Sparse:
    router: Linear
    up: Experts
    down: Experts


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: HeadNorms | None
    rope: Tensor | None
    attention: Attention
    out: Linear
    attention_output_norm: Norm | None
    mlp_norm: Norm
    mlp: _Dense | _Sparse
    mlp_output_norm: Norm | None


class Decoder:
    """One rank's part of the model. The first stage has both the embedding and the head, which are often one matrix."""

    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels, group: Group, length: int) -> None:
        """`length` is that of the longest sequence."""
        self._config, self._kernels, self._group = config, kernels, group
        shard = group.shard
        if shard.is_first_stage:
            self._embedding = weights.linear("embedding")
            self._positions = weights.linear("positions").weight if config.rope is None else None
            has_own_head = not config.tied_head and config.pooling is None
            self._head = weights.linear("head") if has_own_head else self._embedding._replace(name="head")
        ropes = {rope for rope in (config.rope, config.window_rope) if rope is not None}
        tables = {rope: rope_table(rope, config.head_size, length).to(kernels.device) for rope in ropes}
        self._layers = [self._load_layer(index, weights, tables) for index in shard.layers]
        self._final_norm = weights.norm("final_norm") if shard.is_last_stage else None

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Writes the batch's keys and values to the caches, and returns the last states of its output rows."""
        kernels, group, lora = self._kernels, self._group, batch.lora
        project = self._projector(lora, lora.choices if lora else None)
        # Each block leaves its result in x, and the next norm adds that to the residual stream.
        residual, x = self._embed(batch) if group.shard.is_first_stage else (self._receive(batch.tokens), None)
        for layer, cache in zip(self._layers, caches, strict=True):
            residual, x = self._join(residual, x, layer.attention_norm)
            x = self._attend(project(x, layer.qkv), layer, batch, cache)
            if layer is self._layers[-1] and group.shard.is_last_stage:
                # The cache has all that later steps need of the other tokens.
                residual, x = kernels.take(residual, batch.output_rows), kernels.take(x, batch.output_rows)
                project = self._projector(lora, lora.output_choices if lora else None)
            x = self._finish(project(x, layer.out), layer.attention_output_norm)
            residual, x = self._join(residual, x, layer.mlp_norm)
            x = self._finish(self._feed_forward(x, layer.mlp, project), layer.mlp_output_norm)
        assert x is not None
        x = residual + x if self._final_norm is None else self._join(residual, x, self._final_norm)[1]
        if group.shard.stages == 1:
            return x
        group.pass_on(x)
        return self._receive(batch.output_rows) if group.shard.is_first_stage else x

    def logits(self, states: Tensor, lora: LoraBatch | None) -> Tensor:
        """In float32, for the first rows of what `forward` returned in the first stage."""
        kernels, cap = self._kernels, self._config.logit_cap
        logits = kernels.logits(states, self._head.weight)
        if lora is not None and "head" in lora.modules:
            routes = kernels.route(lora.output_choices[: len(states)], lora.count)
            kernels.add_low_rank(logits, states, lora.modules["head"], routes)
        logits = self._group.join_columns(logits, self._config.vocab_size)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _load_layer(self, index: int, weights: Weights, tables: dict[Rope, Tensor]) -> _Layer:
        config = self._config
        window = config.windows[index] if config.windows else 0
        rope = (config.window_rope if window else None) or config.rope
        head_norms = None
        if config.head_norms:
            queries, keys = (weights.norm(f"{index}.{name}_norm").weight for name in ("query", "key"))
            head_norms = HeadNorms(queries, keys, config.norm_eps)
        mlp: _Dense | _Sparse
        if config.mixture is not None and config.has_experts(index):
            up, down = (weights.experts(index, name, config.mixture.experts) for name in ("up", "down"))
            mlp = _Sparse(weights.linear(f"{index}.router"), up, down)
        else:
            mlp = _Dense(weights.linear(f"{index}.up"), weights.linear(f"{index}.down"))
        return _Layer(
            attention_norm=weights.norm(f"{index}.attention_norm"),
            qkv=weights.linear(f"{index}.qkv"),
            head_norms=head_norms,
            rope=None if rope is None else tables[rope],
            attention=Attention(config.attention_scale, window, config.attention_cap, config.causal),
            out=weights.linear(f"{index}.out"),
            attention_output_norm=weights.norm(f"{index}.attention_output_norm") if config.output_norms else None,
            mlp_norm=weights.norm(f"{index}.mlp_norm"),
            mlp=mlp,
            mlp_output_norm=weights.norm(f"{index}.mlp_output_norm") if config.output_norms else None,
        )

    def _embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        kernels, shard = self._kernels, self._group.shard
        table, scale = self._embedding.weight, self._config.embedding_scale
        if shard.tensor_size == 1:
            rows = kernels.embed(batch.tokens, table, scale)
        else:
            wanted = batch.tokens - shard.vocabulary.start
            nearest = wanted.clamp(0, len(shard.vocabulary) - 1)
            rows = self._group.sum(kernels.embed(nearest, table, scale) * (wanted == nearest).unsqueeze(1))
        for first, vectors in batch.soft_prompts:
            rows[first : first + len(vectors)] = vectors
        return rows, None if self._positions is None else kernels.embed(batch.positions, self._positions)

    def _receive(self, rows: Tensor) -> Tensor:
        shape, kernels = (len(rows), self._config.hidden_size), self._kernels
        return self._group.receive(torch.empty(shape, dtype=kernels.activation_dtype, device=kernels.device))

    def _projector(self, lora: LoraBatch | None, choices: Tensor | None) -> _Project:
        """Linear layers, for rows that have these adapters."""
        kernels = self._kernels
        routes = None if lora is None or choices is None else kernels.route(choices, lora.count)

        def project(x: Tensor, linear: Linear) -> Tensor:
            out = kernels.linear(x, linear.weight, linear.bias)
            if lora is not None and routes is not None and linear.name in lora.modules:
                kernels.add_low_rank(out, x, lora.modules[linear.name], routes)
            return out

        return project

    def _join(self, residual: Tensor, x: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """The residual stream with x in it, and the next block's input."""
        config = self._config
        x = self._kernels.add_norm(residual, x, *norm, config.norm_eps, config.layer_norm)
        return x if config.post_norm else residual, x

    def _finish(self, x: Tensor, norm: Norm | None) -> Tensor:
        """A block's output, from this rank's part of it."""
        x = self._group.sum(x)
        return x if norm is None else self._join(x, None, norm)[1]

    def _attend(self, qkv: Tensor, layer: _Layer, batch: Batch, cache: LayerCache) -> Tensor:
        kernels, shard = self._kernels, self._group.shard
        heads = qkv.view(qkv.shape[0], -1, self._config.head_size)
        queries, keys, values = heads.split_with_sizes((len(shard.heads), *[len(shard.kv_heads)] * 2), 1)
        rotation = None if layer.rope is None else Rotation(batch.positions, layer.rope)
        kernels.write_kv(cache.kv, queries, keys, values, batch.slots[cache.group], rotation, layer.head_norms)
        return kernels.attention(queries, cache.kv, batch.sequences[cache.group], layer.attention).flatten(1)

    def _feed_forward(self, x: Tensor, mlp: _Dense | _Sparse, project: _Project) -> Tensor:
        config, kernels = self._config, self._kernels
        if isinstance(mlp, _Dense):
            return project(kernels.activate(project(x, mlp.up), config.activation, config.gated), mlp.down)
        assert config.mixture is not None
        choice = (config.mixture.chosen, config.mixture.rescale)
        return kernels.mix_experts(x, project(x, mlp.router), mlp.up, mlp.down, config.activation, *choice)
