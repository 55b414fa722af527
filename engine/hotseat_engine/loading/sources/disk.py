"""Tells a file system's failures from the network's, since only the network's are worth retrying."""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from hotseat_engine.api.errors import ModelError, Reason

_PERMISSION = "Give the server's user the rights to it."
_NO_LOCKS = "Its file system must have working flock."
_DESCRIPTORS = "Raise the limit on open files."
_CAUSES: Mapping[int, tuple[Reason, str]] = {
    errno.ENOSPC: ("DiskFull", "Its disk is full."),
    errno.EDQUOT: ("DiskFull", "Its disk is full."),
    errno.EACCES: ("AccessDenied", _PERMISSION),
    errno.EPERM: ("AccessDenied", _PERMISSION),
    errno.EROFS: ("AccessDenied", "Mount it for writing, or see whether a disk error has made it read-only."),
    errno.EIO: ("FileSystemError", "Check its disk or its file server."),
    errno.ESTALE: ("FileSystemError", "Its file server has lost or replaced it. Mount it again."),
    errno.ENOTCONN: ("FileSystemError", "Its file system's driver has ended. Mount it again."),
    errno.ENOLCK: ("FileSystemError", _NO_LOCKS),
    errno.ENOSYS: ("FileSystemError", _NO_LOCKS),
    errno.EOPNOTSUPP: ("FileSystemError", _NO_LOCKS),
    errno.EMFILE: ("FileSystemError", _DESCRIPTORS),
    errno.ENFILE: ("FileSystemError", _DESCRIPTORS),
}
# Xet is written in Rust, and passes the number on only in this form.
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")


def disk_error(error: BaseException, place: str) -> ModelError | None:
    """The error in plain words, if it is this machine that failed and not the network. `place` starts the sentence."""
    if isinstance(error, OSError) and type(error).__module__ == "builtins" and error.errno:
        number = error.errno
    else:
        number = int(found[1]) if (found := _RUST_ERRNO.search(str(error))) else 0
    # The HTTP libraries wrap the error of a socket that could not be made.
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
            number = cause.errno
    if number not in _CAUSES and not (number and getattr(error, "filename", None)):
        return None
    reason, advice = _CAUSES.get(number, ("FileSystemError", ""))
    return ModelError(reason, f"{place} cannot be used: {os.strerror(number)}. {advice}".strip())


@contextmanager
def explaining_disk_errors(place: str) -> Iterator[None]:
    """For code that uses no network."""
    try:
        yield
    except OSError as error:
        other = ModelError("FileSystemError", f"{place} cannot be used: {error.strerror or error}.")
        raise disk_error(error, place) or other from None


def cache_name(folder: Path | str) -> str:
    return f"The cache {folder}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that led to it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
