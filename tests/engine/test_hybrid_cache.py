"""A small Qwen3.5, whose recurrent layers resume from snapshots."""

import asyncio
import dataclasses
import random
import shutil
import statistics

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.spec.cache_plan import CachePlan
from hotseat_engine.spec.prepared import no_progress
from hotseat_kernels import BLOCK_SIZE
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.families import BACKEND, PROMPTS, TOLERANCE, random_tokens, scored
from tests.support.gpu_path import as_on_a_gpu
from tests.support.hybrids import QWEN3_5_TEXT
from tests.support.models import greedy, prepared, write_pooling

# As in Qwen3.5's template, the prompt opens a thought, and an earlier answer is rendered without it.
FORGETS_THOUGHTS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]<t>\n"
LETTERS = {"logit_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 50), "logprobs": 1, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return QWEN3_5_TEXT.write(tmp_path_factory.mktemp("hybrid"))


def words(length, seed=0):
    return "".join(random.Random(f"{length} {seed}").choices("abcdefg ", k=length))


def message(role, content):
    return {"role": role, "content": content}


def chat_twice(llm, messages):
    """From the prefix cache, which must change no bit."""
    params = SamplingParams(max_tokens=2, **LETTERS)
    found, afresh = llm.chat(messages, params), llm.chat(messages, replace(params, cache_salt=repr(messages)[-200:]))
    assert (found.samples, afresh.cached_tokens) == (afresh.samples, 0)
    return found


def check_shares(shares):
    """Takes a share for each alignment with the blocks. `pytest -rP` shows them."""
    print(f"Reused: at least {min(shares):.0%}, and {statistics.mean(shares):.0%} on average")
    assert min(shares) >= 0.8


@pytest.mark.parametrize("forgets", [False, True])
def test_the_second_turn_of_a_100_token_chat_reuses_four_fifths_of_the_first(model, tmp_path, forgets):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    if forgets:
        (folder / "chat_template.jinja").write_text(FORGETS_THOUGHTS + "\n")
    llm = LLM(folder, device="cpu", backend=BACKEND, cpu_threads=1)
    shares = []
    for length in range(100, 100 + BLOCK_SIZE):
        # An answer that is rendered otherwise cannot be reused by any cache, so then the prompt has the length.
        asked = message("user", words(length - (21 if forgets else 17 + 30)))
        first = llm.chat([asked], SamplingParams(max_tokens=30, **LETTERS))
        assert len(first.prompt_tokens) + (0 if forgets else len(first.tokens)) == length
        second = chat_twice(llm, [asked, message("assistant", first.text), message("user", words(9))])
        shares.append(second.cached_tokens / length)
    check_shares(shares)


def test_the_third_request_reuses_four_fifths_of_a_system_prompt(model):
    llm, shares = model.llm(max_model_len=256), []
    for length in range(92, 92 + BLOCK_SIZE):
        system = message("system", words(length))
        for question in ("Who", "Why"):
            llm.chat([system, message("user", question + words(50))], greedy(1))
        third = chat_twice(llm, [system, message("user", "Is" + words(50))])
        shares.append(third.cached_tokens / (length + len("[system]")))
    check_shares(shares)


@pytest.mark.slow
def test_the_same_bits_with_hits_preemption_drafts_rewinds_and_a_step_in_flight(model, monkeypatch):
    rng, stems = random.Random(0), [random_tokens(150), [1, 2, 3] * 50]
    rewinding = {"logit_bias": dict.fromkeys(b"ab", 30), "banned_strings": ["aaa", "abab"]}
    samplers = [{"temperature": 0}, {"prompt_logprobs": 0}, {"logit_bias": dict.fromkeys(range(2), 30)}, rewinding]
    requests = [
        (
            rng.choice(stems)[: rng.choice([150, rng.randint(1, 150)])] + rng.choices(range(3), k=rng.choice([0, 20])),
            SamplingParams(
                max_tokens=rng.randint(20, 60),
                logprobs=2,
                seed=at,
                ignore_eos=True,
                priority=at % 3,
                **samplers[at % 4],
            ),
        )
        for at in range(20)
    ]
    alone = model.llm(max_model_len=240, speculative_tokens=0, enforce_eager=True, max_num_seqs=1)
    expected = [alone.generate([p], replace(s, cache_salt=str(at)))[0] for at, (p, s) in enumerate(requests)]
    model.check(expected[:2])
    totals = []
    for slots, blocks, budget in [(2, 15, 64), (5, 20, 7), (12, 18, 37), (60, 200, 512)]:
        monkeypatch.setattr(CachePlan, "grown_to", lambda plan, *_, b=blocks, s=slots: plan.with_blocks([b], s))
        settings = {"max_model_len": 240, "max_num_batched_tokens": budget}
        in_flight = as_on_a_gpu(monkeypatch, model.folder, dtype="float32", backend=BACKEND, **settings)
        for llm in (model.llm(speculative_tokens=15, cpu_threads=2, **settings), in_flight):
            found = llm.generate(*zip(*requests, strict=True))
            assert [(each.samples, each.prompt_samples) for each in found] == [
                (each.samples, each.prompt_samples) for each in expected
            ]
            totals.append(llm.stats())
    assert not any(each.cache_usage for each in totals)
    for name in ("cached_tokens", "preemptions", "accepted_tokens"):
        assert sum(getattr(each, name) for each in totals)
    assert any(each.draft_tokens > each.accepted_tokens for each in totals)


def test_an_adapter_resumes_only_from_its_own_states(model, tmp_path):
    llm, prompt = model.llm(), random_tokens(40)
    for seed in (0, 1):
        llm.load_adapter(f"lora{seed}", write_lora(tmp_path / str(seed), model.folder, seed))
    llm.load_adapter("soft", write_soft_prompt(tmp_path / "soft", tokens=20))
    params = [replace(greedy(3), adapter=name) for name in (None, "lora0", "lora1", "soft")]
    first, again = (llm.generate([prompt] * 4, params) for _ in range(2))
    assert [each.cached_tokens for each in first + again] == [0, 0, 0, 0, 32, 32, 32, 48 - 20]
    assert [each.samples for each in again] == [each.samples for each in first]
    assert len({each.samples[0].logprob for each in first}) == 4


def test_the_choices_of_one_request_read_their_prompt_once(model):
    params = [SamplingParams(max_tokens=20, logprobs=1, seed=seed, ignore_eos=True) for seed in range(4)]
    found = model.check(model.llm().generate(PROMPTS[-1:] * 4, params))
    assert [each.cached_tokens for each in found] == [0, 64, 64, 64]
    assert len({tuple(each.tokens) for each in found}) == 4


def test_an_aborted_request_leaves_its_states_to_all_but_a_request_for_prompt_logprobs(model):
    llm, prompt = model.llm(), PROMPTS[-1]
    stream = llm.stream(prompt, greedy(40))
    said = [next(stream).sample.token for _ in range(15)]
    assert llm.stats().cache_usage > 0
    stream.close()
    assert llm.stats().cache_usage == 0
    found = model.check(llm.generate([prompt + said] * 2, [greedy(2), scored(2)]))
    assert [each.cached_tokens for each in found] == [80, 0]
    assert len(found[1].prompt_samples) == 85


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_every_rank_resumes_from_its_part_of_a_state(model, launcher, kind):
    settings = {"backend": BACKEND, "dtype": "float32", "max_model_len": 112, f"{kind}_parallel_size": 2}
    prompts = [PROMPTS[-1], PROMPTS[-1][:66] + random_tokens(9)]

    async def run():
        engine = await launcher.load(prepared(model.folder, **settings), no_progress)
        try:
            return [[delta async for _, delta in engine.generate([(prompt, greedy(4))])] for prompt in prompts]
        finally:
            await engine.stop("done")

    deltas = asyncio.run(run())[1]
    assert deltas[0].cached_tokens == 64
    assert max(model.errors(prompts[1], [each.sample for each in deltas])) < TOLERANCE


def test_a_model_with_no_attention_layer(tmp_path):
    fields = QWEN3_5_TEXT.fields | {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    model = dataclasses.replace(QWEN3_5_TEXT, fields=fields).write(tmp_path)
    llm = model.llm(max_num_batched_tokens=24)
    model.check(llm.generate(PROMPTS, greedy(6)))
    assert model.check(llm.generate(PROMPTS[-1:], greedy(6)))[0].cached_tokens == 64


def test_a_hybrid_embeds(model, tmp_path):
    folder = write_pooling(shutil.copytree(model.folder, tmp_path / "model"), {"pooling_mode": "mean"})
    vectors = LLM(folder, device="cpu", backend=BACKEND, dtype="float32").embed(PROMPTS)
    for tokens, vector in zip(PROMPTS, vectors, strict=True):
        expected = model.oracle.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0].mean(0)
        assert vector == pytest.approx(expected.tolist(), abs=1e-3)
