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
from hotseat_engine.distributed import framing
from hotseat_engine.embedding.embedder import Embedder
from hotseat_engine.embedding.vectors import vector_space
from hotseat_engine.loading.chat_template import with_template_tried
from hotseat_engine.loading.machine import find_machine
from hotseat_engine.loading.prepare import prepare
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.process import messages
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.stopwatch import Stopwatch
from hotseat_spec.assignment import Revision
from hotseat_spec.logs import escape_logs
from hotseat_spec.settings import AdapterSettings

logger = logging.getLogger(__name__)

_PROGRESS_INTERVAL_SECONDS = 0.1
# Messages are read for this long between two steps, or for as long as the last step took. So a flood of requests cannot
# stall the running ones, and another client's request behind it in the socket does not wait for many slow steps.
_MIN_RECEIVE_SECONDS = 0.05
# Steps compute nothing while all requests wait for their grammars, but the engine gives up on those sooner than this.
_MAX_EMPTY_STEPS_SECONDS = 300
# An engine settles once it has been idle for this long, so that the request which woke it does not wait for that.
_QUIET_SECONDS = 0.05

_DECODER: msgspec.msgpack.Decoder[messages.ToWorker] = msgspec.msgpack.Decoder(messages.ToWorker)


class _ServerGone(BaseException):
    """The server hung up. This is not an Exception, so that no library on the stack catches it and retries."""


class _Channel(logging.Handler):
    """The connection to the server. Logs go there too, so that only one process writes to the terminal."""

    def __init__(self, connection: socket.socket, files: socket.socket) -> None:
        super().__init__()
        self._connection, self._files = connection, files
        self._sending = threading.Lock()
        self._last_progress, self._total = 0.0, 0

    def has_message(self, within_seconds: float = 0) -> bool:
        return bool(select.select([self._connection], [], [], within_seconds)[0])

    def receive(self) -> messages.ToWorker:
        try:
            return framing.receive(self._connection, _DECODER)
        except ConnectionError:
            raise _ServerGone from None

    def receive_file(self) -> BinaryIO:
        """The file that was sent with the latest message."""
        if not (descriptors := socket.recv_fds(self._files, 1, 1)[1]):
            raise _ServerGone
        return os.fdopen(descriptors[0], "r+b")

    def send(self, message: messages.WorkerMessage) -> None:
        try:
            with self._sending:
                framing.send(self._connection, message)
        except ConnectionError:
            raise _ServerGone from None

    def emit(self, record: logging.LogRecord) -> None:
        self.send(messages.LogLine(record.levelno, record.getMessage(), record.exc_text))

    def progress(self, step: str, done: int, total: int) -> None:
        if done == total or total != self._total or time.monotonic() - self._last_progress > _PROGRESS_INTERVAL_SECONDS:
            self._last_progress, self._total = time.monotonic(), total
            self.send(messages.JobProgress(step, done, total))


def run(connection: socket.socket, files: socket.socket) -> None:
    """Does the job that the first message names, until it is done or the server hangs up."""
    channel = _Channel(connection, files)
    escape_logs()
    for package in ("hotseat_engine", "hotseat_kernels"):
        logging.getLogger(package).addHandler(channel)
        logging.getLogger(package).setLevel(logging.INFO)
    with contextlib.suppress(_ServerGone):
        try:
            _run_job(channel.receive(), channel)
        except ModelError as error:
            channel.send(messages.JobFailed(error.reason, str(error), error.retry_after))
        except Exception as error:
            logger.exception("The engine failed")
            channel.send(messages.JobFailed("EngineFailed", f"The engine failed: {one_line(error)}."))


def _run_job(job: messages.ToWorker, channel: _Channel) -> None:
    torch.set_num_threads(1)
    if isinstance(job, messages.PrepareModel):
        _prepare_model(job, channel)
    elif isinstance(job, messages.PrepareAdapter):
        _prepare_adapter(job, channel)
    else:
        assert isinstance(job, messages.StartEngine)
        _run_engine(job.prepared, channel)


def _weight_cache(job: messages.PrepareModel | messages.PrepareAdapter) -> WeightCache:
    folder = Path(job.cache_folder) if job.cache_folder else None
    return WeightCache(folder, job.fetch.cache_size, not job.fetch.must_resolve)


def _prepare_model(job: messages.PrepareModel, channel: _Channel) -> None:
    revision = Revision.model_validate_json(job.revision_json)
    machine = find_machine(revision.engine.device, job.require_gpu, job.memory_limit)
    # This object protects the downloaded files from eviction for as long as it lives.
    cache = _weight_cache(job)
    prepared = prepare(revision.model, revision.engine, machine, channel.progress, cache, revision.commit)
    prepared = with_template_tried(prepared, revision.model)
    channel.send(messages.ModelPrepared(msgspec.structs.replace(prepared, vector_space=vector_space(prepared))))
    # Waits for the server to hang up, which it does once it protects the files itself.
    channel.receive()


def _prepare_adapter(job: messages.PrepareAdapter, channel: _Channel) -> None:
    adapter = AdapterSettings.model_validate_json(job.settings_json)
    info, tensors = read_adapter(
        adapter, job.prepared, _weight_cache(job), job.allow_pickle, job.commit, channel.progress
    )
    try:
        with channel.receive_file() as file:
            file.write(safetensors.torch.save(tensors))
    except OSError as error:
        problem = f"The adapter {adapter.name} cannot be kept in the folder for temporary files: {error.strerror}."
        raise ModelError("DiskFull", problem) from None
    channel.send(messages.AdapterPrepared(info))


def _run_engine(prepared: Prepared, channel: _Channel) -> None:
    def on_loss(error: ModelError) -> None:
        # The process must exit from this thread, since the main one may be waiting for the lost rank or for a request.
        with contextlib.suppress(_ServerGone):
            channel.send(messages.JobFailed(error.reason, str(error)))
        os._exit(1)

    engine = (Embedder if prepared.config.pooling else Engine)(prepared, channel.progress, on_loss)
    with contextlib.closing(engine):
        # Only the reference back end uses torch's threads. They would spin on the cores that the cpu back end needs.
        if engine.backend == "reference":
            torch.set_num_threads(prepared.plan.threads)
        channel.send(messages.EngineStarted(engine.backend, engine.prepared.plan))
        _serve_loop(engine, channel)


def _serve_loop(engine: Engine | Embedder, channel: _Channel) -> None:
    """Takes the messages that have arrived, runs a step, and sends its output. An idle engine waits for a message."""
    since_progress, step_seconds = Stopwatch(), 0.0
    while True:
        if engine.idle and not channel.has_message(_QUIET_SECONDS):
            while engine.settle() and not channel.has_message():
                pass
        refused = _handle_message(channel, engine) if engine.idle else []
        deadline = time.monotonic() + max(_MIN_RECEIVE_SECONDS, step_seconds)
        while channel.has_message() and time.monotonic() < deadline:
            refused += _handle_message(channel, engine)
        began = time.monotonic()
        output = messages.StepOutput(refused + engine.step(), engine.stats())
        step_seconds = time.monotonic() - began
        channel.send(output)
        # The server's watchdog takes every step for progress, so only the engine can notice that they achieve nothing.
        if output.deltas or output.stats.step_tokens or engine.idle:
            since_progress.reset()
        elif since_progress.tick() > _MAX_EMPTY_STEPS_SECONDS:
            raise ModelError("Timeout", f"The engine advanced none of its requests in {_MAX_EMPTY_STEPS_SECONDS} s.")


def _handle_message(channel: _Channel, engine: Engine | Embedder) -> list[Delta]:
    """Acts on the next message. If that adds a request that cannot be run, returns its error delta."""
    match channel.receive():
        case messages.AddRequest(request):
            try:
                engine.add(request)
            except RequestError as error:
                return [Delta.failure(request.id, error)]
        case messages.AbortRequest(request_id):
            engine.abort(request_id)
        case messages.AddAdapter(key) if isinstance(engine, Engine):
            channel.send(_load_adapter(engine, key, channel.receive_file()))
        case messages.RemoveAdapter(key) if isinstance(engine, Engine):
            engine.unload_adapter(key)
        case messages.Park(keeps_cache):
            _stay_parked(channel, engine, keeps_cache)
        case other:
            raise TypeError(f"This engine cannot take {type(other).__name__}")
    return []


def _stay_parked(channel: _Channel, engine: Engine | Embedder, keeps_cache: bool) -> None:
    """Parks the engine until it is woken. Each message meanwhile gets an answer, which the watchdog waits for."""
    stats, removed = msgspec.structs.replace(engine.stats(), step_tokens=0), []
    # The latest step's figures may still count requests that have been aborted since.
    channel.send(messages.StepOutput([], stats))
    channel.send(messages.Moved(engine.park(keeps_cache) if isinstance(engine, Engine) else engine.park()))
    while not isinstance(message := channel.receive(), messages.Wake):
        refused = []
        if isinstance(message, messages.AddRequest):
            refused.append(Delta.failure(message.request.id, RequestError("The model is parked.", "model")))
        elif isinstance(message, messages.RemoveAdapter):
            removed.append(message.key)
        elif isinstance(message, messages.AddAdapter):
            channel.receive_file().close()
            failure = messages.JobFailed("EngineFailed", "A parked model cannot load an adapter.")
            channel.send(messages.AddAdapterResult(message.key, failure))
        channel.send(messages.StepOutput(refused, stats))
    channel.send(messages.Moved(engine.wake()))
    if isinstance(engine, Engine):
        for key in removed:
            engine.unload_adapter(key)


def _load_adapter(engine: Engine, key: str, file: BinaryIO) -> messages.AddAdapterResult:
    try:
        # The file is mapped and not read, so running requests wait only for the engine's own copy to be made.
        with file:
            engine.load_adapter(key, safetensors.torch.load_file(f"/dev/fd/{file.fileno()}"))
    except ModelError as error:
        return messages.AddAdapterResult(key, messages.JobFailed(error.reason, str(error)))
    return messages.AddAdapterResult(key)
