"""What each family's checkpoints call our modules."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_engine.spec.config import ModelConfig

# What wraps the layers depends on the class that saved them: with a head or none, beside a vision tower, under PEFT.
_WRAPPERS = re.compile(r"^((base_model|model|language_model|transformer|bert|roberta)\.)+")
_OLD_NAMES: Mapping[str, str] = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "gamma": "weight",
    "beta": "bias",
}


def plain_name(stored: str) -> str:
    """A tensor's or a module's name as the layouts write it."""
    return ".".join(_OLD_NAMES.get(word, word) for word in _WRAPPERS.sub("", stored).split("."))


@dataclass(frozen=True)
class Layout:
    modules: Mapping[str, tuple[str, ...]]
    """Our module's parts, to be stacked, by its kind or its whole name."""
    transposed: bool = False
    """The layers' matrices are stored as [in, out]."""
    norms_less_one: bool = False
    """A norm's weight is stored as its distance from 1."""
    token_types: str | None = None
    """A table whose first row is added to every token."""

    def parts(self, config: ModelConfig, module: str) -> list[str]:
        *numbers, kind = module.split(".")
        layer = int(numbers[0]) if numbers else config.layers
        parts = self.modules.get(module) or self.modules[f"expert_{kind}" if len(numbers) == 2 else kind]
        return [part.format(*numbers, previous=layer - 1) for part in parts]

    def locate(self, config: ModelConfig, stored_module: str) -> tuple[str, int, int, int] | None:
        """For a linear layer: our module, the layer's first row in it, and its outputs and inputs."""
        name = plain_name(stored_module)
        numbers = [word for word in name.split(".") if word.isdecimal()]
        shapes = config.matrix_shapes(int(numbers[0])) if numbers and int(numbers[0]) < config.layers else {}
        if config.pooling is None:
            shapes["head"] = (config.vocab_size, config.hidden_size)
        for kind in ("qkv", "out", "up", "down", "router", "head"):
            if (module := ".".join([*numbers, kind])) in shapes and name in (parts := self.parts(config, module)):
                outputs, inputs = shapes[module]
                heights, index = part_heights(config, outputs, len(parts)), parts.index(name)
                return module, sum(heights[:index]), heights[index], inputs
        return None


def part_heights(config: ModelConfig, rows: int, count: int) -> list[int]:
    """The rows of each part of a stack: queries, keys and values, or equal ones."""
    if count == 3:
        return [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
    return [rows // count] * count


LLAMA = Layout(
    {
        "embedding": ("embed_tokens",),
        "attention_norm": ("layers.{}.input_layernorm",),
        "qkv": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
        "query_norm": ("layers.{}.self_attn.q_norm",),
        "key_norm": ("layers.{}.self_attn.k_norm",),
        "out": ("layers.{}.self_attn.o_proj",),
        "mlp_norm": ("layers.{}.post_attention_layernorm",),
        "up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "down": ("layers.{}.mlp.down_proj",),
        "router": ("layers.{}.mlp.gate",),
        "expert_up": ("layers.{}.mlp.experts.{}.gate_proj", "layers.{}.mlp.experts.{}.up_proj"),
        "expert_down": ("layers.{}.mlp.experts.{}.down_proj",),
        "final_norm": ("norm",),
        "head": ("lm_head",),
    }
)
GEMMA = Layout(
    {
        **LLAMA.modules,
        "attention_output_norm": ("layers.{}.post_attention_layernorm",),
        "mlp_norm": ("layers.{}.pre_feedforward_layernorm",),
        "mlp_output_norm": ("layers.{}.post_feedforward_layernorm",),
    },
    norms_less_one=True,
)
PHI3 = Layout({**LLAMA.modules, "qkv": ("layers.{}.self_attn.qkv_proj",), "up": ("layers.{}.mlp.gate_up_proj",)})
GPT2 = Layout(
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
)
# BERT normalises after each block, which is to say before the next.
BERT = Layout(
    {
        "embedding": ("embeddings.word_embeddings",),
        "positions": ("embeddings.position_embeddings",),
        "0.attention_norm": ("embeddings.LayerNorm",),
        "attention_norm": ("encoder.layer.{previous}.output.LayerNorm",),
        "qkv": tuple(f"encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")),
        "out": ("encoder.layer.{}.attention.output.dense",),
        "mlp_norm": ("encoder.layer.{}.attention.output.LayerNorm",),
        "up": ("encoder.layer.{}.intermediate.dense",),
        "down": ("encoder.layer.{}.output.dense",),
        "final_norm": ("encoder.layer.{previous}.output.LayerNorm",),
    },
    token_types="embeddings.token_type_embeddings.weight",
)
