"""A rank other than 0. It does what rank 0 says, and ends at once when that is gone.

    python -m hotseat_engine.execution.worker_rank [FD]

Given a socket to rank 0, it follows for one model. With none, torchrun started it, and it forks for each model.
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
from pathlib import Path
from typing import NoReturn

import safetensors.torch
import torch
from torch.distributed import FileStore, PrefixStore  # type: ignore[attr-defined]

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.distributed.group import Group
from hotseat_engine.distributed.torchrun import LOADS, Torchrun, find_torchrun
from hotseat_engine.execution import messages
from hotseat_engine.execution.layout import Step
from hotseat_engine.execution.runner import Runner
from hotseat_engine.spec.prepared import no_progress
from hotseat_engine.spec.sharding import Shard

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


def join_group(join: messages.Join) -> Group:
    plan, torchrun = join.prepared.plan, find_torchrun()
    shard = Shard(join.prepared.config, plan.tensor_size, plan.stages, join.rank)
    index = join.rank if torchrun is None else torchrun.local_rank
    device = torch.device("cuda", index) if plan.device == "cuda" else torch.device("cpu")
    if torchrun is not None:
        return Group(shard, device, PrefixStore(join.store, torchrun.store()))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if sys.platform == "linux" else "lo0")
    return Group(shard, device, FileStore(join.store))


def follow(connection: socket.socket) -> NoReturn:
    orders: queue.SimpleQueue[messages.Order] = queue.SimpleQueue()

    def listen() -> None:
        # On a thread, since the main one may be stuck in a collective that will never end.
        with contextlib.suppress(OSError):
            while True:
                orders.put(messages.receive(connection, messages.Order))
        os._exit(0)

    try:
        threading.Thread(target=listen, daemon=True).start()
        _obey(orders)
    except ModelError as error:
        messages.send(connection, messages.Failed(error.reason, str(error)))
    except Exception as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        messages.send(
            connection, messages.Failed("OutOfMemory" if is_memory else "EngineFailed", f"{one_line(error)}.")
        )
    finally:
        os._exit(1)


def _obey(orders: queue.SimpleQueue[messages.Order]) -> None:
    join = orders.get()
    assert isinstance(join, messages.Join)
    if not Path(join.prepared.folder).is_dir():
        problem = f"Its host has no folder {join.prepared.folder}. Put the model at that path on every host."
        raise ModelError("ModelNotFound", problem)
    torch.set_num_threads(1)
    runner = Runner(join.prepared, join_group(join), no_progress)
    while True:
        order = orders.get()
        if isinstance(order, Step):
            with torch.inference_mode():
                runner.run(order)
        elif isinstance(order, messages.PutAdapter):
            runner.put_adapter(order.number, safetensors.torch.load(order.tensors))


def _follow_each_model(torchrun: Torchrun) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    store, seen = torchrun.store(), 0
    logger.info("Rank %d of %d is waiting for rank 0's models.", torchrun.rank, torchrun.size)
    while True:
        if not store.check([f"{LOADS}/{seen + 1}"]):
            time.sleep(_POLL_SECONDS)
            continue
        seen += 1
        port = int(store.get(f"{LOADS}/{seen}"))
        # Rank 0 may have given up on this model already.
        with contextlib.suppress(OSError), socket.create_connection((torchrun.host, port), 10) as connection:
            messages.send(messages.tune(connection), messages.Hello(torchrun.rank))
            if os.fork() == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                follow(connection)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if len(sys.argv) > 1:
        follow(socket.socket(fileno=int(sys.argv[1])))
    if (found := find_torchrun()) is None:
        sys.exit("A rank other than 0 must be started by torchrun.")
    _follow_each_model(found)
