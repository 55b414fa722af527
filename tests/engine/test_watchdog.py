"""When a silent worker has had long enough, on a simulated clock."""

import asyncio
import itertools
import math
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest
from msgspec.structs import replace

from hotseat_engine import ModelError, stopwatch
from hotseat_engine.api.request import Stats
from hotseat_engine.execution.executor import Executor
from hotseat_engine.process import watchdog, worker
from hotseat_engine.process.watchdog import Watchdog, load_limits, prepare_limits, step_limits
from tests.support.fake_engine import SimulatedLoop
from tests.support.models import prepared
from tests.support.server import wait_for

STOPPED, ASLEEP, COMPUTING, SPINNING_FOR_A_STOPPED_RANK = (True, 0), (False, 0.005), (False, 0.1), (True, 1)


@pytest.fixture(scope="module")
def model(tiny):
    return prepared(tiny)


@pytest.fixture
def loop():
    with SimulatedLoop() as loop:
        yield loop


@pytest.fixture
def verdict(loop, monkeypatch):
    def wait(limits, behaviour, seconds=2000):
        """When a worker that says nothing is ended, and why. It is stopped or not, and uses some share of a core."""
        is_stopped, cores = behaviour
        monkeypatch.setattr(watchdog, "_observe", lambda pid: (is_stopped, cores * loop.time()))
        began = loop.time()
        try:
            loop.run(asyncio.wait_for(Watchdog(0, lambda: limits).run(), seconds))
        except ModelError as error:
            return pytest.approx(loop.time() - began, abs=2), error
        except TimeoutError:
            return math.inf, None

    return wait


@pytest.mark.parametrize(
    ("behaviour", "seconds"), [(STOPPED, 30), (SPINNING_FOR_A_STOPPED_RANK, 30), (ASLEEP, 120), (COMPUTING, 900)]
)
def test_by_default_the_limit_depends_on_what_the_processes_do(verdict, model, behaviour, seconds):
    on_a_gpu = replace(model, plan=replace(model.plan, device="cuda"))
    ended, error = verdict(step_limits(on_a_gpu, None), behaviour)
    assert ended == seconds
    assert f"finished no step in {seconds} s" in str(error)
    assert "server.stepTimeout" in str(error)


def test_by_default_a_large_model_on_a_slow_cpu_has_time_for_its_longest_step(model):
    config = SimpleNamespace(layers=range(80), hidden_size=8192, pooling=None, num_parameters=lambda: 70e9)
    plan = replace(model.plan, max_model_len=131_072, max_num_batched_tokens=512)
    # Such a step takes 250 TFLOP, which is 3.5 hours at 20 GFLOP/s.
    assert 3.5 * 3600 < step_limits(replace(model, config=config, plan=plan), None).busy < math.inf


@pytest.mark.parametrize("behaviour", [STOPPED, ASLEEP, COMPUTING])
def test_the_setting_is_a_plain_deadline_and_zero_is_none(verdict, model, behaviour):
    assert [verdict(step_limits(model, each), behaviour, 250)[0] for each in (3, 200, 0)] == [3, 200, math.inf]


def test_a_short_step_timeout_ends_only_a_prepare_or_a_load_that_is_stopped(verdict):
    ended = [verdict(limits(3), each, 400) for limits in (prepare_limits, load_limits) for each in (STOPPED, ASLEEP)]
    found = [(seconds, error and error.transient) for seconds, error in ended]
    assert found == [(3, True), (300, False), (3, True), (math.inf, None)]


def test_progress_starts_the_count_again_and_a_jump_of_the_clock_is_one_tick(loop, model, monkeypatch):
    monkeypatch.setattr(watchdog, "_observe", lambda pid: (False, 0))
    watching = Watchdog(0, lambda: step_limits(model, 2))
    running = loop.create_task(watching.run())
    for _ in range(5):
        loop.advance(1.5)
        watching.note_progress()
    loop.advance(1)
    loop._clock.now += 86_400
    loop.advance(0.3)
    assert not running.done()
    assert 0.5 <= watching.stalled_seconds <= 1.5
    loop.advance(2)
    assert isinstance(running.exception(), ModelError)


def test_a_descendants_state_and_cpu_time_are_seen():
    with subprocess.Popen(["sh", "-c", f"{sys.executable} -S -c 'while True: pass'; true"]) as shell:
        (child,) = wait_for(psutil.Process(shell.pid).children)
        try:
            wait_for(lambda: watchdog._observe(shell.pid)[1] > 0.05)
            assert not watchdog._observe(shell.pid)[0]
            child.suspend()
            wait_for(lambda: watchdog._observe(shell.pid)[0])
        finally:
            child.kill()


def test_an_engine_whose_steps_achieve_nothing_fails_however_far_the_clock_jumps(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(monotonic=itertools.count(step=1000).__next__))
    sent, tokens = [], itertools.chain([0] * 200, [1], [0] * 1000)
    engine = SimpleNamespace(idle=False, step=list, stats=lambda: Stats(step_tokens=next(tokens)))
    with pytest.raises(ModelError, match="advanced none of its requests"):
        worker._serve_loop(engine, SimpleNamespace(has_message=lambda: False, send=sent.append))
    assert len(sent) == 201 + 301


def test_garbage_from_a_rank_counts_as_its_loss():
    ours, theirs = socket.socketpair()
    executor, losses = SimpleNamespace(_workers={1: ours}, _watch_ended=threading.Event()), []
    with ours, theirs:
        theirs.sendall((1).to_bytes(8, "little") + b"\xc1")
        Executor._watch(executor, executor._workers, losses.append)
    assert [loss.reason for loss in losses] == ["EngineFailed"]
