"""Rank 0's side of a model: starts the worker ranks, sends them each step, and notices when one is lost."""

import contextlib
import logging
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import psutil
import safetensors.torch
import torch
from torch import Tensor

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.distributed import framing
from hotseat_engine.distributed.group import Group
from hotseat_engine.distributed.torchrun import LOADS, Torchrun, find_torchrun, tune_tcp
from hotseat_engine.execution import messages, worker_rank
from hotseat_engine.execution.layout import Step
from hotseat_engine.execution.runner import Runner
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_engine.spec.sharding import Shard

OnLoss = Callable[[ModelError], None]
"""Called on another thread when a rank is lost, since the engine's thread may be idle, or stuck in a collective."""

_JOIN_TIMEOUT_SECONDS = 300


class Executor:
    """Runs each step on every rank. Rank 0's runner is in this process, and an unsharded model has no other."""

    def __init__(self, prepared: Prepared, on_progress: OnProgress, on_loss: OnLoss | None = None) -> None:
        """Loads the model, or raises ModelError."""
        self._workers: dict[int, socket.socket] = {}
        """The connection to each worker rank, by its rank."""
        self._loss: ModelError | None = None
        self._is_settled = True
        self._watch_ended = threading.Event()
        self._cleanup = contextlib.ExitStack()
        try:
            with self._explaining_failures():
                self._runner = Runner(prepared, self._form_group(prepared, on_loss), on_progress)
        except BaseException:
            self.close()
            raise
        self.kernels, self.plan = self._runner.kernels, self._runner.plan

    def run(self, step: Step, sampled: Tensor | None = None) -> Tensor:
        if not self._workers:
            return self._runner.run(step, sampled)
        with self._explaining_failures():
            self._broadcast(step)
            return self._runner.run(step, sampled)

    def put_adapter(self, number: int, tensors: Mapping[str, Tensor]) -> None:
        with self._explaining_failures():
            self._runner.put_adapter(number, tensors)
            if self._workers:
                # safetensors refuses tensors that share memory or are not contiguous.
                copies = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
                self._broadcast(messages.PutAdapter(number, safetensors.torch.save(copies)))

    def park(self, kept: Sequence[list[int]] = (), head: object = None) -> int:
        """`Runner.park` on every rank. Returns the size of the copies on this host, as `wake` does."""
        with self._explaining_failures():
            self._broadcast(messages.ParkRank(list(kept)))
            return self.plan.local_ranks * self._runner.park(kept, head)

    def wake(self) -> int:
        self._is_settled = False
        with self._explaining_failures():
            self._broadcast(messages.WakeRank())
            return self.plan.local_ranks * self._runner.wake()

    def settle(self) -> bool:
        """`Runner.settle` on every rank, if any has something left to do."""
        if not self._is_settled:
            with self._explaining_failures():
                self._broadcast(messages.SettleRank())
                self._is_settled = not self._runner.settle()
        return not self._is_settled

    def close(self) -> None:
        """Ends the worker ranks. Those on this host are killed, since they may be stopped, and waited for."""
        workers, self._workers = self._workers, {}
        for connection in workers.values():
            with contextlib.suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)
        self.__dict__.pop("_runner", None)
        self._cleanup.close()

    def _form_group(self, prepared: Prepared, on_loss: OnLoss | None) -> Group:
        plan = prepared.plan
        if plan.ranks == 1:
            return Group(Shard(prepared.config), torch.device(plan.device))
        if (torchrun := find_torchrun()) is not None:
            store = self._accept_workers(torchrun)
        else:
            store = f"{self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))}/store"
            for rank in range(1, plan.ranks):
                self._start_worker(rank)
        threading.Thread(target=self._watch, args=(dict(self._workers), on_loss), daemon=True).start()
        for rank, connection in self._workers.items():
            framing.send(connection, messages.JoinGroup(prepared, rank, store))
        group = worker_rank.join_group(messages.JoinGroup(prepared, 0, store))
        self._cleanup.callback(group.close)
        return group

    def _start_worker(self, rank: int) -> None:
        self._workers[rank], theirs = socket.socketpair()
        with theirs:
            # A fork saves seconds of imports, but is safe only before there are threads, as in the server's worker.
            if psutil.Process().num_threads() > 1:
                command = [sys.executable, "-P", "-m", worker_rank.__name__, str(theirs.fileno())]
                child = subprocess.Popen(command, pass_fds=[theirs.fileno()], start_new_session=True)
                self._cleanup.callback(child.wait)
                self._cleanup.callback(child.kill)
            elif pid := os.fork():
                self._cleanup.callback(os.waitpid, pid, 0)
                self._cleanup.callback(os.kill, pid, signal.SIGKILL)
            else:
                for connection in self._workers.values():
                    connection.close()
                # The inherited log handlers write to rank 0's socket to the server.
                for package in ("hotseat_engine", "hotseat_kernels"):
                    logging.getLogger(package).handlers.clear()
                worker_rank.serve(theirs)

    def _accept_workers(self, torchrun: Torchrun) -> str:
        """Publishes a port in torchrun's store, and waits for every rank there. Returns this load's store prefix."""
        store = torchrun.store()
        dual_stack = socket.has_dualstack_ipv6()
        with socket.create_server(
            ("", 0), family=socket.AF_INET6 if dual_stack else socket.AF_INET, dualstack_ipv6=dual_stack
        ) as listener:
            key = f"{LOADS}/{store.add(LOADS, 1)}"
            store.set(key, str(listener.getsockname()[1]))
            listener.settimeout(_JOIN_TIMEOUT_SECONDS)
            while missing := sorted(set(range(1, torchrun.size)) - set(self._workers)):
                try:
                    connection = listener.accept()[0]
                    connection.settimeout(_JOIN_TIMEOUT_SECONDS)
                    rank = framing.receive(connection, messages.HELLO_DECODER).rank
                except TimeoutError:
                    problem = f"The ranks {missing} did not join in {_JOIN_TIMEOUT_SECONDS} s."
                    raise ModelError("Timeout", problem) from None
                self._workers[rank] = tune_tcp(connection)
        return key

    def _broadcast(self, command: messages.Command) -> None:
        for connection in self._workers.values():
            framing.send(connection, command)

    def _watch(self, workers: Mapping[int, socket.socket], on_loss: OnLoss | None) -> None:
        try:
            loss = _await_loss(workers)
        except Exception as error:
            loss = ModelError("EngineFailed", f"The model's ranks can no longer be watched: {one_line(error)}.")
        # With no workers left, it was `close` that ended the wait.
        if self._workers:
            self._loss = loss
            if on_loss is not None:
                on_loss(loss)
        self._watch_ended.set()

    @contextlib.contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """Turns a lost rank or a lack of memory into a ModelError that says so."""
        try:
            if self._loss is not None:
                raise self._loss
            yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ModelError("OutOfMemory", f"Memory ran out: {one_line(error)}.") from None
        except (RuntimeError, OSError):
            # A failed collective says only that its peer hung up. The watching thread learns why.
            if self._workers and self._watch_ended.wait(1) and self._loss is not None:
                raise self._loss from None
            raise


def _await_loss(workers: Mapping[int, socket.socket]) -> ModelError:
    """Waits for the first worker rank to end. A rank sends nothing but the reason why it failed."""
    with selectors.PollSelector() as selector:
        for rank, connection in workers.items():
            selector.register(connection, selectors.EVENT_READ, rank)
        rank = min(key.data for key, _ in selector.select())
    try:
        failed = framing.receive(workers[rank], messages.FAILURE_DECODER)
    except OSError:
        return ModelError("EngineFailed", f"Rank {rank} of the model was killed, or its host is gone.")
    return ModelError(failed.reason, f"Rank {rank} failed: {failed.text}")
