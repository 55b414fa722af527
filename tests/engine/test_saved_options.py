"""Each option that a checkpoint has saved, and that changes its output, is honoured or refused by name."""

import json
import shutil

import pytest
import torch

from hotseat_engine import LLM, ModelError, SamplingParams
from hotseat_engine.decoding.sampling.batch import Draw, sample
from hotseat_engine.decoding.sampling.chain import Chain
from hotseat_engine.decoding.sampling.device import DevicePicks
from hotseat_engine.loading.model_config import read_config, transformers_config
from hotseat_engine.models.families.rope import read_rope, take_key, yarn_score_factor
from hotseat_engine.models.layers.rope import rope_table
from hotseat_kernels.select import select_kernels
from hotseat_spec.settings import ServerSettings
from tests.support.models import EOS, change_config, change_weights, check_tiny, prepared, refusal, write_tiny

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
YARN_GAIN = 1.1386294


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def with_generation_config(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return prepared(folder)


def test_attn_factor_multiplies_what_yarn_computes(folder, tmp_path):
    oracle = shutil.copytree(folder, tmp_path / "oracle")
    change_config(oracle, rope_parameters=YARN | {"attention_factor": 0.878 * YARN_GAIN})
    check_tiny(change_config(folder, rope_parameters=YARN | {"attn_factor": 0.878}), oracle=oracle, lengths=[30])


@pytest.mark.parametrize(
    ("fields", "gain", "score_factor"),
    [
        ({"finetuned": True, "extrapolation_factor": 1.0, "unset": None, "mscale": 1.0}, YARN_GAIN, 1),
        ({"mscale": 1.0, "mscale_all_dim": 1.0}, 1, YARN_GAIN**2),
        ({"apply_yarn_scaling": False}, 1, 1),
        ({"attention_factor": 2.0, "attn_factor": 0.5}, 2, 1),
    ],
)
def test_yarns_gains(fields, gain, score_factor):
    assert read_rope(YARN | fields, 16, 256).attention_factor == pytest.approx(gain)
    assert yarn_score_factor(YARN | fields) == pytest.approx(score_factor)


@pytest.mark.parametrize("key", ["alpha", "extrapolation_factor", "llama_4_scaling_beta", "mscale", "mscale_all_dim"])
def test_a_rope_key_that_would_be_ignored_is_refused_unless_the_family_takes_it(key):
    with pytest.raises(ModelError, match=key):
        read_rope(YARN | {key: 0.5}, 16, 256)
    assert take_key(YARN | {key: 0.5}, key) == (0.5, YARN)


def test_proportional_and_multimodal_rope():
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    fields = {"rope_type": "proportional", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "factor": 2.0}
    config = transformers_config({"model_type": "llama", "head_dim": 16, "rope_parameters": fields})
    angles = 5 * ROPE_INIT_FUNCTIONS["proportional"](config)[0]
    assert torch.allclose(rope_table(read_rope(fields, 16, 9), 16, 9)[5], torch.cat([angles.cos(), angles.sin()]))
    sections = {"rope_type": "mrope", "mrope_section": [2, 3, 3], "mrope_interleaved": True}
    assert read_rope({"rope_theta": 9} | sections, 16, 9) == read_rope({"rope_theta": 9}, 16, 9)


def test_configs_are_read_with_no_code_of_theirs(folder):
    expected, code = read_config(folder), {"AutoConfig": "absent.Config"}
    assert read_config(change_config(folder, auto_map=code, limit=[0, float("inf")])) == expected
    kimi = transformers_config({"model_type": "kimi_k2", "auto_map": code, "limit": [{"__float__": "Infinity"}]})
    assert (kimi.model_type, kimi.limit) == ("deepseek_v3", [float("inf")])
    sparse = change_config(folder, model_type="glm_moe_dsa", index_topk=2048)
    assert "glm_moe_dsa has sparse attention with an indexer (index_topk)" in refusal(sparse)


def test_a_config_that_names_other_weights_is_refused(folder):
    assert prepared(change_config(folder, transformers_weights="model.safetensors")).config.family == "llama"
    assert "tuned.safetensors" in refusal(change_config(folder, transformers_weights="tuned.safetensors"))


def test_generation_options_become_defaults(folder):
    fields = {"do_sample": True, "temperature": 0.6, "eta_cutoff": 0.5, "stop_strings": "Q:", "top_p": 7}
    bans = {"bad_words_ids": [[1, 2], [EOS]], "min_new_tokens": 3, "begin_suppress_tokens": [5]}
    model = with_generation_config(folder, **fields, **bans, num_beams=1, min_length=0, sequence_bias=None)
    assert model.sampling_defaults == {
        **{"temperature": 0.6, "eta_cutoff": 5000, "stop": ["Q:"], "banned_sequences": [[1, 2]]},
        "token_ban_ranges": [([EOS], 0, 3), ([5], 0, 1)],
    }
    assert model.ignored_defaults(ServerSettings()) is None
    assert with_generation_config(folder, begin_suppress_tokens=[999], bad_words_ids=5).sampling_defaults == {}
    model = with_generation_config(folder, do_sample=False, num_beams=4, forced_bos_token_id=0)
    assert model.sampling_defaults == {}
    assert "do_sample and num_beams and forced_bos_token_id," in model.ignored_defaults(ServerSettings())


def test_padding_and_suppressed_tokens_are_never_sampled(tmp_path):
    folder = write_tiny(tmp_path, vocab_size=400, num_hidden_layers=1)
    change_weights(folder, lambda weights: weights["lm_head.weight"][300:].mul_(5))
    model = with_generation_config(folder, suppress_tokens=[7, 8], eos_token_id=[EOS, 350])
    (tokens, *_), *padding = model.never_sampled[1:]
    assert (model.never_sampled[0], padding) == ((7, 9), [(351, 400)])
    llm, allowed = LLM(folder, device="cpu"), {*range(tokens), 350} - {7, 8}
    samplers = [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.9}, {}, {"logit_bias": {399: 100, 7: 100}}]
    params = [SamplingParams(max_tokens=20, logprobs=20, ignore_eos=True, seed=0, **each) for each in samplers]
    for completion in llm.generate(["a"] * len(params), params):
        assert {token for each in completion.samples for token, _ in each.top_logprobs} <= allowed
        assert set(completion.tokens) <= allowed


@pytest.mark.parametrize("on_device", [False, True])
def test_what_is_never_sampled_still_counts_in_logprobs(on_device):
    row = torch.tensor([0.0, 9.0, 1.0, 9.0])
    params = [SamplingParams(top_k=1, logprobs=4, **each) for each in ({}, {"tfs": 0.9}, {"banned_tokens": [0]})]
    draws = [Draw(each, 0, 0, Chain(each, [0], frozenset(), bytes) if at else None) for at, each in enumerate(params)]
    arguments = row.repeat(3, 1), draws, [(1, 2), (3, 4)]
    kernels = select_kernels("reference", torch.device("cpu"), torch.float32, torch.get_num_threads())
    expected = row.log_softmax(0).tolist()
    for picked in DevicePicks(kernels, *arguments).result() if on_device else sample(*arguments):
        assert (picked.token, picked.logprob) == (2, expected[2])
        assert picked.top_logprobs == [(2, expected[2]), (0, expected[0])]
