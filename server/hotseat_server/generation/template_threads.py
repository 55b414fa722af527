"""Threads for the work that runs a chat template. A template is a program, and may loop for ever on some messages."""

import asyncio
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hotseat_server.http.errors import ApiError
from hotseat_server.http.timeouts import AwakeTimeout
from hotseat_server.http.turns import FairSemaphore

T = TypeVar("T")

# Two large requests leave one thread for the small ones. Any more that loop would starve the event loop of the GIL.
_THREADS = 3
_DEADLINE_SECONDS = 60.0


class _Interrupted(BaseException):
    """This is not an Exception, so that nothing on the stack takes it for the template's own error."""


class TemplateThreads:
    """No other work uses these threads, so a template that loops holds up only other chats."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS)
        # The executor has one more piece of work ready for each thread. The rest wait here, where clients take turns.
        self._places = FairSemaphore(2 * _THREADS)

    async def run(self, work: Callable[[], T], client: str) -> T:
        """The work is ended at the deadline, or when this call is cancelled."""
        # The lock keeps the interruption from reaching the thread once that has gone on to other work.
        lock, thread_ids, is_wanted = threading.Lock(), list[int](), True

        def interruptible() -> T:
            try:
                with lock:
                    if not is_wanted:
                        raise _Interrupted
                    thread_ids.append(threading.get_ident())
                return work()
            finally:
                with lock:
                    thread_ids.clear()

        try:
            # The wait for a place does not count, or a long queue of good chats would look like a loop.
            async with self._places.held_by(client), AwakeTimeout(_DEADLINE_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(self._executor, interruptible)
        except TimeoutError:
            problem = f"The messages were not rendered within {_DEADLINE_SECONDS:g} s. The chat template may loop."
            raise ApiError(500, problem, code="template_timeout") from None
        finally:
            with lock:
                is_wanted = False
                for thread_id in thread_ids:
                    # Jinja has no time limit, and this is CPython's only way to raise an exception in another thread.
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread_id), ctypes.py_object(_Interrupted)
                    )
