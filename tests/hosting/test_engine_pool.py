"""What the pool of engines is told, and what it survives."""

from tests.support.fake_engine import FakeServer, SimulatedLoop, assignment_for


def test_an_edit_of_the_step_timeout_reaches_the_loader_with_no_reload():
    with SimulatedLoop() as loop:
        server = FakeServer(loop)
        for settings, seconds in (({}, None), ({"stepTimeout": "2m"}, 120), ({}, None)):
            server.supervisor.assign(assignment_for("org/a", server=settings))
            loop.advance(10)
            assert (server.loader.step_timeout, server.loader.calls["load", "org/a"]) == (seconds, 1)


def test_an_observer_that_raises_does_not_leak_a_drained_engine():
    with SimulatedLoop() as loop:
        server = FakeServer(loop)
        server.host.events.on_engine_stop = lambda engine: 1 / 0
        for source in ("org/a", "org/b"):
            server.supervisor.assign(assignment_for(source))
            loop.advance(10)
        assert [engine.source for engine in server.loader.engines] == ["org/b"]
