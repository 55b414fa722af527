"""Gemma 4 against `transformers`, and where its shared keys and values let a pipeline divide it."""

import asyncio

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

from hotseat_engine.api.errors import ModelError
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.models.layers.rope import rope_table
from hotseat_engine.spec.plan import Machine, make_plan
from hotseat_engine.spec.prepared import no_progress
from hotseat_engine.spec.sharding import Shard
from hotseat_spec.settings import EngineSettings
from tests.support.adapters import write_soft_prompt
from tests.support.configs import config_refusal
from tests.support.families import BACKEND, PROMPTS, TOLERANCE, Variant, family_tests, scored
from tests.support.models import greedy, prepared, write_pooling

SLIDING, FULL = "sliding_attention", "full_attention"
TEXT = {
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 20,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1000.0, "rope_type": "proportional"},
        SLIDING: {"rope_theta": 100.0, "rope_type": "default"},
    },
}
SMALL = TEXT | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 259,
}
LARGE = TEXT | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
HALF_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 8}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "subsampling_conv_channels": [8, 4], "output_proj_dims": 16}


def soften_attention(name, weight):
    """The scores are not scaled by the head's size, so a trained model's norms have small weights."""
    if name.endswith("q_norm.weight"):
        weight *= 1.5 * len(weight) ** -0.5


def keep_unused_keys(tensors):
    for name in [name for name in tensors if name.startswith("model.language_model.layers.2.self_attn.")]:
        tensors.setdefault(name.replace(".2.", ".4."), torch.full_like(tensors[name], torch.nan))


def variant(model_type, fields, **options):
    return Variant(model_type, fields, adjust=soften_attention, **options)


E2B = variant(
    "gemma4", {"text_config": SMALL, "vision_config": VISION, "audio_config": AUDIO}, publish=keep_unused_keys
)
UNIFIED_MEDIA = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 8, "output_proj_dims": 16},
    "audio_config": {"audio_embed_dim": 16},
}
TestGemma4 = family_tests(
    {
        "E2B": E2B,
        "26B-A4B": variant("gemma4", {"text_config": LARGE | EXPERTS, "vision_config": VISION}),
        "12B": variant(
            "gemma4_unified", {"text_config": LARGE | {"head_dim": 256, "global_head_dim": 512}} | UNIFIED_MEDIA
        ),
    }
)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("gemma4_text", LARGE | SMALL | EXPERTS | {"attention_bias": True, "tie_word_embeddings": False}),
        ("gemma4_unified_text", SMALL | {"per_layer_config": {n: {"num_key_value_heads": 2} for n in (1, 3, 5)}}),
    ],
)
def test_a_text_model_with_options_that_no_published_one_combines(tmp_path, model_type, fields):
    # With the usual epsilon, a norm that ignored it would pass.
    model = variant(model_type, fields | {"rms_norm_eps": 0.1}).write(tmp_path)
    model.check(model.llm(max_num_batched_tokens=24).generate(PROMPTS, scored(6)))
    model.check_parameter_count()


def test_a_soft_prompt_takes_the_layers_inputs_of_the_padding_token_as_an_image_does(tmp_path):
    model = variant("gemma4_text", SMALL).write(tmp_path / "model")
    write_soft_prompt(tmp_path / "soft", tokens=5)
    llm = model.llm(max_num_batched_tokens=4, max_num_seqs=4)
    llm.load_adapter("soft", tmp_path / "soft")
    ((sample,),) = (each.samples for each in llm.generate([PROMPTS[1]], replace(greedy(1), adapter="soft")))
    text, tokens = model.oracle.model, torch.tensor([[0] * 5 + PROMPTS[1]])
    with torch.no_grad():
        embeddings = text.embed_tokens(tokens)
        embeddings[0, :5] = load_file(tmp_path / "soft/adapter_model.safetensors")["prompt_embeddings"]
        logits = model.oracle(inputs_embeds=embeddings, per_layer_inputs=text.get_per_layer_inputs(tokens)).logits
    assert sample.logprob == pytest.approx(float(logits[0, -1].log_softmax(-1)[sample.token]), abs=TOLERANCE)


def test_as_an_embedding_model_it_keeps_the_caches_that_later_layers_read(tmp_path):
    model = variant("gemma4_text", SMALL).write(tmp_path)
    write_pooling(tmp_path, {"pooling_mode": "mean"})
    with torch.no_grad():
        expected = [model.oracle.model(torch.tensor([each])).last_hidden_state[0].mean(0) for each in PROMPTS]
    torch.testing.assert_close(torch.tensor(model.llm().embed(PROMPTS)), torch.stack(expected), atol=1e-3, rtol=0)


def read(**fields):
    return FAMILIES["gemma4_text"](transformers.AutoConfig.for_model("gemma4_text", vocab_size=259, **SMALL | fields))


def stages_of(config, stages):
    Shard(config, stages=stages).check()
    return [list(Shard(config, stages=stages, rank=rank).layers) for rank in range(stages)]


def test_a_layer_is_in_the_stage_of_the_layer_whose_cache_it_reads():
    assert stages_of(read(num_kv_shared_layers=0), 2) == [[0, 1, 2], [3, 4, 5]]
    assert stages_of(read(), 2) == [[0, 1], [2, 3, 4, 5]]
    assert stages_of(read(), 3) == [[0], [1], [2, 3, 4, 5]]
    with pytest.raises(ModelError, match="may be 3 at most for this model: layers that share keys and values"):
        stages_of(read(), 4)


def test_the_first_stage_is_planned_with_the_table_of_the_layers_inputs():
    config = read(hidden_size_per_layer_input=256, vocab_size_per_layer_input=20_000)
    first, last = (Shard(config, stages=2, rank=rank).weight_share() for rank in range(2))
    assert first > 0.98
    assert first + last == pytest.approx(1)


def test_the_plan_counts_the_rope_tables_which_are_large_for_such_heads():
    config = read(head_dim=256, global_head_dim=512, max_position_embeddings=2**17)
    tables = {(mixer.rope, mixer.head_size) for mixer in config.mixers}
    assert config.rope_table_bytes(100) == sum(rope_table(*each, 100).nbytes for each in tables)

    def bytes_beside_the_cache(length):
        plan = make_plan(config, "bfloat16", length, EngineSettings(), Machine(8 * 2**30, 1))
        return plan.host_bytes - plan.cache_bytes

    assert bytes_beside_the_cache(None) - bytes_beside_the_cache(2**16) == 192 * 2**20


@pytest.mark.slow
def test_the_layers_inputs_pass_through_a_middle_stage(tmp_path, launcher):
    model = E2B.write(tmp_path)
    settings = {"backend": BACKEND, "dtype": "float32", "max_model_len": 112, "max_num_batched_tokens": 24}

    async def run():
        engine = await launcher.load(prepared(tmp_path, pipeline_parallel_size=3, **settings), no_progress)
        try:
            return [delta.sample async for _, delta in engine.generate([(PROMPTS[-1], greedy(4))])]
        finally:
            await engine.stop("done")

    assert max(model.errors(PROMPTS[-1], asyncio.run(run()))) <= TOLERANCE


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "bidirectional attention"),
        ({"num_kv_shared_layers": 5}, "num_kv_shared_layers leaves no full_attention layer"),
        ({"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "needs num_experts"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"per_layer_config": {n: {"intermediate_size": 32} for n in (0, 2, 4)}}, "intermediate_size"),
        ({"per_layer_config": {n: {"skip": ["mlp"]} for n in (1, 3, 5)}}, "skip"),
        ({"rope_parameters": TEXT["rope_parameters"] | {FULL: HALF_ROPE}}, "partial_rotary_factor"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(tmp_path, fields, words):
    assert words in config_refusal(tmp_path, "gemma4_text", SMALL | {"vocab_size": 259} | fields)
