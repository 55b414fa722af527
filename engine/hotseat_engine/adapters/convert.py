"""Turns PEFT's tensors into the engine's, or says why they do not fit the model."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hotseat_engine.adapters.loaded import SOFT_PROMPT, factor_names
from hotseat_engine.adapters.options import CONFIG_FILE, LoraOptions, SoftPromptOptions, bad_adapter
from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.checkpoint import FLOAT_DTYPES, StoredTensor, Tensors
from hotseat_engine.loading.formats.names import standard_name
from hotseat_engine.loading.unread import is_skipped
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.spec.weights import EXPERT, WeightSpec
from hotseat_kernels import MAX_RANK

_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_ROWS_AT_ONCE = 4096


class _Target(NamedTuple):
    """The rows of a fused weight that one of the checkpoint's linear layers became."""

    weight: WeightSpec
    first_row: int
    rows: int
    order: list[int] | None
    """The row of the linear layer that each of them is, if they are interleaved."""


def convert(
    tensors: Iterable[StoredTensor], options: LoraOptions | SoftPromptOptions, prepared: Prepared
) -> dict[str, Tensor]:
    stored = {tensor.name: tensor for tensor in tensors}
    if isinstance(options, LoraOptions):
        return _convert_lora(stored, options, CheckpointWeights(Path(prepared.folder), prepared.config))
    return _convert_soft_prompt(stored, options, prepared)


def _convert_soft_prompt(stored: Tensors, options: SoftPromptOptions, prepared: Prepared) -> dict[str, Tensor]:
    if set(stored) != {"prompt_embeddings"}:
        raise bad_adapter(f"A soft prompt is the one tensor prompt_embeddings, and it has {', '.join(stored)[:200]}.")
    count, context = options.num_virtual_tokens, prepared.plan.max_model_len
    if count + 2 > context:
        raise bad_adapter(f"Its {count} tokens leave no room in the model's context of {context}.")
    return {SOFT_PROMPT: _read(stored["prompt_embeddings"], (count, prepared.config.hidden_size))}


def _convert_lora(stored: Tensors, options: LoraOptions, base: CheckpointWeights) -> dict[str, Tensor]:
    tensors, targets = {}, _targets(base.config)
    for module, (lora_a, lora_b) in _factors(stored, base).items():
        if not (places := targets.get(standard_name(f"{module}.weight"))):
            raise _no_target(module, base.config)
        rank, scale = options.rank_and_scale(module)
        if lora_a.shape[:1] != (rank,):
            stated = f"its {CONFIG_FILE} says that the rank is {rank}"
            raise bad_adapter(f"{lora_a.name} is {list(lora_a.shape)}, but {stated}.")
        if rank > MAX_RANK:
            raise bad_adapter(f"Its rank is {rank} at {module}, and may be {MAX_RANK} at most.")
        for target in places:
            down, up = factor_names(target.weight.key, target.first_row)
            if down in tensors:
                raise bad_adapter(f"It has {module} twice, under two names.")
            tensors[down] = _read(lora_a, (rank, target.weight.shape[1]))
            tensors[up] = _read(lora_b, (target.rows, rank), scale)[target.order or slice(None)]
    if not tensors:
        raise bad_adapter("It has no LoRA weights" + (" for the modules that text passes through." if stored else "."))
    return tensors


def _no_target(module: str, config: ModelConfig) -> ModelError:
    name = standard_name(f"{module}.weight")
    if any(
        name in weight.names and weight.layer is not None and len(weight.shape) == 2
        for weight in config.weights().values()
    ):
        return bad_adapter(f"It changes {module}, which takes no adapter in Hotseat. Merge it into the model.")
    return bad_adapter(f"It changes {module}, which is no linear layer of this model. Is it for another model?")


def _targets(config: ModelConfig) -> dict[str, list[_Target]]:
    """By the standard name of the checkpoint's tensor. One tensor may serve twice, as keys and as values."""
    targets: dict[str, list[_Target]] = {}
    for weight in config.lora_targets().values():
        first_row = 0
        for (name, rows), order in zip(weight.sources(), weight.row_orders(), strict=True):
            targets.setdefault(name, []).append(_Target(weight, first_row, rows, order))
            first_row += rows
    return targets


def _factors(stored: Tensors, base: CheckpointWeights) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """Each module's A and B."""
    experts = tuple(weight.names[0].partition(EXPERT)[0] for weight in base.config.weights().values() if weight.experts)
    factors: dict[str, dict[str, StoredTensor]] = {}
    for full_name, tensor in stored.items():
        name = full_name.removeprefix(_WRAPPER)
        if ".lora_embedding_" in name:
            raise bad_adapter(f"It changes the embeddings ({name}), and only linear layers can be changed.")
        if standard_name(name).startswith(experts):
            raise bad_adapter(f"It changes experts ({name}), which Hotseat does not have. Merge it into the model.")
        if is_skipped(standard_name(name), base.config):
            continue
        if factor := _FACTOR.fullmatch(name):
            if factors.setdefault(factor[1], {}).setdefault(factor[2], tensor) is not tensor:
                raise bad_adapter(f"It holds several adapters for {factor[1]}. Save each in a folder of its own.")
        elif not _is_unchanged_copy(name, tensor, base):
            advice = "Merge it into the model."
            raise bad_adapter(f"It has its own {name}, and only low-rank changes can be applied. {advice}")
    for module, pair in factors.items():
        if len(pair) < 2:
            raise bad_adapter(f"It has only lora_{next(iter(pair))} for {module}.")
    return {module: (pair["A"], pair["B"]) for module, pair in factors.items()}


def _is_unchanged_copy(name: str, copy: StoredTensor, base: CheckpointWeights) -> bool:
    """PEFT saves the head and the embeddings whole with an adapter that is on either, also if they did not change."""
    embedding, head = base.config.embedding(), base.config.head()
    tables = {embedding.names[0]: embedding, head.names[0]: embedding if base.config.tied_head else head}
    weight = tables.get(standard_name(name.replace(".base_layer.", ".")))
    if weight is None or copy.shape != weight.shape or not isinstance(original := base.read(weight), Tensor):
        return False
    # The copy may have been through another 16-bit type, so it need only be close.
    pieces = zip(torch.split(copy.view(), _ROWS_AT_ONCE), torch.split(original, _ROWS_AT_ONCE), strict=True)
    return all(torch.allclose(theirs.float(), ours.float(), rtol=2**-7, atol=1e-6) for theirs, ours in pieces)


def _read(stored: StoredTensor, shape: tuple[int, int], scale: float = 1) -> Tensor:
    if stored.shape != shape:
        sizes = f"is {list(stored.shape)}, and this model needs {list(shape)}"
        raise bad_adapter(f"{stored.name} {sizes}. Is it for another model?")
    if stored.dtype not in FLOAT_DTYPES:
        raise bad_adapter(f"{stored.name} is {stored.dtype}, not a 16- or 32-bit float.")
    tensor = (stored.view().float() * scale).contiguous()
    if not tensor.isfinite().all():
        raise bad_adapter(f"{stored.name} has values that are not numbers, or are infinite.")
    return tensor
