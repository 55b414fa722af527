"""How the memory plan changes on a device that several engines share."""

import random

import pytest
import transformers
from msgspec.structs import replace

from hotseat_engine import ModelError
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.spec.plan import Machine, make_plan, make_room_for_adapters, with_cache_room
from hotseat_engine.spec.shared_plan import for_shared_device
from hotseat_kernels import BLOCK_SIZE
from hotseat_spec.settings import EngineSettings
from tests.engine.test_plan import GIB, LLAMA_8B
from tests.engine.test_state_plan import config as hybrid  # noqa: F401

CPU, GPU = Machine(64 * GIB, 4), Machine(256 * GIB, 4, 80 * GIB, gpus=2)
SHAPE = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192}
SMALL = FAMILIES["llama"](transformers.LlamaConfig(**SHAPE))
WINDOWED = FAMILIES["gemma3_text"](transformers.Gemma3TextConfig(sliding_window=512, vocab_size=1000))


def plans(config, machine, length=None, **settings):
    """Alone, and on a shared device."""
    alone = make_plan(config, "bfloat16", length, EngineSettings(**settings), machine)
    return alone, for_shared_device(alone, EngineSettings(**settings))


def pools(plan):
    return [*(group.num_blocks for group in plan.cache.groups), plan.cache.num_slots]


@pytest.mark.parametrize("machine", [CPU, GPU])
def test_an_automatic_cache_is_as_large_as_the_weights(machine):
    alone, shared = plans(SMALL, machine)
    assert shared.cache_bytes == pytest.approx(shared.weight_bytes, rel=0.01)
    assert shared.cache_bytes < alone.cache_bytes / 4
    if machine is CPU:
        assert alone.host_bytes - shared.host_bytes == alone.cache_bytes - shared.cache_bytes


def test_a_long_context_keeps_its_room_and_two_such_models_fit_a_gpu():
    alone, shared = plans(LLAMA_8B, GPU)
    assert shared.max_model_len == shared.num_blocks * BLOCK_SIZE == 131072
    assert (alone.fits_beside(alone), shared.fits_beside(shared)) == (False, True)
    assert not shared.fits_beside(shared, shared)


def test_a_model_that_fills_most_of_a_gpu_leaves_room_for_a_small_one():
    gpu = replace(GPU, gpu_bytes=32 * GIB)
    large, small = plans(LLAMA_8B, gpu, 8192)[1], plans(SMALL, gpu)[1]
    assert large.fits_beside(small)
    assert large.num_blocks * BLOCK_SIZE > 4 * 8192


def test_a_size_or_a_share_that_is_set_wins():
    for machine, settings in (CPU, {"kv_cache_memory_bytes": "4Gi"}), (GPU, {"gpu_memory_utilization": 0.3}):
        alone, shared = plans(SMALL, machine, **settings)
        assert shared.cache == alone.cache
    assert shared.gpu_bytes == shared.gpu_budget == 24 * GIB
    assert plans(SMALL, CPU, gpu_memory_utilization=0.3)[1] == plans(SMALL, CPU)[1]


def test_a_gpu_reserves_room_for_graphs_and_collectives_though_it_measures_nothing():
    extra = []
    for ranks in (1, 2):
        alone, shared = plans(LLAMA_8B, GPU, kv_cache_memory_bytes="1Gi", tensor_parallel_size=ranks)
        assert shared.gpu_budget is None
        extra.append(shared.gpu_bytes - alone.gpu_bytes)
    assert 0 < extra[0] < extra[1] < 2 * GIB


def test_a_measured_cache_never_grows_and_gives_up_the_context_last():
    shared = make_room_for_adapters(plans(WINDOWED, GPU)[1], GIB)
    assert shared.gpu_budget == shared.gpu_bytes - GIB
    assert with_cache_room(shared, 60 * GIB) == shared
    one = shared.cache.for_one_sequence(shared.max_model_len).num_bytes
    enough, short = with_cache_room(shared, one), with_cache_room(shared, one // 2)
    assert (enough.cache_bytes, enough.gpu_bytes, short.gpu_bytes) == (one, shared.gpu_bytes, shared.gpu_bytes)
    assert short.max_model_len < enough.max_model_len == shared.max_model_len


def test_a_model_on_the_cpu_takes_none_of_the_gpu():
    on_gpu, on_cpu = plans(LLAMA_8B, GPU)[1], plans(LLAMA_8B, replace(GPU, gpu_bytes=None))[1]
    assert on_gpu.fits_beside(on_gpu, on_cpu)
    assert on_cpu.fits_beside(on_gpu, on_gpu)
    assert not on_gpu.fits_beside(*[on_cpu] * 16)


def test_sharing_keeps_the_context_and_a_batch_and_never_takes_more(hybrid):  # noqa: F811
    rng, tried = random.Random(0), 0
    for _ in range(150):
        config, size = rng.choice([SMALL, LLAMA_8B, WINDOWED, hybrid]), int(2 ** rng.uniform(31, 37))
        machine = rng.choice([Machine(size, 4), Machine(64 * GIB, 4, size)])
        length, batch = rng.choice([None, 100, 8000]), rng.choice([1, 3, 256])
        try:
            alone, shared = plans(config, machine, length, max_num_seqs=batch)
        except ModelError:
            continue
        tried += 1
        assert shared.max_model_len == alone.max_model_len == shared.cache.max_context(alone.max_model_len)
        assert all(ours <= most for ours, most in zip(pools(shared), pools(alone), strict=True))
        assert shared.cache.max_sequences >= min(batch, 16, alone.cache.max_sequences)
        for ours, most in zip(shared.cache.groups, alone.cache.groups, strict=True):
            assert ours.num_blocks >= min(
                most.num_blocks, min(batch, 16) * min(shared.max_model_len, 512) // BLOCK_SIZE
            )
        assert shared.host_bytes <= alone.host_bytes
        assert (shared.gpu_budget or 0) <= shared.gpu_bytes <= (alone.gpu_budget or 0)
    assert tried > 80
