"""Sends SIGKILL to the first process of the server's container in the pod whose UID is given."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path


def leads_container(process, uid):
    # A process may end while we look at it.
    with suppress(OSError):
        first_in_namespace = re.search(r"^NSpid:.*\t1$", (process / "status").read_text(), re.MULTILINE)
        return first_in_namespace and f"{uid}/containers/server/" in (process / "mountinfo").read_text()
    return False


if __name__ == "__main__":
    (leader,) = (process for process in Path("/proc").glob("[0-9]*") if leads_container(process, sys.argv[1]))
    os.kill(int(leader.name), signal.SIGKILL)
