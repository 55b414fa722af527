"""One request on its way through the router."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from hotseat_router.bodies import Body
from hotseat_router.fleet import Pod
from hotseat_router.peek import text_field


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
    fields: dict[str, Any] = field(default_factory=dict)
    """The body's `model` and `genkey`, if it has them."""
    marks: list[int] = field(default_factory=list)
    """They identify its conversation."""
    on_sending: Callable[[Pod], None] | None = None
    """Gets each pod that is about to be sent the request."""
    is_broken: bool = False
    """The pod's answer ended before it was complete."""

    @property
    def model(self) -> str | None:
        return text_field(self.fields, "model") or self.request.query.get("model") or None

    @property
    def address(self) -> str:
        # A socket that takes both families shows an IPv4 peer in IPv6's form.
        return (self.request.remote or "").removeprefix("::ffff:")
