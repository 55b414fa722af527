"""One job in a process of its own: prepare a model or an adapter, or load a model and serve its requests."""

import contextlib
import logging
import os
import select
import socket
import threading
import time
from pathlib import Path
from typing import BinaryIO

import msgspec
import safetensors.torch
import torch

from hotseat_engine.adapters.read import read_adapter
from hotseat_engine.api.errors import ModelError, RequestError, one_line
from hotseat_engine.api.request import Delta
from hotseat_engine.decoding.engine import Engine
from hotseat_engine.embedding.embedder import Embedder
from hotseat_engine.embedding.vectors import vector_space
from hotseat_engine.loading.machine import find_machine
from hotseat_engine.loading.prepare import prepare
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.process import messages
from hotseat_engine.spec.prepared import Prepared
from hotseat_spec.assignment import Revision
from hotseat_spec.settings import AdapterSettings

logger = logging.getLogger(__name__)

_PROGRESS_INTERVAL = 0.1
_LISTENING_SECONDS = 0.05


class _CallerGone(BaseException):
    """Not an Exception, so that no library on the stack takes it for a fault to retry."""


class _Channel(logging.Handler):
    """The connection to the caller. Logs go there too, so that one process writes to the terminal."""

    def __init__(self, connection: socket.socket, files: socket.socket) -> None:
        super().__init__()
        self._connection, self._files = connection, files
        self._decoder = msgspec.msgpack.Decoder(messages.ToWorker)
        self._sending = threading.Lock()
        self._last_progress, self._total = 0.0, 0

    def has_message(self) -> bool:
        return bool(select.select([self._connection], [], [], 0)[0])

    def receive(self) -> messages.ToWorker:
        (length,) = messages.LENGTH.unpack(self._read(messages.LENGTH.size))
        message: messages.ToWorker = self._decoder.decode(self._read(length))
        return message

    def receive_file(self) -> BinaryIO:
        """The one that came with the latest message."""
        if not (descriptors := socket.recv_fds(self._files, 1, 1)[1]):
            raise _CallerGone
        return os.fdopen(descriptors[0], "r+b")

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


def run(connection: socket.socket, files: socket.socket) -> None:
    """Does the job that the first message names, until it is done or the caller hangs up."""
    channel = _Channel(connection, files)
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
    torch.set_num_threads(1)
    if isinstance(job, messages.Prepare):
        _prepare(job, channel)
    elif isinstance(job, messages.PrepareAdapter):
        _prepare_adapter(job, channel)
    else:
        assert isinstance(job, messages.Load)
        _serve(job.prepared, channel)


def _cache(job: messages.Prepare | messages.PrepareAdapter) -> WeightCache:
    return WeightCache(Path(job.cache_folder) if job.cache_folder else None, job.cache_size, not job.must_resolve)


def _prepare(job: messages.Prepare, channel: _Channel) -> None:
    revision = Revision.model_validate_json(job.revision)
    machine = find_machine(revision.engine.device, job.require_gpu, job.memory_limit)
    # It holds the files for as long as it lives.
    cache = _cache(job)
    prepared = prepare(revision.model, revision.engine, machine, channel.progress, cache, revision.commit)
    channel.send(messages.IsPrepared(msgspec.structs.replace(prepared, vector_space=vector_space(prepared))))
    # The caller hangs up once it holds the files itself.
    channel.receive()


def _prepare_adapter(job: messages.PrepareAdapter, channel: _Channel) -> None:
    adapter = AdapterSettings.model_validate_json(job.settings)
    info, tensors = read_adapter(adapter, job.prepared, _cache(job), job.allow_pickle, job.commit, channel.progress)
    try:
        with channel.receive_file() as file:
            file.write(safetensors.torch.save(tensors))
    except OSError as error:
        problem = f"The adapter {adapter.name} cannot be kept in the folder for temporary files: {error.strerror}."
        raise ModelError("DiskFull", problem) from None
    channel.send(messages.AdapterIsPrepared(info))


def _serve(prepared: Prepared, channel: _Channel) -> None:
    def on_loss(error: ModelError) -> None:
        # The main thread may be waiting for the lost rank, or for a request.
        with contextlib.suppress(_CallerGone):
            channel.send(messages.Failed(error.reason, str(error)))
        os._exit(1)

    engine = (Embedder if prepared.config.pooling else Engine)(prepared, channel.progress, on_loss)
    with contextlib.closing(engine):
        # Only the reference kernels have a use for torch's threads, which would spin on the cores that ours need.
        if engine.backend == "reference":
            torch.set_num_threads(prepared.plan.threads)
        channel.send(messages.IsLoaded(engine.backend, engine.prepared.plan))
        while True:
            refused = _obey(channel, engine) if engine.idle else []
            # A flood of requests must not keep those that run from their next step.
            deadline = time.monotonic() + _LISTENING_SECONDS
            while channel.has_message() and time.monotonic() < deadline:
                refused += _obey(channel, engine)
            channel.send(messages.Step(refused + engine.step(), engine.stats()))


def _obey(channel: _Channel, engine: Engine | Embedder) -> list[Delta]:
    """Acts on the next message. Returns the error delta of a request that cannot be run, or else none."""
    match channel.receive():
        case messages.Submit(request):
            try:
                engine.add(request)
            except RequestError as error:
                return [Delta.failure(request.id, error)]
        case messages.Abort(request_id):
            engine.abort(request_id)
        case messages.LoadAdapter(key) if isinstance(engine, Engine):
            channel.send(_load_adapter(engine, key, channel.receive_file()))
        case messages.UnloadAdapter(key) if isinstance(engine, Engine):
            engine.unload_adapter(key)
        case other:
            raise TypeError(f"This engine cannot take {type(other).__name__}")
    return []


def _load_adapter(engine: Engine, key: str, file: BinaryIO) -> messages.AdapterIsLoaded:
    try:
        # Mapped and not read, so running requests wait only for the engine's own copy to be made.
        with file:
            engine.load_adapter(key, safetensors.torch.load_file(f"/dev/fd/{file.fileno()}"))
    except ModelError as error:
        return messages.AdapterIsLoaded(key, messages.Failed(error.reason, str(error)))
    return messages.AdapterIsLoaded(key)
