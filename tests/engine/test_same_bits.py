"""A request's tokens and logprobs depend on nothing but the request and the model."""

import functools
import math
import random
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.api.request import Request
from hotseat_engine.decoding.speculation import NgramProposer
from hotseat_engine.execution import replay
from hotseat_kernels.cpu import backend
from tests.support.models import EOS, SMOL, real, saying, write_tiny

ALONE = {"cpu_threads": 1, "speculative_tokens": 0, "max_num_seqs": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Wide enough for several groups of int8 weights, the last of them partly filled."""
    return write_tiny(tmp_path_factory.mktemp("bits"), hidden_size=96, intermediate_size=150, dtype=torch.bfloat16)


def random_request(rng, stems):
    prompt = rng.choice(stems)[: rng.randint(1, 90)] + rng.choices(range(256), k=rng.randint(0, 9))
    # With few tokens to choose from, the text repeats itself and drafts are often accepted.
    few = {"logit_bias": dict.fromkeys(range(3), 30)}
    stateful = [few | {"mirostat_mode": 2}, few | {"frequency_penalty": 0.3, "banned_sequences": [[0, 0, 0]]}]
    sampler = rng.choice([{"temperature": 0}, {"top_k": 9, "top_p": 0.9}, {"top_p": 0.8}, {}, few, *stateful])
    fields = {"max_tokens": rng.randint(1, 70), "logprobs": 2, "prompt_logprobs": rng.choice([None, None, 1])}
    return prompt, SamplingParams(
        **fields, **sampler, seed=rng.randrange(99), ignore_eos=True, priority=rng.randrange(2)
    )


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_any_batch_chunk_size_thread_count_prefix_hit_preemption_or_draft(model, monkeypatch, quantization, portable):
    monkeypatch.setattr(backend, "CpuKernels", functools.partial(backend.CpuKernels, portable=portable))
    # So that recordings are also dropped and made again.
    monkeypatch.setattr(replay, "_MAX_RECORDINGS", 4)
    rng = random.Random(0)
    stems = [rng.choices(range(count), k=90) for count in (3, 256)]
    requests = [random_request(rng, stems) for _ in range(20)]
    alone = LLM(model, device="cpu", quantization=quantization, **ALONE)
    # With a salt of its own, each finds nothing cached.
    expected = [alone.generate([p], replace(s, cache_salt=str(at)))[0] for at, (p, s) in enumerate(requests)]
    assert alone.stats().cached_tokens == 0
    totals = []
    for _ in range(8):
        settings = {
            "cpu_threads": rng.randint(1, 4),
            "max_num_batched_tokens": rng.choice([3, 17, 64, 512]),
            "kv_cache_memory_bytes": rng.choice([50_000, 10**6]),
            "speculative_tokens": rng.choice([1, 5, 15]),
        }
        llm, order = LLM(model, device="cpu", quantization=quantization, **settings), rng.sample(range(20), 20)
        while order:
            batch = [order.pop() for _ in range(min(rng.choice([1, 2, 9]), len(order)))]
            found = llm.generate(*zip(*(requests[at] for at in batch), strict=True))
            for at, completion in zip(batch, found, strict=True):
                assert (completion.samples, completion.prompt_samples) == (
                    expected[at].samples,
                    expected[at].prompt_samples,
                )
        totals.append(llm.stats())
        assert totals[-1].cache_usage == 0
    assert all(
        sum(getattr(each, name) for each in totals) for name in ("cached_tokens", "preemptions", "accepted_tokens")
    )
    assert any(each.draft_tokens > each.accepted_tokens for each in totals)


def test_clients_that_take_turns_and_prompts_that_overtake(model):
    rng = random.Random(1)
    stems = [rng.choices(range(count), k=90) for count in (3, 256)]
    requests = [Request(at, *random_request(rng, stems), client="aaab"[at % 4] * (at > 9)) for at in range(24)]
    alone = LLM(model, device="cpu", **ALONE)
    expected = {each.id: alone.generate([each.prompt], each.params)[0].samples for each in requests}
    engine = LLM(model, device="cpu", max_num_seqs=5, max_num_batched_tokens=16, kv_cache_memory_bytes=80_000)._engine
    found = {each.id: [] for each in requests}
    while requests or not engine.idle:
        if requests and rng.random() < 0.5:
            engine.add(requests.pop(0))
        for delta in engine.step():
            found[delta.request_id].append(delta.sample)
    assert found == expected
    assert engine.stats().preemptions


def test_blocks_that_drafts_filled_are_found_again_and_hold_the_right_keys(model):
    asked = SamplingParams(temperature=0, max_tokens=100, logit_bias={5: 100}, logprobs=1)
    llm = LLM(model, device="cpu")
    first = llm.generate([[1, 2]], asked)[0]
    longer = first.prompt_tokens + first.tokens
    again = llm.generate([longer], asked)[0]
    assert (again.cached_tokens, llm.stats().accepted_tokens > 150) == (96, True)
    assert again.samples == LLM(model, device="cpu", **ALONE).generate([longer], asked)[0].samples


@pytest.mark.parametrize(
    "ending", [{}, {"stop": ["cabcabcabca"]}, {"stop_token_ids": [ord("!")]}, {"max_tokens": None}]
)
def test_an_output_ends_in_the_middle_of_a_draft_where_it_would_have(model, ending):
    text, prompt = "abc" * 7 + "!abc", list(b"abc" * 7 + b"!abc") + [EOS, 1, 2] + [0] * 190
    rules = {"logit_bias": {0: 100}} if "max_tokens" in ending else saying(text)
    asked = SamplingParams(**{"max_tokens": 30, "seed": 0, "logprobs": 0} | rules | ending)
    llm = LLM(model, device="cpu")
    assert llm.generate([prompt], asked) == LLM(model, device="cpu", **ALONE).generate([prompt], asked)
    assert (llm.stats().accepted_tokens > 3, llm.stats().cache_usage) == (True, 0)


def test_drafts_grow_while_accepted_and_pause_while_rejected():
    proposer, tokens = NgramProposer(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3]
    assert proposer.propose(tokens, 5) == [4, 5]
    tokens += [4, 5, 6]
    proposer.observe(2, 2, len(tokens))
    assert proposer.propose(tokens, 5) == [7, 8, 9, 1, 2]
    attempts = 0
    for _ in range(300):
        attempts += bool(drafts := proposer.propose(tokens, 5))
        tokens.append(0)
        if drafts:
            proposer.observe(len(drafts), 0, len(tokens))
    assert 5 < attempts < 12


def test_int8_raises_perplexity_on_real_text_by_under_one_percent():
    licence = (Path(__file__).parents[2] / "LICENSE").read_text()
    texts = [" ".join(text.split())[:2000] for text in (licence, topics["execmodel"], topics["debugger"])]

    def perplexity(quantization):
        llm = LLM(real(SMOL), device="cpu", quantization=quantization)
        completions = llm.generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
        logprobs = [sample.logprob for each in completions for sample in each.prompt_samples[1:]]
        return math.exp(-sum(logprobs) / len(logprobs))

    rounded, plain = perplexity("int8"), perplexity("none")
    assert rounded != plain
    assert rounded < 1.01 * plain
