"""Takes a client's address from a router, so that clients still take turns and Kobold's jobs keep their owners.

Any client can send the header that has the address. It counts only from a peer that has lately polled the status port
as a router, since no Ingress or gateway leads to that port.
"""

import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hotseat_spec.paths import CLIENT_HEADER, ROUTER_HEADER

# A router's address passes to another pod in time.
_TRUST_SECONDS = 30
_MAX_ADDRESS_LENGTH = 64


class Routers:
    def __init__(self) -> None:
        self._trusted_until: dict[str, float] = {}

    def notice(self, status_app: ASGIApp) -> ASGIApp:
        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            if scope.get("client") and ROUTER_HEADER in Headers(scope=scope):
                now = time.monotonic()
                self._trusted_until = {peer: until for peer, until in self._trusted_until.items() if until > now}
                self._trusted_until[scope["client"][0]] = now + _TRUST_SECONDS
            await status_app(scope, receive, send)

        return call

    def believe(self, api: ASGIApp) -> ASGIApp:
        async def call(scope: Scope, receive: Receive, send: Send) -> None:
            peer, port = scope.get("client") or ("", 0)
            if self._trusted_until.get(peer, 0) > time.monotonic():
                scope["client"] = Headers(scope=scope).get(CLIENT_HEADER, peer)[:_MAX_ADDRESS_LENGTH], port
            await api(scope, receive, send)

        return call
