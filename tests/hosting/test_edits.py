"""Edits that leave the wanted revision alone, in the middle of its switch. A fake prepares in 1 s and loads in 2 s."""

import pytest

from hotseat_engine.api.errors import ModelError
from tests.support.fake_engine import HANG, assignment_for

OLD, NEW = "org/old", "org/new"
CHECKS = [{"prompt": "a", "expect": "org/"}]
NEVER = [{"prompt": "a", "expect": "never"}]
during_each_step = pytest.mark.parametrize("after", [0.5, 2, 3.2], ids=["download", "load", "checks"])


@pytest.fixture
def edit(loop, server):
    """Edits a switch from OLD to NEW after some seconds, and returns what serves in the end and why NEW does not."""

    def edit(after, first, second, **fields):
        loop.run(server.supervisor.settle(assignment_for(OLD)))
        server.supervisor.assign(assignment_for(NEW, rollout={"checks": CHECKS} | first))
        loop.advance(after)
        edited = assignment_for(NEW, attempt=1, rollout={"checks": CHECKS} | first | second)
        server.supervisor.assign(edited.model_copy(update=fields))
        loop.advance(30)
        status, calls = server.status(), server.loader.calls
        assert calls["prepare", NEW] == 1 >= calls["load", NEW]
        assert status.error is None or status.error.attempt == 1
        return status.serving.source, status.error and status.error.reason

    return edit


@during_each_step
@pytest.mark.parametrize("strategy", ["Overlap", "Replace"])
def test_new_limits_restart_nothing(server, edit, after, strategy):
    limits = {"holdTimeout": 7, "drainTimeout": 7, "maxHeldRequests": 7, "loadTimeout": 7, "strategy": "Auto"}
    assert edit(after, {"strategy": strategy}, limits, cache_size=2**40) == (NEW, None)
    assert server.host.default.gate.limits.hold_timeout == 7


@during_each_step
@pytest.mark.parametrize("strategy", ["Overlap", "Replace"])
@pytest.mark.parametrize(("first", "second", "end"), [(CHECKS, NEVER, (OLD, "CheckFailed")), (NEVER, [], (NEW, None))])
def test_the_latest_checks_decide(edit, after, strategy, first, second, end):
    assert edit(after, {"checks": first, "strategy": strategy}, {"checks": second}) == end


@during_each_step
def test_a_longer_load_timeout_saves_the_load(edit, after):
    assert edit(after, {"loadTimeout": 2.3}, {"loadTimeout": 3}) == (NEW, None)


@during_each_step
def test_a_shorter_load_timeout_ends_the_load(server, edit, after):
    server.loader.faults["generate", NEW] = HANG
    assert edit(after, {}, {"loadTimeout": 1}) == (OLD, "Timeout")


@during_each_step
def test_the_operators_vector_space_reaches_the_switch(server, edit, after):
    server.loader.vector_spaces[NEW] = "new"
    assert edit(after, {}, {}, vector_space="old") == (OLD, "EmbeddingChanged")


def test_an_embedding_change_may_be_allowed_during_the_download(server, edit):
    server.loader.vector_spaces |= {OLD: "old", NEW: "new"}
    assert edit(0.5, {}, {"allowEmbeddingChange": True}) == (NEW, None)


def test_the_strategy_may_change_during_the_download(server, edit):
    assert (edit(0.5, {}, {"strategy": "Replace"}), server.status().strategy) == ((NEW, None), "Replace")


@pytest.mark.parametrize("edited", [{"model": {"aliases": ["a"]}}, {"adapters": [{"name": "a", "source": "org/a"}]}])
def test_an_alias_or_an_adapter_does_not_cut_the_download_short(loop, server, edited):
    loop.run(server.supervisor.settle(assignment_for(OLD)))
    prepare, finished = server.loader.prepare, []

    async def watched(revision, *others):
        prepared = await prepare(revision, *others)
        finished.append(revision.id)
        return prepared

    server.loader.prepare = watched
    first, second = assignment_for(NEW), assignment_for(NEW, attempt=1, **edited)
    server.supervisor.assign(first)
    loop.advance(0.5)
    server.supervisor.assign(second)
    loop.advance(30)
    assert finished == [first.wanted.id, second.wanted.id]
    assert (server.status().serving.id, server.status().error) == (second.wanted.id, None)
    assert server.loader.calls["load", NEW] == 1


def test_a_load_that_fails_after_an_edit_is_not_repeated(server, edit):
    server.loader.faults["load", NEW] = ModelError("BadWeights", "They are bad.")
    assert edit(2, {"strategy": "Replace"}, {"holdTimeout": 7}) == (OLD, "BadWeights")


def test_a_revision_that_is_superseded_while_an_engine_restarts_is_never_fetched(loop, server):
    loop.run(server.supervisor.settle(assignment_for(OLD)))
    server.engine.die()
    server.supervisor.assign(assignment_for(NEW))
    loop.advance(1)
    loop.run(server.supervisor.settle(assignment_for(OLD)))
    assert server.loader.calls["prepare", NEW] == 0
