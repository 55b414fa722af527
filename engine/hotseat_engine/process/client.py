"""A loaded engine in another process, for asyncio callers."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Callable, Sequence

from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Request, Stats
from hotseat_engine.process import messages
from hotseat_engine.process.adapters import EngineAdapters
from hotseat_engine.process.connection import WorkerConnection
from hotseat_engine.process.watchdog import move_limits
from hotseat_engine.spec.prepared import Prepared

logger = logging.getLogger(__name__)


class EngineGone(Exception):
    """The engine died or was stopped before it finished the request."""

    def __init__(self, why: str | None, has_died: bool = False) -> None:
        super().__init__(why)
        self.has_died = has_died
        """False if the engine was stopped on purpose."""


class EngineClient:
    """Comes from `Launcher.load`. Call `stop` even after the engine has died, to wait until its memory is free."""

    def __init__(self, worker: WorkerConnection, asked: Prepared, started: messages.EngineStarted) -> None:
        self.asked = asked.for_reloading()
        """What `Launcher.load` was given. Pass it again to load another engine of the same model."""
        self.prepared = replace(asked, plan=started.plan)
        """The same, with the cache size and the context length that the device turned out to have room for."""
        self.backend = started.backend
        """The name of the kernel back end."""
        self.adapters = EngineAdapters(worker)
        self.gone: str | None = None
        """None while the engine runs. Afterwards, a sentence that says why it ended."""
        self.has_hung = False
        """Whether the watchdog ended it."""
        self.is_parked = False
        self.parked_bytes = 0
        """The size of the copy that `park` made, on all ranks of this host. After `wake`, what is kept of it."""
        self.on_death: Callable[[], None] = lambda: None
        """Called if the engine ends without being stopped, before its requests get EngineGone.

        If it ends during `park` or `wake`, their error says so instead.
        """
        self.on_step: Callable[[Stats], None] = lambda stats: None
        """Called after each step, before its deltas are handed out."""
        self._has_died = False
        self._worker = worker
        self._ids = itertools.count()
        # By request id. None in an inbox means that the engine has ended.
        self._inboxes: dict[int, asyncio.Queue[Delta | None]] = {}
        self._stats = Stats()
        self._moving = asyncio.Lock()
        # Its result is the answer to a Park or a Wake, or the error that ended the engine first.
        self._move: asyncio.Future[messages.Moved | ModelError] | None = None
        worker.watchdog.has_work = self._has_work
        self._listener = asyncio.create_task(self._listen())

    @property
    def stats(self) -> Stats:
        """As of the latest step, but `running` and `waiting` add up to what was handed over and has not come back."""
        running = min(self._stats.running, len(self._inboxes))
        return replace(self._stats, running=running, waiting=len(self._inboxes) - running)

    @property
    def stalled_seconds(self) -> float:
        """For how long the engine has had work without finishing a step. It is 0 while the engine has no work."""
        return self._worker.watchdog.stalled_seconds if self.gone is None and self._has_work() else 0.0

    async def generate(
        self, prompts: Sequence[tuple[list[int], SamplingParams]], client: str = ""
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Yields each delta with its prompt's index. Closing the generator aborts the unfinished prompts.

        A prompt that `prepared.check` would refuse ends with an error delta. Raises EngineGone.
        """
        if self.gone is not None:
            raise EngineGone(self.gone, self._has_died)
        inbox: asyncio.Queue[Delta | None] = asyncio.Queue()
        unfinished: dict[int, int] = {}
        try:
            for index, (prompt, params) in enumerate(prompts):
                request = Request(next(self._ids), prompt, params, client)
                self._worker.send(messages.AddRequest(request))
                self._inboxes[request.id], unfinished[request.id] = inbox, index
            while unfinished:
                if (delta := await inbox.get()) is None:
                    raise EngineGone(self.gone, self._has_died)
                index = unfinished.pop(delta.request_id) if delta.finish_reason else unfinished[delta.request_id]
                yield index, delta
        finally:
            for request_id in unfinished:
                if self._inboxes.pop(request_id, None):
                    self._worker.send(messages.AbortRequest(request_id))

    async def park(self, keeps_cache: bool = True) -> None:
        """Gives back the device's memory, and keeps the weights, the adapters and the prefix cache in host memory.

        No request may be running, and until `wake` the engine takes none and loads no adapter. After a ModelError or a
        cancellation, stop the engine.
        """
        await self._move_by(messages.Park(keeps_cache))

    async def wake(self) -> None:
        """Undoes `park`. After a ModelError or a cancellation, stop the engine."""
        await self._move_by(messages.Wake())

    async def stop(self, why: str) -> None:
        """Kills the engine's ranks, and waits until their memory is free. Unfinished requests get EngineGone(why)."""
        self._listener.cancel()
        self._fail_requests(ModelError("EngineFailed", why))
        await self._worker.end()

    async def _move_by(self, message: messages.Park | messages.Wake) -> None:
        is_parked = isinstance(message, messages.Park)
        async with self._moving:
            if self.gone is not None:
                raise ModelError("EngineFailed", self.gone)
            if is_parked == self.is_parked:
                return
            if is_parked and self._inboxes:
                raise ModelError("EngineFailed", "An engine cannot be parked while it has requests.")
            watchdog, step_limits = self._worker.watchdog, self._worker.watchdog.limits
            watchdog.limits = lambda: move_limits(step_limits(), self.prepared)
            self._move = asyncio.get_running_loop().create_future()
            self._worker.send(message)
            try:
                answer = await asyncio.shield(self._move)
            except asyncio.CancelledError:
                # Nobody would know afterwards whether the engine is parked.
                self._listener.cancel()
                self._fail_requests(ModelError("EngineFailed", "Parking or waking the engine was given up."))
                self._worker.hang_up()
                raise
            finally:
                watchdog.limits, self._move = step_limits, None
            if isinstance(answer, ModelError):
                raise answer
            self.is_parked, self.parked_bytes = is_parked, answer.parked_bytes

    def _is_moving(self) -> bool:
        return self._move is not None and not self._move.done()

    def _has_work(self) -> bool:
        # An abort is owed a step too. Otherwise clients that give up before the deadline would hide a frozen engine.
        return bool(self._inboxes) or self.adapters.is_loading or self._is_moving() or self._worker.owes_answer

    async def _listen(self) -> None:
        try:
            while True:
                self._handle(await self._worker.receive())
        except ModelError as error:
            end, self.has_hung = error, error.reason == "Timeout"
        except Exception as error:
            logger.exception("A message from the engine could not be handled")
            why = f"The engine was ended, since a message from it could not be handled: {one_line(error)}."
            end = ModelError("EngineFailed", why)
        self._has_died, was_moving = True, self._is_moving()
        self._worker.hang_up()
        # The requests wake only after this task has ended, so `on_death` still comes first.
        self._fail_requests(end)
        try:
            if not was_moving:
                self.on_death()
        except Exception:
            logger.exception("The engine's death could not be handled")

    def _handle(self, message: messages.FromWorker) -> None:
        if isinstance(message, messages.AddAdapterResult):
            self.adapters.on_loaded(message)
            return
        if isinstance(message, messages.Moved) and self._move is not None:
            self._move.set_result(message)
            return
        if not isinstance(message, messages.StepOutput):
            raise TypeError(f"{type(message).__name__} was not expected")
        self._stats = message.stats
        self.on_step(message.stats)
        for delta in message.deltas:
            take = self._inboxes.pop if delta.finish_reason else self._inboxes.get
            if inbox := take(delta.request_id, None):
                inbox.put_nowait(delta)

    def _fail_requests(self, end: ModelError) -> None:
        self.gone = self.gone or str(end)
        if self._move is not None and not self._move.done():
            self._move.set_result(end)
        self.adapters.on_end(self.gone)
        self._stats.cache_usage = 0.0
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
        self._inboxes.clear()
