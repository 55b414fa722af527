"""A small Gemma 3, whose sliding-window layers keep only their window."""

import random
import shutil

import pytest
import torch
import transformers
from msgspec.structs import replace

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.scheduling.blocks import NO_BLOCK
from hotseat_kernels import BLOCK_SIZE
from tests.support.gpu_path import as_on_a_gpu
from tests.support.models import Oracle, greedy, write_pooling, write_tiny

WINDOW = 64
LENGTH = 20 * WINDOW
LAYERS = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
# One layer's keys and values of a token, in float32.
TOKEN_BYTES = 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    shape = {"num_hidden_layers": len(LAYERS), "layer_types": LAYERS, "max_position_embeddings": LENGTH}
    return write_tiny(tmp_path_factory.mktemp("gemma"), "gemma3_text", sliding_window=WINDOW, **shape)


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def blocks_in_use(llm):
    return {
        group.state.window: group.pool.size - group.pool.num_free for group in llm._engine._scheduler._cache._groups
    }


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_twenty_windows_hold_one_window_of_blocks_and_match_transformers(gemma, backend):
    # A third of what keeping every key would take.
    size = len(LAYERS) * LENGTH * TOKEN_BYTES // 3
    settings = {"max_model_len": LENGTH, "kv_cache_memory_bytes": size, "max_num_batched_tokens": 48}
    llm, prompt, held = LLM(gemma, device="cpu", backend=backend, **settings), text(LENGTH - 2 * WINDOW), []
    for delta in llm.stream(prompt, greedy(2 * WINDOW)):
        if not delta.finish_reason and (running := llm._engine._scheduler.running):
            held.append(blocks_in_use(llm))
            assert NO_BLOCK in running[0].tables[0].blocks
    assert held[-1][0] == LENGTH // BLOCK_SIZE
    # The first entry is of the prompt's last chunk. A window can reach into one more block at each end.
    assert max(each[WINDOW] for each in held[1:]) <= WINDOW // BLOCK_SIZE + 2
    (completion,) = llm.generate([prompt], replace(greedy(2 * WINDOW), cache_salt="afresh"))
    Oracle(gemma).check_greedy(completion, 1e-3)
    assert blocks_in_use(llm) == {0: 0, WINDOW: 0}


def test_the_next_turn_and_a_shared_start_hit_the_prefix_cache(gemma):
    llm, alone = LLM(gemma, device="cpu"), LLM(gemma, device="cpu")
    (first,) = llm.generate([text(10 * WINDOW)], greedy(40))
    next_turn, same_start = first.prompt_tokens + first.tokens + text(30, 1), text(5 * WINDOW) + text(30, 2)
    for number, (prompt, cached) in enumerate([(next_turn, 10 * WINDOW + 32), (same_start, 5 * WINDOW)]):
        (found,), (expected,) = (
            llm.generate([prompt], greedy(9)),
            alone.generate([prompt], replace(greedy(9), cache_salt=str(number))),
        )
        assert (found.cached_tokens, expected.cached_tokens) == (cached, 0)
        assert found.samples == expected.samples


def test_the_same_bits_under_load(gemma, monkeypatch):
    rng, stems = random.Random(0), [text(LENGTH - 60), [1, 2, 3] * (LENGTH // 3 - 20)]
    samplers = [{"temperature": 0}, {}, {"logit_bias": dict.fromkeys(range(2), 30)}, {"banned_strings": ["a", "e"]}]
    requests = [
        (
            rng.choice(stems)[: rng.choice([LENGTH, rng.randint(1, LENGTH), rng.randint(1, 200)])],
            SamplingParams(
                max_tokens=rng.randint(20, 60),
                logprobs=2,
                seed=at,
                ignore_eos=True,
                priority=at % 2,
                **samplers[at % 4],
            ),
        )
        for at in range(16)
    ]
    alone = LLM(gemma, device="cpu", speculative_tokens=0)
    expected = [alone.generate([p], replace(s, cache_salt=str(at)))[0].samples for at, (p, s) in enumerate(requests)]
    tight = {"max_model_len": LENGTH, "kv_cache_memory_bytes": 2 * LENGTH * TOKEN_BYTES}
    engines = [
        LLM(gemma, device="cpu", max_num_batched_tokens=37, speculative_tokens=15, **tight),
        LLM(gemma, device="cpu", max_num_batched_tokens=200, **tight),
        as_on_a_gpu(monkeypatch, gemma, max_num_batched_tokens=64, **tight),
    ]
    for llm in engines:
        assert [each.samples for each in llm.generate(*zip(*requests, strict=True))] == expected
        assert llm.stats().cache_usage == 0
    for name in ("cached_tokens", "preemptions", "accepted_tokens"):
        assert sum(getattr(llm.stats(), name) for llm in engines)


def test_an_embedding_models_layers_keep_their_windows_in_their_one_shared_cache(gemma, tmp_path):
    folder = write_pooling(shutil.copytree(gemma, tmp_path / "model"), {"pooling_mode": "mean"})
    texts = [text(3 * WINDOW), text(5, 1), text(WINDOW + 9, 2)]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gemma).model
    for tokens, vector in zip(texts, LLM(folder, device="cpu").embed(texts), strict=True):
        expected = theirs(torch.tensor([tokens])).last_hidden_state[0].mean(0)
        assert vector == pytest.approx(expected.tolist(), abs=1e-3)
