"""The engine as it runs on a GPU: padded steps from fixed buffers, sampling on the device, and async scheduling.

With no GPU, Triton's kernels are interpreted. That is slow, so the larger tests put the cpu back end in their place.
"""

import random
import sys

import pytest
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.execution.layout import Shape
from hotseat_engine.execution.replay import padded_shape, padded_shapes
from hotseat_engine.execution.runner import Runner
from hotseat_engine.grammars import translate
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.gpu_path import as_on_a_gpu
from tests.support.models import greedy, prepared, write_tiny
from tests.support.quantized import SHAPE, write_quantized

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")
PROMPTS = [list(b"A longer prompt, in chunks"), [7], list(b"abc")]


def assert_alike(found, expected, tolerance):
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    logprobs = [[sample.logprob for each in batch for sample in each.samples] for batch in (found, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=tolerance)


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "lora", "int8", "fp8", "gptq", "experts"])
def test_triton_generates_the_references_tokens(tmp_path, kind):
    family, settings = "qwen3_moe" if kind == "experts" else "llama", {"quantization": "int8"} if kind == "int8" else {}
    folder = write_tiny(tmp_path / "model", family, **SHAPE | {"num_hidden_layers": 1 + (kind == "dense")})
    if kind in ("fp8", "gptq"):
        folder, _ = write_quantized(folder, tmp_path, kind)
    adapters = {}
    if kind == "lora":
        adapters = {
            name: write_lora(tmp_path / name, folder, seed=rank, rank=rank) for name, rank in (("a", 4), ("b", 20))
        }
    params = [replace(greedy(3), adapter=name) for name in [*adapters, None, None, None][:3]]
    found = []
    for where in ({"backend": "triton"}, {"backend": "reference", "device": "cpu"}):
        small = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_memory_bytes": "1Mi"}
        with LLM(folder, dtype="float32", **small, **settings, **where) as llm:
            for name, source in adapters.items():
                llm.load_adapter(name, source)
            found.append(llm.generate(PROMPTS, params))
    assert_alike(*found, 2e-3)


class Reads(TorchFunctionMode):
    """Notes each call that would make the host wait for a device."""

    NAMES = frozenset(("item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"))

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.NAMES:
            self.events.append(function.__name__)
        return function(*args, **kwargs or {})


@needs_triton
@pytest.mark.slow
def test_triton_decode_step_reads_one_thing_from_the_device_and_only_once_the_next_is_launched(tmp_path, monkeypatch):
    folder = write_tiny(tmp_path, "mixtral", num_hidden_layers=1, num_key_value_heads=1)
    llm = LLM(folder, backend="triton", dtype="float32", max_num_seqs=2, kv_cache_memory_bytes="1Mi")
    sampled = {"top_k": 9, "top_p": 0.9, "repetition_penalty": 1.1, "logit_bias": {3: 1}, "logprobs": 2, "seed": 0}
    stream, events, run = llm.stream([1], SamplingParams(**sampled, max_tokens=9, ignore_eos=True)), [], Runner.run
    next(stream)
    monkeypatch.setattr(Runner, "run", lambda *given: (run(*given), events.append("launched"))[0])
    with Reads(events):
        next(stream), next(stream)
    assert events == ["launched", "numpy"] * 2


SAMPLERS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": 0.3},
    {"temperature": 0, "repetition_penalty": 2, "repetition_range": 9, "repetition_slope": 0.1, "presence_penalty": 1},
    {"temperature": 0, "logit_bias": dict.fromkeys(range(3), 30), "banned_sequences": [[0, 0], [1, 1]]},
    {"temperature": 0, "min_tokens": 1, "stop_token_ids": list(range(40)), "banned_tokens": list(range(200, 250))},
    # These draw in order of id on the host too.
    {},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.05},
]
# The host must see each of their tokens before the next step.
WAITING = [{"mirostat_mode": 2}, {"temperature": 0, "banned_strings": ["a", "e"]}, {"grammar": "[a-f]{5,9}"}]


def test_padding_and_async_scheduling_change_no_token_whatever_the_load(tiny, tmp_path, monkeypatch):
    rng = random.Random(0)
    stems = [rng.choices(range(count), k=60) for count in (3, 256)]
    adapters = {"lora": write_lora(tmp_path / "lora", tiny), "soft": write_soft_prompt(tmp_path / "soft")}
    requests = []
    for sampler in SAMPLERS * 3 + WAITING:
        fields = sampler | ({"grammar": translate("regex", sampler["grammar"])} if "grammar" in sampler else {})
        fields |= {"max_tokens": rng.randint(1, 50), "logprobs": 2, "prompt_logprobs": rng.choice([None, None, 1])}
        fields |= {"seed": rng.randrange(99), "priority": rng.randrange(2), "adapter": rng.choice([None, *adapters])}
        requests.append((rng.choice(stems)[: rng.randint(1, 60)], SamplingParams(**fields)))

    def outputs(llm, batches):
        for name, source in adapters.items():
            llm.load_adapter(name, source)
        found = {}
        for batch in batches:
            completions = llm.generate(*zip(*(requests[at] for at in batch), strict=True))
            found |= {at: (each.samples, each.prompt_samples) for at, each in zip(batch, completions, strict=True)}
        assert llm.stats().cache_usage == 0
        return found

    order = list(range(len(requests)))
    expected, totals = outputs(LLM(tiny, device="cpu", speculative_tokens=0), [[at] for at in order]), []
    for budget, cache, drafts in ((5, 80_000, 0), (40, 80_000, 0), (512, 10**6, 0), (64, 10**6, 5)):
        settings = {"max_num_batched_tokens": budget, "kv_cache_memory_bytes": cache, "speculative_tokens": drafts}
        llm = as_on_a_gpu(monkeypatch, tiny, **settings)
        rng.shuffle(order)
        assert outputs(llm, [order[:1], order[1:4], order[4:]]) == expected
        totals.append(llm.stats())
    assert all(sum(getattr(each, name) for each in totals) for name in ("cached_tokens", "preemptions", "draft_tokens"))


def test_async_scheduling_stops_at_ropes_threshold_and_at_the_contexts_end(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    folder = write_tiny(tmp_path, "phi3", original_max_position_embeddings=30, rope_parameters=rope)
    settings = {"max_model_len": 48, "kv_cache_memory_bytes": 3 * 16 * 512}
    found = as_on_a_gpu(monkeypatch, folder, **settings).generate(PROMPTS, greedy(None))
    assert_alike(found, LLM(folder, device="cpu", **settings).generate(PROMPTS, greedy(None)), 0)


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 13}, {"max_num_batched_tokens": 100}], ids=str)
def test_every_small_step_fits_one_of_a_few_padded_shapes(tiny, settings):
    plan = prepared(tiny, **settings).plan
    shapes = padded_shapes(plan)
    assert len(shapes) < 32
    for tokens in range(1, plan.max_num_batched_tokens + 1):
        for rows in {1, min(tokens, plan.max_num_seqs)}:
            shape = Shape(tokens, rows, rows, tokens - rows + 1)
            assert (padded := padded_shape(shape, plan)) in shapes
            assert all(have >= need for have, need in zip(padded, shape, strict=True))
