"""Binds a request to a model, and runs it again, once, if that model's engine dies before the client has had anything.

One of the requests that were on a dead engine may have killed it. So their second runs take turns on the next engine,
the likeliest culprit first, and a request that kills it again takes none of the others with it.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, aclosing, asynccontextmanager, contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

from hotseat_engine.process.client import EngineGone
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.interfaces import EngineHandle
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.hosting.slot import Slot
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import Phase, RequestRecord
from hotseat_server.metrics.requests import Timer
from hotseat_server.metrics.server import Metrics
from hotseat_spec.paths import DIED_TWICE

T = TypeVar("T")

# After this long, the second runs that still wait all start, since hundreds of turns would outlast their clients.
_TURNS_SECONDS = 10.0
_STEP_POLL_SECONDS = 0.05

# Whether a request had got a token, and when it arrived. The lowest rank has the first turn, since an engine most often
# dies on a prompt that it is reading, and that is the oldest one without a token.
_Rank = tuple[bool, float]


class Binding(ExitStack):
    """The model that a request runs on now, and what the request keeps from its first run to its second."""

    model: LoadedModel
    model_name: str
    """The name to answer under."""

    def __init__(self, record: RequestRecord) -> None:
        super().__init__()
        self.held_seconds = 0.0
        self.timer: Timer | None = None
        """The latest run's timer. Only the last one is finished, so the request counts once."""
        self._record = record
        self._is_admitted = False
        self._held_since: float | None = None
        self.callback(self._finish)

    def hold(self) -> None:
        """The request begins to wait for a model."""
        self._held_since = time.monotonic()

    def bind(self, model: LoadedModel, model_name: str, held_seconds: float) -> None:
        self.model, self.model_name = model, model_name
        self.held_seconds += held_seconds
        self._end_hold()
        self._record.facts.update(model=model_name, revision=model.revision.id)

    def admit(self, place_in_queue: AbstractContextManager[object]) -> None:
        """A request keeps its place until it ends, so its second run cannot be refused."""
        if not self._is_admitted:
            self.enter_context(place_in_queue)
            self._is_admitted = True

    def _end_hold(self) -> None:
        if self._held_since is not None:
            self._record.phases.append(Phase("held", self._held_since, time.monotonic()))
            self._held_since = None

    def _finish(self) -> None:
        self._end_hold()
        if self.timer:
            self.timer.finish()
            self._record.phases += self.timer.phases()


class _Turns:
    """Lets the second runs on one engine start one at a time."""

    def __init__(self) -> None:
        self.started: set[asyncio.Event] = set()
        """The second runs that are on the engine, or that were when it ended."""
        self._waiting: dict[asyncio.Event, _Rank] = {}
        self._ending: asyncio.Task[None] | None = None

    @contextmanager
    def line_up(self, engine: EngineHandle, rank: _Rank, deadline: float) -> Iterator[asyncio.Event]:
        """The event is set when it is the request's turn, when the engine has ended, or at the deadline."""
        self._waiting[turn := asyncio.Event()] = rank
        if self._ending is None or self._ending.done():
            self._ending = asyncio.create_task(self._end_turns(engine))
        # The gate wakes its requests together, so by the loop's next pass all have lined up.
        asyncio.get_running_loop().call_soon(self._pass_on, engine)
        overdue = asyncio.get_running_loop().call_at(deadline, self._start, turn)
        try:
            yield turn
        finally:
            overdue.cancel()
            self._waiting.pop(turn, None)
            if engine.gone is None:
                self.started.discard(turn)
            self._pass_on(engine)

    def _start(self, turn: asyncio.Event) -> None:
        if self._waiting.pop(turn, None):
            self.started.add(turn)
            turn.set()

    def _pass_on(self, engine: EngineHandle) -> None:
        if engine.gone is not None:
            for turn in self._waiting:
                turn.set()
            self._waiting.clear()
        elif self._waiting and not self.started:
            self._start(min(self._waiting, key=self._waiting.__getitem__))

    async def _end_turns(self, engine: EngineHandle) -> None:
        await asyncio.sleep(_TURNS_SECONDS)
        # The request whose turn it is may have frozen the engine, so the others wait until that makes progress.
        before = _tokens_done(engine)
        while self._waiting and _tokens_done(engine) == before:  # noqa: ASYNC110
            await asyncio.sleep(_STEP_POLL_SECONDS)
        for turn in list(self._waiting):
            self._start(turn)


class Rerunner:
    def __init__(self, host: Host, metrics: Metrics) -> None:
        self._host, self._metrics = host, metrics
        self._turns: WeakKeyDictionary[EngineHandle, _Turns] = WeakKeyDictionary()

    async def run(
        self, name: str | None, record: RequestRecord, run_once: Callable[[Binding], AsyncGenerator[T, None]]
    ) -> AsyncGenerator[T, None]:
        """Yields what `run_once` yields on the model of this name. Whatever is yielded counts as sent to the client."""
        now, has_sent = asyncio.get_running_loop().time, False
        note_entry(self._host, name, record)
        record.attributes["gen_ai.request.model"] = name
        with Binding(record) as binding:
            arrived = now()
            binding.hold()
            try:
                async with self._host.acquire(name, record.client) as (model, model_name):
                    binding.bind(model, model_name, now() - arrived)
                    await record.pace()
                    async with aclosing(run_once(binding)) as outputs:
                        async for output in outputs:
                            has_sent = True
                            yield output
                return
            except EngineGone as error:
                if has_sent or not error.has_died:
                    raise
            record.facts["rerun"] = True
            await record.pace()
            async with self._bind_again(name, record, binding), aclosing(run_once(binding)) as outputs:
                async for output in outputs:
                    yield output

    @asynccontextmanager
    async def _bind_again(self, name: str | None, record: RequestRecord, binding: Binding) -> AsyncIterator[None]:
        """Waits for the next engine and for a turn on it. An engine that dies during that wait costs nothing."""
        now = asyncio.get_running_loop().time
        died_at, dead = now(), binding.model.engine
        binding.hold()
        deadline = died_at + self._host.find(name).gate.limits.hold_timeout
        rank = (binding.timer is not None and binding.timer.first_token_seconds is not None, record.arrived)
        while True:
            async with self._host.acquire(name, record.client, held_since=died_at) as (model, model_name):
                if (engine := model.engine) is dead:
                    raise EngineGone(engine.gone)  # A server that is shutting down starts no other engine.
                turns = self._turns.setdefault(engine, _Turns())
                with turns.line_up(engine, rank, deadline) as turn:
                    with self._metrics.preparing(model):
                        await turn.wait()
                        await record.pace()
                    if engine.gone is not None:
                        dead = engine
                        continue
                    binding.bind(model, model_name, now() - died_at)
                    try:
                        yield
                    except EngineGone as error:
                        if error.has_died:
                            raise _died_twice(error, model_name, is_blamed=len(turns.started) == 1) from None
                        raise
                    return


def note_entry(host: Host, name: str | None, record: RequestRecord) -> Slot | None:
    """The slot that the name is for, if any. Among several, the log and the metrics get its name even after a 503."""
    slot = host.policy.find(name) if name else host.default
    if slot and slot.history.name is not None:
        record.facts["entry"] = slot.history.name
    return slot


def _tokens_done(engine: EngineHandle) -> int:
    return engine.stats.prompt_tokens + engine.stats.generated_tokens


def _died_twice(error: EngineGone, model_name: str, *, is_blamed: bool) -> ApiError:
    """The blame goes to a request if no other was there at both deaths. Any other deserves its client's retry."""
    said = f"The engine died twice while it ran this request for {model_name}. {error}"
    if not is_blamed:
        return ApiError(503, f"{said} Other requests ran beside it both times, so try it again.", code=DIED_TWICE)
    advice = "The request is the likely cause, so do not send it again as it is."
    return ApiError(500, f"{said} {advice}", code=DIED_TWICE, should_retry=False)
