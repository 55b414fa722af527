"""The model families: how to read each one's config.json, and what its checkpoints call our weights.

An option that changes the maths and that the decoder does not have is an error, never ignored.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from hotseat_engine.errors import ModelError, one_line
from hotseat_engine.models.config import DecoderConfig, Rope
from hotseat_kernels.interface import Activation


@dataclass(frozen=True)
class Family:
    read: Callable[[Any], DecoderConfig]
    """From the configuration as `transformers` loads it, which fills in defaults and renames old fields."""
    prefix: str
    """Starts every name but the head's, unless the checkpoint was saved without a head."""
    modules: Mapping[str, tuple[str, ...]]
    """Our module's parts, to be stacked. {} stands for the layer's number."""
    transposed: bool = False
    """The layers' matrices are stored as [in, out]."""


_ACTIVATIONS: Mapping[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def _unsupported(what: str) -> ModelError:
    return ModelError("UnsupportedModel", f"The model's config.json asks for {what}, which Hotseat does not support.")


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise _unsupported(f"the activation {name}")
    return _ACTIVATIONS[name]


def _rope(fields: Mapping[str, Any]) -> Rope:
    kind, theta = fields.get("rope_type", "default"), float(fields["rope_theta"])
    if fields.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported("partial_rotary_factor")
    if kind == "default":
        return Rope(theta)
    if kind == "linear":
        return Rope(theta, float(fields["factor"]))
    if kind == "llama3":
        trained = fields["original_max_position_embeddings"]
        band = (trained / fields["high_freq_factor"], trained / fields["low_freq_factor"])
        return Rope(theta, float(fields["factor"]), band)
    raise _unsupported(f"{kind} RoPE scaling")


def _read_llama(config: Any) -> DecoderConfig:
    biased = {"qkv", "out"} if config.attention_bias else set()
    return DecoderConfig(
        family="llama",
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        mlp_size=config.intermediate_size,
        activation=_activation(config.hidden_act),
        gated=True,
        layer_norm=False,
        norm_eps=config.rms_norm_eps,
        rope=_rope(config.rope_parameters),
        attention_scale=config.head_dim**-0.5,
        biased=frozenset(biased | ({"up", "down"} if config.mlp_bias else set())),
        tied_head=config.tie_word_embeddings,
    )


def _read_gpt2(config: Any) -> DecoderConfig:
    for option in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if getattr(config, option, False):
            raise _unsupported(option)
    head_size = config.n_embd // config.n_head
    return DecoderConfig(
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
        biased=frozenset({"qkv", "out", "up", "down"}),
        tied_head=config.tie_word_embeddings,
    )


FAMILIES: Mapping[str, Family] = {
    "llama": Family(
        _read_llama,
        "model.",
        {
            "embedding": ("embed_tokens",),
            "attention_norm": ("layers.{}.input_layernorm",),
            "qkv": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
            "out": ("layers.{}.self_attn.o_proj",),
            "mlp_norm": ("layers.{}.post_attention_layernorm",),
            "up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
            "down": ("layers.{}.mlp.down_proj",),
            "final_norm": ("norm",),
            "head": ("lm_head",),
        },
    ),
    "gpt2": Family(
        _read_gpt2,
        "transformer.",
        {
            "embedding": ("wte",),
            "positions": ("wpe",),
            "attention_norm": ("h.{}.ln_1",),
            "qkv": ("h.{}.attn.c_attn",),
            "out": ("h.{}.attn.c_proj",),
            "mlp_norm": ("h.{}.ln_2",),
            "up": ("h.{}.mlp.c_fc",),
            "down": ("h.{}.mlp.c_proj",),
            "final_norm": ("ln_f",),
            "head": ("lm_head",),
        },
        transposed=True,
    ),
}


def read_json(path: Path) -> dict[str, Any]:
    """One of a checkpoint's JSON files."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError("BadConfig", f"{path} cannot be read: {one_line(error)}.") from None
    if not isinstance(fields, dict):
        raise ModelError("BadConfig", f"{path} must hold a JSON object.")
    return fields


def read_config(folder: Path) -> DecoderConfig:
    path = folder / "config.json"
    fields = read_json(path)
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(
            "UnsupportedModel", f"The model's type is {kind!r}, and Hotseat runs {' and '.join(FAMILIES)}."
        )
    if fields.get("quantization_config"):
        raise _unsupported("quantized weights")
    for architecture in fields.get("architectures") or ():
        if str(architecture).endswith(("Classification", "QuestionAnswering")):
            raise _unsupported(f"the head of {architecture}")
    try:
        config = FAMILIES[kind].read(AutoConfig.for_model(**fields))
    except ModelError:
        raise
    except Exception as error:  # transformers has no one type for a bad value
        raise ModelError("BadConfig", f"{path} is not valid: {one_line(error)}.") from None
    if min(config.layers, config.heads, config.kv_heads, config.head_size) < 1 or config.heads % config.kv_heads:
        raise ModelError("BadConfig", f"{path} has numbers of layers and heads that no model can have.")
    return config
