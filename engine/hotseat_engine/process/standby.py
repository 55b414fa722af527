"""A fork server: it does the slow imports once, and forks a worker for each job.

Forking is safe because this process has no threads and no CUDA context. Each message on the control socket asks for
one worker, and carries three sockets:

- The channel carries the worker's messages.
- The lifeline ends it. When the server stops writing there, or dies, the standby kills the worker. Once the worker is
  gone, for whatever cause, the standby writes its exit code there.
- The third passes open files to the worker.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import traceback
from typing import NoReturn

from transformers import CONFIG_MAPPING

from hotseat_engine.models.families import FAMILIES
from hotseat_engine.process import worker


def main(control: socket.socket) -> None:
    _import_what_workers_need()
    # Without this, a worker's first garbage collection would copy every page that it shares with the standby.
    gc.freeze()
    exits, on_signal = socket.socketpair()
    on_signal.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(on_signal.fileno())
    lifelines: dict[int, socket.socket] = {}
    killed: set[int] = set()
    while True:
        watched = {lifeline: pid for pid, lifeline in lifelines.items() if pid not in killed}
        readable = select.select([control, exits, *watched], [], [])[0]
        for lifeline in watched.keys() & readable:
            os.kill(watched[lifeline], signal.SIGKILL)
            killed.add(watched[lifeline])
        if exits in readable:
            exits.recv(4096)
            while lifelines and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                killed.discard(ended[0])
                with lifelines.pop(ended[0]) as lifeline, contextlib.suppress(OSError):
                    lifeline.sendall(b"%d" % os.waitstatus_to_exitcode(ended[1]))
        if control in readable:
            descriptors = socket.recv_fds(control, 1, 3)[1]
            if not descriptors:
                break
            channel, lifeline, files = (socket.socket(fileno=descriptor) for descriptor in descriptors)
            if (pid := os.fork()) == 0:
                # The worker keeps its own lifeline open, so the server sees it end even if the standby dies first.
                _become_worker(channel, files, [control, exits, on_signal, *lifelines.values()])
            channel.close()
            files.close()
            lifelines[pid] = lifeline
    # The signals of these workers may come after the socket that they would be written to has been closed.
    signal.set_wakeup_fd(-1)
    for pid in lifelines:
        os.kill(pid, signal.SIGKILL)


def _import_what_workers_need() -> None:
    """`transformers` imports these only when they are first used, which would be during every switch."""
    import transformers.models.gpt2.tokenization_gpt2
    import transformers.models.llama.tokenization_llama  # noqa: F401

    for family in FAMILIES:
        CONFIG_MAPPING[family]()


def _become_worker(channel: socket.socket, files: socket.socket, inherited: list[socket.socket]) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for each in inherited:
            each.close()
        worker.run(channel, files)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
