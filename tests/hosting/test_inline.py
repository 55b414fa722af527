"""Inline loading: requests choose among a catalog, and the admin routes choose the owner's model."""

import asyncio
import gc
import weakref

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.inline import InlineLoading
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.http.errors import ApiError
from hotseat_server.metrics.server import Metrics
from tests.support.fake_engine import GIB, assignment_for

A, B, LARGE, OTHER = "org/a", "org/b", "org/large", "org/other"
BAD_WEIGHTS = ModelError("BadWeights", "They are bad.")


def holders(server):
    """The models that are loaded, and those that are parked."""
    return tuple(
        [each.source for each in server.loader.engines if each.is_parked is parked] for parked in (False, True)
    )


def metric(metrics, name):
    samples = (each for family in text_string_to_metric_families(metrics.render().decode()) for each in family.samples)
    return {each.labels["model_name"]: each.value for each in samples if each.name == name}


@pytest.fixture
def inline(loop, server):
    """A server with a catalog, none of which is loaded. LARGE does not fit beside another model."""
    catalog = {source: assignment_for(source) for source in (A, B, LARGE)}
    catalog["tuned"] = assignment_for(A, name="tuned", adapters=[{"name": "sql", "source": "org/sql"}])
    server.loader.sizes[LARGE] = 99 * GIB
    server.metrics, server.manager = Metrics(server.host), ModelManager(server.host, None)
    server.host.policy = InlineLoading(server.host, server.manager, catalog)
    server.tasks = [loop.create_task(server.manager.start())]
    loop.advance(1)
    return server


@pytest.fixture
def serving(loop, inline):
    assert loop.run(inline.ask(A)) == A
    loop.advance(10)
    return inline


def test_slots_start_empty_and_a_request_loads_its_own(loop, inline):
    assert (inline.status().phase, inline.status().ready, holders(inline)) == ("Idle", True, ([], []))
    with pytest.raises(ApiError, match="Valid names: org/a, org/b, org/large, tuned, sql"):
        loop.run(inline.ask(OTHER))
    waiting = loop.create_task(inline.ask(B))
    loop.advance(0.5)
    assert (inline.status().phase, inline.status().ready, inline.status().wanted.source) == ("Preparing", True, B)
    with pytest.raises(ApiError, match="No model is loaded"):
        loop.run(inline.ask())
    assert (loop.run(waiting), loop.run(inline.ask()), holders(inline)) == (B, B, ([B], []))


def test_an_empty_host_with_an_empty_catalog_is_not_ready(loop, server):
    manager = ModelManager(server.host, None)
    server.host.policy = InlineLoading(server.host, manager, {})
    loop.run(manager.choose(None))
    assert (server.status().phase, server.status().ready) == ("Idle", False)


@pytest.mark.parametrize(("source", "expected"), [(B, ([A, B], [])), (LARGE, ([LARGE], [A]))])
def test_a_request_that_names_no_model_gets_the_one_that_was_named_last(loop, serving, source, expected):
    waiting = loop.create_task(serving.ask(source))
    loop.advance(2)
    status = serving.status()
    assert (status.phase, status.ready, status.serving.source, status.wanted.source) == ("Loading", True, A, source)
    assert metric(serving.metrics, "hotseat_held_requests")[source] == 1
    assert (loop.run(waiting), loop.run(serving.ask()), holders(serving)) == (source, source, expected)
    assert next(iter(serving.host.listings())) == serving.status().models[0].name == source
    assert [loop.run(serving.ask(name)) for name in (A, None)] == [A, A]
    assert serving.loader.calls["load", A] == 1


def test_manifests_that_share_a_slot_are_each_answered_by_their_own_revision(loop, inline):
    async def revision(name):
        async with inline.host.acquire(name) as (model, _):
            return tuple(model.adapters)

    answers = loop.run(asyncio.gather(*(loop.create_task(revision(name)) for name in [A, "tuned", "sql", A] * 3)))
    assert answers == [(), ("sql",), ("sql",), ()] * 3


def test_a_bad_adapter_fails_only_its_own_manifest(loop, serving):
    serving.loader.faults["prepare_adapter", A] = ModelError("BadAdapter", "It is bad.")
    for _ in range(3):
        with pytest.raises(ApiError, match=r"cannot be loaded\. It is bad"):
            loop.run(serving.ask("tuned"))
    assert (loop.run(serving.ask(A)), serving.loader.calls["prepare_adapter", A]) == (A, 1)


@pytest.mark.parametrize("after", [0, 0.5, 2])
@pytest.mark.parametrize("is_admins", [False, True])
def test_a_bad_adapter_fails_no_request_that_waits_for_the_first_load_of_its_base(loop, inline, is_admins, after):
    inline.loader.faults["prepare_adapter", A] = ModelError("BadAdapter", "It is bad.")
    waiting = loop.create_task(inline.ask(A))
    loop.advance(after)
    tuned = assignment_for(A, adapters=[{"name": "sql", "source": "org/sql"}])
    bad = loop.create_task(inline.manager.choose(tuned) if is_admins else inline.ask("tuned"))
    loop.advance(20)
    assert waiting.result() == A
    assert "It is bad" in str(bad.exception() or bad.result())


def test_after_an_admin_has_unloaded_a_model_its_source_is_resolved_anew(loop, inline):
    for commit in ("first", "second"):
        inline.loader.commit = commit
        assert (loop.run(inline.ask(A)), inline.status().serving.commit) == (A, commit)
        loop.run(inline.manager.choose(None))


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
    assert (serving.loader.calls["load", source], loop.run(serving.ask()), serving.loader.calls["load", A]) == (1, A, 1)
    serving.loader.faults.clear()
    loop.advance(30)
    assert loop.run(serving.ask(source)) == source


def test_while_the_old_model_comes_back_its_requests_are_held_and_the_failed_one_is_not_retried(loop, serving):
    serving.loader.faults["load", LARGE] = ModelError("StorageUnreachable", "It is down.")
    refused = loop.create_task(serving.ask(LARGE))
    loop.advance(2)
    assert (loop.run(serving.ask()), refused.exception().status) == (A, 503)
    assert serving.loader.calls["prepare", LARGE] == 1


def test_one_models_death_fails_no_other_models_load(loop, serving):
    waiting = loop.create_task(serving.ask(B))
    loop.advance(2)
    serving.engine.die()
    assert (loop.run(serving.ask()), loop.run(waiting)) == (A, B)


def test_the_owners_model_is_parked_for_a_request_and_replaced_by_the_next_choice(loop, serving):
    assert loop.run(serving.manager.choose(assignment_for(OTHER))) is None
    assert (loop.run(serving.ask(LARGE)), holders(serving)) == (LARGE, ([LARGE], [A, OTHER]))
    assert loop.run(serving.manager.choose(assignment_for(B))) is None
    assert (loop.run(serving.ask()), holders(serving)) == (B, ([B], [A, LARGE]))
    with pytest.raises(ApiError, match="not served here"):
        loop.run(serving.ask(OTHER))


def test_the_owners_model_joins_the_catalog_and_unloading_empties_the_host(loop, serving):
    assert loop.run(serving.manager.choose(assignment_for(OTHER))) is None
    assert [loop.run(serving.ask(name)) for name in (None, A, OTHER)] == [OTHER, A, OTHER]
    assert loop.run(serving.manager.choose(None)) is None
    assert (serving.status().phase, holders(serving), OTHER in serving.host.listings()) == ("Idle", ([], []), False)


def test_an_unloaded_model_leaves_no_tokenizer_behind(loop, serving):
    serving.status()
    tokenizer = weakref.ref(serving.host.peek(A).tokenizer)
    loop.run(serving.manager.choose(None))
    gc.collect()
    assert tokenizer() is None


def test_clients_of_different_models_take_turns_without_starving_thrashing_or_overrunning(loop, inline):
    answers = {A: 0, B: 0, LARGE: 0}

    async def client(source):
        while loop.time() < 300:
            assert await inline.ask(source) == source
            assert inline.host.engines.ledger.held_bytes < inline.loader.memory
            answers[source] += 1

    loop.run(asyncio.gather(*(loop.create_task(client(source)) for source in [*answers] * 2)))
    assert min(answers.values()) > max(answers.values()) / 3
    assert [inline.loader.calls["load", source] for source in answers] == [1, 1, 1]
