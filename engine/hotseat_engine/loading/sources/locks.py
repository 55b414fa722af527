"""File locks whose waits report progress, and end if the holder has stopped.

A holder shows that it is alive by touching the lock's file. That file is never deleted, or two processes could each
lock a file of its name.
"""

import fcntl
import itertools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from hotseat_engine.api.errors import ModelError

# This is longer than a download may stall, since a holder that is alive gives up by itself.
FROZEN_SECONDS = 60.0
_POLL_SECONDS = 0.05
_POLLS_PER_LOOK = 10


def try_lock(path: Path, kind: int) -> BinaryIO | None:
    """None if someone else holds it. Closing the file unlocks it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b")
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return file


def lock(path: Path, kind: int, look: Callable[[], object]) -> BinaryIO:
    """Calls `look` while it waits. A change in its result is another sign that the holder is alive."""
    seen, idle_polls = None, 0
    for poll in itertools.count(1):
        if file := try_lock(path, kind):
            return file
        time.sleep(_POLL_SECONDS)
        idle_polls += 1
        if poll % _POLLS_PER_LOOK == 0 and (signs := (last_touched(path), look())) != seen:
            seen, idle_polls = signs, 0
        if idle_polls * _POLL_SECONDS >= FROZEN_SECONDS:
            break
    problem = f"Another process holds the lock {path}, and has made no progress for {FROZEN_SECONDS:g} s."
    raise ModelError("StorageUnreachable", f"{problem} Look for a frozen server among those that share the cache.")


def touch(held: BinaryIO) -> None:
    with suppress(OSError):
        os.utime(held.fileno())


def last_touched(path: Path) -> int:
    # Opening the file makes NFS fetch its attributes, which a plain stat may take from a cache.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns
