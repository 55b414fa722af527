"""Gives the memory of models that are gone back to the system, so that switches do not grow the HTTP process.

A tokenizer is half a million small allocations. glibc keeps them after they are freed, in the arena of whichever thread
made them. With another C library, only Python's garbage is collected.
"""

import asyncio
import contextlib
import ctypes
import gc
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_THRESHOLD_BYTES = 2 << 20
# The second pass is for a model that was still in use at the first, as by a thread or a response that was being sent.
_DELAYS_SECONDS = (0.05, 3.0)


class HeapTrimmer:
    def __init__(self) -> None:
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._timers: list[asyncio.TimerHandle] = []
        if self._glibc is not None:
            # Unless these are set, glibc raises them as large blocks are freed. Each thread's arena may then keep up to
            # 64 MiB free at its end, where malloc_trim does not reach.
            self._glibc.mallopt(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)
            self._glibc.mallopt(_M_TRIM_THRESHOLD, _THRESHOLD_BYTES)

    def trim_soon(self) -> None:
        for timer in self._timers:
            timer.cancel()
        self._timers = [asyncio.get_running_loop().call_later(delay, self._trim) for delay in _DELAYS_SECONDS]

    def _trim(self) -> None:
        # The traceback of a failed request or load holds its model in a cycle, and a quiet server may not collect that
        # for hours. The collection is quick, since the server froze the objects of its start-up.
        gc.collect()
        if self._glibc is not None:
            # The executor refuses work once the server is exiting.
            with contextlib.suppress(RuntimeError):
                asyncio.get_running_loop().run_in_executor(None, self._glibc.malloc_trim, 0)
