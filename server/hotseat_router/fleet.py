"""The pods that the routes list, and what each last said at /status."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Hashable

import aiohttp
from pydantic import ValidationError

from hotseat_router.balancer import Balancer
from hotseat_spec.paths import ROUTER_HEADER, replica_tag
from hotseat_spec.routing import Endpoint, Routes
from hotseat_spec.server_status import ServerStatus

logger = logging.getLogger(__name__)

NO_ROUTES = Routes(name="", no_pods="The router has not been given its routes yet.")
POLL_SECONDS = 0.5
FAST_POLL_SECONDS = 0.05
STATUS_SECONDS = 2.0
"""A pod whose status takes longer gets requests only if no other can take them."""
SILENCE_SECONDS = 10.0
"""A pod that has given no status for this long is taken to be gone, with the requests that it has."""
# One poll that fails after a long gap may only show that the router itself was stalled.
_MIN_MISSES = 2
# With many pods, each is polled less often. A status of 200 models takes about 2 ms to read.
_MAX_POLLS_PER_SECOND, _MAX_FAST_POLLS_PER_SECOND = 50, 100
_MAX_HOSTNAME_LENGTH = 63
# No pod can have this name.
_SERVICE = "(service)"


class Pod:
    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self.name, self.endpoint = name, endpoint
        host = f"[{endpoint.address}]" if ":" in endpoint.address else endpoint.address
        self.url, self.status_url = f"http://{host}:{endpoint.port}", f"http://{host}:{endpoint.status_port}/status"
        self.hostname = name[:_MAX_HOSTNAME_LENGTH].rstrip("-.")
        self.tag = replica_tag(self.hostname)
        self.is_listed = True
        self.poll_now = asyncio.Event()
        self.answers: bool | None = None
        """Whether it answered the latest poll. None before the first has ended."""
        self.answered_at = time.monotonic()
        self.num_misses = 0
        """The polls since its last status."""
        self.offer: Hashable = None
        """All in its status that decides whether it can take a request."""
        self.requests: set[asyncio.Timeout] = set()

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Raises TimeoutError if the pod falls silent. A node that has died closes no connection."""
        async with asyncio.timeout(None) as timeout:
            self.requests.add(timeout)
            try:
                yield
            finally:
                self.requests.discard(timeout)

    def end_requests(self) -> None:
        while self.requests:
            self.requests.pop().reschedule(0)


class Fleet:
    def __init__(self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        self.routes = NO_ROUTES
        self.balancer = Balancer()
        self.pods: dict[str, Pod] = {}
        self.on_change: Callable[[], None] = lambda: None
        """Called when a request that no pod could take may have become one that a pod can."""
        self._is_hurried = False
        self._session, self._tasks = session, tasks
        self._has_been_ready = False

    @property
    def is_ready(self) -> bool:
        """It has had routes, and has asked each of their pods once."""
        if not self._has_been_ready and self.routes is not NO_ROUTES:
            self._has_been_ready = all(pod.answers is not None for pod in self.pods.values())
        return self._has_been_ready

    def set_routes(self, routes: Routes) -> None:
        self.routes = routes
        listed = {each.name: each for each in routes.pods} | ({_SERVICE: routes.service} if routes.service else {})
        for name in [name for name, pod in self.pods.items() if listed.get(name) != pod.endpoint]:
            self.pods.pop(name).is_listed = False
            self.balancer.remove(name)
        for name in listed.keys() - self.pods.keys():
            self.pods[name] = Pod(name, listed[name])
            self._tasks.create_task(self._follow(self.pods[name]))
        self.on_change()

    def keepers(self, stored_id: str) -> list[Pod]:
        """The pod that the id names, or else those whose tag is not known: the Service, and servers outside pods."""
        suffix = stored_id.rpartition("_")[2]
        if named := [pod for pod in self.pods.values() if suffix.startswith(pod.tag)]:
            return named
        replicas = self.balancer.replicas.values()
        return [self.pods[each.name] for each in replicas if each.name == _SERVICE or each.status.hostname is None]

    def hurry(self, is_hurried: bool) -> None:
        """Pods are polled fast while requests are held."""
        if is_hurried and not self._is_hurried:
            for pod in self.pods.values():
                pod.poll_now.set()
        self._is_hurried = is_hurried

    def _needs_service(self) -> bool:
        return all(pod.answers is False for pod in self.pods.values() if pod.name != _SERVICE)

    async def _follow(self, pod: Pod) -> None:
        """A pod that is no longer listed is watched for as long as it has requests."""
        while pod.is_listed or pod.requests:
            pod.poll_now.clear()
            if pod.name != _SERVICE or self._needs_service() or pod.requests:
                await self._poll(pod)
            else:
                pod.answered_at, pod.answers = time.monotonic(), False
                self._offer(pod, None)
            fast = max(FAST_POLL_SECONDS, len(self.pods) / _MAX_FAST_POLLS_PER_SECOND)
            usual = max(POLL_SECONDS, len(self.pods) / _MAX_POLLS_PER_SECOND)
            await asyncio.sleep(fast)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if self._is_hurried else usual - fast):
                    await pod.poll_now.wait()

    async def _poll(self, pod: Pod) -> None:
        asked_at = time.monotonic()
        try:
            async with (
                asyncio.timeout(STATUS_SECONDS),
                self._session.get(pod.status_url, headers={ROUTER_HEADER: "1"}, allow_redirects=False) as response,
            ):
                status = ServerStatus.model_validate_json(await response.read())
        except TimeoutError:
            self._note_silence(pod, "it does not answer", may_be_slow=True)
        except aiohttp.ClientError as error:
            self._note_silence(pod, str(error), may_be_slow=not isinstance(error, aiohttp.ClientConnectorError))
        except ValidationError:
            self._note_silence(pod, "what answers there is not a Hotseat server")
        else:
            if pod.name != _SERVICE and status.hostname not in (None, pod.hostname):
                self._note_silence(pod, f"its address has passed to {status.hostname}")
                return
            if not pod.answers:
                logger.info("%s answers at %s", pod.endpoint.name, pod.url)
            pod.answers, pod.answered_at, pod.num_misses = True, time.monotonic(), 0
            self._offer(pod, status if pod.name != _SERVICE or self._needs_service() else None, asked_at)

    def _note_silence(self, pod: Pod, why: str, *, may_be_slow: bool = False) -> None:
        if pod.answers:
            logger.warning("%s gives no status: %s", pod.endpoint.name, why)
        pod.answers, pod.num_misses = False, pod.num_misses + 1
        silence = time.monotonic() - pod.answered_at if pod.num_misses >= _MIN_MISSES else 0
        # A Service stops leading to a pod as soon as that pod begins to drain.
        if silence > SILENCE_SECONDS + (self.routes.rollout.drain_timeout if pod.name == _SERVICE else 0):
            pod.end_requests()
        replica = self.balancer.replicas.get(pod.name)
        if replica and may_be_slow and silence <= SILENCE_SECONDS:
            self._offer(pod, replica.status.model_copy(update={"ready": False}), pod.answered_at)
        else:
            self._offer(pod, None)

    def _offer(self, pod: Pod, status: ServerStatus | None, asked_at: float = 0) -> None:
        if not pod.is_listed:
            return
        offer = None
        if status is None:
            self.balancer.remove(pod.name)
        else:
            self.balancer.update(pod.name, status, asked_at)
        if replica := self.balancer.replicas.get(pod.name):
            models = tuple((each.name, each.names, each.state, each.accepting, each.error) for each in replica.models)
            offer = replica.status.ready, models
        if offer != pod.offer:
            pod.offer = offer
            self.on_change()
