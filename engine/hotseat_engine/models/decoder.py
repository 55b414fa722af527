"""Stacks the layers that a config declares, between the embedding and the head. Every native family runs as this."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hotseat_engine.distributed.group import Group
from hotseat_engine.models.batch import Batch, LayerCache, LoraBatch
from hotseat_engine.models.layers import MIXERS, MLPS
from hotseat_engine.models.layers.attention import query_scale_table
from hotseat_engine.models.layers.base import LayerContext, Linear, Mixer, Mlp, Norm, Project, WeightSource, load_norm
from hotseat_engine.models.layers.rope import rope_table
from hotseat_engine.spec.attention import QueryScaling
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.rope import Rope
from hotseat_engine.spec.weights import EMBEDDING, FINAL_NORM, HEAD, POSITIONS
from hotseat_kernels.interface import Kernels


@dataclass(frozen=True, slots=True)
class _Layer:
    mixer: Mixer | None
    mlp: Mlp | None
    output_scale: float
    mixer_norm: Norm | None = None
    mlp_norm: Norm | None = None
    mixer_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None


class Decoder:
    """One rank's part of the model. The first stage has both the embedding and the head, which are often one matrix."""

    def __init__(
        self, config: ModelConfig, source: WeightSource, kernels: Kernels, group: Group, max_length: int
    ) -> None:
        self._config, self._kernels, self._group = config, kernels, group
        shard, weights = group.shard, config.weights()
        if shard.is_first_stage:
            self._embedding = source.linear(weights[EMBEDDING]).weight
            self._positions = source.linear(weights[POSITIONS]).weight if config.positions else None
            self._head = source.linear(weights[HEAD]).weight if HEAD in weights else self._embedding
            (self._vocabulary,) = shard.rows(weights[EMBEDDING]) or [range(config.vocab_size)]

        @functools.cache
        def shared_rope_table(rope: Rope, head_size: int) -> Tensor:
            return rope_table(rope, head_size, max_length).to(kernels.device)

        @functools.cache
        def shared_query_scales(scaling: QueryScaling) -> Tensor:
            return query_scale_table(scaling, 2 * max_length).to(kernels.device, kernels.activation_dtype)

        self._layers = []
        for index in shard.layers:
            spec = config.layers[index]
            own = {weight.key: weight.in_layer(index) for weight in spec.weights(config.hidden_size)}
            context = LayerContext(kernels, group, source, own, shared_rope_table, shared_query_scales)
            norms = {key: load_norm(source, norm, own[key]) for key, norm in spec.norms().items()}
            mixer = None if spec.mixer is None else MIXERS[type(spec.mixer)](spec.mixer, context)
            mlp = None if spec.mlp is None else MLPS[type(spec.mlp)](spec.mlp, context)
            self._layers.append(_Layer(mixer, mlp, spec.output_scale, **norms))
        self._final_norm = load_norm(source, config.final_norm, weights[FINAL_NORM]) if shard.is_last_stage else None

    def forward(self, batch: Batch, caches: Sequence[LayerCache | None]) -> Tensor:
        """Updates each layer's cache with the batch's tokens, and returns the last states of its output rows."""
        kernels, group, lora = self._kernels, self._group, batch.lora
        project = self._projector(lora, lora.choices if lora else None)
        # Each block leaves its result in x, and the next norm adds that to the residual stream.
        residual, x = self._embed(batch) if group.shard.is_first_stage else (self._receive(batch.tokens), None)
        for layer, cache in zip(self._layers, caches, strict=True):
            if layer.mixer is not None:
                residual, x = self._add_norm(residual, x, layer.mixer_norm)
                x = layer.mixer.forward(x, batch, cache, project)
            if layer is self._layers[-1] and group.shard.is_last_stage:
                # Only the output rows go on from here. The cache has all that later steps need of the other tokens.
                residual = kernels.take(residual, batch.output_rows)
                x = None if x is None else kernels.take(x, batch.output_rows)
                project = self._projector(lora, lora.output_choices if lora else None)
            if layer.mixer is not None:
                x = self._reduce(project(x, layer.mixer.out), layer.mixer_output_norm, layer.output_scale)
            if layer.mlp is not None:
                residual, x = self._add_norm(residual, x, layer.mlp_norm)
                x = self._reduce(layer.mlp.forward(x, project), layer.mlp_output_norm, layer.output_scale)
        assert x is not None
        x = residual + x if self._final_norm is None else self._add_norm(residual, x, self._final_norm)[1]
        if group.shard.stages == 1:
            return x
        group.send_to_next_stage(x)
        return self._receive(batch.output_rows) if group.shard.is_first_stage else x

    def logits(self, states: Tensor, lora: LoraBatch | None) -> Tensor:
        """In float32, for the first rows of what `forward` returned in the first stage."""
        kernels, cap = self._kernels, self._config.logit_soft_cap
        logits = kernels.logits(states, self._head)
        if lora is not None and HEAD in lora.modules:
            routes = kernels.route(lora.output_choices[: len(states)], lora.count)
            kernels.add_low_rank(logits, states, lora.modules[HEAD], routes)
        logits = self._group.all_gather_columns(logits, self._config.vocab_size)
        if self._config.logit_divisor != 1:
            logits.div_(self._config.logit_divisor)
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _embed(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The embeddings of the tokens, and those of their positions if the model has learned ones."""
        kernels, table, scale = self._kernels, self._embedding, self._config.embedding_scale
        if self._group.shard.tensor_size == 1:
            rows = kernels.embed(batch.tokens, table, scale)
        else:
            # A rank gives zeros for the tokens that are outside its part of the vocabulary.
            wanted = batch.tokens - self._vocabulary.start
            nearest = wanted.clamp(0, len(self._vocabulary) - 1)
            rows = self._group.all_reduce(kernels.embed(nearest, table, scale) * (wanted == nearest).unsqueeze(1))
        for first, vectors in batch.soft_prompts:
            rows[first : first + len(vectors)] = vectors
        return rows, None if self._positions is None else kernels.embed(batch.positions, self._positions)

    def _receive(self, rows: Tensor) -> Tensor:
        """The previous stage's states, one for each entry of `rows`."""
        shape, kernels = (len(rows), self._config.hidden_size), self._kernels
        states = torch.empty(shape, dtype=kernels.activation_dtype, device=kernels.device)
        return self._group.receive_from_previous_stage(states)

    def _projector(self, lora: LoraBatch | None, choices: Tensor | None) -> Project:
        """Applies linear layers to rows that have these adapters."""
        kernels = self._kernels
        routes = None if lora is None or choices is None else kernels.route(choices, lora.count)

        def project(x: Tensor, linear: Linear) -> Tensor:
            out = kernels.linear(x, linear.weight, linear.bias)
            if lora is not None and routes is not None and linear.key in lora.modules:
                kernels.add_low_rank(out, x, lora.modules[linear.key], routes)
            return out

        return project

    def _add_norm(self, residual: Tensor, x: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """The residual stream with x added, and the next block's input."""
        x = self._kernels.add_norm(residual, x, *norm)
        return x if self._config.post_norm else residual, x

    def _reduce(self, x: Tensor, output_norm: Norm | None, scale: float) -> Tensor:
        """A block's whole output, from this rank's term of it."""
        x = self._group.all_reduce(x)
        x = x if output_norm is None else self._kernels.add_norm(x, None, *output_norm)
        return x if scale == 1 else self._kernels.combine(x, scale)
