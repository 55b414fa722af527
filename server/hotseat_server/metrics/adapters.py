"""Tracks the adapters that requests are using. An inference gateway routes by this."""

from collections.abc import Iterator
from contextlib import contextmanager

from hotseat_server.metrics.requests import Timer


class AdapterUse:
    def __init__(self) -> None:
        self._requests: dict[Timer, set[str]] = {}

    @contextmanager
    def track(self, names: set[str], timer: Timer) -> Iterator[None]:
        self._requests[timer] = names
        try:
            yield
        finally:
            del self._requests[timer]

    def labels(self, loaded: int) -> dict[str, str]:
        """A request counts as waiting until its first token. All `loaded` adapters can share a batch."""
        running: set[str] = set()
        waiting: set[str] = set()
        for timer, names in self._requests.items():
            (waiting if timer.first_token_seconds is None else running).update(names)
        return {
            "max_lora": str(loaded),
            "running_lora_adapters": ",".join(sorted(running)),
            "waiting_lora_adapters": ",".join(sorted(waiting)),
        }
