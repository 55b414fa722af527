"""Notices files that change while a model is read from them, which would give a mixture of two models.

A file has changed if its size or its mtime has. A tool can put the mtime back, but not the ctime or the inode. Those
two also change harmlessly, by a chown or a new hard link, so they only make us compare the file's content.
"""

import hashlib
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from hotseat_engine.api.errors import ModelError

# A larger file is only sampled, since hashing it would take as long as loading it. Training changes every matrix.
_MAX_WHOLE_BYTES = 64 << 20
_SAMPLES = 64
_SAMPLE_BYTES = 4096


class Stamp(Struct, frozen=True):
    size: int
    mtime: int
    identity: str
    """The inode and the ctime."""
    digest: bytes


Stamps = Mapping[str, Stamp | None]
"""By path. None is for a file that is absent, and that would be read if it appeared."""


def stamp(file: Path, earlier: Stamp | None = None) -> Stamp | None:
    """Reads the file, unless nothing has touched it since the `earlier` stamp."""
    try:
        status = file.stat()
        facts = status.st_size, status.st_mtime_ns, f"{status.st_ino} {status.st_ctime_ns}"
        if earlier and facts == (earlier.size, earlier.mtime, earlier.identity):
            return earlier
        return Stamp(*facts, _digest(file, status))
    except (FileNotFoundError, NotADirectoryError, ValueError):  # The last is for a NUL in the name.
        return None


def check_unchanged(stamps: Stamps) -> None:
    """Raises ModelError."""
    for path, then in stamps.items():
        now = _stamp_again(path, then)
        if (now and (now.size, now.mtime, now.digest)) != (then and (then.size, then.mtime, then.digest)):
            how = "was added" if then is None else "was removed" if now is None else "changed"
            advice = "Try again when the copy is finished, or give each version a folder of its own."
            raise ModelError("BadWeights", f"{path} {how} during the load. {advice}")


@contextmanager
def unchanged(stamps: Stamps) -> Iterator[None]:
    """Fails the block if a file has changed. If the block fails by itself, such a change is the likely cause."""
    try:
        yield
    except Exception:
        check_unchanged(stamps)
        raise
    check_unchanged(stamps)


def stamp_copies(stamps: Stamps) -> Stamps:
    """The stamps of the same files on this host, which may have copies of them. Raises ModelError if they differ."""
    copies = {}
    for path, theirs in stamps.items():
        copies[path] = ours = _stamp_again(path, theirs)
        if theirs and (ours is None or (ours.size, ours.digest) != (theirs.size, theirs.digest)):
            advice = "It has changed during the load, or the hosts have different copies."
            raise ModelError("BadWeights", f"{path} is not the file that rank 0 has checked. {advice}")
    return copies


def _stamp_again(path: str, earlier: Stamp | None) -> Stamp | None:
    try:
        return stamp(Path(path), earlier)
    except OSError as error:
        raise ModelError("FileSystemError", f"{path} cannot be read: {error.strerror}.") from None


def _digest(path: Path, status: os.stat_result) -> bytes:
    # A file that may not be read is for its reader to refuse, if it has one.
    with suppress(PermissionError):
        if stat.S_ISREG(status.st_mode):
            with path.open("rb", buffering=0) as file:
                if status.st_size <= _MAX_WHOLE_BYTES:
                    return hashlib.file_digest(file, "sha256").digest()
                starts = ((status.st_size - _SAMPLE_BYTES) * index // _SAMPLES for index in range(_SAMPLES + 1))
                return hashlib.sha256(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in starts)).digest()
    return b""
