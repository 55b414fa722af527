"""The adapters of an engine in another process."""

import asyncio
import weakref
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO

from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.api.errors import ModelError
from hotseat_engine.process import messages
from hotseat_engine.process.link import Link


class AdapterFile:
    """An adapter that is ready for any engine of its model, whatever has become of its source since.

    The file has no name, so it is gone when the last reference to this is, or when the server is killed.
    """

    def __init__(self, info: AdapterInfo, file: IO[bytes]) -> None:
        self.info = info
        self.file = file
        weakref.finalize(self, file.close)


class Adapters:
    """Unloads an adapter once it is neither kept nor used by a request, which may not have reached the engine yet."""

    def __init__(self, link: Link) -> None:
        self._link = link
        # Each comes to hold why the engine could not load it, or None.
        self._loads: dict[str, asyncio.Future[ModelError | None]] = {}
        self._kept: set[str] = set()
        self._users: Counter[str] = Counter()
        self._gone: ModelError | None = None

    async def load(self, adapter: AdapterFile) -> None:
        """It is kept until a `keep_only` leaves it out. Raises ModelError."""
        key = adapter.info.key
        if self._gone is not None:
            raise self._gone
        self._kept.add(key)
        if key not in self._loads:
            self._loads[key] = asyncio.get_running_loop().create_future()
            self._link.send(messages.LoadAdapter(key), adapter.file)
        if error := await asyncio.shield(self._loads[key]):
            raise error

    def keep_only(self, keys: Collection[str]) -> None:
        self._kept = set(keys)
        self._sweep()

    @contextmanager
    def using(self, keys: Collection[str]) -> Iterator[None]:
        self._users.update(keys)
        try:
            yield
        finally:
            if keys:
                self._users -= Counter(keys)
                self._sweep()

    def on_loaded(self, answer: messages.AdapterIsLoaded) -> None:
        if answer.failure is None:
            self._loads[answer.key].set_result(None)
            self._sweep()
        else:
            self._loads.pop(answer.key).set_result(ModelError(answer.failure.reason, answer.failure.text))

    def on_end(self, why: str) -> None:
        self._gone = ModelError("EngineFailed", why)
        for load in self._loads.values():
            if not load.done():
                load.set_result(self._gone)

    def _sweep(self) -> None:
        for key in self._loads.keys() - self._kept - self._users.keys():
            if self._loads[key].done():
                del self._loads[key]
                self._link.send(messages.UnloadAdapter(key))
