"""Turns tracing on and off as the settings change."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NoReturn
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from hotseat_tracing.tracer import Tracer

logger = logging.getLogger(__name__)
# A server logs other packages than its own only from WARNING up.
logger.setLevel(logging.INFO)

POLL_SECONDS = 0.25
FLUSH_SECONDS = 0.5
"""At shutdown, the collector gets this long to take the last spans."""
_PATH = "/v1/traces"


class Tracing:
    def __init__(self, service: str) -> None:
        self.tracer: Tracer | None = None
        """None while tracing is off."""
        self._service = service

    async def follow(self, get_setting: Callable[[], str | None]) -> NoReturn:
        while True:
            setting = get_setting()
            await self._switch(setting)
            while get_setting() == setting:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)

    async def close(self) -> None:
        if (closing := self._replace(None)) is not None:
            await asyncio.to_thread(closing.join, FLUSH_SECONDS)

    async def _switch(self, setting: str | None) -> None:
        tracer = None
        try:
            if endpoint := choose_endpoint(setting, os.environ):
                # The import takes a large part of a second.
                tracer = await asyncio.to_thread(self._open, endpoint)
                # A URL may have a password or a token in it.
                logger.info("Sending spans to %s", urlsplit(endpoint).netloc.rpartition("@")[2])
            elif self.tracer:
                logger.info("Tracing is off")
        except Exception as error:  # The SDK raises all kinds for variables that it cannot use.
            logger.error("Tracing is off, since it cannot be set up: %s", error)
        self._replace(tracer)

    def _open(self, endpoint: str) -> "Tracer":
        from hotseat_tracing.tracer import Tracer

        return Tracer(self._service, endpoint)

    def _replace(self, tracer: "Tracer | None") -> threading.Thread | None:
        """The SDK may wait 30 s for a collector as it closes, so it does that on a thread that delays no exit."""
        old, self.tracer = self.tracer, tracer
        if old is None:
            return None
        (closing := threading.Thread(target=old.close, daemon=True)).start()
        return closing


def choose_endpoint(setting: str | None, variables: Mapping[str, str]) -> str | None:
    """The URL for spans, or None if tracing is off. Raises ValueError."""

    def read(name: str) -> str:
        return variables.get(f"OTEL_{name}", "").strip()

    if read("SDK_DISABLED").lower() == "true" or "otlp" not in (read("TRACES_EXPORTER").lower() or "otlp"):
        return None
    if setting:
        parts = urlsplit(setting)
        return setting if parts.path.strip("/") else parts._replace(path=_PATH).geturl()
    base = read("EXPORTER_OTLP_ENDPOINT")
    if not (endpoint := read("EXPORTER_OTLP_TRACES_ENDPOINT") or (base and base.removesuffix("/") + _PATH)):
        return None
    protocol = read("EXPORTER_OTLP_TRACES_PROTOCOL") or read("EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    if protocol != "http/protobuf":
        raise ValueError(f"the OTEL_EXPORTER_OTLP variables ask for {protocol}, and only http/protobuf is supported")
    if not endpoint.startswith(("http://", "https://")):
        raise ValueError("the endpoint in the OTEL_EXPORTER_OTLP variables must be http:// or https://, not grpc://")
    return endpoint
