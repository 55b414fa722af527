"""One file's download, which the next attempt can resume."""

import functools
import json
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from hotseat_engine.loading.sources.transfer import Advance, Call

Stream = Callable[[range, Advance], Iterable[bytes]]
"""Gives a range of a file's bytes as they arrive. It tells `advance` only of any others that it has to skip."""


class FileDownload:
    """Calls that make a file appear, whole or not at all."""

    def __init__(self, size: int, calls: Sequence[Call[object]]) -> None:
        self.size, self.calls = size, calls
        self.kept = 0
        """The bytes that an earlier attempt has left."""
        self.bytes_on_disk = 0
        """The length of the file that holds those bytes, which may have holes."""

    def keep(self) -> None:
        """After a failure, saves what it can for the next attempt."""


class ResumableDownload(FileDownload):
    """Fills the file `part` in pieces, which may arrive side by side. The caller holds a lock that covers it."""

    def __init__(self, part: Path, size: int, piece_bytes: int, stream: Stream, on_whole: Call[object]) -> None:
        """`on_whole` moves the part to its place."""
        self._part, self._record = part, part.with_name(f"{part.name}.reached")
        self._stream, self._on_whole = stream, on_whole
        self._pieces = [range(start, min(start + piece_bytes, size)) for start in range(0, size or 1, piece_bytes)]
        super().__init__(size, [functools.partial(self._fetch, index) for index in range(len(self._pieces))])
        self._reached = self._read_record()
        """For each piece, the offset in the file at which its next byte goes."""
        self.kept = sum(self._reached) - sum(piece.start for piece in self._pieces)
        self.bytes_on_disk = part.stat().st_size if self.kept else 0
        self._unfinished, self._lock = set(range(len(self._pieces))), threading.Lock()

    def keep(self) -> None:
        # The record is written only now, after a sync, so that a crash cannot make it promise bytes that were lost.
        reached = list(self._reached)
        with suppress(OSError), self._part.open("r+b") as file:
            os.fsync(file)
            self._record.write_text(json.dumps(reached))

    def _read_record(self) -> list[int]:
        with suppress(FileNotFoundError, ValueError, TypeError):
            reached, length = json.loads(self._record.read_bytes()), self._part.stat().st_size
            pairs = zip(self._pieces, reached, strict=True)
            if all(piece.start == at or piece.start < at <= min(piece.stop, length) for piece, at in pairs):
                return list(reached)
        self._record.unlink(missing_ok=True)
        self._part.unlink(missing_ok=True)
        return [piece.start for piece in self._pieces]

    def _fetch(self, index: int, advance: Advance) -> None:
        if index in self._unfinished:
            self._fill(index, advance)
        with self._lock:
            self._unfinished.discard(index)
            if self._unfinished:
                return
        self._record.unlink(missing_ok=True)
        self._on_whole(advance)

    def _fill(self, index: int, advance: Advance) -> None:
        rest = range(self._reached[index], self._pieces[index].stop)
        self._part.parent.mkdir(parents=True, exist_ok=True)
        with os.fdopen(os.open(self._part, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(rest.start)
            for chunk in self._stream(rest, advance) if rest else ():
                if self._reached[index] + len(chunk) > rest.stop:
                    start = self._pieces[index].start
                    advance(start - self._reached[index])
                    self._reached[index] = start
                    raise ConnectionError("it sent more of a file than was asked for")
                advance(len(chunk))
                file.write(chunk)
                file.flush()
                self._reached[index] += len(chunk)
        if self._reached[index] < rest.stop:
            raise ConnectionError("it sent only a part of a file")
