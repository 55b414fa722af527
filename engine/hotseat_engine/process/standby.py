"""A fork server: it does the slow imports once, and forks a worker for each job.

Forking is safe because this process has no threads and no CUDA context. Each message on the control socket asks for
one worker, and carries three sockets:

- The channel carries the worker's messages.
- The lifeline ends it. The standby first writes a line with the worker's pid, which is also the id of a process group
  that holds its ranks. When the server closes the lifeline, or dies, or the worker exits, the standby kills that group.
  Once the whole group is gone, it writes the worker's exit code.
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
from dataclasses import dataclass
from typing import NoReturn

from hotseat_engine.lifetime import adopt_orphans, resume_when_orphaned


@dataclass
class _Worker:
    pid: int
    lifeline: socket.socket
    is_killed: bool = False
    exit_code: int | None = None

    def kill(self) -> None:
        self.is_killed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def tell_server(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self.lifeline.sendall(b"%d\n" % number)

    def has_ranks_left(self) -> bool:
        """Call this once the worker itself has been reaped. Its ranks are then children of this process."""
        try:
            while os.waitpid(-self.pid, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
        return True


def main(control: socket.socket) -> None:
    resume_when_orphaned()
    adopt_orphans()
    _import_what_workers_need()
    # Without this, a worker's first garbage collection would copy every page that it shares with the standby.
    gc.freeze()
    exits, on_signal = socket.socketpair()
    on_signal.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(on_signal.fileno())
    workers: dict[int, _Worker] = {}
    while True:
        watched = {each.lifeline: each for each in workers.values() if not each.is_killed}
        readable = select.select([control, exits, *watched], [], [])[0]
        for lifeline in watched.keys() & readable:
            watched[lifeline].kill()
        if exits in readable:
            exits.recv(4096)
            _reap(workers)
        if control in readable:
            message, descriptors, *_ = socket.recv_fds(control, 1, 3)
            if not message:
                break
            if len(descriptors) < 3:
                # The workers go on serving, and the server starts another standby.
                sys.exit("The process that starts engines ran out of file descriptors.")
            channel, lifeline, files = (socket.socket(fileno=descriptor) for descriptor in descriptors)
            if (pid := os.fork()) == 0:
                # The worker keeps its own lifeline open, so the server sees it end even if the standby dies first.
                _become_worker(channel, files, [control, exits, on_signal, *(w.lifeline for w in workers.values())])
            # The worker is sent its job only after this, so it cannot have started a rank yet.
            with contextlib.suppress(ProcessLookupError):
                os.setpgid(pid, pid)
            channel.close()
            files.close()
            workers[pid] = _Worker(pid, lifeline)
            workers[pid].tell_server(pid)
    # The signals of these workers may come after the socket that they would be written to has been closed.
    signal.set_wakeup_fd(-1)
    for worker in workers.values():
        worker.kill()


def _reap(workers: dict[int, _Worker]) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if worker := workers.get(ended[0]):
                worker.exit_code = os.waitstatus_to_exitcode(ended[1])
                worker.kill()
    for worker in list(workers.values()):
        if worker.exit_code is not None and not worker.has_ranks_left():
            worker.tell_server(worker.exit_code)
            workers.pop(worker.pid).lifeline.close()


def _import_what_workers_need() -> None:
    # `transformers` imports these only when they are first used, which would be during every switch.
    import transformers.models.gpt2.tokenization_gpt2
    import transformers.models.llama.tokenization_llama

    import hotseat_engine.process.worker  # noqa: F401
    from hotseat_engine.models.families import FAMILIES

    for family in FAMILIES:
        transformers.CONFIG_MAPPING[family]()


def _become_worker(channel: socket.socket, files: socket.socket, inherited: list[socket.socket]) -> NoReturn:
    code = 1
    try:
        from hotseat_engine.process import worker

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
    # A busy server passes a descriptor whose number is too high for `select`. Its copy gets the lowest that is free.
    with socket.socket(fileno=int(sys.argv[1])) as passed:
        copy = passed.dup()
    main(copy)
