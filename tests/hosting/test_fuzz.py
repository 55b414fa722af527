"""Random assignments, requests, faults and crashes. No move may be illegal, and every move in the table must occur."""

import contextlib
import random

import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.client import EngineGone
from hotseat_server.hosting.history import LoadAttempt
from hotseat_server.hosting.inline import InlineLoading
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.hosting.states import MOVES
from hotseat_server.hosting.supervisor import Supervisor
from hotseat_server.http.errors import ApiError
from hotseat_spec.server_status import Failure
from tests.support.fake_engine import GIB, HANG, FakeLoader, FakeServer, assignment_for, list_for

SOURCES = ["org/a", "org/b", "org/large"]
CHECKS = [[], [{"prompt": "a", "expect": "org"}], [{"prompt": "a", "expect": "org/[al]"}]]


def random_assignment(rng, source):
    rollout = {"strategy": rng.choice(["Auto", "Overlap", "Replace"]), "checks": rng.choice(CHECKS)}
    return assignment_for(source, rollout=rollout, attempt=rng.randrange(2))


async def ask(server, name):
    with contextlib.suppress(ApiError, EngineGone):
        answer = await server.ask(name)
        assert name in (None, answer)


def run_server(loop, rng, is_inline):
    marker = LoadAttempt(revision=assignment_for(rng.choice(SOURCES)).wanted.id).model_dump_json()
    server, tasks = FakeServer(loop, state=rng.choice([{}, {"loading.json": marker}])), []
    host, loader, manager = server.host, server.loader, ModelManager(server.host, None)
    loader.sizes["org/large"] = 99 * GIB
    if is_inline:
        host.policy = InlineLoading(host, manager, {source: random_assignment(rng, source) for source in SOURCES})
        tasks += [loop.create_task(manager.start())]
    elif rng.random() < 0.5:
        loop.run(server.supervisor.settle(None))
    for _ in range(60):
        source, action = rng.choice(SOURCES), rng.choice(["assign", "assign", "ask", "ask", "die", "break", "mend"])
        if action == "assign":
            assignment = random_assignment(rng, source) if rng.random() < 0.85 else None
            if is_inline:
                tasks.append(loop.create_task(manager.choose(assignment)))
            else:
                extras = {"mode": rng.choice(["hold", "leave"]), "fallback": assignment_for("org/a").wanted}
                extras["others_serve"] = extras["mode"] == "leave"
                server.supervisor.assign(assignment and assignment.model_copy(update=rng.choice([{}, extras])))
        elif action == "ask":
            tasks.append(loop.create_task(ask(server, rng.choice([None, source]) if is_inline else None)))
        elif action == "die" and server.engine:
            server.engine.die(has_hung=source == SOURCES[0])
        elif action == "break":
            fault = ModelError(rng.choice(["BadWeights", "HubUnreachable"]), "It broke.")
            loader.faults[rng.choice(["prepare", "load"]), source] = fault
        elif action == "mend":
            loader.faults.clear()
        if seconds := rng.choice([0, 0.3, 1.1, 2.7, 6]):
            loop.advance(seconds)
        assert sum(each.prepared.plan.host_bytes for each in loader.engines if not each.is_parked) < loader.memory

    loader.faults.clear()
    loop.advance(600)
    assert loop.run(manager.choose(None)) is None
    assert loop.run(manager.choose(assignment_for("org/b", rollout={"nonce": "last"}))) is None
    loop.advance(1)
    assert (loop.run(server.ask()), loader.engines, host.engines.ledger.held_bytes) == ("org/b", [server.engine], GIB)
    for task in tasks:
        assert task.cancel() or task.exception() is None
    server.kill()


class WatchfulLoader(FakeLoader):
    """Takes random times, and keeps its own account of memory, which it checks whenever a step begins."""

    def __init__(self, rng):
        super().__init__()
        self.rng, self.host, self.complaints, self.loading = rng, None, [], []
        if rng.random() < 0.5:
            self.gpu_memory, self.memory = 105 * GIB, rng.choice([110, 400]) * GIB
            self.cache_bytes = 4 * GIB

    async def load(self, prepared, on_progress):
        self.loading.append(plan := prepared.plan)
        try:
            return await super().load(prepared, on_progress)
        finally:
            self.loading.remove(plan)

    async def perform(self, step, revision):
        plans = [*self.loading]
        for engine in self.engines:
            plans.append(engine.prepared.plan.with_parked_copy(engine.parked_bytes, is_parked=engine.is_parked))
        for account in (plans, list(self.host.engines.ledger.plans.values())):
            if account and not account[0].fits_beside(*account[1:]):
                self.complaints.append(f"overrun at {step}")
        # How much of a prefix cache is copied is known only afterwards.
        copies = sum(min(engine.parked_bytes, engine.prepared.plan.weight_bytes) for engine in self.engines)
        if copies > (self.host.arbiter.settings.host_memory or 1 << 60):
            self.complaints.append(f"too many copies at {step}")
        pinned = [slot.residency.engine for slot in self.host.slots if slot.labels.model_name == "pin"]
        if step == "park" and any(engine and engine.is_parked for engine in pinned):
            self.complaints.append("a pinned model was parked")
        self.seconds[step] = self.rng.choice([0, 0.1, 0.5, 3] if step != "stop" else [0, 1])
        await super().perform(step, revision)


SIZES = {"org/s": 5, "org/m": 30, "org/n": 40, "org/l": 75, "org/xl": 90}


def random_entry(rng, name):
    entry = {"name": name, "source": rng.choice([*SIZES]), "checks": rng.choice([[], [], CHECKS[1]])}
    if name == "pin":
        return entry | {"source": "org/s", "pinned": True}
    return entry | {"adapters": rng.choice([[], [], [{"name": f"{name}-sql", "source": "org/sql"}]])}


def run_list(loop, rng):
    """With no faults every request must be answered. With them, each must end, and all must work again afterwards."""
    server = FakeServer(loop, WatchfulLoader(rng))
    loader, host, has_faults = server.loader, server.host, rng.random() < 0.6
    loader.host, loader.sizes = host, {source: size * GIB for source, size in SIZES.items()}
    entries = {name: random_entry(rng, name) for name in ["a", "b", "c", "d", "pin"][: rng.choice([4, 5])]}
    strategy = rng.choice(["Auto", "Auto", "Replace", "Overlap" if has_faults else "Auto"])
    sharing = {"idleTimeout": rng.choice([None, None, 0, 5]), "hostMemory": rng.choice([None, 1, "80Gi"])}
    tasks, good, removals = [], {}, set()

    def assign(attempt=0):
        assignment = list_for(*entries.values(), attempt=attempt, sharing=sharing, rollout={"strategy": strategy})
        models = []
        for entry in assignment.models:
            fields = {"preload": rng.random() < 0.5, "fallback": good.get(entry.name)}
            if has_faults and rng.random() < 0.03 and not attempt:
                fields["failure"] = Failure(reason="Killed", message="It was given up.")
            models.append(entry.model_copy(update=fields))
        host.assign(assignment.model_copy(update={"models": tuple(models)}))
        if rng.random() < 0.3:
            good.update({entry.name: entry.wanted for entry in models})

    async def request(name):
        try:
            await server.ask(name)
        except (ApiError, EngineGone) as error:
            assert (has_faults and "within 300 s" not in str(error)) or name in removals, str(error)

    assign()
    for _ in range(50):
        name, source = rng.choice("abcd"), rng.choice([*SIZES])
        action = rng.choice(["ask"] * 6 + ["edit", "edit", "remove", "hang up"] + ["die", "break", "mend"] * has_faults)
        if action == "ask":
            tasks += [loop.create_task(request(rng.choice([*entries]))) for _ in range(rng.choice([1, 1, 4]))]
        elif action == "edit":
            name = rng.choice([name, rng.choice([*entries])])
            entries[name] = random_entry(rng, name)
            assign()
        elif action == "remove" and name != "a" and entries.pop(name, None):
            removals.add(name)
            assign()
        elif action == "hang up":
            for task in tasks[-3:]:
                task.cancel()
        elif action == "die" and loader.engines:
            rng.choice(loader.engines).die()
        elif action == "break":
            step = rng.choice(["prepare", "load", "park", "wake", "load_adapter"])
            faults = [ModelError(reason, "It broke.") for reason in ("BadWeights", "HubUnreachable")]
            loader.faults[step, source] = rng.choice(faults + [HANG] * (step == "park" and rng.random() < 0.2))
        elif action == "mend":
            loader.faults.clear()
        loop.advance(rng.choice([0, 0, 0.3, 1.1, 2.7, 15]))
        assert [model.name for model in server.status().models] == [*entries]

    loader.faults.clear()
    loop.advance(400)
    for task in tasks:
        assert task.cancelled() or task.result() is None
    strategy = "Auto"
    assign(attempt=1)
    loop.advance(200)
    for name, entry in entries.items():
        assert loop.run(server.ask(name)) == entry["source"]
    loop.advance(200)
    assert not any(model.is_busy or model.waiting or model.running for model in server.status().models)
    assert set(host.engines.ledger.plans) == set(loader.engines) == {s.residency.engine for s in host.slots} - {None}
    assert loader.complaints == []
    server.kill()


def lose_memory_during_a_rollback(loop):
    """This move is too rare for chance. The old revision stays unloaded, since no request waits for it."""
    server = FakeServer(loop)
    server.loader.sizes = dict.fromkeys(["org/a", "org/b", "org/bad"], 60 * GIB)
    server.loader.faults["load", "org/bad"] = ModelError("BadWeights", "They are bad.")
    for first in ("a", {"name": "a", "source": "org/bad"}):
        server.host.assign(list_for(first, "b", preload=False))
        loop.advance(1.5 if isinstance(first, dict) else 10)
    assert loop.run(server.ask("b")) == "org/b"
    assert [model.state for model in server.status().models] == ["Unloaded", "Loaded"]
    assert loop.run(server.ask("a")) == "org/a"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 200))
def test_more_sequences_of_events_in_a_list(loop, seed):
    run_list(loop, random.Random(seed))


def test_any_sequence_of_events_keeps_to_the_table_and_within_memory(loop, monkeypatch):
    moves, move = set(), Supervisor._move

    def record(supervisor, to):
        before = supervisor.state
        move(supervisor, to)
        moves.add((before, supervisor.state))

    monkeypatch.setattr(Supervisor, "_move", record)
    for seed in range(50):
        run_server(loop, random.Random(seed), is_inline=seed % 2)
    for seed in range(20):
        run_list(loop, random.Random(seed))
    lose_memory_during_a_rollback(loop)
    assert not [f"{state} to {to}" for state, targets in MOVES.items() for to in targets if (state, to) not in moves]
