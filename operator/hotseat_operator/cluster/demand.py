"""Waits for a request at the routers of each ModelServer that is at zero, with one long poll for each router."""

import asyncio
from collections.abc import Callable, Iterable

import aiohttp

from hotseat_operator.cluster.observe import ask_pod
from hotseat_operator.workloads.names import STATUS_PORT, Key
from hotseat_spec.routing import DEMAND_PATH, DEMAND_SECONDS, RouterStatus

_TIMEOUT = aiohttp.ClientTimeout(total=DEMAND_SECONDS + 5, sock_connect=2)


class Demand:
    def __init__(self, http: aiohttp.ClientSession, port: int = STATUS_PORT, pause: float = 1) -> None:
        """`pause` is the least time between the starts of two polls, since a router may answer or fail at once."""
        self._http, self._port, self._pause = http, port, pause
        self._wanted: asyncio.Queue[Key] = asyncio.Queue()
        self._polls: dict[Key, dict[str, asyncio.Task[None]]] = {}

    def watch(self, key: Key, addresses: Iterable[str]) -> None:
        """From now on, polls these of the ModelServer's routers and no others."""
        old = self._polls.pop(key, {})
        new = {each: old.get(each) or asyncio.create_task(self._poll(key, each)) for each in set(addresses)}
        for address in old.keys() - new.keys():
            old[address].cancel()
        if new:
            self._polls[key] = new

    async def run(self, notify: Callable[[Key], None]) -> None:
        """Calls `notify` for each ModelServer that gets a request. Cancelling this ends all polls."""
        try:
            while True:
                notify(await self._wanted.get())
        finally:
            for key in list(self._polls):
                self.watch(key, ())

    async def _poll(self, key: Key, address: str) -> None:
        loop, requests = asyncio.get_running_loop(), 0
        while True:
            start = loop.time()
            status = await ask_pod(self._http, RouterStatus, address, port=self._port, path=DEMAND_PATH, limit=_TIMEOUT)
            if status:
                # The count shows a request whose client has given up already.
                if status.held or status.requests != requests:
                    self._wanted.put_nowait(key)
                requests = status.requests
            await asyncio.sleep(start + self._pause - loop.time())
