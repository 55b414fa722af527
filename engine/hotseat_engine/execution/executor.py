"""Rank 0's side: starts the other ranks, has them do as it does, and notices when one is lost."""

import contextlib
import logging
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping

import psutil
import safetensors.torch
import torch
from torch import Tensor

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.distributed.group import Group
from hotseat_engine.distributed.torchrun import LOADS, Torchrun, find_torchrun
from hotseat_engine.execution import messages
from hotseat_engine.execution import worker_rank as follower
from hotseat_engine.execution.layout import Step
from hotseat_engine.execution.runner import Runner
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_engine.spec.sharding import Shard

OnLoss = Callable[[ModelError], None]
"""Called on another thread when a rank is lost, since the engine's own may be stuck in a collective, or idle."""

_JOIN_SECONDS = 300


class Team:
    """The runners of all ranks, used as one. A model that is not sharded has a team of one."""

    def __init__(self, prepared: Prepared, on_progress: OnProgress, on_loss: OnLoss | None = None) -> None:
        """Loads the model, or raises ModelError."""
        self._followers: dict[int, socket.socket] = {}
        self._loss: ModelError | None = None
        self._watched = threading.Event()
        self._ending = contextlib.ExitStack()
        try:
            with self._naming_the_cause():
                self._runner = Runner(prepared, self._gather(prepared, on_loss), on_progress)
        except BaseException:
            self.close()
            raise
        self.kernels, self.plan = self._runner.kernels, self._runner.plan

    def run(self, step: Step, sampled: Tensor | None = None) -> Tensor:
        if not self._followers:
            return self._runner.run(step, sampled)
        with self._naming_the_cause():
            self._tell(step)
            return self._runner.run(step, sampled)

    def put_adapter(self, number: int, tensors: Mapping[str, Tensor]) -> None:
        with self._naming_the_cause():
            self._runner.put_adapter(number, tensors)
            if self._followers:
                apart = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
                self._tell(messages.PutAdapter(number, safetensors.torch.save(apart)))

    def close(self) -> None:
        """Ends the other ranks, and waits for those on this host."""
        followers, self._followers = self._followers, {}
        for connection in followers.values():
            with contextlib.suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)
        self.__dict__.pop("_runner", None)
        self._ending.close()

    def _gather(self, prepared: Prepared, on_loss: OnLoss | None) -> Group:
        plan = prepared.plan
        if plan.ranks == 1:
            return Group(Shard(prepared.config), torch.device(plan.device))
        if (torchrun := find_torchrun()) is not None:
            store = self._await_followers(torchrun)
        else:
            store = f"{self._ending.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))}/store"
            for rank in range(1, plan.ranks):
                self._start_follower(rank)
        threading.Thread(target=self._watch, args=(dict(self._followers), on_loss), daemon=True).start()
        for rank, connection in self._followers.items():
            messages.send(connection, messages.Join(prepared, rank, store))
        group = follower.join_group(messages.Join(prepared, 0, store))
        self._ending.callback(group.close)
        return group

    def _start_follower(self, rank: int) -> None:
        self._followers[rank], theirs = socket.socketpair()
        with theirs:
            # A fork saves seconds of imports, but is safe only before there are threads, as in the server's worker.
            if psutil.Process().num_threads() > 1:
                command = [sys.executable, "-P", "-m", follower.__name__, str(theirs.fileno())]
                child = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
                self._ending.callback(child.wait)
            elif pid := os.fork():
                self._ending.callback(os.waitpid, pid, 0)
            else:
                for connection in self._followers.values():
                    connection.close()
                # They write to rank 0's channel.
                for package in ("hotseat_engine", "hotseat_kernels"):
                    logging.getLogger(package).handlers.clear()
                follower.follow(theirs)

    def _await_followers(self, torchrun: Torchrun) -> str:
        store = torchrun.store()
        both = socket.has_dualstack_ipv6()
        with socket.create_server(
            ("", 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both
        ) as door:
            key = f"{LOADS}/{store.add(LOADS, 1)}"
            store.set(key, str(door.getsockname()[1]))
            door.settimeout(_JOIN_SECONDS)
            while missing := sorted(set(range(1, torchrun.size)) - set(self._followers)):
                try:
                    connection = messages.tune(door.accept()[0])
                except TimeoutError:
                    raise ModelError("Timeout", f"The ranks {missing} did not join in {_JOIN_SECONDS} s.") from None
                self._followers[messages.receive(connection, messages.Hello).rank] = connection
        return key

    def _tell(self, order: messages.Order) -> None:
        for connection in self._followers.values():
            messages.send(connection, order)

    def _watch(self, followers: Mapping[int, socket.socket], on_loss: OnLoss | None) -> None:
        """A follower speaks only to say why it ends."""
        with contextlib.suppress(OSError, ValueError):  # closed by us
            readable = select.select([*followers.values()], [], [])[0]
            rank = min(rank for rank, connection in followers.items() if connection in readable)
            try:
                failed = messages.receive(followers[rank], messages.Failed)
                loss = ModelError(failed.reason, f"Rank {rank} failed: {failed.text}")
            except OSError:
                loss = ModelError("EngineFailed", f"Rank {rank} of the model was killed, or its host is gone.")
            if self._followers:
                self._loss = loss
                if on_loss is not None:
                    on_loss(loss)
        self._watched.set()

    @contextlib.contextmanager
    def _naming_the_cause(self) -> Iterator[None]:
        try:
            if self._loss is not None:
                raise self._loss
            yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ModelError("OutOfMemory", f"Memory ran out: {one_line(error)}.") from None
        except (RuntimeError, OSError):
            # A collective says only that its peer hung up.
            if self._followers and self._watched.wait(1) and self._loss is not None:
                raise self._loss from None
            raise
