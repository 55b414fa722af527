"""The server's end of the three sockets to one worker, which `standby` describes."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import IO, Self

from msgspec import msgpack

from hotseat_engine.api.errors import ModelError
from hotseat_engine.distributed import framing
from hotseat_engine.process import messages
from hotseat_engine.process.watchdog import TICK_SECONDS, Limits, Watchdog

logger = logging.getLogger(__name__)

# The standby's imports can take minutes from a cold network disk.
_FORK_TIMEOUT_SECONDS = 300
# A killed process can take this long to give back a GPU's memory. One that takes longer is stuck in a driver.
_EXIT_TIMEOUT_SECONDS = 60

_DECODER: msgpack.Decoder[messages.FromWorker] = msgpack.Decoder(messages.FromWorker)

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class WorkerConnection:
    def __init__(
        self,
        pid: int,
        channel: _Streams,
        lifeline: _Streams,
        files: socket.socket,
        limits: Callable[[], Limits],
        resume_standby: Callable[[], None],
    ) -> None:
        self.watchdog = Watchdog(pid, limits)
        """Takes every message other than a LogLine for progress."""
        self.owes_answer = False
        """Whether anything was sent to the worker since its latest message."""
        self._pid, self._files, self._resume_standby = pid, files, resume_standby
        self._reader, self._writer = channel
        self._failure: Exception | None = None
        self._exit_code = asyncio.create_task(_read_exit_code(*lifeline))
        self._watching = asyncio.create_task(self._watch())

    @classmethod
    async def open(
        cls,
        channel: socket.socket,
        lifeline: socket.socket,
        files: socket.socket,
        limits: Callable[[], Limits],
        resume_standby: Callable[[], None],
    ) -> Self | None:
        """Waits for the standby to fork the worker. Gives None if the standby has died, or hangs."""
        with contextlib.ExitStack() as undo:
            undo.enter_context(files)
            streams = []
            for each in [undo.enter_context(channel), undo.enter_context(lifeline)]:
                streams.append(await asyncio.open_unix_connection(sock=each))
                undo.callback(streams[-1][1].transport.abort)
            pid = asyncio.create_task(_read_number(streams[1][0]))
            undo.callback(pid.cancel)
            if (found := await _await_standby(pid, _FORK_TIMEOUT_SECONDS, resume_standby)) is None:
                return None
            undo.pop_all()
        return cls(found, streams[0], streams[1], files, limits, resume_standby)

    def send(self, message: messages.ToWorker, file: IO[bytes] | None = None) -> None:
        """Never waits. If the worker is gone, `receive` says so."""
        if not self._writer.is_closing():
            if file is not None:
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(self._files, [b"f"], [file.fileno()])
            self._writer.write(framing.encode(message))
            self.owes_answer = True

    async def receive(self) -> messages.FromWorker:
        """The next message other than a LogLine, which is logged.

        Raises ModelError if the worker failed, died, or was ended by its watchdog.
        """
        while True:
            try:
                message = await framing.receive_async(self._reader, _DECODER)
            except ConnectionError:
                raise self._failure or _exit_error(await self.end()) from None
            if isinstance(message, messages.JobFailed):
                raise ModelError(message.reason, message.text, message.retry_after)
            if not isinstance(message, messages.LogLine):
                self.owes_answer = False
                self.watchdog.note_progress()
                return message
            record = logger.makeRecord(logger.name, message.level, "", 0, message.text, (), None)
            record.exc_text = message.traceback
            logger.handle(record)

    def kill(self) -> None:
        """Kills the worker and its ranks, stopped or not. This needs neither the standby nor a running event loop."""
        # Once the lifeline has closed, the process group's id may be another's.
        if self._exit_code.cancelled() or not self._exit_code.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)

    def hang_up(self) -> None:
        """Kills the worker and its ranks, and does not wait for them."""
        self._watching.cancel()
        self.kill()
        self._writer.transport.abort()
        self._files.close()

    async def end(self) -> int | None:
        """Kills the worker and its ranks, and waits until their memory is free. Returns the exit code, if known."""
        self.hang_up()
        code = await _await_standby(self._exit_code, _EXIT_TIMEOUT_SECONDS, self._resume_standby)
        if not self._exit_code.done():
            logger.warning("Process %d was killed, but has not ended. It may be stuck in a driver.", self._pid)
        return code

    async def _watch(self) -> None:
        try:
            await self.watchdog.run()
        except Exception as error:
            self._failure = error
            self.hang_up()


async def _await_standby(
    answer: asyncio.Task[int | None], seconds: float, resume_standby: Callable[[], None]
) -> int | None:
    """What the standby writes on a lifeline, or None after that time. A stopped standby is resumed, to answer."""
    for _ in range(round(seconds / TICK_SECONDS)):
        await asyncio.wait([answer], timeout=TICK_SECONDS)
        if answer.done():
            return answer.result()
        resume_standby()
    return None


async def _read_number(lifeline: asyncio.StreamReader) -> int | None:
    try:
        return int(await lifeline.readline())
    except (ValueError, ConnectionError):  # The standby died before it could write the number.
        return None


async def _read_exit_code(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> int | None:
    """Returns when the worker and all its ranks have let go of the lifeline."""
    try:
        return int(await reader.read())
    except (ValueError, ConnectionError):  # The standby died before it could report the code.
        return None
    finally:
        writer.close()


def _exit_error(code: int | None) -> ModelError:
    if code == -signal.SIGKILL:
        return ModelError("Killed", "The engine's process was killed, most likely because memory ran out.")
    if code == -signal.SIGBUS:
        cause = "A file that it had mapped was truncated or could not be read, or /dev/shm is full."
        return ModelError("EngineFailed", f"The engine's process ended with a bus error. {cause}")
    how = "" if code is None else f" ({signal.strsignal(-code)})" if code < 0 else f" with exit code {code}"
    return ModelError("EngineFailed", f"The engine's process ended unexpectedly{how}. The server's log may say why.")
