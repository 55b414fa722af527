"""Gives each adapter the number that kernels know it by, and keeps it until no request uses it."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from hotseat_engine.api.errors import RequestError


class Adapter(NamedTuple):
    number: int
    soft_tokens: int


NO_ADAPTER = Adapter(-1, 0)


class AdapterRegistry:
    def __init__(self) -> None:
        self._offered: dict[str, Adapter] = {}
        self.retired: dict[str, Adapter] = {}
        """Adapters that were unloaded, and that stay on the device for the requests that still run."""

    def find(self, key: str | None) -> Adapter:
        if key is not None and key not in self._offered:
            raise RequestError("The request's adapter is not loaded.", "model")
        return NO_ADAPTER if key is None else self._offered[key]

    def revive(self, key: str) -> bool:
        """Whether the adapter is on the device. If so, requests may use it from now on."""
        if key in self.retired:
            self._offered[key] = self.retired.pop(key)
        return key in self._offered

    def free_number(self) -> int:
        taken = {each.number for each in (*self._offered.values(), *self.retired.values())}
        return next(number for number in itertools.count() if number not in taken)

    def offer(self, key: str, adapter: Adapter) -> None:
        self._offered[key] = adapter

    def retire(self, key: str) -> None:
        if key in self._offered:
            self.retired[key] = self._offered.pop(key)

    def release(self, in_use: Collection[str | None]) -> list[int]:
        """Forgets the retired adapters that no request uses, and gives their numbers."""
        return [self.retired.pop(key).number for key in list(self.retired) if key not in in_use]
