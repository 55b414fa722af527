import pytest
import torch
import transformers

from hotseat_engine import ModelError
from hotseat_engine.loading import machine
from hotseat_engine.loading.machine import cgroup_cpus, cgroup_memory
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.spec.plan import Machine, choose_dtype, make_plan, with_cache_room
from hotseat_spec.settings import EngineSettings

GIB = 2**30
SHAPE = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
LLAMA_8B = FAMILIES["llama"](transformers.LlamaConfig(**SHAPE))


def plan(memory=64, gpu=None, length=None, **settings):
    return make_plan(
        LLAMA_8B, "float16", length, EngineSettings(**settings), Machine(memory * GIB, 4, gpu and gpu * GIB)
    )


def test_the_parameter_count_is_the_published_one():
    assert LLAMA_8B.num_parameters() == 8_030_261_248


def test_auto_keeps_the_checkpoints_type_where_the_device_is_fast_in_it():
    cpu, gpu, old_gpu = Machine(1, 1), Machine(1, 1, GIB), Machine(1, 1, GIB, has_bfloat16=False)
    assert [choose_dtype("auto", "float32", each) for each in (cpu, gpu, old_gpu)] == ["float32", "bfloat16", "float16"]
    assert choose_dtype("auto", "float32", gpu, is_encoder=True) == choose_dtype("auto", "float16", gpu) == "float16"
    assert [choose_dtype("auto", "bfloat16", each) for each in (cpu, gpu, old_gpu)] == ["bfloat16"] * 2 + ["float16"]
    assert choose_dtype("float16", "float32", cpu) == "float16"


def test_int8_is_planned_at_half_the_size_and_only_the_cpu_back_end_speculates():
    cpu, gpu = Machine(12 * GIB, 4), Machine(64 * GIB, 4, 16 * GIB)
    assert make_plan(LLAMA_8B, "float16", None, EngineSettings(), cpu, int8=True).host_bytes < 11 * GIB
    assert make_plan(LLAMA_8B, "float16", None, EngineSettings(), gpu, int8=True).cache_bytes > 3 * GIB
    assert [each.speculative_tokens for each in (plan(), plan(gpu=80), plan(backend="reference"))] == [5, 0, 0]


def test_an_unset_context_shrinks_to_the_cache_and_a_set_one_grows_it():
    assert (plan().cache_bytes, plan().max_model_len) == (2 * GIB, 16384)
    assert (plan(length=65536).cache_bytes, plan(length=65536).max_model_len) == (8 * GIB, 65536)
    assert plan(memory=17).cache_bytes < GIB
    assert plan(length=1024, max_num_seqs=2).num_blocks == 128


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": 8}, "more than the 7.5 GiB of memory left"),
        ({"memory": 20, "length": 131072}, "its KV cache 16.0 GiB"),
        ({"memory": 20, "backend": "reference"}, "The model needs 30"),
        ({"gpu": 16}, "14.4 GiB of GPU memory"),
        ({"length": 4096, "kv_cache_memory_bytes": "100Mi"}, "4096 tokens need 536870912 bytes"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_sizes(arguments, message):
    with pytest.raises(ModelError, match=message):
        plan(**arguments)


def test_a_measured_cache_shrinks_an_unset_context_and_refuses_a_set_one():
    measured = with_cache_room(plan(gpu=80), 4 * GIB)
    assert (measured.cache_bytes, measured.max_model_len, plan(gpu=80).max_model_len) == (4 * GIB, 32768, 131072)
    with pytest.raises(ModelError, match=r"4.0 GiB left for the KV cache, and 65536 tokens need 8.0 GiB"):
        with_cache_room(plan(gpu=80, length=65536), 4 * GIB)


def gemma_plan(length=None, **settings):
    """Gemma 3 of 24 layers, of which 20 have a window of 1,024 tokens. A token takes 1 KiB in each."""
    sizes = {"num_hidden_layers": 24, "num_key_value_heads": 1, "sliding_window": 1024, "vocab_size": 1000}
    config = FAMILIES["gemma3_text"](transformers.Gemma3TextConfig(**sizes))
    found = make_plan(config, "bfloat16", length, EngineSettings(**settings), Machine(64 * GIB, 4))
    return found, {group.state.window: 16 * group.num_blocks for group in found.cache.groups}


def test_windowed_pools_give_up_memory_only_for_a_context_that_would_not_fit():
    size = {"kv_cache_memory_bytes": 24 * 1024 * 32768}
    # Short sequences need as much of one pool as of the other.
    assert gemma_plan(**size)[1] == gemma_plan(8192, **size)[1] == {0: 32768, 1024: 32768}
    assert gemma_plan(131072, **size)[1] == {0: 131072, 1024: 13104}
    few, tokens = gemma_plan(max_num_seqs=4, **size)
    assert (few.max_model_len, tokens[0]) == (131072, 131072)
    assert few.cache_bytes <= size["kv_cache_memory_bytes"]
    with pytest.raises(ModelError, match=f"131072 tokens need {(4 * 131072 + 20 * 1552) * 1024} bytes"):
        gemma_plan(131072, kv_cache_memory_bytes="100Mi")


@pytest.mark.parametrize("gpu_bytes", [None, 80 * GIB])
@pytest.mark.parametrize("length", [None, 50000])
@pytest.mark.parametrize(("family", "max_num_seqs"), [("gemma3_text", 4), ("gemma3_text", 256), ("mistral", 256)])
def test_the_advised_memory_is_the_least_for_a_windowed_models_context(gpu_bytes, length, family, max_num_seqs):
    config = FAMILIES[family](transformers.AutoConfig.for_model(family, sliding_window=1024))

    def planned(machine):
        return make_plan(config, "bfloat16", length, EngineSettings(max_num_seqs=max_num_seqs), machine)

    ample = planned(Machine(64 * GIB, 4, gpu_bytes))
    least = planned(Machine(64 * GIB, 4, ample.min_bytes) if gpu_bytes else Machine(ample.min_bytes, 4))
    assert least.max_model_len == ample.max_model_len
    if length is None:
        less = ample.min_bytes - 2**20 - (0 if gpu_bytes else ample.tokenizer_bytes)
        assert (
            planned(Machine(64 * GIB, 4, less) if gpu_bytes else Machine(less, 4)).max_model_len < least.max_model_len
        )
    if gpu_bytes:
        assert with_cache_room(ample, least.cache_bytes).cache == least.cache


def test_ranks_share_a_model_that_fits_no_one_gpu_and_need_a_gpu_each():
    def sharded(gpus, launched=None, **sizes):
        host = Machine(64 * GIB, 4, 16 * GIB, gpus=gpus, launched_ranks=launched)
        return make_plan(LLAMA_8B, "float16", None, EngineSettings(**sizes), host)

    assert sharded(2, tensor_parallel_size=2).max_model_len > 32768
    assert sharded(1, launched=2, pipeline_parallel_size=2).max_model_len > 32768
    with pytest.raises(ModelError, match="make 4 ranks, but the number of GPUs is 2"):
        sharded(2, tensor_parallel_size=2, pipeline_parallel_size=2)
    with pytest.raises(ModelError, match="make 2 ranks, but torchrun started 4"):
        sharded(1, launched=4, tensor_parallel_size=2)


def test_a_gpu_that_torch_cannot_use_gets_a_warning_with_the_cure(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(machine, "_DRIVER_FILE", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    machine.find_machine("cpu")
    assert not caplog.text
    assert machine.find_machine("auto").gpu_bytes is None
    assert "Install a CUDA build of PyTorch" in caplog.text


def test_engines_overlap_only_if_both_fit_with_full_caches():
    assert plan(memory=40).fits_beside(plan(memory=40))
    assert not plan(memory=34).fits_beside(plan(memory=34))
    assert not plan(gpu=80).fits_beside(plan(gpu=80))
    assert plan(gpu=80, gpu_memory_utilization=0.45).fits_beside(plan(gpu=80, gpu_memory_utilization=0.45))
    assert plan(gpu=80).fits_beside(plan())


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000\n", "cpu.max": "250000 100000\n"}, (1000, 2)),
        ("0::/", {"memory.max": "max\n", "cpu.max": "max 100000\n"}, (None, None)),
        ("0::/pod/box", {"pod/memory.max": "10", "pod/box/memory.max": "20", "pod/cpu.max": "50000 100000"}, (10, 1)),
        (
            "4:memory:/docker/x\n3:cpu,cpuacct:/docker/x\n1:name=systemd:/",
            {
                "memory/memory.limit_in_bytes": "7",
                "cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            (7, 4),
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (None, None)),
    ],
)
def test_container_limits_are_read_from_either_version_of_cgroups(tmp_path, groups, files, expected):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroup_memory(tmp_path), cgroup_cpus(tmp_path)) == expected
