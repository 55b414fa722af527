"""A rank other than 0. It runs the commands that rank 0 sends, and exits as soon as rank 0 is gone.

    python -m hotseat_engine.execution.worker_rank [FD]

Given the descriptor of a socket to rank 0, it serves one model. Under torchrun it has none, and forks for each model.
"""

import contextlib
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil
import safetensors.torch
import torch
from torch.distributed import FileStore, PrefixStore  # type: ignore[attr-defined]

from hotseat_engine.api.errors import ModelError, Reason, one_line
from hotseat_engine.distributed import framing
from hotseat_engine.distributed.group import Group
from hotseat_engine.distributed.torchrun import LOADS, Torchrun, find_torchrun, tune_tcp
from hotseat_engine.execution import messages
from hotseat_engine.execution.layout import Step
from hotseat_engine.execution.runner import Runner
from hotseat_engine.lifetime import resume_when_orphaned
from hotseat_engine.spec.prepared import no_progress
from hotseat_engine.spec.sharding import Shard
from hotseat_spec.logs import escape_logs

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def join_group(join: messages.JoinGroup) -> Group:
    plan, torchrun = join.prepared.plan, find_torchrun()
    shard = Shard(join.prepared.config, plan.tensor_size, plan.stages, join.rank)
    index = join.rank if torchrun is None else torchrun.local_rank
    device = torch.device("cuda", index) if plan.device == "cuda" else torch.device("cpu")
    if torchrun is not None:
        return Group(shard, device, PrefixStore(join.store, torchrun.store()))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    return Group(shard, device, FileStore(join.store))


def serve(connection: socket.socket) -> NoReturn:
    commands: queue.SimpleQueue[messages.Command] = queue.SimpleQueue()

    def listen() -> None:
        # This has its own thread, since the main one may be stuck in a collective when rank 0 goes.
        with contextlib.suppress(OSError):
            while True:
                commands.put(framing.receive(connection, messages.COMMAND_DECODER))
        os._exit(0)

    def run() -> None:
        resume_when_orphaned()
        threading.Thread(target=_run_and_exit, args=(listen, connection), daemon=True).start()
        _serve_loop(commands)

    _run_and_exit(run, connection)


def _run_and_exit(work: Callable[[], None], connection: socket.socket) -> NoReturn:
    """Ends the process from either of its threads, and tells rank 0 why."""
    try:
        work()
    except ModelError as error:
        framing.send(connection, messages.RankFailed(error.reason, str(error)))
    except Exception as error:
        reason: Reason = "OutOfMemory" if isinstance(error, torch.OutOfMemoryError | MemoryError) else "EngineFailed"
        framing.send(connection, messages.RankFailed(reason, f"{one_line(error)}."))
    finally:
        os._exit(1)


def _serve_loop(commands: queue.SimpleQueue[messages.Command]) -> None:
    join = commands.get()
    assert isinstance(join, messages.JoinGroup)
    if not Path(join.prepared.folder).is_dir():
        problem = f"Its host has no folder {join.prepared.folder}. Put the model at that path on every host."
        raise ModelError("ModelNotFound", problem)
    torch.set_num_threads(1)
    runner = Runner(join.prepared, join_group(join), no_progress)
    while True:
        match commands.get():
            case Step() as step:
                with torch.inference_mode():
                    runner.run(step)
            case messages.PutAdapter(number, tensors):
                runner.put_adapter(number, safetensors.torch.load(tensors))
            case messages.ParkRank(kept):
                runner.park(kept)
            case messages.WakeRank():
                runner.wake()
            case messages.SettleRank():
                runner.settle()


def _serve_each_model(torchrun: Torchrun) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    store, seen = torchrun.store(), 0
    logger.info("Rank %d of %d is waiting for rank 0's models.", torchrun.rank, torchrun.size)
    while True:
        if not store.check([f"{LOADS}/{seen + 1}"]):
            time.sleep(_POLL_SECONDS)
            continue
        seen += 1
        # A stopped rank of an engine that was ended still holds its GPU. Resumed, it finds rank 0 gone and exits.
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.resume()
        port = int(store.get(f"{LOADS}/{seen}"))
        # Rank 0 may have given up on this model already.
        with contextlib.suppress(OSError), socket.create_connection((torchrun.host, port), 10) as connection:
            framing.send(tune_tcp(connection), messages.RankHello(torchrun.rank))
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                serve(connection)


if __name__ == "__main__":
    escape_logs()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if len(sys.argv) > 1:
        serve(socket.socket(fileno=int(sys.argv[1])))
    if (found := find_torchrun()) is None:
        sys.exit("A rank other than 0 must be started by torchrun.")
    _serve_each_model(found)
