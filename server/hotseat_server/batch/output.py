"""Writes the results. Existing output changes only if a flag allows it, and not before the first new result."""

import contextlib
import fcntl
import hashlib
import logging
import os
import stat
import time
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

from hotseat_server.batch import results
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.source import Source, identity_of
from hotseat_server.batch.urls import TransferError, Url, is_url

logger = logging.getLogger(__name__)

Existing = Literal["refuse", "resume", "overwrite"]

_STDOUT = ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_SYNC_SECONDS = 5
_CHOICE = "Add --resume to do only the rest, or --overwrite to start again."


def open_output(given: str, source: Source, existing: Existing, state: Path, stdout: int) -> "BatchOutput":
    if is_url(given):
        return Upload(Url(given, "--output-file"), source, existing, state)
    return BatchOutput(stdout if given in _STDOUT else Path(given), source, existing)


class BatchOutput:
    """A file or a stream. Each result is one write, so a kill can tear only the last line."""

    def __init__(self, target: Path | int, source: Source, existing: Existing) -> None:
        """An integer `target` is the descriptor of standard output."""
        path = target if isinstance(target, Path) else None
        self._path, self._existing = path, existing
        self._name = str(path or "standard output")
        self._is_new = path is not None and not os.path.lexists(path)
        with self._writing():
            # Opening a pipe to read as well would hide that its reader has gone.
            access = os.O_RDWR if self._is_new or (path and path.is_file()) else os.O_WRONLY
            flags = access | os.O_CREAT | os.O_APPEND
            self._fd = os.open(target, flags, 0o666) if isinstance(target, Path) else os.dup(target)
        is_regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        self.can_resume = is_regular and path is not None
        self.is_terminal = os.isatty(self._fd)
        self._keep_bytes: int | None = 0 if self.can_resume and existing == "overwrite" else None
        self._lacks_newline = self._has_written = False
        self._synced = time.monotonic()
        try:
            if is_regular and identity_of(self._fd) == source.identity:
                raise _same_place(source)
            if self.can_resume:
                self._lock()
            elif existing == "resume":
                raise BatchError(f"--resume needs a file or a URL to read, and {self} is neither.")
        except BatchError:
            os.close(self._fd)
            raise

    def __str__(self) -> str:
        return self._name

    def stored_results(self) -> Iterator[tuple[int, results.StoredResult]]:
        """The results to resume from, with their line numbers. The next write drops a torn last line."""
        if self._existing != "resume":
            return
        decoder, offset = msgspec.json.Decoder(results.StoredResult), 0
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                try:
                    if content := line.removeprefix(BOM_UTF8).strip():
                        yield number, decoder.decode(content)
                    self._lacks_newline = not line.endswith(b"\n")
                except (ValueError, RecursionError):
                    # After a power cut, the end of a file may read as zeros.
                    start = line.rstrip(b"\0")[: len(results.START)]
                    if line.endswith(b"\n") or not results.START.startswith(start):
                        problem = f"Line {number} of {self} is not a result, so it cannot be resumed."
                        raise BatchError(f"{problem} Delete that line, or give another output.") from None
                    self._keep_bytes = offset
                offset += len(line)

    def write(self, line: bytes) -> None:
        with self._writing():
            if self._keep_bytes is not None:
                os.ftruncate(self._fd, self._keep_bytes)
            rest = memoryview(b"\n" + line if self._lacks_newline else line)
            self._keep_bytes, self._lacks_newline, self._has_written = None, False, True
            while rest:
                rest = rest[os.write(self._fd, rest) :]
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self._sync()

    def finish(self) -> None:
        """Makes the output durable. Call it once every request has its result."""
        self.write(b"")
        with self._writing():
            self._sync()

    def close(self) -> None:
        if self._path and self._is_new and not self._has_written:
            self._path.unlink(missing_ok=True)
        os.close(self._fd)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BatchError(f"Another batch is writing to {self}. Wait for it, or give another output.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        if self._existing == "refuse" and os.fstat(self._fd).st_size:
            raise self._exists()

    def _exists(self) -> BatchError:
        return BatchError(f"{self} exists. {_CHOICE}")

    def _sync(self) -> None:
        if self.can_resume:
            os.fsync(self._fd)
        self._synced = time.monotonic()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BatchError(f"{self} cannot be written: {error.strerror}.") from None


class Upload(BatchOutput):
    """A local file that is PUT when complete, and then deleted. It is named after the URL, so --resume finds it."""

    def __init__(self, url: Url, source: Source, existing: Existing, state: Path) -> None:
        if url.identity == source.identity:
            raise _same_place(source)
        self._url, self._may_replace = url, existing == "overwrite"
        self._kept = state / f"batch-{hashlib.sha256(url.identity.encode()).hexdigest()[:12]}.jsonl"
        try:
            state.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BatchError(f"Results cannot be kept in {state}: {error.strerror}. Give a --state-dir.") from None
        super().__init__(self._kept, source, existing)
        self._is_new = os.fstat(self._fd).st_size == 0
        try:
            if not self._may_replace:
                self._check_url()
        except BaseException:
            self.close()
            raise

    def finish(self) -> None:
        super().finish()
        with open(self._fd, "rb", closefd=False) as file:
            try:
                self._url.put(file, self._may_replace)
            except TransferError as error:
                if error.status == 412:
                    raise BatchError(f"{self._url} exists, and was not replaced.") from None
                again = "--resume tries the upload again, also with a fresh signature."
                if self._existing == "overwrite":
                    again += " It will not replace a file that is at the URL, so delete that first."
                raise BatchError(f"{error} {again}") from None
        self._kept.unlink()
        self._name = str(self._url)

    def _exists(self) -> BatchError:
        return BatchError(f"An earlier run left results for {self._url} in {self}. {_CHOICE}")

    def _check_url(self) -> None:
        """Looks for a file at the URL at the start, so that a conflict does not show only after hours of work."""
        try:
            chunks = self._url.get()
        except TransferError as error:
            # A URL that is signed for PUT refuses a GET.
            if error.status not in (404, 410):
                logger.warning("%s If there is a file, only the PUT's If-None-Match will protect it.", error)
            return
        for chunk in chunks:
            if self._existing != "resume":
                raise BatchError(f"{self._url} exists. {_CHOICE}")
            self._merge_download(chunk, chunks)
        self._may_replace = True

    def _merge_download(self, first: bytes, rest: Iterator[bytes]) -> None:
        """Makes the local file begin with the URL's content, so that the upload loses none of those results."""
        offset, chunk = 0, first
        with self._writing(), open(self._fd, "ab", closefd=False) as file:
            size = os.fstat(self._fd).st_size
            while chunk:
                ours = os.pread(self._fd, min(len(chunk), max(size - offset, 0)), offset)
                if not chunk.startswith(ours):
                    problem = f"{self._url} has other content than {self}, which an earlier run left for it."
                    raise BatchError(f"{problem} Delete one of them.")
                file.write(chunk[len(ours) :])
                offset, chunk = offset + len(chunk), next(rest, b"")
        if self._is_new:
            logger.info("Copied %s to %s", self._url, self)


def _same_place(source: Source) -> BatchError:
    return BatchError(f"The input and the output are both {source}. Give another output.")
