"""The server's locks on models in the weight cache, which keep other servers from evicting them."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.disk import explaining_disk_errors

logger = logging.getLogger(__name__)

_HOLD_TIMEOUT_SECONDS = 300


class CacheHolds:
    """Takes and releases the locks on one thread, in the order of the calls.

    A lock waits while another server evicts, and any call can hang on a network file system. So neither the event loop
    nor an executor may make these calls: Python joins an executor's threads before it exits.
    """

    def __init__(self, cache: WeightCache) -> None:
        self._cache = cache
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="cache-holds", daemon=True).start()

    async def hold(self, source: str, commit: str) -> None:
        """Returns once the lock is held. Raises ModelError."""
        held = asyncio.wrap_future(self._submit(lambda: self._cache.hold(source, commit)))
        try:
            await asyncio.wait_for(held, _HOLD_TIMEOUT_SECONDS)
        except TimeoutError:
            problem = f"The weight cache, {self._cache.root}, gave no lock within {_HOLD_TIMEOUT_SECONDS} s."
            raise ModelError("StorageUnreachable", problem) from None

    def hold_only(self, models: Collection[tuple[str, str]]) -> None:
        """Holds these sources and commits, and releases all others. It does not wait for that to be done."""

        def warn(done: Future[None]) -> None:
            if error := done.exception():
                logger.warning("Another server may evict the models in use from the weight cache. %s", error)

        self._submit(lambda: self._cache.hold_only(models)).add_done_callback(warn)

    def close(self) -> None:
        self._jobs.put(None)

    def _submit(self, job: Callable[[], object]) -> Future[None]:
        done: Future[None] = Future()
        self._jobs.put((job, done))
        return done

    def _run(self) -> None:
        for job, done in iter(self._jobs.get, None):
            if done.set_running_or_notify_cancel():
                try:
                    with explaining_disk_errors(f"The weight cache, {self._cache.root},"):
                        job()
                except Exception as error:
                    done.set_exception(error)
                else:
                    done.set_result(None)
