"""The server's end of the three sockets to one worker, which `standby` describes."""

import asyncio
import contextlib
import logging
import signal
import socket
from typing import IO, Self

from msgspec import msgpack

from hotseat_engine.api.errors import ModelError
from hotseat_engine.distributed import framing
from hotseat_engine.process import messages

logger = logging.getLogger(__name__)

# A killed process can take this long to give back a GPU's memory. One that takes longer is stuck in a driver.
_EXIT_TIMEOUT_SECONDS = 60

_DECODER: msgpack.Decoder[messages.FromWorker] = msgpack.Decoder(messages.FromWorker)

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class WorkerConnection:
    def __init__(self, channel: _Streams, lifeline: _Streams, files: socket.socket) -> None:
        self._files = files
        self._reader, self._writer = channel
        self._lifeline = lifeline[1]
        self._exit_code = asyncio.create_task(self._read_exit_code(lifeline[0]))

    @classmethod
    async def open(cls, channel: socket.socket, lifeline: socket.socket, files: socket.socket) -> Self:
        connect = asyncio.open_unix_connection
        return cls(await connect(sock=channel), await connect(sock=lifeline), files)

    def send(self, message: messages.ToWorker, file: IO[bytes] | None = None) -> None:
        """Never waits. If the worker is gone, `receive` says so."""
        if not self._writer.is_closing():
            if file is not None:
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(self._files, [b"f"], [file.fileno()])
            self._writer.write(framing.encode(message))

    async def receive(self) -> messages.FromWorker:
        """The next message other than a LogLine, which is logged. Raises ModelError if the worker failed or died."""
        while True:
            try:
                message = await framing.receive_async(self._reader, _DECODER)
            except ConnectionError:
                raise _exit_error(await self.end()) from None
            if isinstance(message, messages.JobFailed):
                raise ModelError(message.reason, message.text, message.retry_after)
            if not isinstance(message, messages.LogLine):
                return message
            logger.log(message.level, "%s", message.text)

    async def end(self) -> int | None:
        """Kills the worker, and waits until its memory is free. Returns its exit code, if that is known."""
        self._writer.transport.abort()
        self._files.close()
        if not self._lifeline.is_closing():
            with contextlib.suppress(OSError):
                self._lifeline.write_eof()
        done, _ = await asyncio.wait([self._exit_code], timeout=_EXIT_TIMEOUT_SECONDS)
        return self._exit_code.result() if done else None

    async def _read_exit_code(self, lifeline: asyncio.StreamReader) -> int | None:
        try:
            return int(await lifeline.read())
        except (ValueError, ConnectionError):  # The standby died before it could report the code.
            return None
        finally:
            self._lifeline.close()


def _exit_error(code: int | None) -> ModelError:
    if code == -signal.SIGKILL:
        return ModelError("Killed", "The engine's process was killed, most likely because memory ran out.")
    how = "" if code is None else f" ({signal.strsignal(-code)})" if code < 0 else f" with exit code {code}"
    return ModelError("EngineFailed", f"The engine's process ended unexpectedly{how}. The server's log may say why.")
