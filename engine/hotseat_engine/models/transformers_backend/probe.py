"""Finds out whether a model with no native family can run as its `transformers` code on our attention.

The code is run once with no weights, on the meta device, to see what it asks of attention.
"""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hotseat_engine.api.errors import ModelError, UntrustedCodeError, one_line
from hotseat_engine.models.families.rope import keys_ignored_by_transformers
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig, TransformersCode
from hotseat_engine.spec.layers import LayerSpec
from hotseat_engine.spec.mlp import DenseMlpSpec
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.quantization import Quantization

_PROBE = "hotseat_probe"
_TOKENS = 3
_SINKS = ("s_aux", "sinks")


class _UnsupportedFeatureError(Exception):
    """Its text names what the model has that would make it compute something else on our attention."""


class _DropsArgumentsError(_UnsupportedFeatureError):
    pass


def probe_config(
    folder: Path, fields: Mapping[str, Any], quantization: Quantization | None, trust_remote_code: bool
) -> ModelConfig:
    """Raises ModelError unless the model can run on this back end. `fields` are those of its config.json."""
    kind = fields["model_type"]
    is_remote = kind not in transformers.CONFIG_MAPPING
    if is_remote and "AutoModelForCausalLM" not in (fields.get("auto_map") or {}):
        version = transformers.__version__
        raise ModelError("UnsupportedModel", f"The model's type is {kind!r}, which transformers {version} lacks.")
    if is_remote and not trust_remote_code:
        advice = "If you trust that code, set model.trustRemoteCode or --trust-remote-code."
        problem = f"The model's type {kind!r} runs only as its own Python code. {advice}"
        raise UntrustedCodeError("UnsupportedModel", problem)
    try:
        if quantization:
            raise _UnsupportedFeatureError(f"{quantization.method} weights")
        config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=is_remote)
        _check_config(config, is_remote)
        try:
            return _probe(config, is_remote)
        except _DropsArgumentsError:
            # The second try passes our arguments on a mask of ours, which would hide the model's own window.
            if getattr(config.get_text_config(), "sliding_window", None):
                raise
            return _probe(config, is_remote, drops_arguments=True)
    except _UnsupportedFeatureError as error:
        problem = f"{kind} is no native family, and Hotseat cannot run its transformers code, since it has {error}."
        raise ModelError("UnsupportedModel", problem) from None


def _check_config(config: Any, is_remote: bool) -> None:
    if config.is_encoder_decoder or not (is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise _UnsupportedFeatureError("no causal language model")
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _UnsupportedFeatureError(f"{min(others)} layers")
    ropes = getattr(text, "rope_parameters", None) or {}
    for rope in (each for each in (ropes, *ropes.values()) if isinstance(each, dict) and "rope_type" in each):
        if rope["rope_type"] in ("dynamic", "longrope"):
            raise _UnsupportedFeatureError(f"{rope['rope_type']} RoPE, which depends on a sequence's length")
        # A class lists the keys that it reads beside the common ones. A checkpoint's own code may read any.
        own = getattr(text, "ignore_keys_at_rope_validation", None) or ()
        if not is_remote and (ignored := [key for key in keys_ignored_by_transformers(rope) if key not in own]):
            raise _UnsupportedFeatureError(f"the RoPE option {ignored[0]}, which that code ignores")


def _check_model(model: Any) -> None:
    if getattr(model, "_is_stateful", False):
        raise _UnsupportedFeatureError("recurrent layers")
    if not model._can_set_attn_implementation():
        raise _UnsupportedFeatureError("attention of its own, not the attention interface")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise _UnsupportedFeatureError("no position_ids")
    if any(
        hasattr(module, "create_position_ids_from_input_ids") and hasattr(module, "word_embeddings")
        for module in model.modules()
    ):
        raise _UnsupportedFeatureError("positions that start after the padding token, as RoBERTa's do")


def _probe(config: Any, is_remote: bool, drops_arguments: bool = False) -> ModelConfig:
    transformers.AttentionInterface.register(_PROBE, _note_attention)
    transformers.AttentionMaskInterface.register(_PROBE, _note_mask)
    specs: list[AttentionSpec] = []
    maker: Any = transformers.AutoModelForCausalLM
    try:
        with torch.device("meta"):
            model = maker.from_config(
                config, trust_remote_code=is_remote, attn_implementation="eager", dtype=torch.bfloat16
            ).eval()
        _check_model(model)
        model.config._attn_implementation = _PROBE
        # Of the implementations of experts, this is the only one whose shapes do not depend on the routing.
        model.config._experts_implementation = "batched_mm"
        for module in model.modules():
            if isinstance(module, nn.Conv1d):
                module.register_forward_pre_hook(_refuse_convolution)
        ids = torch.zeros(1, _TOKENS, dtype=torch.long, device="meta")
        # The mask is no meta tensor, since transformers reads its values to look for padding.
        mask = _note_mask() if drops_arguments else torch.ones(1, _TOKENS, dtype=torch.long)
        # Each call of attention finds `specs.append` among its arguments or on the mask, and records what it asks for.
        vars(mask)["hotseat"] = record = specs.append
        with torch.no_grad():
            output = model(input_ids=ids, position_ids=ids, attention_mask=mask, use_cache=False, hotseat=record)
    except _UnsupportedFeatureError:
        raise
    except Exception as error:  # the model's code can raise anything
        raise _UnsupportedFeatureError(f"failed a trial run ({one_line(error)})") from None
    text = config.get_text_config()
    if len(specs) < text.num_hidden_layers:
        raise _UnsupportedFeatureError("layers that do not use the attention interface")
    if len({(spec.heads, spec.kv_heads, spec.head_size) for spec in specs}) > 1:
        raise _UnsupportedFeatureError("heads that differ between layers")
    if not (positions := getattr(text, "max_position_embeddings", None)):
        raise _UnsupportedFeatureError("no max_position_embeddings")
    # Of the layers, only the sizes are used: to plan memory and to make the cache.
    size = getattr(text, "intermediate_size", None)
    mlp = DenseMlpSpec(intermediate_size=size if isinstance(size, int) else 4 * text.hidden_size, activation="silu")
    norm = NormSpec(module="", eps=0.0)
    return ModelConfig(
        family=config.model_type,
        vocab_size=min(output.logits.shape[-1], text.vocab_size),
        max_positions=positions,
        hidden_size=text.hidden_size,
        layers=tuple(LayerSpec(mixer_norm=norm, mixer=spec, mlp_norm=norm, mlp=mlp) for spec in specs),
        final_norm=norm,
        tied_head=False,
        transformers=TransformersCode(
            num_parameters=sum(weight.numel() for weight in model.parameters()),
            drops_arguments=drops_arguments,
            is_remote=is_remote,
        ),
    )


def _refuse_convolution(*_: object) -> None:
    raise _UnsupportedFeatureError("convolutions over tokens")


def _note_mask(local_size: int | None = None, **_: object) -> Tensor:
    """Some models give their window only to the mask, so this stand-in for the mask carries the window to attention."""
    mask = torch.empty(1, 1, _TOKENS, _TOKENS, device="meta")
    vars(mask)["window"] = local_size or 0
    return mask


def _note_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    if not (options.get("is_causal") or getattr(module, "is_causal", True)):
        raise _UnsupportedFeatureError("attention that is not causal")
    if (record := options.get("hotseat") or getattr(attention_mask, "hotseat", None)) is None:
        raise _DropsArgumentsError("layers that do not pass their arguments on to attention")
    if any(options.get(name) is not None for name in _SINKS):
        raise _UnsupportedFeatureError("attention sinks")
    extras = [name for name, given in options.items() if isinstance(given, Tensor) and name != "position_ids"]
    if extras or (attention_mask is not None and not hasattr(attention_mask, "window")):
        raise _UnsupportedFeatureError(f"attention biases ({', '.join(extras) or 'in the mask'})")
    if key.shape != value.shape:
        raise _UnsupportedFeatureError("keys and values of different sizes")
    if query.shape[::2] != (1, _TOKENS) or key.shape[::2] != (1, _TOKENS):
        raise _UnsupportedFeatureError("attention over something else than its tokens")
    heads, kv_heads, head_size = query.shape[1], key.shape[1], query.shape[3]
    window = getattr(attention_mask, "window", options.get("sliding_window") or 0)
    record(AttentionSpec(heads=heads, kv_heads=kv_heads, head_size=head_size, scale=1.0, window=window))
    return query.transpose(1, 2).contiguous(), None
