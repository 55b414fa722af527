"""The families with recurrent layers, and Granite, against `transformers`."""

from dataclasses import replace

from tests.support import hybrids
from tests.support.families import Variant, family_tests
from tests.support.hybrids import GRANITE_4, GRANITE_FIELDS, NEMOTRON_NANO, QWEN3_5_TEXT


def changed(variant, **fields):
    return replace(variant, fields=variant.fields | fields)


NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0}
TestFamilies = family_tests(
    {
        "qwen3_5": hybrids.QWEN3_5,
        "qwen3_5_moe": hybrids.QWEN3_5_MOE,
        "qwen3_next": hybrids.QWEN3_NEXT,
        "nemotron nano": NEMOTRON_NANO,
        "nemotron super": hybrids.NEMOTRON_SUPER,
        "granite 4": GRANITE_4,
        "granite 4 dense": changed(
            GRANITE_4, layer_types=["attention"] * 3, position_embedding_type="rope", **NO_EXPERTS
        ),
        "granite": Variant("granite", GRANITE_FIELDS | {"mlp_bias": True, "attention_bias": True}),
        "granitemoe": Variant("granitemoe", GRANITE_FIELDS | {"num_local_experts": 6, "num_experts_per_tok": 2}),
    }
)
