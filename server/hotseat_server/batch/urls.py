"""GET and PUT. A URL's query and password may be secrets, so messages show neither, nor what a store answers."""

import base64
import http.client
import os
import re
import ssl
import string
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any
from urllib.parse import quote, unquote, urlsplit

from hotseat_server.batch.errors import BatchError

CHUNK_BYTES = 1 << 16
NETWORK_ERRORS = (OSError, http.client.HTTPException)
RETRIED = (408, 429, 500, 502, 503, 504)

_SILENT_SECONDS = 120
_PAUSES = (0.5, 2)


class TransferError(BatchError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def is_url(text: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", text) is not None


def cause(error: BaseException) -> str:
    reason = getattr(error, "reason", None) if isinstance(error, urllib.error.URLError) else None
    error = reason if isinstance(reason, BaseException) else error
    # The text of any other may quote what was sent.
    return str(error.strerror or error).rstrip(".") if isinstance(error, OSError) else type(error).__name__


class Url:
    def __init__(self, text: str, flag: str, follows_redirects: bool = True) -> None:
        try:
            parts = urlsplit(text)
            if parts.scheme not in ("http", "https") or not (parts.hostname or "").encode("idna") or parts.port == 0:
                raise ValueError
        except ValueError:
            raise BatchError(f"{flag} is not an http:// or https:// URL with a valid host and port.") from None
        self._base = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._query = _escaped(f"?{parts.query}") if parts.query else ""
        self.path = _escaped(parts.path)
        self._login = None
        if parts.username is not None:
            pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            self._login = f"Basic {base64.b64encode(os.fsencode(pair)).decode()}"
        # One context for all requests, since loading the certificates is slow.
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context() if parts.scheme == "https" else None)
        self._opener = urllib.request.build_opener(tls, _NoFormType, *([] if follows_redirects else [_NoRedirects]))

    def __str__(self) -> str:
        return self._base + self.path

    @property
    def identity(self) -> str:
        """The same for two URLs of one object, though they were signed apart."""
        return str(self) + ("" if re.search(r"[?&][^=&]*(sig|token)", self._query, re.IGNORECASE) else self._query)

    def open(self, method: str, path: str, data: Any, headers: Mapping[str, str], timeout: float | None) -> Any:
        """The response, whatever its status. Raises one of NETWORK_ERRORS."""
        request = urllib.request.Request(self._base + path + self._query, data, method=method)
        for name, value in (({"Authorization": self._login} if self._login else {}) | dict(headers)).items():
            request.add_unredirected_header(name, value)
        try:
            return self._opener.open(request, timeout=timeout)
        except urllib.error.HTTPError as error:
            return error

    def get(self) -> Iterator[bytes]:
        """Raises TransferError: at once for the status, and at the end if the content was cut short."""
        return self._content(self._transfer("GET", lambda: None, {}, (200,)))

    def put(self, file: IO[bytes], may_replace: bool) -> None:
        def rewound() -> IO[bytes]:
            file.seek(0)
            return file

        # Azure wants to be told the kind of blob, and other stores take no notice.
        headers = {"Content-Length": str(file.seek(0, os.SEEK_END)), "x-ms-blob-type": "BlockBlob"}
        headers |= {} if may_replace else {"If-None-Match": "*"}
        self._transfer("PUT", rewound, headers, (200, 201, 202, 204)).close()

    def _transfer(self, method: str, data: Callable[[], Any], headers: Mapping[str, str], good: tuple[int, ...]) -> Any:
        pauses = iter(_PAUSES)
        while True:
            try:
                response = self.open(method, self.path, data(), headers, _SILENT_SECONDS)
                if (status := response.status) in good:
                    return response
                response.close()
                problem = f"status {status} {http.client.responses.get(status, '')}".strip()
            except NETWORK_ERRORS as error:
                status, problem = None, cause(error)
            if status not in (None, *RETRIED) or (pause := next(pauses, None)) is None:
                raise TransferError(f"{method} {self} failed: {problem}.", status)
            time.sleep(pause)

    def _content(self, response: http.client.HTTPResponse) -> Iterator[bytes]:
        with response:
            try:
                while chunk := response.read(CHUNK_BYTES):
                    yield chunk
            except NETWORK_ERRORS as error:
                raise TransferError(f"GET {self} broke off: {cause(error)}.") from None
            if response.length:
                raise TransferError(f"GET {self} broke off with {response.length} bytes to go.")


def _escaped(text: str) -> str:
    return quote(os.fsencode(text), safe=string.punctuation)


class _NoFormType(urllib.request.BaseHandler):
    """urllib calls any body a form. A signature may cover that header, and then expects none."""

    handler_order = 900

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if request.method == "PUT":
            request.remove_header("Content-type")
        return request

    https_request = http_request


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        return None
