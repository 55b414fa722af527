"""Reads the requests from a file, standard input or a URL."""

import os
import sys
from collections.abc import Iterator

from hotseat_server.batch import pieces
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.requests import BatchRequest, read_request
from hotseat_server.batch.urls import CHUNK_BYTES, TransferError, Url, is_url


class Source:
    def __init__(self, given: str) -> None:
        self._url = Url(given, "--input-file") if is_url(given) else None
        self._name = "standard input" if given == "-" else str(self._url or given)
        try:
            self._file = sys.stdin.fileno() if given == "-" else given
            self.identity = self._url.identity if self._url else identity_of(self._file)
        except OSError as error:
            raise self._unreadable(error) from None

    def __str__(self) -> str:
        return self._name

    def requests(self) -> Iterator[BatchRequest]:
        try:
            yield from map(read_request, pieces.split(self._url.get() if self._url else self._chunks()))
        except OSError as error:
            raise self._unreadable(error) from None
        except TransferError:
            raise
        except BatchError as error:
            raise BatchError(f"Nothing was run, because {self} cannot be cut into requests: {error}") from None

    def _chunks(self) -> Iterator[bytes]:
        with open(self._file, "rb", closefd=isinstance(self._file, str)) as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def _unreadable(self, error: OSError) -> BatchError:
        return BatchError(f"{self} cannot be read: {error.strerror}.")


def identity_of(file: int | str) -> str:
    """A key that is the same for every name of one file."""
    status = os.stat(file)  # noqa: PTH116
    return f"{status.st_dev}:{status.st_ino}"
