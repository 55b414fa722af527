"""Takes POD_UID/containers/NAME/ and `container`, `engine` or `rank`, and sends the named signal to that."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path


def parents_in(container):
    """The parent of each of the container's processes."""
    parents = {}
    for process in Path("/proc").glob("[0-9]*"):
        # A process may end while we look at it.
        with suppress(OSError):
            if container in (process / "mountinfo").read_text():
                parents[int(process.name)] = int(re.search(r"PPid:\t(\d+)", (process / "status").read_text())[1])
    return parents


if __name__ == "__main__":
    parents = parents_in(sys.argv[1])
    (victim,) = (pid for pid, parent in parents.items() if parent not in parents)
    if sys.argv[2] != "container":
        # The server starts a standby process, which forks the engine.
        (victim,) = (pid for pid, parent in parents.items() if parents.get(parent) == victim)
    if sys.argv[2] == "rank":
        (victim,) = (pid for pid, parent in parents.items() if parent == victim)
    os.kill(victim, signal.Signals[sys.argv[3]])
