"""A checkpoint with parameters that the model would not use is refused, and one with only leftovers is not."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from hotseat_engine import LLM, ModelError
from hotseat_engine.loading.model_config import read_config
from hotseat_engine.loading.weights import CheckpointWeights
from tests.support.models import change_config, change_weights, refusal, write_pooling, write_tiny

LAYER = "model.layers.0."


@pytest.fixture(scope="module")
def sources(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    embedder = write_pooling(shutil.copytree(tiny, folder / "embedder"), {"pooling_mode_lasttoken": True})
    others = {family: write_tiny(folder / family, family) for family in ("bert", "gpt2", "mixtral", "olmo2")}
    return {"llama": tiny, "embedder": embedder} | others


@pytest.fixture
def adding(sources, tmp_path):
    def adding(source, *names, value=1.0):
        extra = {name: torch.full((4, 4), value) for name in names}
        return change_weights(shutil.copytree(sources[source], tmp_path / "model"), lambda stored: stored.update(extra))

    return adding


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("bert", "linear.weight"),
        ("bert", "encoder.layer.0.attention.self.distance_embedding.weight"),
        ("embedder", "custom_text_proj.weight"),
        ("llama", "score.weight"),
        ("llama", LAYER + "self_attn.q_proj.bias"),
        ("llama", LAYER + "self_attn.q_norm.weight"),
        ("llama", LAYER + "self_attn.q_proj.lora_A.default.weight"),
        ("llama", LAYER + "mlp.up_proj.weight_scale"),
        ("llama", LAYER + "mlp.up_proj.input_quantizer._pre_quant_scale"),
        ("mixtral", LAYER + "block_sparse_moe.experts.4.w1.weight"),
        ("mixtral", LAYER + "block_sparse_moe.shared_expert.up_proj.weight"),
        ("gpt2", "transformer.h.0.crossattention.q_attn.weight"),
    ],
)
def test_a_parameter_that_nothing_reads_is_refused_by_name(adding, source, name):
    assert refusal(adding(source, name)).startswith(f"UnsupportedModel: The weights have {name}, which the ")


def test_a_second_copy_of_a_weight_under_another_prefix_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    change_weights(folder, lambda stored: stored.update({"norm.weight": stored["model.norm.weight"] + 1}))
    assert "norm.weight, which the llama model" in refusal(folder)


LEFTOVERS = {
    "llama": [
        LAYER + "self_attn.rotary_emb.inv_freq",
        *(LAYER + f"self_attn.{name}" for name in ("k_scale", "kv_scale", "v_proj.v_scale", "q_proj.input_scale")),
        *(LAYER + f"mlp.up_proj.{name}" for name in ("input_global_scale", "input_zero_point", "act_scale")),
        *("model.visual.merger.weight", "vision_tower.encoder.weight", "model.mm_projector.0.weight"),
        *("model.image_newline", "audio_tower.conv.weight", "mtp.fc.weight", "medusa_head.0.1.weight"),
        "v_head.summary.weight",
    ],
    "embedder": ["lm_head.weight"],
    "bert": ["bert.pooler.dense.weight", "cls.predictions.bias", "lm_head.dense.weight", "embeddings.position_ids"],
    "gpt2": ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias", "multiple_choice_head.summary.weight"],
}


@pytest.mark.parametrize("source", LEFTOVERS)
def test_what_text_does_not_pass_through_is_left_alone(sources, adding, source):
    folder = adding(source, *LEFTOVERS[source])
    assert CheckpointWeights(folder, read_config(folder)).config == read_config(sources[source])


def test_a_bias_of_zeros_and_a_tied_head_that_is_stored_too_are_fine(adding):
    folder = change_config(adding("llama", LAYER + "mlp.up_proj.bias", value=0.0), tie_word_embeddings=True)
    stored = CheckpointWeights(folder, read_config(folder))
    head = stored.read(stored.config.weights()["head"])
    assert torch.equal(head, load_file(folder / "model.safetensors")["lm_head.weight"])


def test_the_transformers_back_end_has_the_same_rule(adding):
    folder = adding("olmo2", *LEFTOVERS["llama"], "model.layers.2.eh_proj.weight", "score.weight")
    with pytest.raises(ModelError, match=r"The weights have score\.weight, which the olmo2 model"):
        LLM(change_config(folder, num_nextn_predict_layers=1), max_model_len=16)
