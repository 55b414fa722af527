"""Models that are sharded across processes, which talk over Gloo here."""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from msgspec.structs import replace

from hotseat_engine import LLM, ModelError
from hotseat_engine.distributed import framing
from hotseat_engine.execution import messages, worker_rank
from hotseat_engine.process import connection
from hotseat_engine.process.client import EngineGone
from hotseat_engine.spec.prepared import no_progress
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.gpu_path import as_on_a_gpu
from tests.support.models import greedy, prepared, refusal, write_tiny
from tests.support.quantized import SHAPE, write_quantized

PROMPTS = [list(b"A longer prompt, which is read in chunks"), [7], [258, 0, 130]]
SETTINGS = {"max_num_batched_tokens": 24, "dtype": "float32"}


def assert_same(found, expected):
    assert [[each.token for each in samples] for samples in found] == [each.tokens for each in expected]
    logprobs = [sample.logprob for each in expected for sample in each.samples]
    assert [sample.logprob for samples in found for sample in samples] == pytest.approx(logprobs, abs=1e-3)


def holds_memory(process):
    """An exiting process gives up its memory and its sockets a moment before it stops running."""
    try:
        return process.memory_info().rss > 0
    except psutil.NoSuchProcess:
        return False


async def generate(engine):
    samples = [[] for _ in PROMPTS]
    async for index, delta in engine.generate([(prompt, greedy(8)) for prompt in PROMPTS]):
        samples[index].append(delta.sample)
    return samples


@pytest.mark.parametrize(
    ("model", "tensor", "pipeline"),
    [
        ({"attention_bias": True, "mlp_bias": True}, 2, 1),
        ({"num_hidden_layers": 3}, 1, 2),
        ({"family": "gemma2", "num_key_value_heads": 1, "sliding_window": 9}, 2, 2),
        ({"family": "gpt2"}, 2, 1),
        ({"family": "qwen3_moe", "mlp_only_layers": [0]}, 2, 1),
        ("awq", 2, 1),
    ],
    ids=str,
)
def test_ranks_give_one_processs_tokens(launcher, tmp_path, model, tensor, pipeline):
    if isinstance(model, str):
        folder, _ = write_quantized(
            write_tiny(tmp_path / "floats", **SHAPE | {"intermediate_size": 256}), tmp_path, model
        )
    else:
        folder = write_tiny(tmp_path, **model)
    sharded = prepared(folder, tensor_parallel_size=tensor, pipeline_parallel_size=pipeline, **SETTINGS)

    async def run():
        engine = await launcher.load(sharded, no_progress)
        try:
            return await generate(engine)
        finally:
            await engine.stop("done")

    assert_same(asyncio.run(run()), LLM(folder, device="cpu", **SETTINGS).generate(PROMPTS, greedy(8)))


def test_the_library_shards_adapters_with_the_model_under_async_scheduling(tiny, tmp_path, monkeypatch):
    found, before = [], psutil.Process().children()
    sharded = as_on_a_gpu(monkeypatch, tiny, tensor_parallel_size=2, backend="reference", **SETTINGS)
    for llm in (sharded, LLM(tiny, device="cpu", **SETTINGS)):
        with llm:
            llm.load_adapter("lora", write_lora(tmp_path / "lora", tiny))
            llm.load_adapter("soft", write_soft_prompt(tmp_path / "soft"))
            found.append(llm.generate(PROMPTS, [replace(greedy(8), adapter=name) for name in ("lora", "soft", None)]))
            # Closing must not wait for a rank that is stopped.
            for rank in set(psutil.Process().children()) - set(before):
                rank.suspend()
    assert_same([each.samples for each in found[0]], found[1])
    assert psutil.Process().children() == before


def test_a_dead_rank_fails_even_an_idle_engine_and_a_dead_engine_takes_its_ranks_along(launcher, tiny):
    sharded = prepared(tiny, pipeline_parallel_size=2)

    async def run():
        for victim in (1, 0):
            engine, died = await launcher.load(sharded, no_progress), asyncio.Event()
            engine.on_death = died.set
            ranks = psutil.Process(launcher._standby.pid).children(recursive=True)
            assert [*map(holds_memory, ranks)] == [True, True]
            os.kill(ranks[victim].pid, signal.SIGKILL)
            await asyncio.wait_for(died.wait(), 20)
            with pytest.raises(EngineGone, match=["was killed", "Rank 1 of the model was killed"][victim]):
                await generate(engine)
            await engine.stop("done")
            assert not any(map(holds_memory, ranks))

    asyncio.run(run())


def test_a_worker_ranks_fault_is_the_engines(launcher, tmp_path):
    folder = write_tiny(tmp_path, shard_size="20KB")
    # With stamps, rank 0 would miss the file first.
    sharded = replace(prepared(folder, pipeline_parallel_size=2), file_stamps={}, engine_files=[])
    max(folder.glob("*.safetensors")).unlink()
    with pytest.raises(ModelError, match="cannot be read") as raised:
        asyncio.run(launcher.load(sharded, no_progress))
    assert raised.value.reason == "BadWeights"


def test_an_engine_that_dies_of_a_truncated_file_names_the_file(launcher, tmp_path, monkeypatch):
    async def die(*arguments):
        os.truncate(tmp_path / "model.safetensors", 100)
        raise connection._exit_error(-signal.SIGBUS)

    monkeypatch.setattr(connection.WorkerConnection, "receive", die)
    with pytest.raises(ModelError, match=r"model\.safetensors changed during the load"):
        asyncio.run(launcher.load(prepared(write_tiny(tmp_path)), no_progress))


@pytest.mark.slow
def test_a_worker_rank_that_lacks_the_folder_says_where_to_put_it(tiny, tmp_path):
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", worker_rank.__name__, str(theirs.fileno())]
    with ours, theirs, subprocess.Popen(command, pass_fds=[theirs.fileno()]):
        elsewhere = replace(prepared(tiny, pipeline_parallel_size=2), folder=str(tmp_path / "gone"))
        framing.send(ours, messages.JoinGroup(elsewhere, 1, str(tmp_path / "store")))
        assert f"no folder {tmp_path / 'gone'}" in framing.receive(ours, messages.FAILURE_DECODER).text


def test_sizes_that_do_not_fit_the_model_are_refused(tiny):
    assert "does not divide the model's 6 attention heads and 2 KV heads" in refusal(tiny, tensor_parallel_size=3)
    assert "has only 2 layers" in refusal(tiny, pipeline_parallel_size=3)
