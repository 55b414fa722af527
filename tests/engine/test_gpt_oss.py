"""gpt-oss, in floats and in the MXFP4 that it is published in."""

import torch
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from tests.support.families import Variant, family_tests
from tests.support.models import change_config, prepared, refusal

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "truncate": False}
FIELDS = {
    "hidden_size": 128,
    # Two ranks get unequal shares of its three MXFP4 blocks.
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "attention_bias": True,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    # Low enough to clamp many of a random model's activations.
    "swiglu_limit": 1.5,
    "max_position_embeddings": 256,
    "rope_theta": 150,
    "rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 1.0},
}
STACKS = ("experts.gate_up_proj", "experts.down_proj")
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}


def to_mxfp4(stack):
    """The blocks and the scales of [experts, inputs, outputs]."""
    groups = stack.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
    codes = ((groups / 2**exponents)[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents[..., 0] + 127).byte()


def initialize(name, weight):
    if name.endswith("sinks"):
        weight.normal_(2, 2)
    if name.endswith(STACKS):
        # The oracle gets what `transformers` itself reads from the blocks.
        weight.copy_(convert_moe_packed_tensors(*to_mxfp4(weight)))


def store_in_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(STACKS)]:
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = to_mxfp4(tensors.pop(name))


# As published, down_proj is square, so its shape does not say which way round it is.
FLOATS = Variant("gpt_oss", FIELDS | {"hidden_size": 64, "intermediate_size": 64}, adjust=initialize)
PUBLISHED = Variant(
    "gpt_oss", FIELDS, adjust=initialize, publish=store_in_mxfp4, published_fields={"quantization_config": MXFP4}
)
TestFamilies = family_tests({"gpt_oss": FLOATS})


class TestMxfp4(family_tests({"gpt_oss": PUBLISHED})):
    test_int8 = None  # it is quantized already


def test_only_the_experts_are_quantized_and_they_stay_so(tmp_path):
    config = prepared(PUBLISHED.write(tmp_path).folder).config
    quantized = {key for key, weight in config.weights().items() if config.is_quantized(weight)}
    assert quantized == {f"{layer}.experts_{part}" for layer in (0, 1) for part in ("up", "down")}
    assert 0.95 < config.weight_bytes(2) / (tmp_path / "model.safetensors").stat().st_size < 1.05


def test_another_swiglu_alpha_is_refused(tmp_path):
    assert "swiglu_alpha 1.0" in refusal(change_config(FLOATS.write(tmp_path).folder, swiglu_alpha=1.0))


def test_more_ranks_than_blocks_are_refused(tmp_path):
    model = Variant("gpt_oss", FIELDS | {"intermediate_size": 32}).write(tmp_path)
    assert "leaves a rank no part of" in refusal(model.folder, tensor_parallel_size=2)
