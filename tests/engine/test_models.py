"""Whole models against `transformers`."""

import json
import random
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hotseat_engine import LLM, SamplingParams
from tests.support.models import GPT2, SMOL, Oracle, real, write_tiny

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
VARIANTS = {
    "llama": {},
    "sharded": {"shard_size": "20KB"},
    "tied bfloat16": {"tie_word_embeddings": True, "dtype": torch.bfloat16},
    "biases": {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "rms_norm_eps": 0.1},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}},
    "llama3 rope": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}},
    "gpt2": {"family": "gpt2"},
    "gpt2 options": {"family": "gpt2", "n_inner": 50, "scale_attn_weights": False, "tie_word_embeddings": False},
}


def greedy(count):
    return SamplingParams(temperature=0, max_tokens=count, logprobs=5, ignore_eos=True)


def check_tiny(folder, backend="cpu", count=12):
    rng = random.Random(0)
    prompts = [[rng.randrange(256) for _ in range(length)] for length in (1, 19, 50)]
    device = "auto" if backend == "triton" else "cpu"
    llm = LLM(folder, dtype="float32", backend=backend, device=device, max_num_batched_tokens=40)
    assert llm.backend == backend
    oracle = Oracle(folder)
    for completion in llm.generate(prompts, greedy(count)):
        oracle.check_greedy(completion, 1e-3)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_model(tmp_path, variant, backend):
    folder = write_tiny(tmp_path, **VARIANTS[variant])
    assert (len(list(folder.glob("*.safetensors"))) > 1) == (variant == "sharded")
    check_tiny(folder, backend)


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_tiny_model_on_triton(tmp_path, family):
    check_tiny(write_tiny(tmp_path, family), "triton", count=4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_int8_on_the_cpu_back_end_is_int8_on_the_reference(tmp_path, family):
    folder, asked = write_tiny(tmp_path, family), SamplingParams(max_tokens=0, prompt_logprobs=0)

    def logprobs(**settings):
        (completion,) = LLM(folder, device="cpu", **settings).generate([list(range(60))], asked)
        return [sample.logprob for sample in completion.prompt_samples[1:]]

    rounded = logprobs(quantization="int8")
    assert rounded == pytest.approx(logprobs(quantization="int8", backend="reference"), abs=5e-3)
    assert rounded != pytest.approx(logprobs(), abs=5e-3)


def test_config_as_older_releases_wrote_it(tmp_path):
    path = write_tiny(tmp_path, head_dim=8, num_key_value_heads=6) / "config.json"
    fields = json.loads(path.read_text())
    for newer in ("rope_parameters", "head_dim", "num_key_value_heads", "attention_bias", "mlp_bias"):
        del fields[newer]
    path.write_text(json.dumps(fields | {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}))
    check_tiny(tmp_path)


def test_weights_saved_with_no_prefix_as_the_first_gpt2_was(tmp_path):
    path = write_tiny(tmp_path, "gpt2") / "model.safetensors"
    save_file(
        {name.removeprefix("transformer."): w.clone() for name, w in load_file(path).items()}, path, {"format": "pt"}
    )
    check_tiny(tmp_path)


def test_a_head_of_its_own_counts_though_the_config_says_tied(tmp_path):
    path = write_tiny(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    check_tiny(tmp_path)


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
