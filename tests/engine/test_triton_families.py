"""A family of each kind against `transformers` on the Triton back end, with padded steps and async scheduling."""

import logging
import statistics
from unittest import mock

import pytest
import torch

from tests.engine.test_deepseek_and_glm import DEEPSEEK
from tests.engine.test_gemma4 import E2B
from tests.engine.test_gpt_oss import PUBLISHED as GPT_OSS
from tests.support.families import PROMPTS, random_tokens
from tests.support.hybrids import NEMOTRON_NANO, QWEN3_5_TEXT, changed
from tests.support.models import greedy

pytest.importorskip("triton")

from hotseat_kernels.triton import backend, trials
from hotseat_kernels.triton.checked import CheckedKernels

pytestmark = pytest.mark.slow

# The interpreter's time grows with each layer and each head.
VARIANTS = {
    "qwen3_5": changed(
        QWEN3_5_TEXT, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], linear_num_value_heads=2
    ),
    "nemotron": changed(NEMOTRON_NANO, num_hidden_layers=3, hybrid_override_pattern="M*E", mamba_num_heads=2),
    "deepseek": changed(DEEPSEEK, num_hidden_layers=2),
    "gpt_oss": GPT_OSS,
    "gemma4": E2B,
}
SMALL = {"backend": "triton", "max_num_batched_tokens": 32, "max_num_seqs": 2, "kv_cache_memory_bytes": "4Mi"}


@pytest.fixture(scope="module", params=VARIANTS)
def model(request, tmp_path_factory):
    return VARIANTS[request.param].write(tmp_path_factory.mktemp("family"))


def check_chunks_decoding_and_a_prefix_hit(model):
    with model.llm(**SMALL) as llm:
        first, _ = model.check(llm.generate([random_tokens(40), PROMPTS[0]], greedy(2)))
        (turn,) = model.check(llm.generate([first.prompt_tokens + first.tokens + random_tokens(2)], greedy(1)))
    assert turn.cached_tokens >= 32


def failed_trials(caplog):
    return [each.message for each in caplog.records if each.name == trials.__name__ and each.levelno > logging.INFO]


def test_on_the_kernels(model, caplog):
    check_chunks_decoding_and_a_prefix_hit(model)
    assert not failed_trials(caplog)


def test_on_the_fallback_when_every_trial_fails(model, caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials.Trials, "_problem", mock.Mock(return_value="the test says so"))
    # This is the class that `select_kernels` makes when there is no GPU.
    monkeypatch.setattr(backend, "TritonKernels", CheckedKernels)
    check_chunks_decoding_and_a_prefix_hit(model)
    assert "PyTorch runs attention instead" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter is wrong in bfloat16")
def test_in_bfloat16_under_load(model, caplog):
    prompts = [random_tokens(length) for length in range(1, 100, 5)]
    with model.llm(backend="triton", dtype="bfloat16", kv_cache_memory_bytes="64Mi") as llm:
        completions = llm.generate(prompts, greedy(8))
    assert not failed_trials(caplog)
    # It takes the median, since rounding changes a router's choice now and then.
    assert (
        statistics.median(error for each in completions for error in model.errors(each.prompt_tokens, each.samples))
        < 0.1
    )
