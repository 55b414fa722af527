"""Makes a source's network calls, with retries, under one deadline on their progress.

Socket timeouts are not enough: a reply can trickle, a name lookup or a credential helper can hang, and the libraries
retry by themselves. So the calls run on threads, which the caller's thread watches and can abandon.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Protocol, TypeVar

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.prepared import OnProgress

logger = logging.getLogger(__name__)

STALL_SECONDS = 30.0
DOWNLOADING = "Downloading"
THREAD_NAME = "hotseat-download"
# Fewer bytes than this in STALL_SECONDS are a trickle, and not progress.
_MIN_BYTES = 1024
# A mirror that fetches a file before it answers needs time, and its users may have set timeouts of years for it.
_MAX_ANSWER_SECONDS = 300
_TICK_SECONDS = 0.25
_RETRY_PAUSES = (0.5, 1.0, 2.0)
# The hub's rate limits have windows of five minutes. A longer wait is left to whoever tries the download again.
_MAX_WAIT_SECONDS = 310

T = TypeVar("T")


class Advance(Protocol):
    def __call__(self, count: int, is_new: bool = True) -> None:
        """Takes the number of bytes that have arrived. Those that are not new only show that the source is alive."""


Call = Callable[[Advance], T]


class AbandonedError(Exception):
    """Ends a call whose transfer has already failed."""


class Transfer:
    """The calls of one fetch. After one has failed, it takes no more."""

    def __init__(
        self, explain: Callable[[Exception], ModelError], report: OnProgress, answer_seconds: float = 0
    ) -> None:
        """`explain` words any error of a call. A file may take `answer_seconds` to begin, if that is longer."""
        self._explain, self._report = explain, report
        self._stall_seconds, self._answer_seconds = STALL_SECONDS, min(answer_seconds, _MAX_ANSWER_SECONDS)
        self._unanswered: set[object] = set()
        self._lock, self._abandoned = threading.Lock(), threading.Event()
        self._done = self._total = self._received = 0
        self._resume_time = 0.0

    def expect(self, done: int, total: int) -> None:
        """Begins a new count of bytes."""
        self._done, self._total = done, total
        self._report(DOWNLOADING, done, total)

    def call(self, call: Call[T], retries: int = 0) -> T:
        """For the calls before a download, which fail rather than wait, so that an earlier copy can stand in."""
        return self.run([call], retries=retries, is_patient=False)[0]

    def run(
        self,
        calls: Sequence[Call[T]],
        threads: int = 4,
        retries: int = len(_RETRY_PAUSES),
        is_patient: bool = True,
        on_tick: Callable[[], None] = lambda: None,
    ) -> list[T]:
        """The calls' results. Raises ModelError as soon as one fails for good, or none has made progress in time."""
        results: list[Future[T]] = [Future() for _ in calls]
        waiting: queue.SimpleQueue[tuple[Call[T], Future[T]] | None] = queue.SimpleQueue()
        for each in (*zip(calls, results, strict=True), *[None] * threads):
            waiting.put(each)

        def work() -> None:
            for call, result in iter(waiting.get, None):
                try:
                    result.set_result(self._retrying(call, retries, _MAX_WAIT_SECONDS if is_patient else 0))
                except BaseException as error:
                    result.set_exception(error)
                    return

        # These are not a ThreadPoolExecutor's, since Python would wait for a stuck one when it exits.
        for _ in range(min(threads, len(calls))):
            threading.Thread(target=work, name=THREAD_NAME, daemon=True).start()
        try:
            self._watch(set(results), is_patient, on_tick)
        except BaseException:
            self._abandoned.set()
            raise
        return [result.result() for result in results]

    def _watch(self, pending: set[Future[T]], is_patient: bool, on_tick: Callable[[], None]) -> None:
        # Ticks are counted in place of time, so that a process which was suspended does not blame the source.
        idle_ticks, received = 0, self._received
        while True:
            finished, pending = wait(pending, _TICK_SECONDS, FIRST_EXCEPTION)
            for result in finished:
                result.result()
            if not pending:
                return
            is_limited = time.monotonic() < self._resume_time
            idle_ticks += 1
            if finished or is_limited or self._received - received >= _MIN_BYTES:
                idle_ticks, received = 0, self._received
            seconds = max(self._stall_seconds, self._answer_seconds if is_patient and self._unanswered else 0)
            if idle_ticks * _TICK_SECONDS >= seconds:
                raise self._explain(TimeoutError(f"the download has made no progress for {seconds:g} s"))
            on_tick()
            with self._lock:
                self._show()

    def _show(self) -> None:
        step = "Waiting for a rate limit" if time.monotonic() < self._resume_time else DOWNLOADING
        self._report(step, min(self._done, self._total), self._total)

    def _retrying(self, call: Call[T], retries: int, max_wait: float) -> T:
        """A call that adds new bytes before it fails gets all its retries back."""
        gained = failures = 0

        def advance(count: int, is_new: bool = True) -> None:
            nonlocal gained
            if self._abandoned.is_set():
                raise AbandonedError
            self._unanswered.discard(advance)
            with self._lock:
                self._received += max(count, 0)
                if is_new and count:
                    gained += count
                    self._done += count
                    self._show()

        pause = 0.0
        while not self._abandoned.wait(max(pause, self._resume_time - time.monotonic())):
            gained, pause = 0, 0.0
            if time.monotonic() < self._resume_time:
                continue
            self._unanswered.add(advance)
            try:
                return call(advance)
            except AbandonedError:
                break
            except Exception as error:  # each HTTP library has its own errors
                problem = error if isinstance(error, ModelError) else self._explain(error)
                failures = 0 if gained >= _MIN_BYTES else failures
                may_pass = problem is not error and problem.transient and problem.retry_after <= max_wait
                if not may_pass or failures >= retries:
                    raise problem from None
                if problem.retry_after:
                    self._resume_time = max(self._resume_time, time.monotonic() + problem.retry_after)
                    logger.warning("%s", problem)
                pause, failures = _RETRY_PAUSES[failures], failures + 1
            finally:
                self._unanswered.discard(advance)
        raise AbandonedError
