"""Turns PEFT's tensors into the engine's, or says why they do not fit the model."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from hotseat_engine.adapters.options import CONFIG_FILE, Lora, SoftPrompt, misfit
from hotseat_engine.models.checkpoint import Checkpoint
from hotseat_engine.models.files import Stored
from hotseat_engine.spec.prepared import Prepared
from hotseat_kernels import MAX_RANK

_WRAPPER = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_TABLE = re.compile(r"(?:.+\.)?(lm_head|embed_tokens|wte)(?:\.base_layer)?\.weight")
# No text passes through these.
_FOR_IMAGES = re.compile(r"\b(vision_tower|multi_modal_projector)\b")
_ROWS_AT_ONCE = 4096


def convert_soft_prompt(stored: Mapping[str, Stored], options: SoftPrompt, prepared: Prepared) -> dict[str, Tensor]:
    if set(stored) != {"prompt_embeddings"}:
        raise misfit(f"A soft prompt is the one tensor prompt_embeddings, and it has {', '.join(stored)[:200]}.")
    count, context = options.num_virtual_tokens, prepared.plan.max_model_len
    if count + 2 > context:
        raise misfit(f"Its {count} tokens leave no room in the model's context of {context}.")
    return {"soft_prompt": _read(stored["prompt_embeddings"], (count, prepared.config.hidden_size))}


def convert_lora(stored: Mapping[str, Stored], options: Lora, checkpoint: Checkpoint) -> dict[str, Tensor]:
    tensors = {}
    for module, (first, second) in _pairs(stored, checkpoint).items():
        if (place := checkpoint.locate(module)) is None:
            raise misfit(f"It changes {module}, which is no linear layer of this model. Is it for another model?")
        ours, start, outputs, inputs = place
        rank, scale = options.rank_and_scale(module)
        if first.shape[:1] != (rank,):
            raise misfit(f"{first.name} is {list(first.shape)}, but its {CONFIG_FILE} says that the rank is {rank}.")
        if rank > MAX_RANK:
            raise misfit(f"Its rank is {rank} at {module}, and may be {MAX_RANK} at most.")
        if f"{ours}@{start}.down" in tensors:
            raise misfit(f"It has {module} twice, under two names.")
        tensors[f"{ours}@{start}.down"] = _read(first, (rank, inputs))
        tensors[f"{ours}@{start}.up"] = _read(second, (outputs, rank), scale)
    if not tensors:
        raise misfit("It has no LoRA weights.")
    return tensors


def _pairs(stored: Mapping[str, Stored], checkpoint: Checkpoint) -> dict[str, tuple[Stored, Stored]]:
    """Each module's A and B."""
    factors: dict[str, dict[str, Stored]] = {}
    for full_name, tensor in stored.items():
        name = full_name.removeprefix(_WRAPPER)
        if ".lora_embedding_" in name:
            raise misfit(f"It changes the embeddings ({name}), and only linear layers can be changed.")
        if ".experts." in name:
            raise misfit(f"It changes experts ({name}), which Hotseat does not have. Merge it into the model.")
        if _FOR_IMAGES.search(name):
            continue
        if factor := _FACTOR.fullmatch(name):
            if factors.setdefault(factor[1], {}).setdefault(factor[2], tensor) is not tensor:
                raise misfit(f"It holds several adapters for {factor[1]}. Save each in a folder of its own.")
        elif not ((table := _TABLE.fullmatch(name)) and _is_the_models_own(tensor, table[1], checkpoint)):
            raise misfit(f"It has its own {name}, and only low-rank changes can be applied. Merge it into the model.")
    for module, pair in factors.items():
        if len(pair) < 2:
            raise misfit(f"It has only lora_{next(iter(pair))} for {module}.")
    return {module: (pair["A"], pair["B"]) for module, pair in factors.items()}


def _is_the_models_own(copy: Stored, module: str, checkpoint: Checkpoint) -> bool:
    """PEFT saves the head and the embeddings whole with an adapter that is on either, also if they did not change."""
    config = checkpoint.config
    if copy.shape != (config.vocab_size, config.hidden_size):
        return False
    name = "head.weight" if module == "lm_head" and not config.tied_head else "embedding.weight"
    own = checkpoint.read(name)
    if not isinstance(own, Tensor):
        return False
    # It may have been through another 16-bit type.
    pieces = zip(torch.split(copy.view(), _ROWS_AT_ONCE), torch.split(own, _ROWS_AT_ONCE), strict=True)
    return all(torch.allclose(theirs.float(), ours.float(), rtol=2**-7, atol=1e-6) for theirs, ours in pieces)


def _read(stored: Stored, shape: tuple[int, int], scale: float = 1) -> Tensor:
    if stored.shape != shape:
        sizes = f"is {list(stored.shape)}, and this model needs {list(shape)}"
        raise misfit(f"{stored.name} {sizes}. Is it for another model?")
    if stored.dtype not in ("F32", "F16", "BF16"):
        raise misfit(f"{stored.name} is {stored.dtype}, not a 16- or 32-bit float.")
    tensor = (stored.view().float() * scale).contiguous()
    if not tensor.isfinite().all():
        raise misfit(f"{stored.name} has values that are not numbers, or are infinite.")
    return tensor
