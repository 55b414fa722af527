"""API keys, from a folder of files that may change while the server runs, as a mounted Secret's do."""

import asyncio
import hashlib
import logging
from codecs import BOM_UTF8
from pathlib import Path
from typing import NoReturn

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_server.errors import ApiError
from hotseat_server.openai.reply import error_response
from hotseat_spec.server_status import Failure

logger = logging.getLogger(__name__)

_KEYLESS_PATHS = ("/health", "/ready", "/metrics")
_RELOAD_SECONDS = 1


class ApiKeys:
    """Each line of each file is a key. With none, nobody gets in."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Digests, so that the time a comparison takes says nothing about a key.
        self._digests: frozenset[bytes] = frozenset()
        self.reload()

    @property
    def failure(self) -> Failure | None:
        if self._digests:
            return None
        cause = "On a cluster, the Secret that auth.secretName names does not exist, or is empty."
        return Failure(reason="NoApiKeys", message=f"There is no API key in {self._folder}. {cause}")

    def accepts(self, key: bytes) -> bool:
        return hashlib.sha256(key).digest() in self._digests

    def reload(self) -> None:
        folder = self._current_version()
        try:
            files = [path for path in folder.iterdir() if path.is_file()]
            lines = [line for path in files for line in path.read_bytes().removeprefix(BOM_UTF8).splitlines()]
        except OSError:
            lines = []
        if self._current_version() != folder:
            return
        digests = frozenset(hashlib.sha256(line.strip()).digest() for line in lines if line.strip())
        if digests != self._digests:
            logger.info("Read %d API keys from %s", len(digests), self._folder)
        self._digests = digests

    def _current_version(self) -> Path:
        """The kubelet updates a Secret by pointing ..data at a new folder, and then deleting the old one."""
        try:
            return self._folder / (self._folder / "..data").readlink()
        except OSError:
            return self._folder

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            self.reload()


class RequireKey:
    """Middleware that takes the key as `Authorization: Bearer KEY` or as `x-api-key: KEY`."""

    def __init__(self, app: ASGIApp, keys: ApiKeys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if scope["path"] in _KEYLESS_PATHS or any(self._keys.accepts(key.strip().encode("latin-1")) for key in offered):
            return await self._app(scope, receive, send)
        problem = "The API key is not valid." if any(offered) else "Send an API key, as `Authorization: Bearer KEY`."
        return await error_response(ApiError(401, problem, code="invalid_api_key"))(scope, receive, send)
