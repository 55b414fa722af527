"""The routes of a running server."""

import contextlib
import resource
import ssl

import httpx

from hotseat_server.batch import transport
from hotseat_server.batch.answers import Answer, Unreachable
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.urls import Url

_SPARE_FILES = 64


class RemoteServer:
    def __init__(self, server: str, *, key: str | None, timeout: float, default_concurrency: int) -> None:
        self.default_concurrency = default_concurrency
        self.url = Url(server, "--server")
        self._root = self.url.path.rstrip("/").removesuffix("/v1")
        self._timeout = timeout or None
        self._headers = self.url.headers | {"Content-Type": "application/json"}
        if key is not None:
            if not ((key := key.strip()) and key.isascii() and key.isprintable()):
                raise BatchError("The API key is empty, or has characters that a header cannot carry.")
            self._headers["Authorization"] = f"Bearer {key}"

    async def send(self, route: str, body: bytes) -> Answer:
        # A shared client would keep cookies, with which a load balancer could pin the whole batch to one replica.
        client = httpx.AsyncClient(transport=transport.UnpooledTransport(), timeout=self._timeout)
        try:
            response = await client.post(self.url.with_path(self._root + route), content=body, headers=self._headers)
        # httpx's async client does not wrap a TLS error that comes after the handshake.
        except (httpx.HTTPError, ssl.SSLError) as error:
            raise Unreachable(transport.describe(error), transport.was_connected(error)) from None
        return Answer(response)


def allow_connections(count: int) -> None:
    """Raises the limit on open files, which on macOS starts at 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + _SPARE_FILES:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + _SPARE_FILES, hard))
