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
from hotseat_engine.process.connection import WorkerConnection


class AdapterFile:
    """A converted adapter that any engine of its model can load, even if its source has since changed or gone.

    The file has no name, so the system frees it when this object is collected, or when the server is killed.
    """

    def __init__(self, info: AdapterInfo, file: IO[bytes]) -> None:
        self.info = info
        self.file = file
        weakref.finalize(self, file.close)


class EngineAdapters:
    """Unloads an adapter once it is neither kept nor in use.

    Uses are counted here and not in the engine, since a request that needs an adapter may not have reached it yet.
    """

    def __init__(self, worker: WorkerConnection) -> None:
        self._worker = worker
        # By adapter key. A future's result is the error that stopped the load, or None if it succeeded.
        self._loads: dict[str, asyncio.Future[ModelError | None]] = {}
        self._kept: set[str] = set()
        self._users: Counter[str] = Counter()
        self._engine_error: ModelError | None = None

    @property
    def is_loading(self) -> bool:
        return not all(load.done() for load in self._loads.values())

    async def load(self, adapter: AdapterFile) -> None:
        """Loads the adapter, and keeps it until a `keep_only` leaves its key out. Raises ModelError."""
        key = adapter.info.key
        if self._engine_error is not None:
            raise self._engine_error
        self._kept.add(key)
        if key not in self._loads:
            self._loads[key] = asyncio.get_running_loop().create_future()
            self._worker.send(messages.AddAdapter(key), adapter.file)
        if error := await asyncio.shield(self._loads[key]):
            raise error

    def keep_only(self, keys: Collection[str]) -> None:
        self._kept = set(keys)
        self._unload_unused()

    @contextmanager
    def using(self, keys: Collection[str]) -> Iterator[None]:
        """Keeps these adapters loaded for the length of a request."""
        self._users.update(keys)
        try:
            yield
        finally:
            if keys:
                self._users -= Counter(keys)
                self._unload_unused()

    def on_loaded(self, answer: messages.AddAdapterResult) -> None:
        if answer.failure is None:
            self._loads[answer.key].set_result(None)
            self._unload_unused()
        else:
            self._loads.pop(answer.key).set_result(ModelError(answer.failure.reason, answer.failure.text))

    def on_end(self, why: str) -> None:
        self._engine_error = ModelError("EngineFailed", why)
        for load in self._loads.values():
            if not load.done():
                load.set_result(self._engine_error)

    def _unload_unused(self) -> None:
        for key in self._loads.keys() - self._kept - self._users.keys():
            if self._loads[key].done():
                del self._loads[key]
                self._worker.send(messages.RemoveAdapter(key))
