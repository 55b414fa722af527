"""The ledger counts adapters, and an adapter that does not fit never reaches the serving engine."""

import pytest

from tests.support.fake_engine import GIB, assignment_for

A, B = "org/a", "org/b"


def tuned(*adapters, **spec):
    return assignment_for(A, adapters=[{"name": name, "source": f"org/{name}"} for name in adapters], **spec)


@pytest.fixture
def serving(loop, server):
    server.loader.sizes = {A: 40 * GIB, B: 40 * GIB, "org/one": 35 * GIB, "org/two": 35 * GIB}
    server.loader.commit = "first"
    assert loop.run(server.supervisor.settle(tuned())) is None
    assert loop.run(server.supervisor.settle(tuned("one"))) is None
    assert (server.host.engines.ledger.held_bytes, server.loader.calls["load", A]) == (75 * GIB, 1)
    return server


def test_an_adapter_that_does_not_fit_is_refused_while_the_engine_serves(loop, serving):
    engine = serving.engine
    failure = loop.run(serving.supervisor.settle(tuned("one", "two")))
    assert (failure.reason, "The adapters need 70" in failure.message) == ("OutOfMemory", True)
    assert (serving.engine, serving.loader.calls["load_adapter", A]) == (engine, 1)


def test_adapters_that_fit_only_a_new_engine_get_one_of_the_same_commit(loop, serving):
    serving.loader.commit = "second"
    assert loop.run(serving.supervisor.settle(tuned("two"))) is None
    status = serving.status()
    assert (status.strategy, status.adapters, status.serving.commit) == ("Replace", ("two",), "first")


@pytest.mark.parametrize(("adapters", "strategy"), [(["one"], "Replace"), ([], "Overlap")])
def test_adapters_count_in_the_choice_of_a_strategy(loop, serving, adapters, strategy):
    loop.run(serving.supervisor.settle(tuned(*adapters)))
    assert loop.run(serving.supervisor.settle(assignment_for(B))) is None
    assert serving.status().strategy == strategy
