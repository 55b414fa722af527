"""One request on its way through the router."""

import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from aiohttp import web

from hotseat_router.bodies import Body
from hotseat_router.fleet import Pod
from hotseat_router.peek import Stored
from hotseat_router.pings import Pings

if TYPE_CHECKING:
    from hotseat_tracing.tracer import Span


@dataclass
class Call:
    request: web.BaseRequest
    path: str
    """The path with no root."""
    should_close: Callable[[], bool]
    """Whether an answer that starts now should be the last on its connection."""
    key: bytes | None = None
    """The digest of its valid key."""
    is_admitted: bool = False
    """It has a valid key, or none is needed."""
    body: Body = field(default_factory=Body)
    model: str | None = None
    genkey: str | None = None
    marks: list[int] = field(default_factory=list)
    """They identify its conversation."""
    stored: Stored | None = None
    """What it refers to that only one pod has."""
    pings: Pings | None = None
    on_sending: Callable[[Pod], None] | None = None
    """Gets each pod that is about to be sent the request."""
    span: "Span | None" = None
    holds: list[tuple[float, float]] = field(default_factory=list)
    """When each wait for a pod began and ended."""
    error: str | None = None
    """The code, or else the status, of the error that it is answered with."""
    is_broken: bool = False
    """The pod's answer ended before it was complete."""
    _held_since: float | None = None

    @cached_property
    def id(self) -> str:
        given = self.request.headers.get("x-request-id", "")
        return given if re.fullmatch(r"[!-~]{1,128}", given) else uuid.uuid4().hex

    @property
    def address(self) -> str:
        # A socket that takes both families shows an IPv4 peer in IPv6's form.
        return (self.request.remote or "").removeprefix("::ffff:")

    def stop_pings(self) -> web.StreamResponse | None:
        """Returns the stream, if a ping has begun it."""
        return self.pings.stop() if self.pings else None

    def hold(self) -> None:
        self._held_since = self._held_since or time.monotonic()

    def end_hold(self) -> None:
        if self._held_since is not None:
            self.holds.append((self._held_since, time.monotonic()))
            self._held_since = None
