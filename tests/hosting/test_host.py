"""A host with several slots: each with a model of its own, or taking turns under inline loading."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.history import SlotHistory, StateFolder
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.hosting.scheduler import ModelScheduler
from hotseat_server.http.errors import ApiError
from hotseat_server.metrics.server import Metrics
from tests.support.fake_engine import GIB, assignment_for

A, B, LARGE, OTHER = "org/a", "org/b", "org/large", "org/other"
BAD_WEIGHTS = ModelError("BadWeights", "They are bad.")


def holders(server):
    """The models that hold memory, and the GiB that the ledger counts."""
    return [engine.source for engine in server.loader.engines], server.host.engines.ledger.held_bytes // GIB


def metric(metrics, name):
    samples = (each for family in text_string_to_metric_families(metrics.render().decode()) for each in family.samples)
    return {each.labels["model_name"]: each.value for each in samples if each.name == name}


def test_slots_are_found_by_name_and_share_the_ledger_and_the_weight_cache(loop, server):
    second = server.host.add_slot(SlotHistory(StateFolder(None)))
    metrics, server.loader.sizes = Metrics(server.host), {B: 60 * GIB, OTHER: 45 * GIB}
    server.supervisor.assign(assignment_for(A, name="first"))
    loop.run(second.supervisor.settle(assignment_for(B, name="second")))
    assert [loop.run(server.ask(name)) for name in (None, "first", "second")] == [A, A, B]
    assert list(server.host.listings()) == ["first", A, "second", B]
    assert metric(metrics, "vllm:generation_tokens_total") == {"first": 2, "second": 1}

    # The new model would fit beside the old one alone, but not beside the other slot's too.
    failure = loop.run(server.supervisor.settle(assignment_for(OTHER, rollout={"strategy": "Overlap"})))
    assert (failure.reason, holders(server)) == ("OutOfMemory", ([A, B], 61))
    assert [revision.model.source for revision in server.loader.kept] == [A, B]


@pytest.fixture
def inline(loop, server):
    """A server with a catalog, none of which is loaded. LARGE does not fit beside another model."""
    catalog = {source: assignment_for(source) for source in (A, B, LARGE)}
    catalog["tuned"] = assignment_for(A, name="tuned", adapters=[{"name": "sql", "source": "org/sql"}])
    server.loader.sizes[LARGE] = 99 * GIB
    server.metrics, server.manager = Metrics(server.host), ModelManager(server.host, None)
    server.host.policy = ModelScheduler(server.host, server.manager, catalog)
    server.tasks = [loop.create_task(server.manager.start()), loop.create_task(server.host.policy.run())]
    loop.advance(1)
    return server


@pytest.fixture
def serving(loop, inline):
    assert loop.run(inline.ask(A)) == A
    loop.advance(10)
    return inline


def test_slots_start_empty_and_a_request_loads_its_own(loop, inline):
    assert (inline.status().phase, inline.status().ready, holders(inline)) == ("Idle", True, ([], 0))
    with pytest.raises(ApiError, match="Valid names: org/a, org/b, org/large, tuned, sql"):
        loop.run(inline.ask(OTHER))
    waiting = loop.create_task(inline.ask(B))
    loop.advance(0.5)
    assert (inline.status().phase, inline.status().ready, inline.status().wanted.source) == ("Preparing", False, B)
    with pytest.raises(ApiError, match="still loading"):
        loop.run(inline.ask())
    assert (loop.run(waiting), loop.run(inline.ask()), holders(inline)) == (B, B, ([B], 1))


def test_an_empty_host_with_an_empty_catalog_is_not_ready(loop, server):
    manager = ModelManager(server.host, None)
    server.host.policy = ModelScheduler(server.host, manager, {})
    loop.run(manager.choose(None))
    assert (server.status().phase, server.status().ready) == ("Idle", False)


@pytest.mark.parametrize(("source", "strategy", "meanwhile"), [(B, "Overlap", A), (LARGE, "Replace", None)])
def test_a_change_of_slots_reads_as_one_switch(loop, serving, source, strategy, meanwhile):
    waiting = loop.create_task(serving.ask(source))
    loop.advance(2)
    status = serving.status()
    assert (status.phase, status.ready, status.strategy, status.wanted.source) == ("Loading", True, strategy, source)
    assert (status.serving and status.serving.source) == meanwhile
    assert metric(serving.metrics, "hotseat_held_requests") == {A: 1}
    assert (loop.run(serving.ask()), loop.run(waiting)) == (meanwhile or source, source)
    assert holders(serving)[0] == [source]
    assert metric(serving.metrics, "vllm:generation_tokens_total") == ({A: 2, B: 1} if meanwhile else {A: 1, LARGE: 2})


def test_manifests_that_differ_only_in_adapters_share_a_slot_and_its_engine(loop, serving):
    assert (loop.run(serving.ask("sql")), serving.status().adapters, serving.loader.calls["load", A]) == (
        A,
        ("sql",),
        1,
    )


@pytest.mark.parametrize("source", [B, LARGE])
def test_a_model_that_fails_leaves_the_old_one_serving_and_cools_down(loop, serving, source):
    serving.loader.faults["load", source] = BAD_WEIGHTS
    for _ in range(3):
        with pytest.raises(ApiError, match=r"cannot be loaded\. They are bad"):
            loop.run(serving.ask(source))
        status = serving.status()
        assert (status.serving.source, status.wanted.source, status.error) == (A, A, None)
    assert (serving.loader.calls["load", source], holders(serving)) == (1, ([A], 1))
    serving.loader.faults.clear()
    loop.advance(30)
    assert loop.run(serving.ask(source)) == source


def test_while_the_old_model_comes_back_its_requests_are_held_and_the_failed_one_is_not_retried(loop, serving):
    serving.loader.faults["load", LARGE] = ModelError("StorageUnreachable", "It is down.")
    refused = loop.create_task(serving.ask(LARGE))
    loop.advance(2)
    assert (loop.run(serving.ask()), refused.exception().status) == (A, 503)
    assert serving.loader.calls["prepare", LARGE] == 1


@pytest.mark.parametrize(("after", "expected"), [(0.5, B), (2, A)])
def test_the_serving_engines_death_fails_another_slots_load_but_not_its_download(loop, serving, after, expected):
    waiting = loop.create_task(serving.ask(B))
    loop.advance(after)
    serving.engine.die()
    assert loop.run(serving.ask()) == A
    loop.advance(60)
    assert (bool(waiting.exception()), [engine.source for engine in serving.loader.engines]) == (
        expected == A,
        [expected],
    )


def test_a_slot_that_cannot_restart_stops_trying_when_another_takes_its_place(loop, serving):
    serving.loader.faults["load", A] = BAD_WEIGHTS
    serving.engine.die()
    loop.advance(2.5)
    serving.loader.seconds["load"] = 100
    assert (loop.run(serving.ask(LARGE)), serving.loader.calls["load", A]) == (LARGE, 2)


def test_an_old_model_whose_rollback_fails_is_retried_until_it_serves(loop, serving):
    serving.loader.faults["load", LARGE] = serving.loader.faults["load", A] = BAD_WEIGHTS
    with pytest.raises(ApiError, match="cannot be loaded"):
        loop.run(serving.ask(LARGE))
    status = serving.status()
    assert (status.phase, status.ready, status.wanted.source, holders(serving)) == ("Failed", False, A, ([], 0))
    serving.loader.faults.clear()
    loop.advance(4)
    assert (loop.run(serving.ask()), serving.loader.calls["load", LARGE]) == (A, 1)


def test_the_owners_model_joins_the_catalog_and_unloading_empties_the_host(loop, serving):
    assert loop.run(serving.manager.choose(assignment_for(OTHER))) is None
    assert [loop.run(serving.ask(name)) for name in (None, A, OTHER)] == [OTHER, A, OTHER]
    assert loop.run(serving.manager.choose(None)) is None
    assert (serving.status().phase, holders(serving), OTHER in serving.host.listings()) == ("Idle", ([], 0), False)


def test_clients_of_different_models_take_turns_without_starving_thrashing_or_overrunning(loop, inline):
    answers = {A: 0, B: 0, LARGE: 0}

    async def client(source):
        while loop.time() < 300:
            assert await inline.ask(source) == source
            assert inline.host.engines.ledger.held_bytes < inline.loader.memory
            answers[source] += 1

    loop.run(asyncio.gather(*(loop.create_task(client(source)) for source in [*answers] * 2)))
    assert min(answers.values()) > max(answers.values()) / 2
    # A load takes 3 s, and loads may take a third of the time, besides those for the last requests.
    assert sum(inline.loader.calls["load", source] for source in answers) <= 300 / 3 / 3 + 3
