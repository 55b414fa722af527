"""Whole models against `transformers`."""

import copy
import dataclasses
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.loading.model_config import read_config
from tests.support.models import (
    GPT2,
    LLAMA,
    SHAPES,
    SMOL,
    Oracle,
    change_config,
    change_weights,
    check_tiny,
    greedy,
    real,
    write_tiny,
)


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **fields}}


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN_OPTIONS = YARN | {"beta_fast": 6, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 2.5], "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 9.0]}
WINDOW = {"sliding_window": 7}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA = WINDOW | {"query_pre_attn_scalar": 9, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = GEMMA | {"rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VARIANTS = {
    "llama": {},
    "sharded": {"shard_size": "20KB"},
    "tied bfloat16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1},
    "linear rope": rope("linear", factor=4.0),
    "llama3 rope": rope("llama3", **LLAMA3),
    "gpt2": {"family": "gpt2"},
    "gpt2 options": {"family": "gpt2", "n_inner": 50, "scale_attn_weights": False, "tie_word_embeddings": False},
    "mistral": {"family": "mistral", **WINDOW},
    "qwen2": {"family": "qwen2", **QWEN_WINDOW, **rope("yarn", **YARN)},
    "qwen3": {"family": "qwen3", "attention_bias": True, **rope("yarn", **YARN_OPTIONS)},
    "gemma2": {"family": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **GEMMA},
    "gemma3_text": {"family": "gemma3_text", **GEMMA3},
    "gemma3": {"family": "gemma3", **GEMMA3},
    "phi3": {
        "family": "phi3",
        "sliding_window": 30,
        "original_max_position_embeddings": 40,
        **rope("longrope", partial_rotary_factor=0.75, **FACTORS),
    },
    "mixtral": {"family": "mixtral", **WINDOW},
    "fused mixtral": {"family": "mixtral", "fused": True},
    "qwen3_moe": {"family": "qwen3_moe", "mlp_only_layers": [0], **QWEN_WINDOW},
    "fused qwen3_moe": {"family": "qwen3_moe", "fused": True, "norm_topk_prob": True, "decoder_sparse_step": 2},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_model(tmp_path, variant):
    folder = write_tiny(tmp_path, **VARIANTS[variant])
    assert (len(list(folder.glob("*.safetensors"))) > 1) == (variant == "sharded")
    if variant != "sharded":
        names = load_file(folder / "model.safetensors")
        assert any(name.endswith("experts.gate_up_proj") for name in names) == ("fused" in variant)
    check_tiny(folder, ("cpu", "reference"))


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3", "phi3", "gpt2", "mixtral", "qwen3_moe"],
)
def test_tiny_model_on_triton(tmp_path, variant):
    lengths = {"llama": (1, 19, 50), "phi3": (42,)}.get(variant, (9,))
    check_tiny(write_tiny(tmp_path, **VARIANTS[variant]), ["triton"], count=2, lengths=lengths)


def test_long_rope_changes_the_frequencies_of_a_whole_sequence_once_it_is_past_the_threshold(tmp_path):
    folder = write_tiny(tmp_path, **VARIANTS["phi3"])
    llm, oracle = LLM(folder, device="cpu"), Oracle(folder)
    # The second finds the blocks that the first left with both sets of frequencies.
    for _ in range(2):
        (whole,) = llm.generate([list(range(38))], greedy(5))
        for at, sample in enumerate(whole.samples):
            step = dataclasses.replace(whole, prompt_tokens=whole.prompt_tokens + whole.tokens[:at], samples=[sample])
            oracle.check_greedy(step, 1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_int8_on_the_cpu_back_end_is_int8_on_the_reference(tmp_path, family):
    folder, asked = write_tiny(tmp_path, family), SamplingParams(max_tokens=0, prompt_logprobs=0)

    def logprobs(**settings):
        (completion,) = LLM(folder, device="cpu", **settings).generate([list(range(60))], asked)
        return [sample.logprob for sample in completion.prompt_samples[1:]]

    rounded = logprobs(quantization="int8")
    assert rounded == pytest.approx(logprobs(quantization="int8", backend="reference"), abs=5e-3)
    assert rounded != pytest.approx(logprobs(), abs=5e-3)


@pytest.mark.parametrize(
    ("variant", "newer", "older"),
    [
        ("linear rope", ["attention_bias", "mlp_bias"], {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("qwen2", ["layer_types"], {"rope_scaling": {"type": "yarn", **YARN}, "max_position_embeddings": 64}),
        ("phi3", ["head_dim"], {"rope_scaling": {"type": "su", **FACTORS}, "partial_rotary_factor": 0.75}),
        ("gemma2", ["layer_types", "tie_word_embeddings"], {"rope_theta": 1e4, "hidden_act": "gelu"}),
        (
            "gemma3_text",
            ["layer_types"],
            GEMMA3 | {"rope_theta": 1e6, "layer_types": None, "sliding_window_pattern": 2},
        ),
        ("qwen3_moe", ["num_local_experts"], {"rope_theta": 1e4, "rope_scaling": None, "num_experts": 4}),
    ],
)
def test_a_config_as_older_releases_wrote_it_means_the_same(tmp_path, variant, newer, older):
    options = dict(VARIANTS[variant])
    transformers.AutoConfig.for_model(
        family := options.pop("family", "llama"), **SHAPES.get(family, LLAMA) | copy.deepcopy(options)
    ).save_pretrained(tmp_path)
    expected = read_config(tmp_path)
    assert read_config(change_config(tmp_path, "rope_parameters", *newer, **{"rope_theta": 100.0} | older)) == expected


def test_the_first_llama_config_had_no_head_size_or_kv_heads(tmp_path):
    folder = write_tiny(tmp_path, head_dim=8, num_key_value_heads=6)
    check_tiny(change_config(folder, "rope_parameters", "head_dim", "num_key_value_heads"))


def test_weights_saved_with_no_prefix_as_the_first_gpt2_was(tmp_path):
    def strip(weights):
        weights.update({name.removeprefix("transformer."): weights.pop(name) for name in list(weights)})

    check_tiny(change_weights(write_tiny(tmp_path, "gpt2"), strip))


def test_a_head_of_its_own_counts_though_the_config_says_tied(tmp_path):
    check_tiny(change_config(write_tiny(tmp_path), tie_word_embeddings=True))


STORY = (
    "The lighthouse keeper climbed the stairs each evening, counting the steps as his father had done. From the top "
    "he could see the fishing boats come home, and beyond them the grey line where the weather was made. One night "
    "in November, when the lamp had just been lit, he noticed"
)
PROMPTS = ["The capital of France is", "def fibonacci(n):", STORY, "Hi", "Translate to German: naïve café 😀 ->"]


@pytest.mark.parametrize("repo", [SMOL, GPT2])
def test_real_model_alone_in_a_batch_on_a_prefix_hit_and_after_preemption(repo):
    folder = real(repo)
    llm = LLM(repo, device="cpu")
    assert llm.backend == "cpu"
    alone = [llm.generate([prompt], greedy(40))[0] for prompt in PROMPTS]
    assert [each.prompt_tokens for each in alone] == transformers.AutoTokenizer.from_pretrained(folder)(
        PROMPTS
    ).input_ids
    assert not any(each.cached_tokens for each in alone)

    again = llm.generate([STORY], greedy(40))[0]
    assert again.cached_tokens >= 48

    # A fresh cache, so that chunks of prompts share steps with streams that already run, and with sampled ones.
    llm = LLM(repo, device="cpu", max_num_batched_tokens=24)
    mixed = llm.generate([*PROMPTS, "Noise"], [greedy(40)] * len(PROMPTS) + [SamplingParams(max_tokens=30)])[:-1]

    llm = LLM(repo, device="cpu", kv_cache_memory_bytes={SMOL: "3500Ki", GPT2: "6Mi"}[repo])
    squeezed = llm.generate(PROMPTS, greedy(40))
    assert llm.stats().preemptions > 0

    oracle = Oracle(folder)
    print("largest logprob difference:", max(oracle.check_greedy(each, 0.05) for each in alone))
    # The rest are bit for bit what was just checked.
    assert again.samples == alone[PROMPTS.index(STORY)].samples
    assert [each.samples for each in mixed] == [each.samples for each in squeezed] == [each.samples for each in alone]
