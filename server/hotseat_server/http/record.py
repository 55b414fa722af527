"""What is known of one request, from its arrival to its line in the log."""

import json
import logging
import re
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_server.http.errors import ApiError
from hotseat_server.http.pacer import Pacer
from hotseat_spec.paths import ERROR_HEADER, PAGE_PREFIX
from hotseat_spec.settings import ServerSettings

logger = logging.getLogger(__name__)

PROBE_PATHS = ("/health", "/ready", "/status", "/metrics")
"""Probes and scrapers call these many times a minute, so they are not logged."""

_KEY = "hotseat.record"
HUNG_UP = 499
"""This is nginx's status for a client that left before it had an answer."""


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


class Phase(NamedTuple):
    """A part of a request's time, by time.monotonic."""

    name: str
    start: float
    end: float


@dataclass
class RequestRecord:
    id: str
    path: str
    headers: Headers
    address: str = ""
    """The peer's IP address, or that of the client whose request a router passes on."""
    arrived: float = field(default_factory=time.monotonic)
    key: bytes | None = None
    """The digest of the valid key that it came with."""
    is_admin: bool = False
    facts: dict[str, object] = field(default_factory=dict)
    """These go into the request's log line."""
    error_status: int | None = None
    """The status of the error that ended it, even if a stream had sent 200 by then."""
    error_code: str | None = None
    pacer: Pacer | None = None
    attributes: dict[str, object] = field(default_factory=dict)
    """These go only into the request's span."""
    phases: list[Phase] = field(default_factory=list)
    route: str | None = None
    """The pattern that its path matched. This and the fields below are known once it is over."""
    sent_status: int | None = None
    outcome: int = HUNG_UP
    """The status that it counts under, which for a stream that failed or was left is not the one that was sent."""
    is_routine: bool = False
    """It is a probe, a poll or a file of the page, and so is neither logged nor traced."""

    @property
    def has_key(self) -> bool:
        return self.key is not None

    @property
    def client(self) -> str:
        """Who sent the request, so that clients can take turns: the digest of its valid key, or else its address."""
        return self.key.hex() if self.key is not None else self.address

    async def pace(self) -> None:
        """Call this after a wait that many requests may end together. It waits if the event loop is busy."""
        if self.pacer is not None:
            await self.pacer.wait(self.client)

    def note_error(self, error: ApiError) -> None:
        self.error_status, self.error_code = error.status, error.code
        # The message may quote the prompt, so the log does not get it.
        self.facts["error"] = error.code or error.param or error.status

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        if _KEY not in scope:
            headers = Headers(scope=scope)
            given = headers.get("x-request-id", "")
            name = given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex
            address, _ = scope.get("client") or ("", 0)
            scope[_KEY] = RequestRecord(name, route_path(scope), headers, address)
        record: RequestRecord = scope[_KEY]
        return record


class LogRequests:
    """Middleware that returns each request's id and error code, and logs its line when it is over."""

    def __init__(
        self, app: ASGIApp, settings: Callable[[], ServerSettings], polled_paths: Collection[str] = ()
    ) -> None:
        self._app = app
        self._polled_paths = frozenset((*PROBE_PATHS, *polled_paths))
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, status = RequestRecord.of(scope), HUNG_UP

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = record.sent_status = message["status"]
                headers = [*message.get("headers", ()), (b"x-request-id", record.id.encode())]
                if record.error_code:
                    headers.append((ERROR_HEADER.encode(), record.error_code.encode()))
                message = {**message, "headers": headers}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            is_page = record.path.startswith(PAGE_PREFIX) and status < 400
            record.is_routine = is_page or record.path in self._polled_paths
            if not self._settings().disable_log_requests and not record.is_routine:
                self._log(scope["method"], status, record)

    def _log(self, method: str, status: int, record: RequestRecord) -> None:
        head = {"id": record.id, "method": method, "path": record.path[:200], "status": status}
        fields = head | record.facts | {"seconds": round(time.monotonic() - record.arrived, 3)}
        if self._settings().request_log_format == "json":
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            logger.info("%s", json.dumps({"time": now} | fields), extra={"bare": True})
        else:
            logger.info("Request %s", " ".join(f"{name}={_quoted(value)}" for name, value in fields.items()))


def _quoted(value: object) -> str:
    """Quotes a value if need be, so that nothing a client sends can start a log line or a field of its own."""
    return value if isinstance(value, str) and re.fullmatch(r"[\w./:-]+", value, re.ASCII) else json.dumps(value)
