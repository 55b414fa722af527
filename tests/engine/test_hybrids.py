"""The families with recurrent layers, and Granite, against `transformers`."""

import copy
import json

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine import LLM, ModelError
from hotseat_engine.loading.model_config import read_config
from hotseat_engine.spec.sharding import Shard
from tests.support import hybrids
from tests.support.families import BACKEND, PROMPTS, TOLERANCE, Variant, family_tests
from tests.support.hybrids import GRANITE_4, GRANITE_FIELDS, NEMOTRON_NANO, QWEN3_5_TEXT, QWEN3_NEXT, changed
from tests.support.models import change_config, greedy, prepared, write_pooling
from tests.support.quantized import write_quantized

GRANITE = Variant("granite", GRANITE_FIELDS | {"mlp_bias": True, "attention_bias": True})
GRANITE_4_NO_EXPERTS = changed(GRANITE_4, num_local_experts=0, num_experts_per_tok=0, position_embedding_type="rope")
QWEN3_5_MOE_TEXT = hybrids.hybrid("qwen3_5_moe_text", hybrids.QWEN3_5_FIELDS | hybrids.QWEN_EXPERTS)

TestFamilies = family_tests(
    {
        "qwen3_5": hybrids.QWEN3_5,
        "qwen3_5_moe": hybrids.QWEN3_5_MOE,
        "qwen3_next": QWEN3_NEXT,
        "nemotron nano": NEMOTRON_NANO,
        "nemotron super": hybrids.NEMOTRON_SUPER,
        "granite 4": GRANITE_4,
        "granite 4 dense": changed(GRANITE_4_NO_EXPERTS, layer_types=["attention"] * 3),
        "granite": GRANITE,
        "granitemoe": Variant("granitemoe", GRANITE_FIELDS | {"num_local_experts": 6, "num_experts_per_tok": 2}),
    }
)

OPTIONS = {
    "tied, with one key head": changed(
        QWEN3_5_TEXT, linear_num_key_heads=1, linear_conv_kernel_dim=2, attention_bias=True
    ),
    "a module for each expert": QWEN3_5_MOE_TEXT,
    "biases, clamped steps and groups of experts": changed(
        hybrids.NEMOTRON_SUPER,
        use_bias=True,
        mlp_bias=True,
        use_conv_bias=False,
        time_step_limit=[0.3, 0.8],
        n_group=2,
        topk_group=1,
        norm_topk_prob=False,
    ),
    "no experts, and two groups": changed(
        GRANITE_4_NO_EXPERTS, mamba_n_groups=2, mamba_proj_bias=True, mamba_conv_bias=False, time_step_limit=[0.3, 0.8]
    ),
}


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option(tmp_path, option):
    model = OPTIONS[option].write(tmp_path)
    model.check_chunks_and_prefix_hit()
    model.check_parameter_count()


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_with_tensor_parallelism(tmp_path, launcher, option):
    OPTIONS[option].write(tmp_path).check_sharded(launcher, tensor_parallel_size=2)


@pytest.mark.slow
def test_a_pipeline_stage_that_keeps_no_state(tmp_path, launcher):
    model = changed(NEMOTRON_NANO, hybrid_override_pattern="ME*", num_hidden_layers=3).write(tmp_path)
    model.check_sharded(launcher, pipeline_parallel_size=3)


def test_a_hybrid_as_an_embedding_model(tmp_path):
    model = QWEN3_5_TEXT.write(tmp_path)
    write_pooling(tmp_path, {"pooling_mode_lasttoken": True, "word_embedding_dimension": 48})
    with torch.no_grad():
        states = [model.oracle.get_decoder()(input_ids=torch.tensor([each])).last_hidden_state for each in PROMPTS]
    found, expected = torch.tensor(model.llm().embed(PROMPTS)), torch.stack([each[0, -1] for each in states])
    assert torch.cosine_similarity(found, expected).min() > 1 - 1e-5


@pytest.mark.slow
def test_granite_multiplies_a_soft_prompt_as_it_does_an_embedding(tmp_path):
    import peft  # only in the process that runs these tests, since it is slow

    model = GRANITE.write(tmp_path / "model")
    options = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    oracle = peft.get_peft_model(copy.deepcopy(model.oracle), options).eval()
    oracle.save_pretrained(tmp_path / "soft")
    llm = model.llm()
    llm.load_adapter("soft", tmp_path / "soft")
    (completion,) = llm.generate([PROMPTS[1]], replace(greedy(4), adapter="soft"))
    assert max(model.errors(PROMPTS[1], completion.samples, oracle=oracle)) < TOLERANCE


@pytest.mark.parametrize("variant", [QWEN3_5_TEXT, QWEN3_NEXT, GRANITE_4], ids=lambda each: each.model_type)
def test_fp8_stays_quantized_beside_the_small_weights_that_are_published_as_floats(tmp_path, variant):
    floats = ("lm_head", "conv1d", "in_proj_a", "in_proj_b", "gate.", "router", "mtp")
    model = variant.write(tmp_path / "model")
    quantized, plain = write_quantized(model.folder, tmp_path, "modelopt", skipped=floats)
    config = prepared(quantized).config
    in_floats = {key for key, each in config.weights().items() if each.quantizable and not config.is_quantized(each)}
    assert in_floats <= {"head", "embedding"}
    found, expected = (
        LLM(folder, device="cpu", backend=BACKEND, dtype="float32").generate(PROMPTS[1:2], greedy(4))[0].samples
        for folder in (quantized, plain)
    )
    assert [each.logprob for each in found] == pytest.approx([each.logprob for each in expected], abs=TOLERANCE)


def config_of(folder, variant):
    (folder / "config.json").write_text(json.dumps({"model_type": variant.model_type, **variant.fields}))
    return read_config(folder)


def test_a_multimodal_qwen_is_tied_if_its_text_model_is(tmp_path):
    assert not config_of(tmp_path, hybrids.QWEN3_5).tied_head
    assert read_config(change_config(tmp_path, text_config=QWEN3_5_TEXT.fields)).tied_head


@pytest.mark.parametrize(
    ("variant", "option", "value"),
    [
        (QWEN3_5_TEXT, "attn_output_gate", False),
        (QWEN3_5_TEXT, "output_gate_type", "sigmoid"),
        (QWEN3_5_TEXT, "hidden_act", "gelu"),
        (QWEN3_5_MOE_TEXT, "norm_topk_prob", False),
        (QWEN3_5_MOE_TEXT, "mlp_only_layers", [0]),
        (QWEN3_NEXT, "use_sliding_window", True),
        (NEMOTRON_NANO, "mamba_hidden_act", "gelu"),
        (NEMOTRON_NANO, "sliding_window", 8),
        (NEMOTRON_NANO, "attention_bias", True),
        (NEMOTRON_NANO, "n_shared_experts", 2),
        (GRANITE_4, "hidden_act", "gelu"),
        (GRANITE_4, "position_embedding_type", "alibi"),
        (GRANITE_4, "normalization_function", "layernorm"),
    ],
    ids=lambda each: getattr(each, "model_type", str(each)),
)
def test_an_option_that_would_change_the_maths_is_refused_by_name(tmp_path, variant, option, value):
    with pytest.raises(ModelError, match=f"asks for {option}"):
        config_of(tmp_path, changed(variant, **{option: value}))


@pytest.mark.parametrize(
    "fields",
    [
        {"linear_num_key_heads": 4},
        {"intermediate_size": 0},
        {"moe_intermediate_size": 0},
        {"shared_expert_intermediate_size": 0},
    ],
    ids=str,
)
def test_impossible_sizes_are_refused(tmp_path, fields):
    with pytest.raises(ModelError, match="no model can have"):
        config_of(tmp_path, changed(QWEN3_NEXT, **fields))


@pytest.mark.parametrize(
    ("variant", "words"), [(QWEN3_5_TEXT, "6 recurrent heads"), (NEMOTRON_NANO, "8 recurrent heads in 2 groups")]
)
def test_ranks_that_cannot_divide_the_heads_or_the_norms_are_refused(tmp_path, variant, words):
    with pytest.raises(ModelError, match=words):
        Shard(config_of(tmp_path, variant), 4).check()
