"""What only a real GPU can show."""

import gc
import logging
import random

import pytest
import torch
from msgspec.structs import replace

from hotseat_engine import LLM, ModelError, SamplingParams
from hotseat_kernels.select import select_kernels
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.models import Oracle, change_weights, greedy, write_pooling, write_tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WIDE = {"hidden_size": 384, "intermediate_size": 512, "head_dim": 64, "max_position_embeddings": 2048}
# Tests share the GPU.
SMALL = {"kv_cache_memory_bytes": "64Mi", "max_num_batched_tokens": 700, "max_num_seqs": 48}
WINDOW = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def _every_kernel_passes_its_trial(caplog):
    """A kernel that failed would be replaced by PyTorch, and the test would pass."""
    yield
    trials = [each for each in caplog.get_records("call") if each.name == "hotseat_kernels.triton.trials"]
    assert not [each.message for each in trials if each.levelno > logging.INFO]


def write_well_scaled(folder, family="llama", **options):
    """With matrices that keep their inputs' size, so that 16 bits are enough to follow the oracle."""

    def scale_down(weights):
        weights |= {name: weight * 4 / weight.shape[-1] ** 0.5 for name, weight in weights.items() if weight.ndim > 1}

    return change_weights(write_tiny(folder, family, **WIDE | options), scale_down)


def prompts(count=40):
    rng = random.Random(0)
    return [rng.choices(range(256), k=length) for length in (1500, 300, *rng.choices(range(1, 60), k=count - 2))]


@pytest.mark.parametrize(
    ("family", "options", "dtype", "tolerance"),
    [
        ("llama", {}, "bfloat16", 0.1),
        ("llama", {}, "float16", 0.02),
        (
            "gemma2",
            {"head_dim": 256, "query_pre_attn_scalar": 256, "attn_logit_softcapping": 2.0, **WINDOW},
            "float16",
            0.05,
        ),
        ("gemma3_text", {"head_dim": 128, **WINDOW}, "float16", 0.05),
        ("phi3", {"hidden_size": 576, "head_dim": 96, "sliding_window": 200}, "float16", 0.02),
        ("gpt2", {"n_embd": 128, "n_positions": 2048}, "float16", 0.02),
        # In 16 bits, a close choice of experts may go the other way.
        ("mixtral", {}, "float32", 0.002),
        ("olmo2", {}, "float16", 0.02),
    ],
)
def test_a_mixed_load_follows_transformers(tmp_path, family, options, dtype, tolerance):
    folder = write_well_scaled(tmp_path, family, **options)
    with LLM(folder, dtype=dtype, **SMALL) as llm:
        assert llm.backend == "triton"
        completions = llm.generate(prompts(), [greedy(3 + at % 30) for at in range(40)])
    oracle = Oracle(folder)
    print("largest logprob difference:", max(oracle.check_greedy(each, tolerance) for each in completions))


def test_torch_compile_follows_transformers(tmp_path):
    folder = write_well_scaled(tmp_path, "olmo2", num_hidden_layers=1)
    with LLM(folder, torch_compile=True, dtype="float16", **SMALL) as llm:
        for completion in llm.generate(prompts(4), greedy(5)):
            Oracle(folder).check_greedy(completion, 0.02)


def test_adapters_that_come_and_go_between_graphs_do_what_they_do_on_the_cpu(tmp_path):
    folder = write_well_scaled(tmp_path / "model")
    sources = {str(rank): write_lora(tmp_path / str(rank), folder, rank, rank, size=0.04) for rank in (4, 16, 70)}
    sources["soft"] = write_soft_prompt(tmp_path / "soft", width=384)
    gpu, cpu = LLM(folder, dtype="float16", **SMALL), LLM(folder, device="cpu", backend="reference")
    for names in (["4", "soft"], ["16", "70"], ["4"]):
        for llm in (gpu, cpu):
            for name in llm.adapters[:1]:
                llm.unload_adapter(name)
            for name in names:
                llm.load_adapter(name, sources[name])
        # The graphs that remain must not point into what this frees.
        torch.cuda.empty_cache()
        gpu.generate(prompts(3), greedy(3))
        chosen = [[None, *gpu.adapters][at % (len(gpu.adapters) + 1)] for at in range(9)]
        for name, found in zip(
            chosen, gpu.generate(prompts(9), [replace(greedy(6), adapter=name) for name in chosen]), strict=True
        ):
            asked = SamplingParams(max_tokens=0, prompt_logprobs=0, adapter=name)
            expected = cpu.generate([found.prompt_tokens + found.tokens], asked)[0].prompt_samples[-6:]
            assert [each.logprob for each in found.samples] == pytest.approx(
                [each.logprob for each in expected], abs=0.02
            )


def test_an_encoder_embeds_as_on_the_cpu(tmp_path):
    folder = write_well_scaled(tmp_path, "bert", num_attention_heads=4)
    write_pooling(folder, {"pooling_mode_mean_tokens": True}, "Normalize")
    found, expected = (
        LLM(folder, **where).embed(prompts()) for where in (SMALL, {"device": "cpu", "backend": "reference"})
    )
    assert (found * expected).sum(1).min() > 0.9999


def test_a_decode_step_is_one_graph_one_copy_to_the_host_and_no_other_wait(tmp_path):
    llm = LLM(write_well_scaled(tmp_path), **SMALL)
    params = SamplingParams(top_k=9, top_p=0.9, repetition_penalty=1.1, logprobs=2, max_tokens=50, ignore_eos=True)
    stream = llm.stream([1, 2, 3], params)
    next(stream), next(stream)
    with torch.profiler.profile() as profile:
        for _ in range(10):
            next(stream)
    names = [event.name for event in profile.events()]
    calls = ("cudaGraphLaunch", "cudaEventSynchronize", "cudaStreamSynchronize")
    assert [names.count(name) for name in calls] == [10, 10, 0]
    assert sum("DtoH" in name for name in names) == 10


def test_graphs_can_be_ended_while_something_still_refers_to_them():
    kernels, x = select_kernels("triton", torch.device("cuda"), torch.float16, 1), torch.ones(4, device="cuda")
    _, repeat = kernels.record(lambda: x + 1)
    kernels.end_recordings()
    with pytest.raises(RuntimeError, match="capture"):
        repeat()


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", {"quantization": "int8"}), ("mixtral", {}), ("olmo2", {})],
    ids=["lora", "int8", "experts", "transformers"],
)
def test_parking_frees_the_gpu_and_waking_gives_the_same_bits_with_new_graphs(tmp_path, family, settings):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    folder, before = write_well_scaled(tmp_path / "model", family), reserved()
    with LLM(folder, dtype="float16", **SMALL, **settings) as llm:
        if family == "llama":
            llm.load_adapter("lora", write_lora(tmp_path / "lora", folder, size=0.04))
        params = [replace(greedy(6), adapter=name) for name in [*llm.adapters, None, None][:2]]
        _, expected = (llm.generate(prompts(2), params) for _ in range(2))
        assert expected[0].cached_tokens > 1400
        for settles in (False, True, False):
            llm._engine.park()
            assert torch.cuda.memory_reserved() - before < 16 << 20
            # These take the freed addresses, so whatever still points there reads NaN.
            _junk = [torch.full((1 << power,), torch.nan, device="cuda") for power in range(10, 24) for _ in range(4)]
            llm._engine.wake()
            while settles and llm._engine.settle():
                pass
            assert llm.generate(prompts(2), params) == expected
            del _junk


def test_the_cache_gets_what_is_left_of_the_budget_and_an_unset_context_shrinks_to_it(tmp_path, caplog):
    folder = write_well_scaled(tmp_path, max_position_embeddings=2**20, num_key_value_heads=6, num_hidden_layers=4)
    budget = 8 << 30
    settings = {"gpu_memory_utilization": budget / torch.cuda.get_device_properties(0).total_memory, "max_num_seqs": 8}
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with LLM(folder, **settings) as llm:
        llm.generate(prompts(), greedy(4))
        assert 0.5 * budget < torch.cuda.memory_reserved() - before < budget - (500 << 20)
    assert "limits the context" in caplog.text
    with pytest.raises(ModelError, match="KV cache"):
        LLM(folder, **settings, max_model_len=2**20)
