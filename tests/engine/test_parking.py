"""Parking and waking. A GPU's way of parking runs here too, on the CPU tensors of back ends that keep no addresses."""

import asyncio
import errno
import gc
import os
import random
import shutil
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace

from hotseat_engine import LLM, ModelError
from hotseat_engine.execution.parking import copies, state, weights
from hotseat_engine.execution.replay import padded_shapes
from hotseat_engine.process import messages
from hotseat_engine.spec.prepared import no_progress
from hotseat_spec.assignment import Revision
from hotseat_spec.manifest import parse_spec
from tests.engine.test_deepseek_and_glm import DEEPSEEK
from tests.engine.test_frozen import run, running, until, workers_of
from tests.engine.test_gemma4 import E2B
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.embedders import write_tiny_embedder, write_tiny_reranker
from tests.support.families import random_tokens
from tests.support.gpu_path import as_on_a_gpu
from tests.support.hybrids import QWEN3_5_TEXT
from tests.support.models import greedy, prepared, write_tiny
from tests.support.quantized import SHAPE, write_quantized

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or needs Triton")
PROMPTS = [random_tokens(40, seed) for seed in range(2)]
SMALL = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 48, "cpu_threads": 1}
MODELS = {
    "hybrid": lambda folder: QWEN3_5_TEXT.write(folder).folder,
    "latent experts": lambda folder: DEEPSEEK.write(folder).folder,
    "shared windows": lambda folder: E2B.write(folder).folder,
    "gptq": lambda folder: write_quantized(write_tiny(folder / "model", **SHAPE), folder, "gptq")[0],
    "transformers": lambda folder: write_tiny(folder, "olmo2"),
}


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """A tiny model then spans many pieces and slabs, as a real one does."""
    monkeypatch.setattr(state, "_FILE_CHUNK_BYTES", 5000)
    monkeypatch.setattr(state, "_PINNED_CHUNK_BYTES", 30_000)
    monkeypatch.setattr(copies, "_SLAB_BYTES", 1 << 14)
    monkeypatch.setattr(weights, "_PIECE_BYTES", 1 << 16)
    # Collecting all of pytest's objects would take most of the time.
    monkeypatch.setattr(state, "gc", SimpleNamespace(collect=lambda: None))


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def park_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(state, "parks_to_file", lambda device: False)


def park_and_wake(llm):
    """Nothing can come back by the luck of getting its old memory: the caches' is held, and the rest overwritten."""
    runner = llm._engine._executor._runner
    old_caches = runner._caches
    sizes = [each.nbytes for each in weights.find_tensors([runner._model, runner._adapters], torch.device("cpu"))]
    parked = llm._engine.park()
    _junk = [torch.full((size,), 255, dtype=torch.uint8) for size in sizes]
    kept = llm._engine.wake()
    assert runner._caches is not old_caches
    return parked, kept


def answers(llm, adapters=(None, None)):
    found = llm.generate(PROMPTS, [replace(greedy(3), adapter=name) for name in adapters])
    return [(each.samples, each.cached_tokens) for each in found]


def check_round_trips(llm, adapters=(None, None), rounds=2):
    answers(llm, adapters)
    expected = answers(llm, adapters)
    assert all(cached > 16 for _, cached in expected)
    for _ in range(rounds):
        parked, kept = park_and_wake(llm)
        assert parked >= kept > 0
        assert answers(llm, adapters) == expected
    return expected


@pytest.mark.parametrize("kind", ["shared windows", *slow("hybrid", "latent experts", "gptq", "transformers")])
def test_a_woken_model_gives_the_same_bits_from_its_prefix_cache(tmp_path, monkeypatch, kind):
    folder = MODELS[kind](tmp_path)
    llm = LLM(folder, device="cpu", **SMALL)
    expected = check_round_trips(llm)
    while llm._engine.settle():
        pass
    assert answers(llm) == expected
    park_as_on_a_gpu(monkeypatch)
    check_round_trips(LLM(folder, device="cpu", backend="reference", **SMALL))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_adapters_are_kept_and_can_change_between_parks(tiny, tmp_path, monkeypatch, backend):
    if backend != "cpu":
        park_as_on_a_gpu(monkeypatch)
    llm = LLM(tiny, device="cpu", backend=backend, **SMALL)
    llm.load_adapter("lora", write_lora(tmp_path / "lora", tiny, rank=20))
    llm.load_adapter("soft", write_soft_prompt(tmp_path / "soft"))
    check_round_trips(llm, ("lora", "soft"), rounds=1)
    llm.unload_adapter("soft")
    llm.load_adapter("other", write_lora(tmp_path / "other", tiny, seed=1))
    check_round_trips(llm, ("lora", "other"), rounds=1)


@needs_linux
@pytest.mark.slow
def test_triton_finds_quantized_weights_and_adapters_at_their_new_addresses(tmp_path, monkeypatch):
    park_as_on_a_gpu(monkeypatch)
    folder = write_tiny(tmp_path / "model", num_hidden_layers=1, num_key_value_heads=1)
    llm = LLM(folder, backend="triton", dtype="float32", quantization="int8", kv_cache_memory_bytes="1Mi", **SMALL)
    llm.load_adapter("lora", write_lora(tmp_path / "lora", folder))
    prompt, params = PROMPTS[0][:17], replace(greedy(1), adapter="lora")
    _, expected = (llm.generate([prompt], params) for _ in range(2))
    park_and_wake(llm)
    assert llm.generate([prompt], params) == expected
    assert expected[0].cached_tokens == 16


def test_an_embedder_wakes_with_the_same_vectors(tmp_path):
    llm = LLM(write_tiny_embedder(tmp_path), device="cpu")
    expected = llm.embed(PROMPTS).tolist()
    parked, kept = park_and_wake(llm)
    assert parked == kept > 0
    assert llm.embed(PROMPTS).tolist() == expected


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_reranker_is_parked_with_its_head(tmp_path, monkeypatch, backend):
    if backend != "cpu":
        park_as_on_a_gpu(monkeypatch)
    llm = LLM(write_tiny_reranker(tmp_path), device="cpu", backend=backend)
    expected = llm.score("A query", ["One text", "Another"])
    storages = [each.untyped_storage() for each in weights.find_tensors(llm._engine._head, torch.device("cpu"))]
    llm._engine.park()
    assert any(each.nbytes() for each in storages) == (backend == "cpu")
    llm._engine.wake()
    assert llm.score("A query", ["One text", "Another"]) == expected


def test_a_later_park_writes_only_the_cached_blocks_that_were_used_since_waking(tiny, monkeypatch):
    llm, written, write = LLM(tiny, device="cpu", kv_cache_memory_bytes="64Mi"), [], os.pwrite
    block_bytes = llm._prepared.plan.cache.groups[0].block_bytes[0]
    without_cache, _ = park_and_wake(llm)
    monkeypatch.setattr(os, "pwrite", lambda *given: written.append(len(given[1])) or write(*given))
    # Each prompt fills two blocks.
    for prompts, blocks in ((PROMPTS, 4), ([], 0), (PROMPTS[:1], 2)):
        written.clear()
        llm.generate(prompts, greedy(3))
        parked, _ = park_and_wake(llm)
        assert (sum(written), parked) == (blocks * block_bytes, without_cache + 4 * block_bytes)


@pytest.mark.parametrize("kind", ["llama", *slow("hybrid")])
def test_a_cache_that_comes_back_bit_by_bit_changes_no_answer_whatever_is_evicted(tiny, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(state, "_FILE_CHUNK_BYTES", 30_000)
    folder, rng = tiny if kind == "llama" else MODELS[kind](tmp_path), random.Random(0)
    size = prepared(folder, **SMALL).plan.cache.for_one_sequence(64).num_bytes * 4
    parked, awake = (LLM(folder, device="cpu", kv_cache_memory_bytes=size, **SMALL) for _ in range(2))
    stems = [random_tokens(58, seed) for seed in range(7)]
    for _ in range(25):
        asked = [rng.choice(stems)[: rng.randint(17, 58)] for _ in range(rng.randint(1, 2))]
        assert parked.generate(asked, greedy(4)) == awake.generate(asked, greedy(4))
        for _ in range(rng.choice([0, 1, 1, 2])):
            park_and_wake(parked)
        assert sum(each.num_bytes for each in parked._engine._executor._runner._parking._groups) <= size
    assert 0 < parked.stats().cached_tokens == awake.stats().cached_tokens


def test_a_gpus_way_of_parking_leaves_no_tensor_behind(tmp_path, monkeypatch):
    def storages():
        gc.collect()
        found = (each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor)
        return {each.data_ptr(): each for each in found if each.nbytes()}

    park_as_on_a_gpu(monkeypatch)
    folder, before = MODELS["hybrid"](tmp_path), storages()
    llm = as_on_a_gpu(monkeypatch, folder, backend="reference", **SMALL)
    answers(llm)
    parked = llm._engine.park()
    assert sum(each.nbytes() for address, each in storages().items() if address not in before) == parked


@pytest.mark.parametrize("is_idle", [False, True])
def test_graphs_are_recorded_again_but_not_before_the_first_token(tiny, monkeypatch, is_idle):
    llm, recorded = as_on_a_gpu(monkeypatch, tiny, **SMALL), []
    kernels, expected = llm._engine._executor.kernels, llm.generate(PROMPTS[:1], greedy(5))[0].samples
    park_and_wake(llm)
    record = kernels.record
    monkeypatch.setattr(kernels, "record", lambda work: recorded.append(work) or record(work))
    while is_idle and llm._engine.settle():
        pass
    ahead = len(padded_shapes(llm._prepared.plan)) * is_idle
    found = [(delta.sample, len(recorded)) for delta in llm.stream(PROMPTS[0], greedy(5))]
    assert [sample for sample, _ in found] == expected
    assert (found[0][1], found[-1][1]) == (ahead, ahead or 1)


@needs_linux
@pytest.mark.slow
def test_parked_weights_leave_anonymous_memory_and_a_busy_engine_brings_them_back(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_BYTES", 8 << 20)
    llm = LLM(write_tiny(tmp_path, intermediate_size=16384), device="cpu", **SMALL)

    def in_file_and_anonymous():
        maps = psutil.Process().memory_maps(grouped=False)
        spans = [([int(end, 16) for end in each.addr.split("-")], each) for each in maps]
        address = llm._engine._executor._runner._model._layers[0]._mlp._down.weight.data.data_ptr()
        (own,) = [each for (start, end), each in spans if start <= address < end]
        return own.path.startswith("/"), own.anonymous > 0

    assert in_file_and_anonymous() == (False, True)
    assert llm._engine.park() > 18e6
    assert in_file_and_anonymous() == (True, False)
    llm._engine.wake()
    for _ in range(2):
        llm.generate([[1]], replace(greedy(60), temperature=9, seed=0))
    assert in_file_and_anonymous() == (False, True)


def fail(number):
    def raise_error(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return raise_error


@pytest.mark.parametrize(
    ("owner", "name", "fake", "reason", "words"),
    [
        (os, "pwrite", fail(errno.ENOSPC), "DiskFull", "parked models.*disk is full"),
        (shutil, "disk_usage", lambda folder: SimpleNamespace(free=9000), "DiskFull", "needs .* 9 KiB free"),
        (psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype="tmpfs")], "FileSys", "TMPDIR"),
    ],
)
def test_a_folder_that_cannot_take_the_weights_is_named(tiny, monkeypatch, owner, name, fake, reason, words):
    llm = LLM(tiny, device="cpu")
    monkeypatch.setattr(owner, name, fake)
    with pytest.raises(ModelError, match=words) as raised:
        llm._engine.park()
    assert raised.value.reason.startswith(reason)


def test_a_write_that_fails_late_fails_the_wake(tiny, monkeypatch):
    llm = LLM(tiny, device="cpu")
    monkeypatch.setattr(os, "fsync", fail(errno.EIO))
    monkeypatch.setattr(copies.FileCopy, "finish", copies.FileCopy._sync)
    llm._engine.park()
    with pytest.raises(ModelError, match="Check its disk"):
        llm._engine.wake()


def test_pinned_memory_that_cannot_be_had_is_an_error(monkeypatch):
    monkeypatch.setattr(copies, "_SLAB_BYTES", 1 << 62)
    with pytest.raises(ModelError, match="pinned host memory"):
        copies.PinnedCopy(1 << 62, torch.device("cpu"))


async def deltas(engine, adapter=None):
    return [delta async for _, delta in engine.generate([(PROMPTS[0], replace(greedy(3), adapter=adapter))])]


@pytest.mark.parametrize("ranks", [{}, *slow({"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2})], ids=str)
def test_an_engines_process_parks_on_all_its_ranks(launcher, tiny, ranks):
    async def scenario():
        async with running(launcher, prepared(tiny, **ranks)) as engine:
            await deltas(engine)
            expected = [delta.sample for delta in await deltas(engine)]
            for _ in range(2):
                await asyncio.gather(engine.park(), engine.park())
                parked = engine.parked_bytes
                assert engine.is_parked
                await engine.wake()
                assert not engine.is_parked
                assert 0 < engine.parked_bytes <= parked <= engine.prepared.plan.max_parked_bytes
                found = await deltas(engine)
                assert ([delta.sample for delta in found], found[-1].cached_tokens) == (expected, 32)
                await until(lambda: not any(map(maps_a_parked_file, workers_of(launcher))))

    run(scenario())


def maps_a_parked_file(process):
    return sys.platform == "linux" and any("/#" in each.path for each in process.memory_maps())


def test_a_park_can_leave_the_prefix_cache_out(launcher, tiny):
    async def scenario():
        async with running(launcher, prepared(tiny)) as engine:
            expected = [delta.sample for delta in await deltas(engine)]
            await engine.park(keeps_cache=False)
            assert engine.parked_bytes <= engine.prepared.plan.min_parked_bytes
            await engine.wake()
            for cached in (0, 32):
                found = await deltas(engine)
                assert ([delta.sample for delta in found], found[-1].cached_tokens) == (expected, cached)

    run(scenario())


def test_whatever_arrives_around_a_park_is_answered(launcher, tiny, tmp_path):
    names = ("old", "new")
    listed = [{"name": name, "source": str(write_lora(tmp_path / name, tiny, at))} for at, name in enumerate(names)]
    revision, model = Revision.of(parse_spec({"model": {"source": str(tiny)}, "adapters": listed})), prepared(tiny)

    async def scenario():
        fetch = messages.FetchOptions()
        old, new = [await launcher.prepare_adapter(name, revision, model, fetch, no_progress) for name in names]
        async with running(launcher, model) as engine:
            await engine.adapters.load(old)
            stream = engine.generate([([1], greedy(250))])
            await anext(stream)
            with pytest.raises(ModelError, match="while it has requests"):
                await engine.park()
            await stream.aclose()
            await engine.park()
            assert engine.stats.cache_usage == 0
            assert (await deltas(engine))[0].refusal[0] == "The model is parked."
            with pytest.raises(ModelError, match="parked model cannot load"):
                await engine.adapters.load(new)
            engine.adapters.keep_only([])
            await until(lambda: not engine._has_work())
            await engine.wake()
            assert "not loaded" in (await deltas(engine, old.info.key))[0].refusal[0]
            await engine.adapters.load(new)
            assert len(await deltas(engine, new.info.key)) == 3

    run(scenario())


@pytest.mark.parametrize("fault", ["killed", "cancelled", *slow("frozen")])
def test_a_wake_that_does_not_finish_ends_the_engine_and_tells_only_its_caller(launcher, tiny, fault):
    async def scenario():
        async with running(launcher, prepared(tiny, kv_cache_memory_bytes="1Mi")) as engine:
            (process,), deaths = workers_of(launcher), []
            engine.on_death = lambda: deaths.append(engine.gone)
            await engine.park()
            process.suspend()
            waking = asyncio.create_task(engine.wake())
            await asyncio.sleep(0)
            if fault == "frozen":
                launcher.step_timeout = 0.1
            else:
                (process.kill if fault == "killed" else waking.cancel)()
            await asyncio.wait([waking])
            words = {"frozen": "did not finish parking or waking", "killed": "was killed", "cancelled": "given up"}
            assert words[fault] in engine.gone
            assert waking.cancelled() or str(waking.exception()) == engine.gone
            assert not deaths
            await until(lambda: not process.is_running())

    run(scenario())
