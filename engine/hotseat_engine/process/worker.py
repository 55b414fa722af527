"""One job in a process of its own: prepare a model, or load one and serve its requests."""

import logging
import select
import socket
import threading
import time
from pathlib import Path

import msgspec
import torch

from hotseat_engine.engine import Engine
from hotseat_engine.errors import ModelError, RequestError, one_line
from hotseat_engine.machine import find_machine
from hotseat_engine.prepare import prepare
from hotseat_engine.process import messages
from hotseat_engine.request import Delta
from hotseat_engine.sources.cache import WeightCache
from hotseat_spec.assignment import Revision

logger = logging.getLogger(__name__)

_PROGRESS_INTERVAL = 0.1
_LISTENING_SECONDS = 0.05


class _CallerGone(BaseException):
    """Not an Exception, so that no library on the stack takes it for a fault to retry."""


class _Channel(logging.Handler):
    """The connection to the caller. Logs go there too, so that one process writes to the terminal."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection
        self._decoder = msgspec.msgpack.Decoder(messages.ToWorker)
        self._sending = threading.Lock()
        self._last_progress, self._total = 0.0, 0

    def has_message(self) -> bool:
        return bool(select.select([self._connection], [], [], 0)[0])

    def receive(self) -> messages.ToWorker:
        (length,) = messages.LENGTH.unpack(self._read(messages.LENGTH.size))
        message: messages.ToWorker = self._decoder.decode(self._read(length))
        return message

    def send(self, message: messages.Message) -> None:
        try:
            with self._sending:
                self._connection.sendall(messages.frame(message))
        except ConnectionError:
            raise _CallerGone from None

    def emit(self, record: logging.LogRecord) -> None:
        self.send(messages.Log(record.levelno, self.format(record)))

    def progress(self, step: str, done: int, total: int) -> None:
        if done == total or total != self._total or time.monotonic() - self._last_progress > _PROGRESS_INTERVAL:
            self._last_progress, self._total = time.monotonic(), total
            self.send(messages.Progress(step, done, total))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                part = self._connection.recv(size - len(data), socket.MSG_WAITALL)
            except ConnectionError:
                part = b""
            if not part:
                raise _CallerGone
            data += part
        return data


def run(connection: socket.socket) -> None:
    """Does the job that the first message names, until it is done or the caller hangs up."""
    channel = _Channel(connection)
    for package in ("hotseat_engine", "hotseat_kernels"):
        logging.getLogger(package).addHandler(channel)
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        try:
            _do(channel.receive(), channel)
        except ModelError as error:
            channel.send(messages.Failed(error.reason, str(error)))
        except Exception as error:
            logger.exception("The engine failed")
            channel.send(messages.Failed("EngineFailed", f"The engine failed: {one_line(error)}."))
    except _CallerGone:
        return


def _do(job: messages.ToWorker, channel: _Channel) -> None:
    if isinstance(job, messages.Prepare):
        revision = Revision.model_validate_json(job.revision)
        machine = find_machine(revision.engine.device, job.require_gpu, job.memory_limit)
        cache = WeightCache(Path(job.cache_folder) if job.cache_folder else None, job.cache_size, not job.must_resolve)
        prepared = prepare(revision.model, revision.engine, machine, channel.progress, cache, revision.commit)
        channel.send(messages.IsPrepared(prepared))
        # The caller hangs up once it holds the files itself.
        channel.receive()
        return
    assert isinstance(job, messages.Load)
    torch.set_num_threads(1)
    engine = Engine(job.prepared, channel.progress)
    # Only the reference kernels have a use for torch's threads, which would spin on the cores that ours need.
    if engine.backend == "reference":
        torch.set_num_threads(job.prepared.plan.threads)
    channel.send(messages.IsLoaded(engine.backend))
    while True:
        refused = _obey(channel.receive(), engine) if engine.idle else []
        # A flood of requests must not keep those that run from their next step.
        deadline = time.monotonic() + _LISTENING_SECONDS
        while channel.has_message() and time.monotonic() < deadline:
            refused += _obey(channel.receive(), engine)
        channel.send(messages.Step(refused + engine.step(), engine.stats()))


def _obey(message: messages.ToWorker, engine: Engine) -> list[Delta]:
    """The error delta of a request that cannot be run, or else none."""
    if isinstance(message, messages.Abort):
        engine.abort(message.request_id)
        return []
    assert isinstance(message, messages.Submit)
    try:
        engine.add(message.request)
    except RequestError as error:
        return [Delta.failure(message.request.id, error)]
    return []
