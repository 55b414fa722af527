"""Who may call what. Keys are kept and compared as digests, so a comparison's time reveals nothing about a key."""

import asyncio
import hashlib
import logging
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NoReturn

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import PAGE_PREFIX, RequestRecord, route_path
from hotseat_spec.server_status import Failure

logger = logging.getLogger(__name__)

_PROBE_PATHS = ("/health", "/ready", "/metrics")
_ABOUT_PATHS = ("/", "/version", "/.well-known/serviceinfo", "/docs", "/redoc", "/openapi.json")
_RELOAD_SECONDS = 1

ErrorResponder = Callable[[ApiError, Scope], Response]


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
        # The Secret changed during the read, so some keys may be missing. The next reload gets them all.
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
        """An empty key folder counts too, and then nobody gets in."""
        self.admin = frozenset(map(_digest, admin))
        self._fixed = self.admin.union(map(_digest, ordinary))

    def accepts(self, digest: bytes) -> bool:
        return digest in self._fixed or (self.folder is not None and digest in self.folder.digests)

    def identify(self, record: RequestRecord, headers: Headers) -> bool:
        """Notes in the record which valid key the headers have. Returns whether they offer any key, valid or not."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(key.encode("latin-1")) for key in offered if key]
        record.key = next(filter(self.accepts, digests), None)
        record.is_admin = not self.admin.isdisjoint(digests)
        return bool(digests)


class RequireKey:
    """Middleware that takes the key as `Authorization: Bearer KEY` or as `x-api-key: KEY`."""

    def __init__(
        self, app: ASGIApp, keys: Keys, keyless_paths: Collection[str], error_response: ErrorResponder
    ) -> None:
        self._app = app
        self._keys = keys
        self._keyless_paths = frozenset((*_PROBE_PATHS, *_ABOUT_PATHS, *keyless_paths))
        self._error_response = error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord.of(scope)
        offers_key = self._keys.identify(record, Headers(scope=scope))
        path = route_path(scope)
        if record.has_key or not self._keys.is_needed or path in self._keyless_paths or path.startswith(PAGE_PREFIX):
            return await self._app(scope, receive, send)
        problem = "The API key is not valid." if offers_key else "Send an API key, as `Authorization: Bearer KEY`."
        return await self._error_response(ApiError(401, problem, code="invalid_api_key"), scope)(scope, receive, send)
