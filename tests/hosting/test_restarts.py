"""After the death of an engine, and after that of the whole server. A fake prepares in 1 s and loads in 2 s."""

import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.manager import ModelManager
from tests.support.fake_engine import FakeServer, assignment_for

OLD, NEW = "org/old", "org/new"


def replica(source=OLD, others_serve=True, **spec):
    return assignment_for(source, **spec).model_copy(update={"others_serve": others_serve})


@pytest.fixture
def serving(loop, server):
    assert loop.run(server.supervisor.settle(replica())) is None
    return server


def test_a_replica_whose_engine_dies_is_unready_at_once_and_until_the_next_serves(loop, serving):
    serving.engine.die()
    straggler = loop.create_task(serving.ask())
    while not serving.engine:
        assert (serving.status().ready, serving.status().restarting) == (False, True)
        assert serving.supervisor.is_leaving
        loop.advance(0.1)
    assert (serving.status().ready, serving.status().restarting, loop.run(straggler)) == (True, False, OLD)
    (event,) = serving.status().events
    assert (event.reason, event.message) == ("EngineDied", "The engine's process was killed. Starting another.")


def test_a_replica_that_learns_that_no_other_serves_returns_and_holds(loop, serving):
    serving.engine.die()
    loop.advance(1)
    serving.supervisor.assign(replica(others_serve=False))
    assert (serving.status().ready, serving.status().others_serve, serving.engine) == (True, False, None)
    assert (loop.run(serving.ask()), serving.loader.calls["load", OLD]) == (OLD, 2)


def test_a_replica_whose_engine_dies_during_a_download_is_unready_at_once(loop, serving):
    serving.supervisor.assign(replica(NEW))
    loop.advance(0.5)
    serving.engine.die()
    assert not serving.status().ready


@pytest.mark.parametrize(("hangs", "source", "reason"), [(1, NEW, None), (2, OLD, "Killed")])
def test_a_load_beside_an_engine_that_hangs_gets_one_more_try(loop, serving, hangs, source, reason):
    serving.supervisor.assign(replica(NEW))
    for tries in range(hangs):
        while serving.loader.calls["load", NEW] == tries:
            loop.advance(0.1)
        serving.engine.die(has_hung=True)
    loop.advance(60)
    error = serving.status().error
    assert (serving.engine.source, error and error.reason) == (source, reason)


def seconds_down(loop, server):
    server.engine.die()
    died = loop.time()
    while not server.engine:
        # The operator's writes must not cut the wait short.
        server.supervisor.assign(replica(others_serve=not server.status().others_serve))
        loop.advance(0.25)
    return round(loop.time() - died - 0.1)


def test_engines_that_keep_dying_at_once_are_restarted_ever_later_until_one_lasts(loop, serving):
    assert [seconds_down(loop, serving) - 2 for _ in range(12)] == [0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert serving.status().events[-1].message.endswith("Starting another in 60 s.")
    loop.advance(11)
    assert seconds_down(loop, serving) == 2


@pytest.mark.parametrize("assignment", [replica(NEW), replica(attempt=1), None])
def test_an_edit_does_not_wait_for_the_backoff(loop, serving, assignment):
    for _ in range(10):
        seconds_down(loop, serving)
    serving.engine.die()
    loop.advance(1)
    edited = loop.time()
    assert loop.run(serving.supervisor.settle(assignment)) is None
    assert loop.time() - edited < 6


@pytest.fixture
def marker(loop, serving):
    """The state folder of a server that was killed while it loaded NEW."""
    serving.supervisor.assign(assignment_for(NEW, attempt=3))
    loop.advance(2)
    return serving.kill()


def restart(loop, state, assignment, seconds=10):
    server = FakeServer(loop, state=state)
    server.supervisor.assign(assignment)
    loop.advance(seconds)
    return server


def test_the_fallback_serves_after_every_restart_until_the_model_is_asked_for_anew(loop, marker):
    server = restart(loop, marker, assignment_for(NEW))
    for seconds in 10, 0.5, 10:
        server.host.stop()
        loop.advance(1)
        server = restart(loop, server.kill(), assignment_for(NEW), seconds)
        server.supervisor.assign(replica(NEW))
        loop.advance(0.1)
    assert (server.engine.source, server.status().error.reason, server.loader.calls["load", NEW]) == (OLD, "Killed", 0)
    assert loop.run(server.supervisor.settle(assignment_for(NEW, attempt=1))) is None
    assert restart(loop, server.kill(), assignment_for(NEW)).engine.source == NEW


def test_a_return_to_the_fallback_clears_the_marker(loop, marker):
    server = restart(loop, marker, assignment_for(NEW))
    loop.run(server.supervisor.settle(assignment_for(OLD)))
    assert server.state == {}


def test_another_strategy_asks_for_the_model_anew_even_while_the_server_is_down(loop, marker):
    assert restart(loop, marker, assignment_for(NEW, rollout={"strategy": "Replace"})).engine.source == NEW


def test_a_fallback_that_cannot_be_fetched_at_first_is_tried_again(loop, marker):
    server = restart(loop, marker, assignment_for(NEW), seconds=0)
    server.loader.faults["prepare", OLD] = ModelError("HubUnreachable", "It is down.")
    loop.advance(5)
    server.loader.faults.clear()
    loop.advance(20)
    assert server.engine.source == OLD


def test_a_model_from_the_command_line_is_refused_only_once(loop, marker):
    server = FakeServer(loop, state=marker)
    loop.run(ModelManager(server.host, assignment_for(NEW)).start())
    assert (server.status().error.reason, server.state) == ("Killed", {})
