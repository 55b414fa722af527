"""The API port: who may call, and what becomes of each kind of request."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hotseat_router import overview, paths, peek, spans
from hotseat_router.bodies import SMALL_BYTES
from hotseat_router.call import Call
from hotseat_router.dispatch import Dispatcher
from hotseat_router.fleet import Pod
from hotseat_router.holding import Holding, unavailable
from hotseat_router.kobold import Kobold
from hotseat_router.metrics import Metrics
from hotseat_router.pings import Pings
from hotseat_router.replies import error_body, is_preflight, last_events, own_headers, own_json, preflight
from hotseat_spec.access import key_digest, offered_keys, origin_problem
from hotseat_spec.errors import ApiError, unauthorized, unknown_model
from hotseat_spec.paths import ERROR_HEADER, KOBOLD_GENERATE_PATHS, MAX_BODY_BYTES, PAGE_PREFIX
from hotseat_tracing.switch import Tracing

_MODELS = "/v1/models"


class Api:
    def __init__(
        self, dispatcher: Dispatcher, holding: Holding, metrics: Metrics, tracing: Tracing, max_requests: int
    ) -> None:
        self.keys: frozenset[bytes] | None = None
        """The digests of the valid keys. None means that no key is needed."""
        self._dispatcher, self._holding, self._metrics = dispatcher, holding, metrics
        self._fleet, self._upstream = dispatcher.fleet, dispatcher.upstream
        self._kobold = Kobold(dispatcher)
        self._tracing, self._max_requests = tracing, max_requests
        self._num_requests = self._num_keyless = 0

    async def handle(self, request: web.BaseRequest, should_close: Callable[[], bool]) -> web.StreamResponse:
        call = Call(request, paths.without_root(request.path, self._fleet.routes.server.root_path), should_close)
        spans.start_request(call, self._tracing)
        sent = None
        try:
            answer = await self._answer_or_refuse(call)
            if answer.status >= 400:
                call.error = answer.headers.get(ERROR_HEADER, str(answer.status))
            pinged = call.stop_pings()
            if pinged is not None and isinstance(answer, web.Response):
                await pinged.write(last_events(call.path, answer))
            sent = answer if pinged is None else pinged
            return sent
        finally:
            call.stop_pings()
            self._upstream.bodies.release(call.body)
            spans.end_request(call, None if sent is None else sent.status)

    async def _answer_or_refuse(self, call: Call) -> web.StreamResponse:
        try:
            self._admit(call)
            with self._counted(call):
                await self._read(call)
                return await self._answer(call)
        except ApiError as error:
            self._metrics.refusals.labels(error.status).inc()
            headers = error.headers | ({ERROR_HEADER: error.code} if error.code else {})
            return own_json(call, error_body(call.path, error), self._fleet.routes.server, error.status, headers)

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

    @contextlib.contextmanager
    def _counted(self, call: Call) -> Iterator[None]:
        """Some paths need no key. A stranger who stalls on those must leave room for the clients that have one."""
        is_keyless, most, most_keyless = not call.is_admitted, self._max_requests, self._max_requests // 4
        if self._num_requests >= most or (is_keyless and self._num_keyless >= most_keyless):
            problem = f"The router is full: it takes {most} requests at once, and {most_keyless} with no API key."
            raise ApiError(503, problem, code="too_many_connections")
        self._num_requests += 1
        self._num_keyless += is_keyless
        try:
            yield
        finally:
            self._num_requests -= 1
            self._num_keyless -= is_keyless

    async def _read(self, call: Call) -> None:
        request, limit = call.request, MAX_BODY_BYTES if call.is_admitted else SMALL_BYTES
        call.model = request.query.get("model") or None
        if not request.body_exists:
            return
        try:
            await self._upstream.bodies.read(request, call.body, limit, self._fleet.routes.rollout.hold_timeout)
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The request's body is not framed as its headers say.") from None
        fields = await peek.read_fields(call.body.content, request.headers)
        call.marks = peek.conversation_marks(fields, request.headers)
        call.model, call.genkey = peek.text_field(fields, "model") or call.model, peek.text_field(fields, "genkey")
        if request.method == "POST" and call.path == paths.RESPONSES:
            call.stored = peek.find_stored(fields, call.body.content)
        if request.method == "POST" and call.path in (paths.MESSAGES, paths.RESPONSES) and fields.get("stream") is True:
            call.pings = Pings(request, call.path, own_headers(call, self._fleet.routes.server), call.should_close)

    async def _answer(self, call: Call) -> web.StreamResponse:
        method, path = call.request.method, call.path
        if stored := _stored_in(path):
            call.stored = stored
            return await self._dispatcher.ask_keeper(call, stored, self._upstream.relay)
        if path in paths.KOBOLD_JOB and method in ("GET", "POST"):
            return await self._kobold.find_job(call)
        if method == "POST" and _needs_model(call):
            if path in KOBOLD_GENERATE_PATHS:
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
        entries = overview.model_list(self._fleet, of_pod, is_anthropic="anthropic-version" in call.request.headers)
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


def _stored_in(path: str) -> peek.Stored | None:
    name = path.removeprefix(f"{paths.RESPONSES}/").partition("/")[0]
    return peek.Stored(name, None) if "_" in name else None


def _needs_model(call: Call) -> bool:
    if call.path in paths.MODEL_PATHS:
        return True
    return bool(call.model) and not paths.is_keyless(call.path) and not paths.is_admin(call.path)
