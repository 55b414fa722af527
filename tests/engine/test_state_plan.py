"""How the memory plan counts recurrent states, latent keys and shared keys."""

import json

import pytest

from hotseat_engine import ModelError
from hotseat_engine.loading.model_config import read_config
from hotseat_engine.preview import Preview
from hotseat_engine.spec.plan import Machine, make_plan, with_cache_room
from hotseat_kernels import BLOCK_SIZE
from hotseat_server.check import fit
from hotseat_spec.settings import EngineSettings, ModelSettings
from tests.engine.test_published_configs import CONFIGS
from tests.support.hybrids import QWEN3_5_DENSE

MIB, GIB = 2**20, 2**30
# With Qwen3.5-27B's heads, in 3 recurrent layers and 1 of attention.
SLOT_BYTES = 3 * 4 * (48 * 128 * 128 + 3 * 10240)
TOKEN_BYTES = 2 * 2 * 4 * 256


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    sizes = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128}
    sizes |= {"linear_value_head_dim": 128, "head_dim": 256, "num_key_value_heads": 4, "vocab_size": 1000}
    fields = QWEN3_5_DENSE | sizes | {"max_position_embeddings": 2**20, "model_type": "qwen3_5_text"}
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(fields | {"architectures": ["Qwen3_5ForCausalLM"]}))
    return read_config(folder)


def plan(config, length=None, machine=None, **settings):
    return make_plan(config, "bfloat16", length, EngineSettings(**settings), machine or Machine(4096 * GIB, 4))


@pytest.mark.parametrize("mebibytes", [19, 30, 100, 1000])
def test_blocks_and_slots_share_a_cache_whose_size_is_set(config, mebibytes):
    found = plan(config, kv_cache_memory_bytes=mebibytes * MIB)
    slots, blocks = found.cache.num_slots * SLOT_BYTES, found.num_blocks * BLOCK_SIZE * TOKEN_BYTES
    assert mebibytes * MIB - SLOT_BYTES - BLOCK_SIZE * TOKEN_BYTES < slots + blocks == found.cache_bytes
    assert found.cache_bytes <= mebibytes * MIB
    assert abs(slots - blocks) <= 2 * SLOT_BYTES
    assert 0 < found.cache.max_sequences < found.cache.num_slots


def test_a_cache_too_small_for_two_states_is_refused_with_their_size(config):
    with pytest.raises(ModelError, match="with 19 MiB of recurrent states"):
        plan(config, kv_cache_memory_bytes=2 * SLOT_BYTES)
    with pytest.raises(ModelError, match="with 19 MiB of recurrent states"):
        with_cache_room(plan(config, machine=Machine(64 * GIB, 4, 80 * GIB)), 2 * SLOT_BYTES)


def test_a_long_context_leaves_the_default_cache_its_slots(config):
    assert plan(config, 2**20).cache.num_slots >= plan(config).cache.num_slots > 100


@pytest.mark.parametrize("length", [None, 50000])
@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_advised_memory_is_enough(config, length, on_gpu):
    ample = plan(config, length, Machine(64 * GIB, 4, 80 * GIB if on_gpu else None))
    least = plan(config, length, Machine(64 * GIB, 4, ample.min_bytes) if on_gpu else Machine(ample.min_bytes, 4))
    assert least.max_model_len == ample.max_model_len


def test_check_reports_the_states(config):
    engine = EngineSettings(kv_cache_memory_bytes=16 * SLOT_BYTES + MIB)
    preview = Preview(ModelSettings(source="org/model"), engine, config, "bfloat16", None, None)
    expected = "8 recurrent states of 9 MiB each, for the prefix cache and up to 6 requests at once"
    assert any(expected in finding.text for finding in fit.on_cpu(preview, None))


@pytest.mark.skipif(not CONFIGS.is_dir(), reason=f"{CONFIGS} is absent")
@pytest.mark.parametrize(
    ("name", "tensor_size", "token_bytes", "slot_bytes"),
    [
        ("Qwen3.5-27B", 1, {0: 16 * TOKEN_BYTES}, 16 * SLOT_BYTES),
        ("Qwen3.5-27B", 2, {0: 8 * TOKEN_BYTES}, 8 * SLOT_BYTES),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 1, {0: 6 * 4 * 2 * 128}, 23 * 4 * (64 * 64 * 128 + 3 * 6144)),
        # Every rank holds the whole latent.
        ("DeepSeek-V3", 8, {0: 61 * 2 * (512 + 64)}, 0),
        ("gemma-4-26B-A4B", 1, {0: 5 * 4 * 2 * 512, 1024: 25 * 4 * 8 * 256}, 0),
    ],
)
def test_the_size_of_a_published_models_cache(name, tensor_size, token_bytes, slot_bytes):
    cache = plan(read_config(CONFIGS / name), tensor_parallel_size=tensor_size).cache
    assert {group.state.window: sum(group.block_bytes) // BLOCK_SIZE for group in cache.groups} == token_bytes
    assert cache.state_bytes == cache.num_slots * slot_bytes
