"""Who may call what. Keys are kept and compared as digests, so the time that this takes says nothing about them."""

import asyncio
import hashlib
import logging
from codecs import BOM_UTF8
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import PAGE_PREFIX, RequestRecord, route_path
from hotseat_server.http.reply import error_response
from hotseat_spec.server_status import Failure

logger = logging.getLogger(__name__)

_KOBOLD_GREETINGS = ("model", "info/version", "config/max_length", "config/max_context_length")
_KEYLESS_PATHS = frozenset(
    (
        *("/", "/health", "/ready", "/metrics", "/version", "/.well-known/serviceinfo"),
        *("/docs", "/redoc", "/openapi.json"),
        # Lite calls these before it knows that it needs a key.
        *(f"/api/{version}/{path}" for version in ("v1", "latest") for path in _KOBOLD_GREETINGS),
        *("/api/extra/version", "/api/extra/true_max_context_length", "/api/extra/preloadstory"),
    )
)
_RELOAD_SECONDS = 1


def _is_keyless(path: str) -> bool:
    return path in _KEYLESS_PATHS or path.startswith(PAGE_PREFIX)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


class KeyFolder:
    """Each line of each file is a key. The files may change while the server runs, as a mounted Secret's do."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.digests: frozenset[bytes] = frozenset()
        self.reload()

    @property
    def failure(self) -> Failure | None:
        if self.digests:
            return None
        cause = "On a cluster, the Secret that auth.secretName names does not exist, or is empty."
        return Failure(reason="NoApiKeys", message=f"There is no API key in {self._folder}. {cause}")

    def reload(self) -> None:
        folder = self._current_version()
        try:
            files = [path for path in folder.iterdir() if path.is_file()]
            lines = [line for path in files for line in path.read_bytes().removeprefix(BOM_UTF8).splitlines()]
        except OSError:
            lines = []
        if self._current_version() != folder:
            return
        digests = frozenset(_digest(line) for line in lines if line.strip())
        if digests != self.digests:
            logger.info("Read %d API keys from %s", len(digests), self._folder)
        self.digests = digests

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


class Keys:
    def __init__(self, ordinary: Sequence[bytes], admin: Sequence[bytes], folder: Path | None) -> None:
        self.folder = KeyFolder(folder) if folder else None
        self.is_needed = bool(ordinary or folder)
        """With a folder that is empty, nobody gets in."""
        self.admin = frozenset(map(_digest, admin))
        self._fixed = self.admin.union(map(_digest, ordinary))

    def accepts(self, digest: bytes) -> bool:
        return digest in self._fixed or (self.folder is not None and digest in self.folder.digests)


class RequireKey:
    """Middleware that takes the key as `Authorization: Bearer KEY` or as `x-api-key: KEY`."""

    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, headers = RequestRecord.of(scope), Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.encode("latin-1")) for key in offered if key]
        record.key = next(filter(self._keys.accepts, digests), None)
        record.is_admin = not self._keys.admin.isdisjoint(digests)
        if record.has_key or not self._keys.is_needed or _is_keyless(route_path(scope)):
            return await self._app(scope, receive, send)
        problem = "The API key is not valid." if digests else "Send an API key, as `Authorization: Bearer KEY`."
        return await error_response(ApiError(401, problem, code="invalid_api_key"), scope)(scope, receive, send)
