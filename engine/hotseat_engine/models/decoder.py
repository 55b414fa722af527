"""Stacks the layers that a config declares, between the embedding and the head. Every native family runs as this."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from hotseat_engine.distributed.group import Group
from hotseat_engine.models.batch import Batch, LayerCache, LoraBatch
from hotseat_engine.models.layers.attention import query_scale_table
from hotseat_engine.models.layers.base import LayerContext, Linear, Project, WeightSource, load_norm
from hotseat_engine.models.layers.embedding import Embedding
from hotseat_engine.models.layers.gemma4 import Gemma4Layer, LayerInputs
from hotseat_engine.models.layers.layer import Layer
from hotseat_engine.models.layers.rope import rope_table
from hotseat_engine.spec.attention import QueryScaling
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.gemma4 import Gemma4LayerSpec
from hotseat_engine.spec.rope import Rope
from hotseat_engine.spec.weights import EMBEDDING, FINAL_NORM, HEAD, POSITIONS
from hotseat_kernels.interface import Kernels


class Decoder:
    """One rank's part of the model. The first stage has both the embedding and the head, which are often one matrix."""

    def __init__(
        self, config: ModelConfig, source: WeightSource, kernels: Kernels, group: Group, max_length: int
    ) -> None:
        @functools.cache
        def shared_rope_table(rope: Rope, head_size: int) -> Tensor:
            return rope_table(rope, head_size, max_length, kernels.device)

        @functools.cache
        def shared_query_scales(scaling: QueryScaling) -> Tensor:
            # With long RoPE, the positions of a long sequence count from `max_length`.
            table = query_scale_table(scaling, max_length).repeat(2 if config.long_rope_threshold else 1, 1)
            return table.to(kernels.device, kernels.activation_dtype)

        self._config, self._kernels, self._group = config, kernels, group
        self._input_size = config.layer_inputs.size if config.layer_inputs else 0
        shard, weights = group.shard, config.weights()
        context = LayerContext(kernels, group, source, weights, shared_rope_table, shared_query_scales)
        if shard.is_first_stage:
            self._embedding = Embedding(context, EMBEDDING, config.embedding_scale)
            self._positions = context.linear(POSITIONS).weight if config.positions else None
            self._head = context.linear(HEAD).weight if HEAD in weights else self._embedding.table
            self._layer_inputs = LayerInputs(config.layer_inputs, context) if config.layer_inputs else None
        self._layers = [_load_layer(index, context) for index in shard.layers]
        self._final_norm = load_norm(source, config.final_norm, weights[FINAL_NORM]) if shard.is_last_stage else None

    def forward(self, batch: Batch, caches: Sequence[LayerCache | None]) -> Tensor:
        """Updates each layer's cache with the batch's tokens, and returns the last states of its output rows."""
        kernels, group, lora, size = self._kernels, self._group, batch.lora, self._input_size
        project = self._projector(lora, lora.choices if lora else None)
        # If layers have inputs of their own, `inputs` holds those of the layers that are still to come.
        residual, x, inputs = self._embed(batch, project) if group.shard.is_first_stage else self._take_over(batch)
        for layer, cache in zip(self._layers, caches, strict=True):
            residual, x = layer.mix(residual, x, batch, cache, project)
            if layer is self._layers[-1] and group.shard.is_last_stage:
                # Only the output rows go on from here. The cache has all that later steps need of the other tokens.
                residual = kernels.take(residual, batch.output_rows)
                x, inputs = (None if each is None else kernels.take(each, batch.output_rows) for each in (x, inputs))
                project = self._projector(lora, lora.output_choices if lora else None)
            own_input, inputs = (None, None) if inputs is None else (inputs[:, :size], inputs[:, size:])
            residual, x = layer.finish(residual, x, own_input, project)
        if self._final_norm is not None:
            x = kernels.add_norm(residual, x, *self._final_norm)
        else:
            x = residual if x is None else residual + x
        if group.shard.stages == 1:
            return x
        group.send_to_next_stage(x)
        if inputs is not None:
            group.send_to_next_stage(inputs.contiguous())
        return self._receive(len(batch.output_rows), self._config.hidden_size) if group.shard.is_first_stage else x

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

    def _embed(self, batch: Batch, project: Project) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The embeddings of the tokens and, if the model has them, those of their positions and the layers' inputs."""
        rows = self._embedding.forward(batch.tokens)
        for first, vectors in batch.soft_prompts:
            rows[first : first + len(vectors)] = vectors * self._config.soft_prompt_scale
        positions = None if self._positions is None else self._kernels.embed(batch.positions, self._positions)
        inputs = None if self._layer_inputs is None else self._layer_inputs.forward(batch.tokens, rows, project)
        return rows, positions, inputs

    def _take_over(self, batch: Batch) -> tuple[Tensor, None, Tensor | None]:
        """What a later stage has in place of `_embed`."""
        rows, layers_left = len(batch.tokens), len(self._config.layers) - self._group.shard.layers.start
        residual = self._receive(rows, self._config.hidden_size)
        return residual, None, self._receive(rows, layers_left * self._input_size) if self._input_size else None

    def _receive(self, rows: int, width: int) -> Tensor:
        into = torch.empty((rows, width), dtype=self._kernels.activation_dtype, device=self._kernels.device)
        return self._group.receive_from_previous_stage(into)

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


def _load_layer(index: int, context: LayerContext) -> Layer:
    config = context.shard.config
    spec = config.layers[index]
    own = {weight.key: weight.in_layer(index) for weight in spec.weights(config.hidden_size)}
    context = dataclasses.replace(context, weights=own)
    return Gemma4Layer(spec, context) if isinstance(spec, Gemma4LayerSpec) else Layer(spec, context)
