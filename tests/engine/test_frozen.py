"""Real processes that are stopped or killed. The watchdog's rules are tested in test_watchdog.py."""

import asyncio
import contextlib
import fcntl
import threading

import psutil
import pytest

from hotseat_engine import ModelError
from hotseat_engine.distributed import framing
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.process import holds, messages
from hotseat_engine.process.client import EngineGone
from hotseat_engine.process.connection import WorkerConnection
from hotseat_engine.spec.prepared import no_progress
from hotseat_spec.assignment import Revision
from hotseat_spec.manifest import parse_spec
from tests.support.adapters import write_lora
from tests.support.models import greedy, prepared

PATIENCE_SECONDS = 90


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_SECONDS))


def workers_of(launcher):
    return psutil.Process(launcher._standby.pid).children(recursive=True)


@contextlib.asynccontextmanager
async def running(launcher, model):
    engine = await launcher.load(model, no_progress)
    try:
        yield engine
    finally:
        await engine.stop("done")


async def generate(engine, count=1):
    return [delta async for _, delta in engine.generate([([1, 2], greedy(2))] * count)]


async def until(holds):
    while not holds():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("victim", [0, 1])
def test_an_engine_with_a_stopped_rank_looks_busy_and_is_ended_with_all_its_ranks(launcher, tiny, victim):
    async def scenario():
        async with running(launcher, prepared(tiny, tensor_parallel_size=2)) as engine:
            ranks, deaths = workers_of(launcher), []
            engine.on_death = lambda: deaths.append(engine.gone)
            ranks[victim].suspend()
            assert engine.stalled_seconds == 0
            request = asyncio.create_task(generate(engine, count=3))
            await until(lambda: engine.stalled_seconds)
            assert (engine.stats.running, engine.stats.waiting) == (0, 3)
            launcher.step_timeout = 0.25
            with pytest.raises(EngineGone, match=r"finished no step in 0\.25 s.*server\.stepTimeout"):
                await request
            assert (deaths, engine.stats.waiting, engine.stalled_seconds) == ([engine.gone], 0, 0)
            assert engine.has_hung
        assert [rank.is_running() for rank in ranks] == [False, False]

    run(scenario())


def test_a_request_that_was_given_up_still_exposes_a_frozen_engine(launcher, tiny):
    async def scenario():
        async with running(launcher, prepared(tiny)) as engine:
            workers_of(launcher)[0].suspend()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(generate(engine), 0.01)
            launcher.step_timeout = 0.1
            await until(lambda: engine.gone)

    run(scenario())


def test_an_idle_engine_is_left_alone_and_loading_an_adapter_is_work(launcher, tiny, tmp_path):
    adapters = [{"name": "lora", "source": str(write_lora(tmp_path, tiny))}]
    revision, model = Revision.of(parse_spec({"model": {"source": str(tiny)}, "adapters": adapters})), prepared(tiny)

    async def scenario():
        adapter = await launcher.prepare_adapter("lora", revision, model, messages.FetchOptions(), no_progress)
        async with running(launcher, model) as engine:
            await generate(engine)
            launcher.step_timeout = 0.1
            await asyncio.sleep(0.8)
            assert (engine.gone, engine.stalled_seconds) == (None, 0)
            workers_of(launcher)[0].suspend()
            with pytest.raises(ModelError, match="finished no step"):
                await engine.adapters.load(adapter)

    run(scenario())


@pytest.mark.parametrize("fault", ["callback", "garbage", "unexpected"])
def test_any_error_in_the_listener_counts_as_the_engines_death(launcher, tiny, fault):
    async def scenario():
        async with running(launcher, prepared(tiny)) as engine:
            (process,), deaths = workers_of(launcher), []
            engine.on_death = lambda: deaths.append(engine.gone) or 1 / 0
            if fault == "callback":
                engine.on_step = lambda stats: 1 / 0
            else:
                frame = framing.encode(messages.JobProgress("Loading", 0, 0))
                engine._worker._reader.feed_data(frame[:8] + b"\xc1" * len(frame[8:]) if fault == "garbage" else frame)
            with pytest.raises(EngineGone, match="could not be handled") as raised:
                await generate(engine)
            assert (deaths, raised.value.has_died) == ([engine.gone], True)
            await until(lambda: not process.is_running())

    run(scenario())


@pytest.mark.parametrize("job", ["prepare", "load"])
def test_a_worker_that_is_stopped_before_its_answer_fails_transiently(launcher, tiny, monkeypatch, job):
    model, revision = prepared(tiny), Revision.of(parse_spec({"model": {"source": str(tiny)}}))
    send = WorkerConnection.send

    def stop_and_send(*arguments):
        workers_of(launcher)[0].suspend()
        send(*arguments)

    monkeypatch.setattr(WorkerConnection, "send", stop_and_send)
    launcher.step_timeout = 0.1
    start = {"prepare": (revision, messages.FetchOptions()), "load": (model,)}[job]
    with pytest.raises(ModelError, match=r"was stopped.*made no progress") as raised:
        run(getattr(launcher, job)(*start, no_progress))
    assert (raised.value.reason, raised.value.transient, workers_of(launcher)) == ("Timeout", True, [])


def test_a_stopped_standby_holds_up_neither_a_fork_nor_a_kill(launcher, tiny):
    standby = psutil.Process(launcher._standby.pid)

    async def scenario():
        standby.suspend()
        async with running(launcher, prepared(tiny)):
            (process,) = workers_of(launcher)
            process.suspend()
            standby.suspend()
        assert not process.is_running()

    run(scenario())


def test_the_caches_locks_wait_off_the_loop_and_keep_their_order(tmp_path):
    def lock_file(source):
        return (tmp_path / "locks" / WeightCache(tmp_path).hold(source, "1").name).open("a+b")

    def is_held(source):
        with lock_file(source) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    async def scenario():
        with lock_file("evicted") as evictor:
            fcntl.flock(evictor, fcntl.LOCK_EX)
            ours.hold_only([("evicted", "1"), ("old", "1")])
            ours.hold_only([("evicted", "1")])
            held = asyncio.create_task(ours.hold("new", "1"))
            await asyncio.sleep(0.1)
            assert not held.done()
        await held
        assert [*map(is_held, ("evicted", "old", "new"))] == [True, False, True]
        ours.hold_only([])
        await until(lambda: not is_held("new") and not is_held("evicted"))

    with contextlib.closing(holds.CacheHolds(WeightCache(tmp_path))) as ours:
        run(scenario())


def test_a_cache_that_hangs_or_fails_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "locks").touch()
    cache, may_go = WeightCache(tmp_path), threading.Event()
    with contextlib.closing(holds.CacheHolds(cache)) as ours:
        with pytest.raises(ModelError, match=r"The weight cache, .* cannot be used"):
            run(ours.hold("model", "1"))
        monkeypatch.setattr(holds, "_HOLD_TIMEOUT_SECONDS", 0.05)
        monkeypatch.setattr(cache, "hold", lambda *arguments: may_go.wait(PATIENCE_SECONDS))
        with pytest.raises(ModelError, match="gave no lock"):
            run(ours.hold("model", "1"))
        may_go.set()
