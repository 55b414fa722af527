"""Random assignments, requests, faults and crashes. No move may be illegal, and every move in the table must occur."""

import contextlib
import random

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.client import EngineGone
from hotseat_server.hosting.history import LoadAttempt
from hotseat_server.hosting.inline import InlineLoading
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.hosting.states import MOVES
from hotseat_server.hosting.supervisor import Supervisor
from hotseat_server.http.errors import ApiError
from tests.support.fake_engine import GIB, FakeServer, assignment_for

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


def test_any_sequence_of_events_keeps_to_the_table_and_within_memory(loop, monkeypatch):
    moves, move = set(), Supervisor._move

    def record(supervisor, to):
        before = supervisor.state
        move(supervisor, to)
        moves.add((before, supervisor.state))

    monkeypatch.setattr(Supervisor, "_move", record)
    for seed in range(50):
        run_server(loop, random.Random(seed), is_inline=seed % 2)
    assert not [f"{state} to {to}" for state, targets in MOVES.items() for to in targets if (state, to) not in moves]
