"""Real processes that are stopped or killed. The watchdog's rules are tested in test_watchdog.py."""

import asyncio
import contextlib

import psutil
import pytest

from hotseat_engine.process.client import EngineGone
from hotseat_engine.process.launcher import Launcher
from hotseat_engine.spec.prepared import no_progress
from tests.support.models import greedy, prepared

PATIENCE_SECONDS = 90


@pytest.fixture(scope="module")
def shared_launcher(tmp_path_factory):
    launcher = Launcher(cache_folder=tmp_path_factory.mktemp("cache"))
    yield launcher
    launcher.close()


@pytest.fixture
def launcher(shared_launcher):
    shared_launcher.step_timeout = None
    return shared_launcher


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
        assert [rank.is_running() for rank in ranks] == [False, False]

    run(scenario())
