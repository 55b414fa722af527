"""Many replicas behind two routers, with the real hosts and balancers, on fake engines and a simulated clock."""

import asyncio
import random
import statistics
from collections import Counter
from dataclasses import dataclass, field

from hotseat_router.balancer import Balancer
from tests.support.fake_engine import GIB, FakeLoader, FakeServer, SimulatedLoop, list_for

GPU_BYTES, HOST_BYTES, PARKED_BYTES = 80 * GIB, 256 * GIB, 128 * GIB
# The sizes of the models on a GPU, with their caches, and how common each is.
SIZES = {4 * GIB: 3, 16 * GIB: 3, 32 * GIB: 3, 64 * GIB: 1}
CUDA_CONTEXT_BYTES = GIB
BYTES_PER_SECOND = {"prepare": 1 * GIB, "load": 4 * GIB, "park": 12 * GIB, "wake": 24 * GIB}
ANSWER_SECONDS, POLL_SECONDS = 4, 4


class Gpu(FakeLoader):
    """Keeps its own account of what the engines take, so that an error in the host's ledger cannot hide an overrun."""

    def __init__(self, sizes, rng):
        super().__init__(HOST_BYTES)
        self.gpu_memory, self.sizes = GPU_BYTES, sizes
        self.peak_bytes = self.peak_parked_bytes = 0
        self._rng, self._downloaded, self._moving = rng, set(), Counter()

    async def perform(self, step, revision):
        source = revision.model.source
        self.calls[step] += 1
        if step not in BYTES_PER_SECOND:
            await asyncio.sleep(self._rng.expovariate(1 / ANSWER_SECONDS) if step == "generate" else 0.5)
            return
        is_cached = step == "prepare" and source in self._downloaded
        self._moving[step, source] += 1
        try:
            self._count()
            await asyncio.sleep(1 if is_cached else self.sizes[source] / BYTES_PER_SECOND[step])
        finally:
            self._moving[step, source] -= 1
        self._downloaded.add(source)

    def _count(self):
        """An engine takes all its GPU memory from the start of its load or wake to the end of its park."""
        taken = sum(self.sizes[source] * count for (step, source), count in self._moving.items() if step == "load")
        for engine in self.engines:
            is_moving = self._moving["park", engine.source] or self._moving["wake", engine.source]
            taken += CUDA_CONTEXT_BYTES if engine.is_parked and not is_moving else self.sizes[engine.source]
        parked = sum(self.sizes[engine.source] for engine in self.engines if engine.is_parked)
        self.peak_bytes, self.peak_parked_bytes = max(self.peak_bytes, taken), max(self.peak_parked_bytes, parked)


@dataclass
class Outcome:
    gpus: list[Gpu]
    waits: dict[str, list[float]] = field(default_factory=dict)
    """For how long each answered request was held, by model."""
    errors: list[Exception] = field(default_factory=list)

    @property
    def all_waits(self):
        return [wait for waits in self.waits.values() for wait in waits]

    @property
    def share_that_waited(self):
        return statistics.fmean(wait > 0 for wait in self.all_waits)

    def __str__(self):
        held, calls = [wait for wait in self.all_waits if wait > 0], sum((gpu.calls for gpu in self.gpus), Counter())
        return (
            f"{len(self.all_waits)} requests for {len(self.waits)} models, {len(self.errors)} failed. "
            f"{self.share_that_waited:.1%} waited: median {statistics.median(held):.1f} s, longest {max(held):.1f} s. "
            f"{calls['wake']} wakes and {calls['load']} loads. "
            f"The fullest GPU held {max(gpu.peak_bytes for gpu in self.gpus) / GIB:.0f} of {GPU_BYTES // GIB} GiB."
        )


def simulate(*, models, replicas, rate, seconds, seed):
    """Popularity follows Zipf's law, and the models swap their ranks halfway. `rate` is in requests a second."""
    rng, names = random.Random(seed), [f"m{index}" for index in range(models)]
    sizes = {f"org/{name}": rng.choices(list(SIZES), list(SIZES.values()))[0] for name in names}
    outcome, routers = Outcome([Gpu(sizes, rng) for _ in range(replicas)]), [Balancer(), Balancer()]
    assignment = list_for(*names, preload=False, sharing={"hostMemory": PARKED_BYTES})

    async def poll(pod):
        """The routers' knowledge is up to POLL_SECONDS old, and the two hear at different times."""
        while True:
            for router in routers:
                router.update(pod, hosts[pod].status(), loop.time())
                await asyncio.sleep(rng.uniform(0, POLL_SECONDS))

    async def ask(name):
        router, arrived = rng.choice(routers), loop.time()
        choice = router.choose(name, arrived)
        try:
            async with hosts[choice.pod].acquire(name) as (model, _):
                outcome.waits.setdefault(name, []).append(loop.time() - arrived)
                (answer,) = [delta.text async for _, delta in model.engine.generate([([0], None)])]
            assert answer == f"org/{name}"
        except Exception as error:
            outcome.errors.append(error)
        finally:
            router.finish(choice, loop.time())

    async def send():
        pollers = [asyncio.create_task(poll(pod)) for pod in hosts]
        await asyncio.sleep(POLL_SECONDS)
        async with asyncio.TaskGroup() as requests:
            for _ in range(2):
                ranked, weights = rng.sample(names, models), [1 / rank for rank in range(1, models + 1)]
                for name in rng.choices(ranked, weights, k=rate * seconds // 2):
                    await asyncio.sleep(rng.expovariate(rate))
                    requests.create_task(ask(name))
        assert not any(poller.done() for poller in pollers)

    with SimulatedLoop() as loop:
        hosts = {f"pod-{index}": FakeServer(loop, gpu).host for index, gpu in enumerate(outcome.gpus)}
        for index, host in enumerate(hosts.values()):
            # As the operator does, this gives each model one pod that preloads it.
            entries = [
                entry.model_copy(update={"preload": place % replicas == index, "is_last_good": True})
                for place, entry in enumerate(assignment.models)
            ]
            host.assign(assignment.model_copy(update={"models": tuple(entries)}))
        loop.advance(600)
        loop.run(send())
    return outcome
