"""Downloads and uploads. A URL's query and password may be secrets, so messages show neither, nor a store's answer.

Both happen outside the event loop, before the first request and after the last, so they block.
"""

import base64
import contextlib
import os
import re
import string
import time
from collections.abc import Iterator
from typing import IO
from urllib.parse import quote, unquote, urlsplit

import httpx

from hotseat_server.batch import transport
from hotseat_server.batch.errors import BatchError

CHUNK_BYTES = 1 << 16

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 120
_PAUSES = (0.5, 2)
_MAX_REDIRECTS = 10


class TransferError(BatchError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def is_url(text: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", text) is not None


class _VerbatimUrl(httpx.URL):
    """httpx would resolve `..` and escape more characters, which names another object and breaks a signature."""

    def __init__(self, origin: str, target: str) -> None:
        super().__init__(origin + target)
        self._target = target.encode()

    @property
    def raw_path(self) -> bytes:
        return self._target


class Url:
    def __init__(self, text: str, flag: str) -> None:
        try:
            parts = urlsplit(text)
            if parts.scheme not in ("http", "https") or not (parts.hostname or "").encode("idna") or parts.port == 0:
                raise ValueError
            self._base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            self._query = _escaped(f"?{parts.query}") if parts.query else ""
            self.path = _escaped(parts.path)
            self._whole = _VerbatimUrl(self._base, (self.path or "/") + self._query)
        except (ValueError, httpx.InvalidURL):
            raise BatchError(f"{flag} is not an http:// or https:// URL with a valid host and port.") from None
        self.headers = dict(transport.HEADERS)
        if parts.username is not None:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self.headers["Authorization"] = f"Basic {base64.b64encode(os.fsencode(pair)).decode()}"

    def __str__(self) -> str:
        return self._base + self.path

    @property
    def identity(self) -> str:
        """A key that is the same for two URLs of one object, even if they have different signatures."""
        return str(self) + ("" if re.search(r"[?&][^=&]*(sig|token)", self._query, re.IGNORECASE) else self._query)

    def with_path(self, path: str) -> str:
        return self._base + path + self._query

    def get(self) -> Iterator[bytes]:
        """Raises TransferError: at once for a bad status, and at the end if the content was cut short."""
        return self._content(self._transfer("GET", self.headers, successes=(200,)))

    def put(self, file: IO[bytes], may_replace: bool) -> None:
        # Azure needs the kind of blob, and other stores ignore that header.
        headers = self.headers | {"x-ms-blob-type": "BlockBlob"} | ({} if may_replace else {"If-None-Match": "*"})
        self._transfer("PUT", headers, successes=(200, 201, 202, 204), file=file).close()

    def _transfer(
        self, method: str, headers: dict[str, str], successes: tuple[int, ...], file: IO[bytes] | None = None
    ) -> httpx.Response:
        pauses = iter(_PAUSES)
        while True:
            try:
                response = self._send(method, headers, file)
                if (status := response.status_code) in successes:
                    return response
                response.close()
                problem = f"status {status} {httpx.codes.get_reason_phrase(status)}".strip()
            except httpx.HTTPError as error:
                status, problem = None, transport.describe(error)
            if status not in (None, *_TRANSIENT_STATUSES) or (pause := next(pauses, None)) is None:
                raise TransferError(f"{method} {self} failed: {problem}.", status)
            time.sleep(pause)

    def _send(self, method: str, headers: dict[str, str], file: IO[bytes] | None) -> httpx.Response:
        """Only a GET follows redirects, since a redirect could turn a PUT into a GET that seems to succeed."""
        client = httpx.Client(transport=transport.UnpooledTransport(), timeout=_TIMEOUT_SECONDS)
        if file is not None:
            file.seek(0)
        request = client.build_request(method, self._whole, content=file, headers=headers)
        request.url = self._whole  # The request has made a plain httpx.URL of it.
        response = client.send(request, stream=True)
        for _ in range(_MAX_REDIRECTS):
            if method != "GET" or response.next_request is None:
                break
            response.close()
            # A redirect often leads to a signed URL, and a store refuses a password beside a signature.
            response.next_request.headers.pop("Authorization", None)
            response = client.send(response.next_request, stream=True)
        return response

    def _content(self, response: httpx.Response) -> Iterator[bytes]:
        with contextlib.closing(response):
            try:
                yield from response.iter_bytes(CHUNK_BYTES)
            except httpx.HTTPError as error:
                remaining = int(response.headers.get("Content-Length", 0)) - response.num_bytes_downloaded
                if isinstance(error, httpx.RemoteProtocolError) and remaining > 0:
                    raise TransferError(f"GET {self} broke off with {remaining} bytes to go.") from None
                raise TransferError(f"GET {self} broke off: {transport.describe(error)}.") from None


def _escaped(text: str) -> str:
    return quote(os.fsencode(text), safe=string.punctuation)
