"""The API port: who may call, and what becomes of each kind of request."""

import functools
from collections.abc import Callable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hotseat_router import overview, paths, peek
from hotseat_router.bodies import SMALL_BYTES
from hotseat_router.call import Call
from hotseat_router.dispatch import Dispatcher
from hotseat_router.fleet import Pod
from hotseat_router.holding import Holding, unavailable
from hotseat_router.kobold import Kobold
from hotseat_router.metrics import Metrics
from hotseat_router.replies import error_body, is_preflight, own_json, preflight
from hotseat_spec.access import key_digest, offered_keys, origin_problem
from hotseat_spec.errors import ApiError, unauthorized, unknown_model
from hotseat_spec.paths import MAX_BODY_BYTES, PAGE_PREFIX

_MODELS = "/v1/models"


class Api:
    def __init__(self, dispatcher: Dispatcher, holding: Holding, metrics: Metrics, max_requests: int) -> None:
        self.keys: frozenset[bytes] | None = None
        """The digests of the valid keys. None means that no key is needed."""
        self._dispatcher, self._holding, self._metrics = dispatcher, holding, metrics
        self._fleet, self._upstream = dispatcher.fleet, dispatcher.upstream
        self._kobold = Kobold(dispatcher)
        self._max_requests = max_requests
        self._num_requests = 0

    async def handle(self, request: web.BaseRequest, should_close: Callable[[], bool]) -> web.StreamResponse:
        settings = self._fleet.routes.server
        call = Call(request, paths.without_root(request.path, settings.root_path), should_close)
        self._num_requests += 1
        try:
            self._admit(call)
            await self._read(call)
            return await self._answer(call)
        except ApiError as error:
            self._metrics.refusals.labels(error.status).inc()
            return own_json(call, error_body(call.path, error), settings, error.status, error.headers)
        finally:
            self._num_requests -= 1
            self._upstream.bodies.release(call.body)

    def _admit(self, call: Call) -> None:
        request = call.request
        if not request.rel_url.raw_path.startswith("/") or request.method == "CONNECT":
            raise ApiError(400, "The request's target must be a path.")
        if problem := origin_problem(request.method, request.headers, self._fleet.routes.server):
            raise ApiError(403, problem, code="origin_not_allowed")
        digests = [key_digest(key.encode(errors="surrogateescape")) for key in offered_keys(request.headers)]
        call.key = next((each for each in digests if each in (self.keys or ())), None)
        call.is_admitted = self.keys is None or call.key is not None
        if not (call.is_admitted or paths.is_keyless(call.path) or is_preflight(request)):
            raise unauthorized(offers_key=bool(digests))
        if self._num_requests > self._max_requests:
            problem = f"The router is full: it takes {self._max_requests} requests at once."
            raise ApiError(503, problem, code="too_many_connections")

    async def _read(self, call: Call) -> None:
        request, limit = call.request, MAX_BODY_BYTES if call.is_admitted else SMALL_BYTES
        if not request.body_exists:
            return
        try:
            await self._upstream.bodies.read(request, call.body, limit, self._fleet.routes.rollout.hold_timeout)
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The request's body is not framed as its headers say.") from None
        fields = await peek.read_fields(call.body.content, request.headers)
        call.marks = peek.conversation_marks(fields, request.headers)
        call.fields = {name: peek.text_field(fields, name) for name in ("model", "genkey")}

    async def _answer(self, call: Call) -> web.StreamResponse:
        method, path = call.request.method, call.path
        if path in (paths.KOBOLD_CHECK, paths.KOBOLD_ABORT) and method in ("GET", "POST"):
            return await self._kobold.find_job(call)
        if method == "POST" and _needs_model(call):
            if path in paths.KOBOLD_GENERATE:
                call.on_sending = functools.partial(self._kobold.note_generation, call)
            return await self._dispatcher.run_model(call)
        if method == "GET" and (response := await self._describe(call)) is not None:
            return response
        if method == "PUT" and path in paths.KOBOLD_SOFT_PROMPT:
            answer: web.StreamResponse | None = await self._kobold.choose_soft_prompt(call)
        else:
            answer = await self._dispatcher.first_answer(call, self._pods_for(call), self._upstream.relay)
        return self._without_pod(call) if answer is None else answer

    def _pods_for(self, call: Call) -> list[Pod]:
        if call.path == paths.KOBOLD_PERF:
            return self._kobold.latest_first(call)
        return self._dispatcher.best_pods(call.model)

    async def _describe(self, call: Call) -> web.Response | None:
        """The routes that speak for all pods."""
        settings = self._fleet.routes.server
        if call.path == "/health":
            return own_json(call, {"alive": True}, settings)
        if call.path in ("/ready", "/status"):
            status = overview.server_status(self._fleet, self._holding.idle_seconds)
            if call.path == "/status":
                return own_json(call, status.model_dump(mode="json"), settings)
            return own_json(
                call, {"ready": status.ready, "phase": status.phase}, settings, 200 if status.ready else 503
            )
        if call.path != _MODELS and not call.path.startswith(f"{_MODELS}/"):
            return None
        return await self._list_models(call, call.path.removeprefix(_MODELS)[1:])

    async def _list_models(self, call: Call, name: str) -> web.Response:
        pods = self._dispatcher.best_pods(name or None, only_ready=True)
        answer = await self._dispatcher.first_answer(call, pods, self._upstream.fetch)
        of_pod: overview.Entries = {}
        if answer is not None and answer.status < 500:
            # The owner's middleware may have refused the request, or compressed the answer.
            if (read := overview.entries_of(answer)) is None:
                return answer
            of_pod = read
        entries = overview.model_list(self._fleet, of_pod)
        if name and name not in entries:
            raise unknown_model(name, entries)
        body = entries[name] if name else {"object": "list", "data": list(entries.values())}
        return own_json(call, body, self._fleet.routes.server)

    def _without_pod(self, call: Call) -> web.Response:
        routes = self._fleet.routes
        if is_preflight(call.request):
            return preflight(call.request, routes.server)
        if call.path == f"{PAGE_PREFIX}facts":
            facts = {"isAdmitted": call.is_admitted, "models": []}
            return own_json(call, facts, routes.server, headers={"Cache-Control": "no-store"})
        why = "No replica answers yet." if routes.pods else "No replica is running. A request for a model starts one."
        raise unavailable(routes.no_pods or why)


def _needs_model(call: Call) -> bool:
    if call.path in paths.MODEL_PATHS:
        return True
    return bool(call.fields.get("model")) and not paths.is_keyless(call.path) and not paths.is_admin(call.path)
