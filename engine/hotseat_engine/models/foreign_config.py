"""Finds out whether a model with no native family can run as its `transformers` code on our attention.

The code is run once with no weights, on the meta device, to see what it asks of attention.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.models.pooling import MODULES_FILE
from hotseat_engine.spec.config import ModelConfig, Quantization

_PROBE = "hotseat_probe"
_TOKENS = 3
_SINKS = ("s_aux", "sinks")


@dataclass
class _Seen:
    shapes: list[tuple[int, int, int]] = field(default_factory=list)
    """For each call of attention, its heads, KV heads and head size."""
    windows: list[int] = field(default_factory=list)


class _UnfitError(Exception):
    """What the model has that would make it compute something else here."""


class _DropsArgumentsError(_UnfitError):
    pass


def read_foreign(
    folder: Path, fields: Mapping[str, Any], quantization: Quantization | None, trust_remote_code: bool
) -> ModelConfig:
    kind = fields["model_type"]
    if (folder / MODULES_FILE).exists():
        kinds = "bert, roberta, xlm-roberta or a native decoder family"
        raise ModelError("UnsupportedModel", f"The embedding model's type is {kind!r}, and must be {kinds}.")
    is_remote = kind not in transformers.CONFIG_MAPPING
    if is_remote and "AutoModelForCausalLM" not in (fields.get("auto_map") or {}):
        version = transformers.__version__
        raise ModelError("UnsupportedModel", f"The model's type is {kind!r}, which transformers {version} lacks.")
    if is_remote and not trust_remote_code:
        advice = "If you trust that code, set model.trustRemoteCode or --trust-remote-code."
        raise ModelError("UnsupportedModel", f"The model's type {kind!r} runs only as its own Python code. {advice}")
    try:
        if quantization:
            raise _UnfitError(f"{quantization.method} weights")
        config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=is_remote)
        _check_config(config, is_remote)
        try:
            return _probe(config, is_remote)
        except _DropsArgumentsError:
            # A mask of ours would hide a window.
            if getattr(config.get_text_config(), "sliding_window", None):
                raise
            return _probe(config, is_remote, drops_arguments=True)
    except _UnfitError as error:
        problem = f"{kind} is no native family, and Hotseat cannot run its transformers code, since it has {error}."
        raise ModelError("UnsupportedModel", problem) from None


def _check_config(config: Any, is_remote: bool) -> None:
    if config.is_encoder_decoder or not (is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise _UnfitError("no causal language model")
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _UnfitError(f"{min(others)} layers")
    ropes = getattr(text, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):
        if isinstance(rope, dict) and (scaling := rope.get("rope_type")) in ("dynamic", "longrope"):
            raise _UnfitError(f"{scaling} RoPE, which depends on a sequence's length")


def _check_model(model: Any) -> None:
    if getattr(model, "_is_stateful", False):
        raise _UnfitError("recurrent layers")
    if not model._can_set_attn_implementation():
        raise _UnfitError("attention of its own, not the attention interface")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise _UnfitError("no position_ids")
    if any(
        hasattr(module, "create_position_ids_from_input_ids") and hasattr(module, "word_embeddings")
        for module in model.modules()
    ):
        raise _UnfitError("positions that start after the padding token, as RoBERTa's do")


def _probe(config: Any, is_remote: bool, drops_arguments: bool = False) -> ModelConfig:
    transformers.AttentionInterface.register(_PROBE, _note_attention)
    transformers.AttentionMaskInterface.register(_PROBE, _note_mask)
    seen = _Seen()
    maker: Any = transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = maker.from_config(
                config, trust_remote_code=is_remote, attn_implementation="eager", dtype=torch.bfloat16
            ).eval()
        _check_model(model)
        model.config._attn_implementation = _PROBE
        # The one form of experts whose shapes do not depend on the routing.
        model.config._experts_implementation = "batched_mm"
        for module in model.modules():
            if isinstance(module, nn.Conv1d):
                module.register_forward_pre_hook(_refuse_convolution)
        ids = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
        mask = _note_mask() if drops_arguments else ids + 1
        vars(mask)["hotseat"] = seen
        with torch.no_grad():
            output = model(input_ids=ids, position_ids=ids, attention_mask=mask, use_cache=False, hotseat=seen)
    except _UnfitError:
        raise
    except Exception as error:  # it is any code at all
        raise _UnfitError(f"failed a trial run ({one_line(error)})") from None
    text = config.get_text_config()
    if len(seen.shapes) < text.num_hidden_layers:
        raise _UnfitError("layers that do not use the attention interface")
    if len(set(seen.shapes)) > 1:
        raise _UnfitError("heads that differ between layers")
    if not (positions := getattr(text, "max_position_embeddings", None)):
        raise _UnfitError("no max_position_embeddings")
    heads, kv_heads, head_size = seen.shapes[0]
    mlp_size = getattr(text, "intermediate_size", None)
    # Of these, only the sizes are used: to plan memory and to make the cache.
    return ModelConfig(
        family=config.model_type,
        vocab_size=min(output.logits.shape[-1], text.vocab_size),
        max_positions=positions,
        layers=len(seen.shapes),
        hidden_size=text.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        mlp_size=mlp_size if isinstance(mlp_size, int) else 4 * text.hidden_size,
        activation="silu",
        gated=True,
        layer_norm=False,
        norm_eps=0.0,
        rope=None,
        attention_scale=head_size**-0.5,
        biased=frozenset(),
        tied_head=False,
        windows=tuple(seen.windows) if any(seen.windows) else (),
        native=False,
        foreign_parameters=sum(weight.numel() for weight in model.parameters()),
        drops_arguments=drops_arguments,
        remote_code=is_remote,
    )


def _refuse_convolution(*_: object) -> None:
    raise _UnfitError("convolutions over tokens")


def _note_mask(local_size: int | None = None, **_: object) -> Tensor:
    """Some models give their window only to the mask, so a stand-in for that carries it to attention."""
    mask = torch.empty(1, 1, _TOKENS, _TOKENS, device="meta")
    vars(mask)["window"] = local_size or 0
    return mask


def _note_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if not (options.get("is_causal") or getattr(module, "is_causal", True)):
        raise _UnfitError("attention that is not causal")
    if (seen := options.get("hotseat") or getattr(attention_mask, "hotseat", None)) is None:
        raise _DropsArgumentsError("layers that do not pass their arguments on to attention")
    if any(options.get(name) is not None for name in _SINKS):
        raise _UnfitError("attention sinks")
    extras = [name for name, given in options.items() if isinstance(given, Tensor) and name != "position_ids"]
    if extras or (attention_mask is not None and not hasattr(attention_mask, "window")):
        raise _UnfitError(f"attention biases ({', '.join(extras) or 'in the mask'})")
    if key.shape != value.shape:
        raise _UnfitError("keys and values of different sizes")
    if query.shape[::2] != (1, _TOKENS) or key.shape[::2] != (1, _TOKENS):
        raise _UnfitError("attention over something else than its tokens")
    seen.shapes.append((query.shape[1], key.shape[1], query.shape[3]))
    seen.windows.append(getattr(attention_mask, "window", options.get("sliding_window") or 0))
    return query.transpose(1, 2).contiguous(), None
