"""Decides when a worker that has work, and says nothing, has had long enough.

Time is counted in the watchdog's own ticks and never read from a clock. So a machine that was suspended, or an event
loop that was held up while the worker's answer waited in the socket, costs the worker one tick.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NoReturn

import psutil

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.prepared import Prepared

TICK_SECONDS = 0.25

_STOPPED_SECONDS = 30
_IDLE_SECONDS = 120
# This is for compiling, which torch.compile does again whenever a step has a new kind of shape.
_COMPILE_SECONDS = 900
# The sources have shorter deadlines of their own on the network, and report progress while they wait on purpose.
_PREPARE_SECONDS = 300
# A tenth of what one slow core does.
_MIN_CPU_FLOPS = 1e9
# The slowest disk that parking and waking allow for.
_MIN_COPY_BYTES_PER_SECOND = 20e6
# A process that only waits still wakes now and then, so less CPU time than this is no sign of work.
_MIN_CPU_SECONDS = 3
# Finding a worker's ranks reads all of /proc, so it is done only this often, and only while the worker is silent.
_SAMPLE_SECONDS = 1


class StoppedError(ModelError):
    """A process was stopped, as by SIGSTOP. That says nothing about the model, so the same attempt may work later."""

    @property
    def transient(self) -> bool:
        return True


@dataclass(frozen=True)
class Limits:
    """The most seconds that a worker may go without progress, by what its processes do meanwhile."""

    problem: str
    """What to say when a limit has passed, with {} for its seconds."""
    stopped: float
    """One of them is stopped."""
    idle: float = math.inf
    """They use no CPU time, as in a deadlock."""
    busy: float = math.inf
    """Whatever they do. A rank that waits for a GPU or in a collective may spin, and so look busy for ever."""


def step_limits(prepared: Prepared, step_timeout: float | None) -> Limits:
    """`step_timeout` is server.stepTimeout, here and below."""
    problem = "The engine had work and finished no step in {} s, so it was ended."
    if step_timeout is not None:
        seconds = step_timeout or math.inf
        return Limits(f"{problem} If it was only slow, raise server.stepTimeout.", math.inf, busy=seconds)
    plan = prepared.plan
    busy = _COMPILE_SECONDS + (_max_step_flops(prepared) / _MIN_CPU_FLOPS if plan.device == "cpu" else 0)
    # One pipeline stage sleeps while another computes, and under torchrun that one may be on another host.
    idle = math.inf if plan.stages > 1 else _IDLE_SECONDS
    return Limits(f"{problem} To allow another time, set server.stepTimeout.", _STOPPED_SECONDS, idle, busy)


def move_limits(step: Limits, prepared: Prepared) -> Limits:
    """Parking or waking has the time of a step, and that of the largest copy."""
    problem = "The engine did not finish parking or waking in {} s, so it was ended."
    copy_seconds = int(prepared.plan.max_parked_bytes / _MIN_COPY_BYTES_PER_SECOND)
    return replace(step, problem=problem, stopped=min(step.stopped, step.busy), busy=step.busy + copy_seconds)


def prepare_limits(step_timeout: float | None) -> Limits:
    problem = "The process that fetches and checks the files made no progress in {} s, so it was ended."
    return Limits(problem, _stopped_seconds(step_timeout), busy=max(_PREPARE_SECONDS, step_timeout or 0))


def load_limits(step_timeout: float | None) -> Limits:
    """A load may wait in silence for a slow disk or for other hosts, and rollout.loadTimeout bounds that."""
    problem = "The engine made no progress in {} s while it loaded, so it was ended."
    return Limits(problem, _stopped_seconds(step_timeout))


class Watchdog:
    """Watches one worker, with its ranks on this host."""

    def __init__(self, pid: int, limits: Callable[[], Limits]) -> None:
        self.limits = limits
        """Called at each tick, so that an edit of the setting applies at once."""
        self.has_work: Callable[[], bool] = lambda: True
        self._pid = pid
        self.note_progress()

    def note_progress(self) -> None:
        self.stalled_seconds = self._stopped_seconds = self._idle_seconds = 0.0
        self._cpu_seconds: float | None = None
        self._is_whole_tick = False

    async def run(self) -> NoReturn:
        """Raises ModelError when a limit has passed."""
        while True:
            self._is_whole_tick = self.has_work()
            await asyncio.sleep(TICK_SECONDS)
            if not self.has_work():
                self.note_progress()
            elif self._is_whole_tick:
                self.stalled_seconds += TICK_SECONDS
                if self.stalled_seconds % _SAMPLE_SECONDS == 0:
                    self._sample()
                self._check(self.limits())

    def _sample(self) -> None:
        is_stopped, cpu_seconds = _observe(self._pid)
        self._stopped_seconds = self._stopped_seconds + _SAMPLE_SECONDS if is_stopped else 0
        self._idle_seconds += _SAMPLE_SECONDS
        if self._cpu_seconds is None or abs(cpu_seconds - self._cpu_seconds) >= _MIN_CPU_SECONDS:
            self._cpu_seconds, self._idle_seconds = cpu_seconds, 0

    def _check(self, limits: Limits) -> None:
        def explain(seconds: float, cause: str) -> str:
            return f"{cause} {limits.problem.format(f'{round(seconds, 3):g}')}".strip()

        stopped = "A process was stopped, as by SIGSTOP." if self._stopped_seconds else ""
        if self._stopped_seconds >= limits.stopped:
            raise StoppedError("Timeout", explain(limits.stopped, stopped))
        if self._idle_seconds >= limits.idle:
            raise ModelError("Timeout", explain(limits.idle, "The engine's processes used no CPU time."))
        if self.stalled_seconds > limits.busy:
            raise (StoppedError if stopped else ModelError)("Timeout", explain(limits.busy, stopped))


def _observe(pid: int) -> tuple[bool, float]:
    """Whether the process or a descendant is stopped, and the CPU time of them all, compilers that ended included."""
    is_stopped, cpu_seconds = False, 0.0
    with contextlib.suppress(psutil.Error, OSError):
        worker = psutil.Process(pid)
        for process in (worker, *worker.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                is_stopped |= process.status() == psutil.STATUS_STOPPED
                used = process.cpu_times()
                cpu_seconds += used.user + used.system + used.children_user + used.children_system
    return is_stopped, cpu_seconds


def _stopped_seconds(step_timeout: float | None) -> float:
    return _STOPPED_SECONDS if step_timeout is None else step_timeout or math.inf


def _max_step_flops(prepared: Prepared) -> float:
    """For the most tokens that a step takes, at the end of the longest context."""
    config, plan = prepared.config, prepared.plan
    attention = 4 * len(config.layers) * config.hidden_size * plan.max_model_len
    # An embedding model takes a whole text in one step.
    tokens = max(plan.max_num_batched_tokens, plan.max_model_len if config.pooling else 0)
    return tokens * (2 * config.num_parameters() + attention)
