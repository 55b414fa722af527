"""Gives each adapter the number that kernels know it by, and keeps it until no request uses it."""

import itertools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from hotseat_engine.adapters.loaded import SOFT_PROMPT
from hotseat_engine.api.errors import RequestError


class Adapter(NamedTuple):
    number: int
    soft_tokens: int


NO_ADAPTER = Adapter(-1, 0)


class AdapterRegistry:
    def __init__(self, put: Callable[[int, Mapping[str, Tensor]], None]) -> None:
        """`put` gives every rank an adapter's number and its tensors, or no tensors to free the number."""
        self._put = put
        self._on_device: dict[str, Adapter] = {}
        self.retired: set[str] = set()
        """Adapters that were unloaded, and that stay on the device for the requests that still run."""

    def find(self, key: str | None) -> Adapter:
        if key is not None and (key not in self._on_device or key in self.retired):
            raise RequestError("The request's adapter is not loaded.", "model")
        return NO_ADAPTER if key is None else self._on_device[key]

    def load(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        self.retired.discard(key)
        if key not in self._on_device:
            taken = {each.number for each in self._on_device.values()}
            number = next(number for number in itertools.count() if number not in taken)
            self._put(number, tensors)
            self._on_device[key] = Adapter(number, len(tensors.get(SOFT_PROMPT, ())))

    def retire(self, key: str) -> None:
        if key in self._on_device:
            self.retired.add(key)

    def release(self, in_use: set[str | None]) -> None:
        """Frees the retired adapters that no request uses."""
        for key in self.retired - in_use:
            self.retired.remove(key)
            self._put(self._on_device.pop(key).number, {})
