"""gpt-oss: attention with sinks, and biased experts whose activation is clamped."""

from typing import Any

from msgspec.structs import replace

from hotseat_engine.models.families import common
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.mlp import ExpertsSpec, RouterSpec, StackedExperts

# The kernels' clamped_swiglu has this factor in its sigmoid.
_SWIGLU_ALPHA = 1.702
_MXFP4_BLOCK = 32


def read_gpt_oss(config: Any) -> ModelConfig:
    common.require_options(config, swiglu_alpha=_SWIGLU_ALPHA)
    attention = common.read_attention(config, has_bias=config.attention_bias)
    attention = replace(attention, sinks="layers.{layer}.self_attn.sinks")
    module = "layers.{layer}.mlp.experts"
    experts = ExpertsSpec(
        num_experts=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        intermediate_size=config.intermediate_size,
        activation="clamped_swiglu",
        limit=float(config.swiglu_limit),
        # The published size has 90 blocks, which 4 or 8 ranks cannot share equally without cutting one.
        shard_unit=1 if config.intermediate_size % _MXFP4_BLOCK else _MXFP4_BLOCK,
        renormalize=True,
        has_bias=True,
        router=RouterSpec(module="layers.{layer}.mlp.router", has_bias=True),
        stacked=StackedExperts(
            up=f"{module}.gate_up_proj", down=f"{module}.down_proj", transposed=True, interleaved=True
        ),
    )
    return common.llama_like(config, common.with_windows(attention, config, by_layer=True), experts)


FAMILIES = {"gpt_oss": read_gpt_oss}
