"""The routes of a running server."""

import asyncio
import concurrent.futures
import contextlib
import resource
import threading
import urllib.error

from hotseat_server.batch.answers import Answer, Unreachable
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.urls import NETWORK_ERRORS, Url, cause

_SPARE_FILES = 64


class RemoteServer:
    """Each request has a connection of its own, so a Service spreads them over its replicas."""

    def __init__(self, server: str, *, key: str | None, timeout: float, default_concurrency: int) -> None:
        self.default_concurrency = default_concurrency
        self.url = Url(server, "--server", follows_redirects=False)
        self._root = self.url.path.rstrip("/").removesuffix("/v1")
        self._timeout = timeout or None
        self._headers = {"Content-Type": "application/json"}
        if key is not None:
            if not ((key := key.strip()) and key.isascii() and key.isprintable()):
                raise BatchError("The API key is empty, or has characters that a header cannot carry.")
            self._headers["Authorization"] = f"Bearer {key}"

    async def send(self, url: str, body: bytes) -> Answer:
        answer: concurrent.futures.Future[Answer] = concurrent.futures.Future()
        answer.set_running_or_notify_cancel()

        def post() -> None:
            try:
                with self.url.open("POST", self._root + url, body, self._headers, self._timeout) as response:
                    answer.set_result(Answer.of(response.status, response.read(), response.headers.get))
            except NETWORK_ERRORS as error:
                answer.set_exception(Unreachable(cause(error), _was_connected(error)))
            except Exception as error:
                answer.set_exception(error)

        # Not a pool's thread, which the process would wait for after a signal.
        threading.Thread(target=post, daemon=True).start()
        return await asyncio.wrap_future(answer)


def _was_connected(error: Exception) -> bool:
    """urllib wraps what goes wrong before the request is sent whole."""
    if isinstance(error, urllib.error.URLError):
        return isinstance(error.reason, BrokenPipeError | ConnectionResetError)
    return True


def allow_connections(count: int) -> None:
    """macOS lets a process open 256 files, unless it asks for more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + _SPARE_FILES:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + _SPARE_FILES, hard))
