"""Asks Linux to help end the processes that we start. Other systems have no such calls, and there these do nothing."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def resume_when_orphaned() -> None:
    """Our processes exit when their parent's socket closes, but one that is stopped would never see that."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def adopt_orphans() -> None:
    """Makes this process reap its children's orphans. A container's first process, which is the server, would not."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
