"""The plan counts the HTTP process's tokenizer and the adapters, and makes room for them before it refuses."""

import pytest
from msgspec.structs import replace

from hotseat_engine.adapters import read
from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.machine import free_memory
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.spec.plan import Machine, make_plan, make_room_for_adapters, with_cache_room
from hotseat_server.hosting.ledger import may_fit
from hotseat_spec.settings import AdapterSettings, EngineSettings
from tests.engine.test_plan import GIB, LLAMA_8B, plan
from tests.support.adapters import write_lora
from tests.support.models import prepared

MIB = 2**20


def on_cpu(memory, length=None, **settings):
    return make_plan(LLAMA_8B, "float16", length, EngineSettings(**settings), Machine(memory, 4))


def test_the_tokenizer_takes_its_room_from_an_automatic_cache():
    ample = on_cpu(64 * GIB, 4096)
    assert 100 * MIB < ample.tokenizer_bytes < 150 * MIB
    tight = on_cpu(ample.server_bytes - ample.tokenizer_bytes, 4096)
    assert tight.server_bytes <= tight.machine.memory_bytes
    assert ample.cache_bytes - tight.cache_bytes == pytest.approx(ample.tokenizer_bytes, rel=0.02)


@pytest.mark.parametrize("settings", [{}, {"kv_cache_memory_bytes": "1Gi"}])
def test_the_tokenizer_is_no_reason_to_refuse_a_model_or_a_small_adapter(settings):
    ample = on_cpu(64 * GIB, 4096, **settings)
    tight = on_cpu(ample.min_bytes - ample.tokenizer_bytes, 4096, **settings)
    assert make_room_for_adapters(tight, 80 * MIB).max_model_len == 4096


def test_an_overlap_counts_two_tokenizers_unless_the_owner_insists_on_it():
    ample = on_cpu(64 * GIB)
    both = ample.server_bytes + ample.host_bytes
    for memory, is_automatic in (both, True), (both - 2 * ample.tokenizer_bytes, False):
        planned = on_cpu(memory)
        assert (planned.fits_beside(planned), may_fit(planned, [planned])) == (is_automatic, True)


@pytest.mark.parametrize("ranks", [1, 2])
def test_on_a_cpu_the_adapters_of_all_ranks_shrink_the_cache_and_then_are_refused(ranks):
    memory = on_cpu(64 * GIB, tensor_parallel_size=ranks).server_bytes
    before = on_cpu(memory, tensor_parallel_size=ranks)
    after = make_room_for_adapters(before, GIB)
    assert (after.server_bytes, before.cache_bytes - after.cache_bytes) == (memory, GIB)
    assert after.max_model_len == before.max_model_len // 2
    with pytest.raises(ModelError, match="The adapters need 3"):
        make_room_for_adapters(before, 3 * GIB)
    with pytest.raises(ModelError, match="The adapters need 1"):
        make_room_for_adapters(on_cpu(memory, before.max_model_len, tensor_parallel_size=ranks), GIB)


def test_on_a_gpu_adapters_first_take_what_the_utilization_leaves():
    before = plan(gpu=40)
    small, large = (make_room_for_adapters(before, size * GIB) for size in (2, 8))
    assert (small.cache, small.gpu_budget, small.host_bytes) == (before.cache, before.gpu_budget, before.host_bytes)
    assert small.gpu_bytes == before.gpu_bytes + 2 * GIB
    assert large.gpu_budget == 31 * GIB
    assert with_cache_room(large, 30 * GIB).gpu_bytes == 39 * GIB


def test_an_adapters_size_follows_the_dtype_and_the_sharding(tiny, tmp_path, monkeypatch):
    adapter = AdapterSettings(name="a", source=str(write_lora(tmp_path, tiny, rank=16)))
    model = prepared(tiny)

    def size(**changes):
        return read.read_adapter(adapter, replace(model, plan=replace(model.plan, **changes)), WeightCache())[
            0
        ].num_bytes

    assert size() == pytest.approx((tmp_path / "adapter_model.safetensors").stat().st_size, rel=0.05)
    assert size(dtype="bfloat16") == size(stages=2) == size() / 2
    assert size() / 2 < size(tensor_size=2) < size()
    monkeypatch.setattr(read, "free_memory", lambda: 1000)
    with pytest.raises(ModelError, match="Converting it takes"):
        size()


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/pod", "pod", "memory.max", "anon 600\nfile 300\nshmem 100"),
        ("4:memory:/pod", "memory/pod", "memory.limit_in_bytes", "cache 300\nrss 700\ntotal_rss 700"),
    ],
)
def test_free_memory_is_the_containers_limit_less_what_no_file_backs(tmp_path, line, folder, limit, stat):
    files = {
        "proc/self/cgroup": line,
        f"sys/fs/cgroup/{folder}/{limit}": "1000",
        f"sys/fs/cgroup/{folder}/memory.stat": stat,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == 300
