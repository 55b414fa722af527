"""The server's API keys, and the middleware that asks for one."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NoReturn

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord, route_path
from hotseat_spec.access import key_digest, offered_keys, read_key_digests
from hotseat_spec.errors import unauthorized
from hotseat_spec.paths import KEYLESS_PATHS, PAGE_PREFIX
from hotseat_spec.server_status import Failure

logger = logging.getLogger(__name__)

_RELOAD_SECONDS = 1

ErrorResponder = Callable[[ApiError, Scope], Response]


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
        digests = read_key_digests(self._folder)
        if digests is not None and digests != self.digests:
            logger.info("Read %d API keys from %s", len(digests), self._folder)
            self.digests = digests

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            self.reload()


class Keys:
    def __init__(self, ordinary: Sequence[bytes], admin: Sequence[bytes], folder: Path | None) -> None:
        self.folder = KeyFolder(folder) if folder else None
        self.is_needed = bool(ordinary or folder)
        """An empty key folder counts too, and then nobody gets in."""
        self.admin = frozenset(map(key_digest, admin))
        self._fixed = self.admin.union(map(key_digest, ordinary))

    def accepts(self, digest: bytes) -> bool:
        return digest in self._fixed or (self.folder is not None and digest in self.folder.digests)

    def identify(self, record: RequestRecord, headers: Headers) -> bool:
        """Notes in the record which valid key the headers have. Returns whether they offer any key, valid or not."""
        digests = [key_digest(key.encode("latin-1")) for key in offered_keys(headers)]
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
        self._keyless_paths = frozenset((*KEYLESS_PATHS, *keyless_paths))
        self._error_response = error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord.of(scope)
        offers_key = self._keys.identify(record, Headers(scope=scope))
        path = route_path(scope)
        if record.has_key or not self._keys.is_needed or path in self._keyless_paths or path.startswith(PAGE_PREFIX):
            return await self._app(scope, receive, send)
        return await self._error_response(unauthorized(offers_key=offers_key), scope)(scope, receive, send)
