"""Runs the real host and supervisor in this process, on fake engines and a simulated clock.

Nothing here starts a process or a thread, touches the disk or really waits, so a run is repeatable and takes
milliseconds. Many servers can share one loop:

    with SimulatedLoop() as loop:
        server = FakeServer(loop)
        server.host.assign(assignment_for("org/a"))   # or list_for("a", "b"), whose sources are org/a and org/b
        loop.advance(10)                       # simulated seconds; loop.run(coroutine) runs one to its end
        assert server.status().phase == "Serving"

        server.loader.faults["load", "org/b"] = ModelError("BadWeights", "They are bad.")
        server.loader.seconds["prepare"] = 60
        server.engine.die()                    # the serving engine crashes
        server = FakeServer(loop, state=server.kill())  # the container is killed, and restarts with its state folder

All that takes time goes through `FakeLoader.perform(step, revision)`. It sleeps for `seconds[step]`, and then raises
`faults[step, source]` if there is one. A fault of `HANG` never returns. For other behaviour, such as seeded random
times, override `perform` and pass your loader to `FakeServer`. The steps are:

    prepare, prepare_adapter    fetching and checking files
    load, load_adapter          starting an engine, and giving it an adapter
    generate                    answering prompts, which includes a rollout's checks; an answer is the model's source
    park, wake                  moving an engine's memory to the host and back
    stop                        ending an engine
"""

import asyncio
import contextlib
import selectors
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.api.request import Delta, Stats
from hotseat_engine.process.client import EngineGone
from hotseat_engine.spec.plan import Machine, Plan, make_room_for_adapters
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.tokenizer import TokenizerData
from hotseat_server.hosting.follow import assignment_of
from hotseat_server.hosting.host import Host
from hotseat_spec.manifest import parse_spec

GIB = 2**30
HANG = object()
_TOKENIZER = TokenizerData('{"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}', None, {})


def assignment_for(source, model=(), *, name=None, attempt=0, **spec):
    """`model` and `spec` are as in a manifest."""
    return assignment_of(parse_spec({"model": {"source": source, **dict(model)}, **spec}), name, attempt)


def list_for(*entries, name="server", attempt=0, preload=True, **spec):
    """An entry is a name, or its fields as in a manifest. Its source is org/NAME unless it gives another."""
    models = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
    models = [{"source": f"org/{entry['name']}"} | entry for entry in models]
    assignment = assignment_of(parse_spec({"models": models, **spec}), name, attempt)
    entries = tuple(entry.model_copy(update={"preload": preload}) for entry in assignment.models)
    return assignment.model_copy(update={"models": entries})


class _JumpingSelector(selectors.SelectSelector):
    """Where a real selector would wait for the next timer, this moves the clock to it."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop whose time jumps. What would go to a thread runs at once."""

    def __init__(self):
        self._clock = _JumpingSelector()
        self.servers = []
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        future.set_result(function(*arguments))
        return future

    def run(self, awaitable):
        """Its result. If a server's supervisor has raised meanwhile, this raises that."""
        result = self.run_until_complete(awaitable)
        for server in self.servers:
            if server.running.done():
                server.running.result()
        return result

    def advance(self, seconds):
        self.run(asyncio.sleep(seconds))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for server in self.servers:
            server.host.stop()
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.run_until_complete(asyncio.wait(tasks))
        self.close()


@dataclass
class FakePrepared:
    """What hosting reads of a `Prepared`."""

    loader: "FakeLoader"
    revision: object
    commit: str | None
    plan: Plan
    vector_space: str | None
    files_version: int
    config = SimpleNamespace(pooling=None)
    tokenizer: TokenizerData = _TOKENIZER
    unsupported_defaults: tuple[str, ...] = ()
    ignored_defaults = Prepared.ignored_defaults

    @property
    def file_stamps(self):
        return {self.revision.model.source: self.files_version}

    def check(self, prompt, params, soft_tokens=0):
        pass

    def with_room_for_adapters(self, num_bytes):
        return replace(self, plan=make_room_for_adapters(self.plan, num_bytes))

    def files_intact(self):
        return self.files_version == self.loader.files_version[self.revision.model.source]


class FakeLoader:
    """A `hosting.interfaces.Loader`. Its attributes may be changed at any time."""

    def __init__(self, memory=100 * GIB):
        self.seconds = {"prepare": 1, "prepare_adapter": 1, "load": 2, "load_adapter": 0.5, "generate": 0.5, "stop": 0}
        self.seconds |= {"park": 0.2, "wake": 0.2}
        self.faults = {}
        self.step_timeout, self.shares_device = None, False
        self.memory = memory
        self.gpu_memory = None
        """If set, the sizes are of a GPU with this much memory, and each engine takes 1 GiB of the host's besides."""
        self.cache_bytes = 0
        """So much of each engine's size is its KV cache, which is full whenever it is parked."""
        self.commit = None
        """What a source resolves to, unless its revision is pinned."""
        self.sizes, self.vector_spaces = {}, {}
        """By source: the bytes of an engine (else 1 GiB) or an adapter (else 0), and an embedder's vector space."""
        self.files_version = Counter()
        """By source. Raising it stands for the model's files being overwritten."""
        self.calls = Counter()
        """How often each step has begun, by step and source."""
        self.engines = []
        """The engines that hold memory: those that have loaded, and have not been stopped."""
        self.kept = []
        """The revisions that the weight cache was last told to keep."""

    async def perform(self, step, revision):
        self.calls[step, revision.model.source] += 1
        await asyncio.sleep(self.seconds[step])
        fault = self.faults.get((step, revision.model.source))
        if fault is HANG:
            await asyncio.Future()
        if fault is not None:
            raise fault

    async def prepare(self, revision, fetch, on_progress):
        source = revision.model.source
        size = self.sizes.get(source, GIB)
        on_progress("Downloading", 0, size)
        await self.perform("prepare", revision)
        machine = Machine(memory_bytes=self.memory, threads=1, gpu_bytes=self.gpu_memory)
        fields = {"machine": machine, "device": "cpu", "max_model_len": 64, "host_bytes": size, "gpu_bytes": 0}
        fields |= {"tensor_size": 1, "stages": 1, "min_bytes": size, "tokenizer_bytes": 0, "adapter_bytes": 0}
        fields |= dict.fromkeys(["weight_bytes", "rank_weight_bytes"], size - self.cache_bytes)
        if self.gpu_memory:
            fields |= {"device": "cuda", "host_bytes": GIB, "gpu_bytes": size}
        cache = SimpleNamespace(groups=[SimpleNamespace(num_blocks=4)], num_bytes=self.cache_bytes)
        plan = Plan(**dict.fromkeys(Plan.__struct_fields__) | fields | {"cache": cache})
        commit, vector_space = revision.commit or self.commit, self.vector_spaces.get(source)
        return FakePrepared(self, revision, commit, plan, vector_space, self.files_version[source])

    async def prepare_adapter(self, name, revision, prepared, fetch, on_progress):
        adapter = next(each for each in revision.adapters if each.name == name)
        await self.perform("prepare_adapter", revision)
        num_bytes = self.sizes.get(adapter.source, 0)
        return SimpleNamespace(info=AdapterInfo(key=adapter.source, soft_tokens=0, commit=None, num_bytes=num_bytes))

    async def load(self, prepared, on_progress):
        on_progress("Loading", 0, prepared.plan.host_bytes)
        await self.perform("load", prepared.revision)
        self.engines.append(engine := FakeEngine(self, prepared))
        return engine

    def keep_only(self, revisions):
        self.kept = list(revisions)

    def close(self):
        self.engines.clear()


class FakeAdapters:
    def __init__(self, engine):
        self.keys = set()
        self._engine = engine

    async def load(self, adapter):
        assert not self._engine.is_parked, "a parked engine got an adapter"
        await self._engine.perform("load_adapter")
        self.keys.add(adapter.info.key)

    def keep_only(self, keys):
        self.keys &= set(keys)

    def using(self, keys):
        return contextlib.nullcontext()


class FakeEngine:
    """A `hosting.interfaces.EngineHandle`."""

    backend = "fake"
    has_hung = is_parked = False
    parked_bytes = num_running = 0
    stalled_seconds = 0.0

    def __init__(self, loader, prepared):
        self.asked = self.prepared = prepared
        self.source = prepared.revision.model.source
        self.stats, self.adapters, self.gone = Stats(), FakeAdapters(self), None
        self.on_death, self.on_step = lambda: None, lambda stats: None
        self._loader, self._has_died = loader, False
        self._ended = asyncio.get_running_loop().create_future()

    def perform(self, step):
        return self._loader.perform(step, self.prepared.revision)

    async def park(self, keeps_cache=True):
        assert not (self.is_parked or self.num_running), "an engine was parked twice, or with a request running"
        self.is_parked = True
        await self.perform("park")
        self.parked_bytes = self.prepared.plan.weight_bytes + keeps_cache * self.prepared.plan.cache_bytes

    async def wake(self):
        assert self.is_parked
        await self.perform("wake")
        self.is_parked, self.parked_bytes = False, 0

    async def generate(self, prompts, client=""):
        assert not self.is_parked, "a parked engine got a request"
        work = asyncio.create_task(self.perform("generate"))
        self.num_running += 1
        try:
            await asyncio.wait([work, self._ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.num_running -= 1
            work.cancel()
        if self.gone is not None:
            raise EngineGone(self.gone, self._has_died)
        work.result()
        for index in range(len(prompts)):
            self.stats.generated_tokens += 1
            yield index, Delta(request_id=index, sample=None, text=self.source, finish_reason="stop", cached_tokens=0)

    def die(self, has_hung=False):
        self.has_hung = has_hung
        if self._end("The engine's process was killed."):
            self._has_died = True
            self.on_death()

    async def stop(self, why):
        self._end(why)
        try:
            await self.perform("stop")
        finally:
            if self in self._loader.engines:
                self._loader.engines.remove(self)

    def _end(self, why):
        if self.gone is not None:
            return False
        self.gone = why
        self._ended.set_result(None)
        return True


class FakeStateFolder(dict):
    """A `hosting.history.StateFolder` in memory."""

    def read(self, name):
        return self.get(name)

    def write(self, name, text, warning):
        self[name] = text

    def remove(self, name):
        self.pop(name, None)


class FakeServer:
    """A real `Host` that starts to run when the loop next does."""

    def __init__(self, loop, loader=None, state=None, routes=None):
        self.loader, self.state = loader or FakeLoader(), FakeStateFolder(state or {})
        self.host = Host(self.loader, self.state, routes)
        self.running = loop.create_task(self.host.run())
        self._loop = loop
        loop.servers.append(self)

    @property
    def supervisor(self):
        return self.host.default.supervisor

    @property
    def engine(self):
        """The engine that serves, or None."""
        return self.host.serving and self.host.serving.engine

    def status(self):
        return self.host.status()

    async def ask(self, name=None):
        """Sends one request, and returns the source of the model that answered."""
        async with self.host.acquire(name) as (model, _):
            (answer,) = [delta.text async for _, delta in model.engine.generate([([0], None)])]
        return answer

    def kill(self):
        """Ends the server as SIGKILL would, and returns the files that it leaves in its state folder.

        It may be called from inside `perform`, to stand for a load that runs the container out of memory.
        """
        left = dict(self.state)
        self._loop.servers.remove(self)
        self.host.stop()
        return left
