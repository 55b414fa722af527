import pytest
import transformers

from hotseat_engine import ModelError
from hotseat_engine.machine import cgroup_cpus, cgroup_memory
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.plan import Machine, choose_dtype, make_plan
from hotseat_spec.settings import EngineSettings

GIB = 2**30
SHAPE = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
LLAMA_8B = FAMILIES["llama"].read(transformers.LlamaConfig(**SHAPE))


def plan(memory=64, gpu=None, length=None, **settings):
    return make_plan(
        LLAMA_8B, "float16", length, EngineSettings(**settings), Machine(memory * GIB, 4, gpu and gpu * GIB)
    )


def test_the_parameter_count_is_the_published_one():
    assert LLAMA_8B.num_parameters() == 8_030_261_248


def test_auto_keeps_the_checkpoints_type_where_the_device_is_fast_in_it():
    cpu, gpu, old_gpu = Machine(1, 1), Machine(1, 1, GIB), Machine(1, 1, GIB, has_bfloat16=False)
    assert [choose_dtype("auto", "float32", each) for each in (cpu, gpu)] == ["float32", "float16"]
    assert [choose_dtype("auto", "bfloat16", each) for each in (cpu, gpu, old_gpu)] == ["bfloat16"] * 2 + ["float16"]
    assert choose_dtype("float16", "float32", cpu) == "float16"


def test_int8_is_planned_at_half_the_size_and_only_for_a_cpu_whose_back_end_alone_guesses():
    cpu, gpu = Machine(12 * GIB, 4), Machine(64 * GIB, 4, 80 * GIB)
    assert make_plan(LLAMA_8B, "float16", None, EngineSettings(), cpu, int8=True).host_bytes < 11 * GIB
    with pytest.raises(ModelError, match="runs only on a CPU"):
        make_plan(LLAMA_8B, "float16", None, EngineSettings(), gpu, int8=True)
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
