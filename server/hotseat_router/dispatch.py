"""Gets a request answered: chooses a pod, tries another if that one does not take it, and holds it if none can."""

import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from aiohttp import web

from hotseat_router import paths
from hotseat_router.balancer import Affinity, Choice
from hotseat_router.call import Call
from hotseat_router.fleet import Fleet, Pod
from hotseat_router.holding import Holding
from hotseat_router.metrics import Metrics
from hotseat_router.peek import Stored
from hotseat_router.replica import spellings
from hotseat_router.upstream import Fault, Miss, Upstream
from hotseat_spec.errors import ApiError, unknown_model
from hotseat_spec.routing import Routes
from hotseat_spec.server_status import ModelState
from hotseat_spec.stored import not_stored

MAX_TRIES = 6
# A request may be what ended a pod, so it is not sent to them all.
_MAX_BROKEN = 2
# A request is not held in the hope that these pass.
_LASTING = (Fault.QUEUE_FULL, Fault.NOT_FOUND, Fault.UNAUTHORIZED)
RETRY_SECONDS = 0.25
"""Once all pods have missed a request, it waits this long for their new statuses, and twice as long the next time."""
NEW_NAME_SECONDS = 10.0
"""How long the routes may know a name before any ready pod does. After that, the pods are left to refuse it."""

Response = TypeVar("Response", bound=web.StreamResponse)


class Dispatcher:
    def __init__(self, fleet: Fleet, holding: Holding, upstream: Upstream, metrics: Metrics) -> None:
        self.fleet, self.upstream = fleet, upstream
        self._holding, self._metrics = holding, metrics
        self._listed: dict[str, str] = {}
        """Each name that the routes have, and the name of its model."""

    def set_routes(self, routes: Routes) -> None:
        self._listed = {name: each.name for each in routes.models for name in (*each.aliases, *each.adapters)}
        self._listed |= {each.name: each.name for each in routes.models}
        self._metrics.keep_only(self._listed)
        self.fleet.set_routes(routes)

    def best_pods(self, name: str | None = None, *, only_ready: bool = False) -> list[Pod]:
        ranked = self.fleet.balancer.ranked(name)
        return [self.fleet.pods[each.name] for each in ranked if each.status.ready or not only_ready]

    async def first_answer(
        self, call: Call, pods: Iterable[Pod], send: Callable[[Call, Pod], Awaitable[Response | Miss]]
    ) -> Response | web.Response | None:
        """Tries the pods in order. It is for a request that runs no model, so it holds nothing and counts nothing."""
        misses: list[Miss] = []
        for pod in pods:
            if not isinstance(result := await send(call, pod), Miss):
                return result
            misses.append(result)
            if result.fault is Fault.NOT_FOUND or _is_spent(call, misses):
                break
        return _last_answer(misses)

    async def ask_keeper(
        self, call: Call, stored: Stored, send: Callable[[Call, Pod], Awaitable[web.StreamResponse | Miss]]
    ) -> web.StreamResponse:
        """No other pod, and none that could be started, has what one has stored. So the request is never held."""
        misses: list[Miss] = []
        for pod in self.fleet.keepers(stored.id):
            if not isinstance(result := await send(call, pod), Miss):
                return result
            misses.append(result)
            if call.body.is_dropped:
                break
        if failures := [miss for miss in misses if miss.fault not in (Fault.NOT_STORED, Fault.UNREACHABLE)]:
            return _give_up(failures)
        if (answer := _last_answer(misses)) is None:
            raise not_stored(*stored)
        return answer

    async def run_model(self, call: Call) -> web.StreamResponse:
        label, outcome = self._label(call.model), "cancelled"
        try:
            if call.stored:
                response = await self.ask_keeper(call, call.stored, self._run_on)
            else:
                response = await self._run_anywhere(call, label)
            outcome = "broken" if call.is_broken else _outcome(response.status)
            return response
        except ApiError:
            outcome = "refused"
            raise
        finally:
            self._metrics.requests.labels(label, outcome).inc()

    async def _run_on(self, call: Call, pod: Pod) -> web.StreamResponse | Miss:
        if (choice := self.fleet.balancer.take(pod.name, self._in_statuses(self._name(call.model)))) is None:
            return await self.upstream.relay(call, pod)
        with self._holding.active():
            return await self._try(call, choice, is_known=True)

    async def _run_anywhere(self, call: Call, label: str) -> web.StreamResponse:
        name = self._name(call.model)
        if not self._is_known(name):
            return await self._balance(call, name, label, is_known=False)
        if not self.fleet.balancer.replicas:
            self._holding.check_open()
        with self._holding.active():
            if call.path in paths.TOKENIZER_PATHS and (answer := await self._tokenize(call, name)) is not None:
                return answer
            return await self._balance(call, name, label, is_known=True)

    async def _tokenize(self, call: Call, name: str | None) -> web.StreamResponse | None:
        """The balancer would take the request for load, and might answer that by loading the model on another pod."""
        if not (pods := self.fleet.balancer.pods_with(self._in_statuses(name), ModelState.LOADED, ModelState.PARKED)):
            return None
        with self._holding.passing():
            result = await self.upstream.relay(call, self.fleet.pods[pods[0]])
        if not isinstance(result, Miss):
            return result
        return _give_up([result]) if call.body.is_dropped else None

    async def _balance(self, call: Call, name: str | None, label: str, *, is_known: bool) -> web.StreamResponse:
        balancer, arrived = self.fleet.balancer, time.monotonic()
        misses: list[Miss] = []
        missed_by: Counter[str] = Counter()
        tried: set[str] = set()
        while True:
            now, wanted = time.monotonic(), self._in_statuses(name)
            is_overdue = now - arrived >= self.fleet.routes.rollout.hold_timeout
            if is_overdue and misses and misses[-1].fault is Fault.UNAVAILABLE:
                # Each other pod that has yet to load the model would hold the request for as long again.
                tried |= balancer.replicas.keys() - balancer.pods_with(wanted, ModelState.LOADED)
            if choice := balancer.choose(wanted, now, call.marks, tried):
                call.end_hold()
                if call.holds and not misses:
                    self._metrics.hold_seconds.observe(now - arrived)
                if choice.affinity is not Affinity.NONE and not misses:
                    self._metrics.affinity.labels(label, choice.affinity).inc()
                if not isinstance(result := await self._try(call, choice, is_known), Miss):
                    return result
                misses.append(result)
                tried.add(choice.pod)
                missed_by[choice.pod] += result.fault is Fault.UNAVAILABLE
                # A failed model gives its cause, and a second refusal shows that the pod's status was not just stale.
                if not choice.model.accepting or missed_by[choice.pod] > 1 or _is_spent(call, misses):
                    return _give_up(misses)
                self._metrics.retries.labels(result.fault).inc()
            elif misses and (not is_known or misses[-1].fault in _LASTING):
                return _give_up(misses)
            elif not is_known or (now - arrived >= NEW_NAME_SECONDS and self._is_missing(name)):
                return await self._refuse_name(call, name)
            else:
                pause = RETRY_SECONDS * 2 ** (len(misses) - 1) if tried else NEW_NAME_SECONDS
                call.hold()
                await self._holding.wait(arrived, pause)
                tried.clear()

    async def _try(self, call: Call, choice: Choice, is_known: bool) -> web.StreamResponse | Miss:
        pod, stack = self.fleet.pods[choice.pod], contextlib.ExitStack()

        def count_late() -> None:
            """A pod that is too old to give its names shows only by its answer that it has this one."""
            if not is_known:
                stack.enter_context(self._holding.active())
                stack.enter_context(self._holding.passing())

        with stack:
            stack.callback(lambda: self.fleet.balancer.finish(choice, time.monotonic()))
            if is_known:
                stack.enter_context(self._holding.passing())
            if call.on_sending:
                call.on_sending(pod)
            result = await self.upstream.relay(call, pod, count_late)
        if isinstance(result, Miss) and result.fault not in (*_LASTING, Fault.NOT_STORED):
            pod.poll_now.set()
        return result

    async def _refuse_name(self, call: Call, name: str | None) -> web.StreamResponse:
        """A pod knows best what is wrong with a name, and saying so wakes nothing."""
        response = await self.first_answer(call, self.best_pods(only_ready=True), self.upstream.relay)
        if response is None:
            raise unknown_model(name or "", self._listed)
        return response

    def _name(self, name: str | None) -> str | None:
        """The ModelServer's name stands for the first model."""
        return None if name == self.fleet.routes.name and name not in self._listed else name

    def _in_statuses(self, name: str | None) -> str | None:
        """A server's only model answers to more names than its status gives, such as its source."""
        is_only = len(self.fleet.routes.models) == 1 and self._is_known(name) and not self.fleet.balancer.has(name)
        return None if is_only else name

    def _label(self, name: str | None) -> str:
        if (name := self._name(name)) is None:
            return next((each.name for each in self.fleet.routes.models), "")
        return next(filter(None, map(self._listed.get, spellings(name))), "")

    def _is_known(self, name: str | None) -> bool:
        if name is None or name in self._listed:
            return True
        # BASE:ADAPTER is known only if both parts are.
        bases = [base for base in spellings(name)[1:] if base in self._listed]
        if ":" in name and bases:
            return any(name.removeprefix(f"{base}:") in self._listed for base in bases)
        return any(each.status.models and each.find(name) for each in self.fleet.balancer.replicas.values())

    def _is_missing(self, name: str | None) -> bool:
        return not self.fleet.balancer.has(name) and bool(self.best_pods(only_ready=True))


def _is_spent(call: Call, misses: list[Miss]) -> bool:
    num_broken = sum(miss.fault is Fault.BROKEN for miss in misses)
    return len(misses) >= MAX_TRIES or num_broken >= _MAX_BROKEN or call.body.is_dropped


def _last_answer(misses: list[Miss]) -> web.Response | None:
    return next((miss.answer for miss in reversed(misses) if miss.answer is not None), None)


def _give_up(misses: list[Miss]) -> web.Response:
    if (answer := _last_answer(misses)) is None:
        what = "could not be reached" if misses[-1].fault is Fault.UNREACHABLE else "broke off before it answered"
        raise ApiError(502, f"The replica {what}, and the request is not tried again.", code="bad_gateway")
    return answer


def _outcome(status: int) -> str:
    return "ok" if status < 400 else "client_error" if status < 500 else "server_error"
