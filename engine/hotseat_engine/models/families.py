"""The model families: how to read each one's config.json, and what its checkpoints call our weights.

An option that changes the maths and that the decoder does not have is an error, never ignored.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from transformers import AutoConfig

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.models import layouts
from hotseat_engine.models.files import read_json
from hotseat_engine.models.pooling import with_pooling
from hotseat_engine.models.quantization import read_quantization
from hotseat_engine.models.rope import read_rope
from hotseat_engine.spec.config import Mixture, ModelConfig, unsupported
from hotseat_kernels.interface import Activation


@dataclass(frozen=True)
class Family:
    read: Callable[[Any], ModelConfig]
    """From the configuration as `transformers` loads it, which fills in defaults and renames old fields."""
    layout: layouts.Layout


_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_ALL_BIASED = frozenset({"qkv", "out", "up", "down"})


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name}")
    return _ACTIVATIONS[name]


def _refuse(config: Any, *options: str) -> None:
    for option in options:
        if getattr(config, option, None):
            raise unsupported(option)


def _attention_biases(config: Any) -> frozenset[str]:
    return frozenset({"qkv", "out"} if config.attention_bias else ())


def _windows(config: Any, by_layer: bool) -> tuple[int, ...]:
    kinds = config.layer_types if by_layer else ["sliding_attention"] * config.num_hidden_layers
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise unsupported(f"{min(others)} layers")
    windows = tuple(config.sliding_window or 0 if kind == "sliding_attention" else 0 for kind in kinds)
    return windows if any(windows) else ()


def _like_llama(config: Any, rope: Mapping[str, Any] | None = None, partial_rope: bool = False) -> ModelConfig:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = rope or config.rope_parameters
    if not partial_rope and rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor")
    positions = config.max_position_embeddings
    if rope.get("rope_type") == "yarn":
        # Qwen's instructions for a longer context add the scaling, and leave the limit as it was.
        positions = max(positions, int(rope["original_max_position_embeddings"] * (rope["factor"] or 1)))
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        max_positions=positions,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        mlp_size=config.intermediate_size,
        activation=_activation(config.hidden_activation if "gemma" in config.model_type else config.hidden_act),
        gated=True,
        layer_norm=False,
        norm_eps=config.rms_norm_eps,
        rope=read_rope(rope, head_size, config.max_position_embeddings),
        attention_scale=head_size**-0.5,
        biased=frozenset(),
        tied_head=bool(config.tie_word_embeddings),
        causal=getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False),
    )


def _read_llama(config: Any) -> ModelConfig:
    mlp_biases = {"up", "down"} if config.mlp_bias else set()
    return replace(_like_llama(config), biased=_attention_biases(config) | mlp_biases)


def _read_mistral(config: Any) -> ModelConfig:
    return replace(_like_llama(config), windows=_windows(config, bool(getattr(config, "layer_types", None))))


def _read_mixtral(config: Any) -> ModelConfig:
    mixture = Mixture(
        experts=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        mlp_size=config.intermediate_size,
        rescale=True,
    )
    return replace(_like_llama(config), windows=_windows(config, False), mixture=mixture)


def _read_qwen2(config: Any) -> ModelConfig:
    _refuse(config, "dual_chunk_attention_config")
    return replace(_like_llama(config), biased=frozenset({"qkv"}), windows=_windows(config, True))


def _read_qwen3(config: Any, by_layer: bool = True) -> ModelConfig:
    _refuse(config, "dual_chunk_attention_config")
    return replace(
        _like_llama(config), biased=_attention_biases(config), windows=_windows(config, by_layer), head_norms=True
    )


def _read_qwen3_moe(config: Any) -> ModelConfig:
    skipped = {layer for layer in range(config.num_hidden_layers) if (layer + 1) % config.decoder_sparse_step}
    mixture = Mixture(
        experts=config.num_experts,
        chosen=config.num_experts_per_tok,
        mlp_size=config.moe_intermediate_size,
        rescale=config.norm_topk_prob,
        dense_layers=frozenset(skipped.union(config.mlp_only_layers)),
    )
    return replace(_read_qwen3(config, by_layer=False), mixture=mixture if mixture.experts else None)


def _read_gemma2(config: Any, rope: Mapping[str, Any] | None = None) -> ModelConfig:
    return replace(
        _like_llama(config, rope),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        biased=_attention_biases(config),
        windows=_windows(config, True),
        output_norms=True,
        embedding_scale=math.sqrt(config.hidden_size),
        attention_cap=config.attn_logit_softcapping or 0.0,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def _read_gemma3_text(config: Any) -> ModelConfig:
    # No Gemma 3 was trained with it, and implementations disagree on whether it counts.
    _refuse(config, "attn_logit_softcapping")
    ropes = config.rope_parameters
    window_rope = _like_llama(config, ropes["sliding_attention"]).rope
    return replace(_read_gemma2(config, ropes["full_attention"]), window_rope=window_rope, head_norms=True)


def _read_gemma3(config: Any) -> ModelConfig:
    return replace(_read_gemma3_text(config.text_config), family="gemma3", tied_head=bool(config.tie_word_embeddings))


def _read_phi3(config: Any) -> ModelConfig:
    return replace(_like_llama(config, partial_rope=True), windows=_windows(config, False))


def _read_gpt2(config: Any) -> ModelConfig:
    _refuse(config, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    head_size = config.n_embd // config.n_head
    return ModelConfig(
        family="gpt2",
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        layers=config.n_layer,
        hidden_size=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        mlp_size=config.n_inner or 4 * config.n_embd,
        activation=_activation(config.activation_function),
        gated=False,
        layer_norm=True,
        norm_eps=config.layer_norm_epsilon,
        rope=None,
        attention_scale=head_size**-0.5 if config.scale_attn_weights else 1.0,
        biased=_ALL_BIASED,
        tied_head=config.tie_word_embeddings,
    )


def _read_bert(config: Any) -> ModelConfig:
    _refuse(config, "is_decoder", "add_cross_attention")
    if (positions := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        raise unsupported(f"{positions} position embeddings")
    head_size = config.hidden_size // config.num_attention_heads
    return ModelConfig(
        family=config.model_type,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_size=head_size,
        mlp_size=config.intermediate_size,
        activation=_activation(config.hidden_act),
        gated=False,
        layer_norm=True,
        norm_eps=config.layer_norm_eps,
        rope=None,
        attention_scale=head_size**-0.5,
        biased=_ALL_BIASED,
        tied_head=True,
        post_norm=True,
        causal=False,
    )


def _read_roberta(config: Any) -> ModelConfig:
    offset = config.pad_token_id + 1
    return replace(_read_bert(config), max_positions=config.max_position_embeddings - offset, position_offset=offset)


FAMILIES: Mapping[str, Family] = {
    "llama": Family(_read_llama, layouts.LLAMA),
    "mistral": Family(_read_mistral, layouts.LLAMA),
    "mixtral": Family(_read_mixtral, layouts.LLAMA),
    "qwen2": Family(_read_qwen2, layouts.LLAMA),
    "qwen3": Family(_read_qwen3, layouts.LLAMA),
    "qwen3_moe": Family(_read_qwen3_moe, layouts.LLAMA),
    "gemma2": Family(_read_gemma2, layouts.GEMMA),
    "gemma3_text": Family(_read_gemma3_text, layouts.GEMMA),
    "gemma3": Family(_read_gemma3, layouts.GEMMA),
    "phi3": Family(_read_phi3, layouts.PHI3),
    "gpt2": Family(_read_gpt2, layouts.GPT2),
    "bert": Family(_read_bert, layouts.BERT),
    "roberta": Family(_read_roberta, layouts.BERT),
    "xlm-roberta": Family(_read_roberta, layouts.BERT),
}


def read_config(folder: Path, trust_remote_code: bool = False) -> ModelConfig:
    """From the folder's small files alone. Raises ModelError for a model that cannot be run as it is meant to be."""
    path = folder / "config.json"
    fields = read_json(path)
    try:
        for architecture in fields.get("architectures") or ():
            if str(architecture).endswith(("Classification", "QuestionAnswering", "RewardModel")):
                raise unsupported(f"the head of {architecture}")
        if not isinstance(kind := fields.get("model_type"), str):
            raise ModelError("BadConfig", f"{path} has no model_type.")
        quantization = read_quantization(folder, fields)
        if kind not in FAMILIES:
            from hotseat_engine.models.foreign_config import read_foreign  # it takes seconds to import

            return read_foreign(folder, fields, quantization, trust_remote_code)
        config = replace(FAMILIES[kind].read(AutoConfig.for_model(**fields)), quantization=quantization)
        config = with_pooling(config, folder)
        if not _is_possible(config):
            raise ModelError("BadConfig", f"{path} has numbers of layers, heads or experts that no model can have.")
    except ModelError:
        raise
    except Exception as error:  # transformers has no one type for a bad value
        raise ModelError("BadConfig", f"{path} is not valid: {one_line(error)}.") from None
    if not config.causal and (config.pooling is None or config.windows):
        raise unsupported("bidirectional attention " + ("with a window" if config.windows else "to generate with"))
    return config


def _is_possible(config: ModelConfig) -> bool:
    sizes = (config.layers, config.heads, config.kv_heads, config.head_size, config.max_positions, config.vocab_size)
    return (
        min(sizes) > 0
        and config.heads % config.kv_heads == 0
        and len(config.windows) in (0, config.layers)
        and min(config.windows, default=0) >= 0
        and (config.mixture is None or 0 < config.mixture.chosen <= config.mixture.experts)
    )
