"""A list of models in one host. A fake prepares in 1 s, loads in 2 s, parks or wakes in 0.2 s and answers in 0.5 s."""

import asyncio
import gc
import weakref

import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_server.http.errors import ApiError
from tests.support.fake_engine import GIB, HANG, FakeServer, assignment_for, list_for

BAD_WEIGHTS = ModelError("BadWeights", "They are bad.")
PINNED = {"name": "p", "pinned": True}


def start(loop, server, sizes, *entries, seconds=60, **spec):
    """`sizes` is in GiB by name, of a host that has 100. With no `entries`, it also gives those."""
    server.loader.sizes |= {f"org/{name}": size * GIB for name, size in sizes.items()}
    server.host.assign(list_for(*(entries or sizes), **spec))
    loop.advance(seconds)


def states(server):
    """The first letter of each model's state, but a dot for Loading."""
    return "".join("." if model.state == "Loading" else model.state[0] for model in server.status().models)


def calls(server, step):
    return {source.removeprefix("org/"): n for (each, source), n in server.loader.calls.items() if each == step}


def ask(loop, server, *names):
    assert [loop.run(server.ask(name)) for name in names] == [f"org/{name}" for name in names]


def keep_busy(loop, server, name, seconds, waits=None):
    async def client(ends):
        while (began := loop.time()) < ends:
            await server.ask(name)
            if waits is not None:
                waits.append(loop.time() - began)

    return loop.create_task(client(loop.time() + seconds))


def test_all_that_fit_stay_loaded_and_run_at_once(loop, server):
    start(loop, server, {"a": 30, "b": 30, "c": 30})
    began = loop.time()
    loop.run(asyncio.gather(*(loop.create_task(server.ask(name)) for name in "abc")))
    assert (states(server), loop.time() - began, server.loader.shares_device) == ("LLL", 0.5, True)
    status = server.status()
    assert (status.phase, status.ready, status.serving.id, status.idle_seconds) == ("Serving", True, "models", 0)


def test_an_entry_answers_to_its_names_and_the_first_to_the_servers(loop, server):
    adapters = [{"name": "sql", "source": "org/sql"}]
    start(loop, server, {}, "a", {"name": "b", "aliases": ["bee"], "adapters": adapters})
    names = (None, "server", "a", "b", "bee", "sql", "b:sql")
    assert [loop.run(server.ask(name)) for name in names] == ["org/a"] * 3 + ["org/b"] * 4
    assert [server.host.peek(name).name_for(name) for name in names[:5]] == ["a", "a", "a", "b", "bee"]
    assert list(server.host.listings()) == ["a", "b", "bee", "sql"]
    for name in ("org/a", "a:sql"):
        with pytest.raises(ApiError, match="Valid names: a, b, bee, sql"):
            loop.run(server.ask(name))


def test_victims_are_the_least_recently_used_and_no_more_than_are_needed(loop, server):
    start(loop, server, {"small": 5, "a": 40, "b": 40, "c": 40})
    ask(loop, server, "small", "a", "b")
    loop.advance(5)
    ask(loop, server, "c")
    assert (states(server), set(calls(server, "load").values())) == ("LPLL", {1})


def test_a_pinned_model_is_never_parked_and_one_too_large_beside_it_says_so(loop, server):
    start(loop, server, {"p": 50, "a": 40, "b": 40, "big": 60}, "a", "b", "big", PINNED)
    ask(loop, server, "a", "b", "a")
    parks, began = calls(server, "park"), loop.time()
    with pytest.raises(ApiError, match=r"big cannot be loaded.*does not fit beside the pinned models"):
        loop.run(server.ask("big"))
    assert (states(server), loop.time(), "p" in parks) == ("LPFL", began, False)
    start(loop, server, {}, "a", "b", "big", "p")
    ask(loop, server, "big")


def test_a_busy_victim_stops_admitting_and_finishes_its_requests(loop, server):
    start(loop, server, {"a": 60, "b": 60})
    ask(loop, server, "a")
    server.loader.seconds["generate"] = 200
    running = loop.create_task(server.ask("a"))
    loop.advance(10)
    server.loader.seconds["generate"] = 1
    waiting = loop.create_task(server.ask("b"))
    loop.advance(1)
    late = loop.create_task(server.ask("a"))
    loop.advance(100)
    assert [(model.running, model.waiting) for model in server.status().models] == [(1, 1), (0, 1)]
    assert (loop.run(waiting), running.result(), late.done(), loop.run(late)) == ("org/b", "org/a", False, "org/a")


def test_a_victim_admits_again_when_the_request_that_wanted_its_memory_hangs_up(loop, server):
    start(loop, server, {"a": 60, "b": 60})
    ask(loop, server, "a")
    server.loader.seconds["generate"] = 200
    running, waiting = (loop.create_task(server.ask(name)) for name in "ab")
    loop.advance(10)
    waiting.cancel()
    server.loader.seconds["generate"] = 1
    ask(loop, server, "a")
    assert (running.done(), states(server)) == (False, "LP")


def test_a_big_model_gets_its_turn_among_small_busy_ones_without_thrashing(loop, server):
    start(loop, server, {"a": 30, "b": 30, "c": 30, "big": 95})
    server.loader.seconds |= {"wake": 4, "generate": 0.3}
    waits = []
    loop.run(asyncio.gather(*(keep_busy(loop, server, name, 200, waits) for name in ["a", "b", "c", "big"] * 2)))
    # A turn is a wake of 4 s and a stay of 8 s.
    assert max(waits) < 20
    assert 5 < calls(server, "wake")["big"] <= 200 / 24 + 2


@pytest.mark.parametrize("step", ["prepare", "load"])
def test_endless_downloads_and_loads_keep_no_other_model_waiting(loop, server, step):
    start(loop, server, {"a": 60, "b": 60})
    stuck = [f"stuck{number}" for number in range(8)]
    server.loader.faults = {(step, f"org/{name}"): HANG for name in stuck}
    start(loop, server, {}, "a", "b", *stuck)
    assert len(calls(server, step)) == 2 + 4
    server.host.assign(list_for("a", "b", *stuck, "new"))
    began = loop.time()
    ask(loop, server, "a", "b", "new")
    assert loop.time() - began < 8


@pytest.mark.parametrize("on_gpu", [False, True])
def test_past_host_memory_the_least_recently_used_is_unloaded_and_comes_back_on_its_commit(loop, server, on_gpu):
    server.loader.commit, server.loader.gpu_memory, server.loader.memory = "first", on_gpu and 100 * GIB, 100 * GIB
    server.loader.memory += on_gpu * 900 * GIB
    start(loop, server, dict.fromkeys("abcd", 60), sharing={"hostMemory": "130Gi"})
    ask(loop, server, "a")
    tokenizer = weakref.ref(server.host.peek("a").tokenizer)
    ask(loop, server, "b", "c", "d")
    gc.collect()
    assert (states(server), tokenizer(), server.host.peek("a")) == ("UPPL", None, None)
    assert "org/a" not in [revision.model.source for revision in server.loader.kept]
    assert server.host.listings()["a"].context == 64
    server.loader.commit = "second"
    ask(loop, server, "a")
    assert server.status().models[0].serving.commit == "first"


def test_on_a_gpu_copies_stay_within_the_containers_memory(loop, server):
    server.loader.gpu_memory, server.loader.memory = 80 * GIB, 110 * GIB
    start(loop, server, dict.fromkeys("abcd", 50))
    ask(loop, server, "a", "b", "c", "d")
    assert states(server) == "UPPL"


@pytest.mark.parametrize(("memory", "state", "copy"), [(100, "P", 70), (32, "P", 16), (12, "U", 0)])
def test_a_gpu_model_is_parked_without_its_cache_if_only_its_weights_fit_the_host(loop, server, memory, state, copy):
    loader = server.loader
    loader.gpu_memory, loader.memory, loader.cache_bytes, loader.sizes["org/a"] = (
        80 * GIB,
        memory * GIB,
        54 * GIB,
        70 * GIB,
    )
    server.host.assign(assignment_for("org/a", sharing={"idleTimeout": 60}))
    loop.advance(70)
    assert (states(server), server.status().models[0].parked_bytes // GIB) == (state, copy)
    assert loop.run(server.ask()) == "org/a"


def test_a_model_gives_up_its_prefix_cache_before_another_loses_its_copy(loop, server):
    server.loader.gpu_memory, server.loader.memory, server.loader.cache_bytes = 80 * GIB, 70 * GIB, 35 * GIB
    start(loop, server, dict.fromkeys("abc", 50))
    assert (states(server), set(calls(server, "load").values())) == ("PPL", {1})


def test_a_parked_process_ends_if_its_own_memory_is_needed(loop, server):
    server.loader.gpu_memory, server.loader.memory = 100 * GIB, 1000 * GIB
    start(loop, server, {"a": 10, "b": 10, "c": 10, "big": 93})
    ask(loop, server, "a", "b", "c", "big")
    assert states(server) == "UPPL"


@pytest.mark.parametrize("fault", [BAD_WEIGHTS, HANG, KeyError("a bug")])
@pytest.mark.parametrize("step", ["park", "wake"])
def test_a_model_that_cannot_be_moved_is_loaded_afresh(loop, server, step, fault):
    start(loop, server, {"a": 60, "b": 60})
    ask(loop, server, "a")
    server.loader.faults[step, "org/a"] = fault
    ask(loop, server, "b", "a")
    assert calls(server, "load") == {"a": 2, "b": 1}
    assert [(event.reason, event.model) for event in server.status().events] == [("ParkingFailed", "a")]


def test_a_dead_engine_leaves_the_server_ready_and_a_parked_one_is_not_restarted(loop, server):
    start(loop, server, {"a": 60, "b": 60})
    ask(loop, server, "a")
    for engine in server.loader.engines:
        engine.die()
    assert server.status().ready
    loop.advance(60)
    assert (states(server), calls(server, "load")) == ("LU", {"a": 2, "b": 1})


def test_idle_models_are_parked_and_stay_so_whatever_reads_the_host(loop, server):
    start(loop, server, {}, "a", "b", PINNED, seconds=10, sharing={"idleTimeout": "1m"})
    for _ in range(10):
        ask(loop, server, "a")
        server.host.listings(), server.host.peek("b"), server.status()
        loop.advance(30)
    assert (states(server), calls(server, "wake")) == ("LPL", {})
    loop.advance(600)
    assert (states(server), server.status().idle_seconds) == ("PPL", pytest.approx(630))
    # An idle host has no timer.
    assert not [timer for timer in loop._scheduled if not timer.cancelled()]


@pytest.mark.parametrize("host_memory", [None, 1])
def test_a_single_model_is_parked_or_unloaded_when_idle_and_still_counts_as_serving(loop, server, host_memory):
    server.host.assign(assignment_for("org/a", sharing={"idleTimeout": 60, "hostMemory": host_memory}))
    loop.advance(70)
    status = server.status()
    assert (status.phase, status.ready, status.serving.source) == ("Serving", True, "org/a")
    assert (states(server), list(server.host.listings())) == ("U" if host_memory else "P", ["org/a"])
    assert loop.run(server.ask()) == "org/a"


def test_free_memory_is_filled_without_evicting_or_fetching_the_whole_list(loop, server):
    start(loop, server, dict.fromkeys("abcdefgh", 40), preload=False, seconds=600)
    assert (states(server), calls(server, "park"), len(calls(server, "prepare"))) == ("LLUUUUUU", {}, 4)
    assert server.status().ready
    start(loop, server, {}, *"bcdefgh", preload=False)
    assert states(server) == "LLUUUUU"


@pytest.mark.parametrize("step", ["prepare", "load"])
def test_a_model_that_hangs_does_not_keep_the_server_from_getting_ready(loop, server, step):
    server.loader.faults[step, "org/a"] = HANG
    start(loop, server, {}, "a", "b", preload=False, seconds=90)
    assert (states(server), server.status().ready) == (".L", True)


def test_an_alias_moves_to_another_entry_once_that_serves_it(loop, server):
    start(loop, server, {}, {"name": "a", "aliases": ["best"]}, "b")
    server.loader.seconds["prepare"] = 100
    start(loop, server, {}, "a", {"name": "b", "source": "org/new", "aliases": ["best"]}, seconds=1)
    assert loop.run(server.ask("best")) == "org/a"
    loop.advance(200)
    assert loop.run(server.ask("best")) == "org/new"


def test_a_request_does_not_wait_for_a_load_that_only_fills_memory(loop, server):
    server.loader.faults["load", "org/a"] = HANG
    start(loop, server, {"a": 60, "b": 60}, preload=False, seconds=5)
    assert (states(server), server.status().ready) == (".U", False)
    ask(loop, server, "b")
    assert loop.time() < 10


def test_requests_go_before_preloads_which_still_get_their_turn(loop, server):
    sizes = dict.fromkeys("abcdefghij", 60)
    start(loop, server, sizes, seconds=0.1)
    waits = []
    busy = [keep_busy(loop, server, name, 400, waits) for name in "ij"]
    loop.advance(20)
    assert sum(model.serving is not None for model in server.status().models) <= 3
    loop.run(asyncio.gather(*busy))
    assert max(waits) < 15
    assert all(model.serving for model in server.status().models)


def test_a_server_is_not_ready_until_its_pinned_models_have_settled(loop, server):
    server.loader.faults["load", "org/p"] = HANG
    start(loop, server, {}, "a", PINNED, rollout={"loadTimeout": 100})
    ask(loop, server, "a")
    assert not server.status().ready
    loop.advance(60)
    assert (server.status().ready, states(server)) == (True, "LF")


def test_a_bad_model_is_not_retried_until_the_next_attempt(loop, server):
    server.loader.faults["load", "org/bad"] = BAD_WEIGHTS
    start(loop, server, {"a": 60, "bad": 60})
    for _ in range(20):
        with pytest.raises(ApiError, match=r"bad cannot be loaded\. They are bad"):
            loop.run(server.ask("bad"))
        loop.advance(200)
    assert (states(server), calls(server, "load")) == ("LF", {"a": 1, "bad": 1})
    server.loader.faults.clear()
    start(loop, server, {}, "a", "bad", attempt=1)
    assert (states(server), calls(server, "load")) == ("PL", {"a": 1, "bad": 2})


@pytest.mark.parametrize("preload", [False, True])
@pytest.mark.parametrize(("step", "most"), [("prepare", 70), ("load", 9)])
def test_a_transient_fault_backs_off_and_more_so_if_each_try_evicts(loop, server, preload, step, most):
    server.loader.faults[step, "org/b"] = ModelError("StorageUnreachable", "It is down.")
    start(loop, server, {"a": 60, "b": 60}, preload=preload)
    while loop.time() < 3600:
        with pytest.raises(ApiError, match="It is down"):
            loop.run(server.ask("b"))
        loop.advance(20)
    assert 3 < calls(server, step)["b"] <= most
    server.loader.faults.clear()
    loop.advance(900)
    ask(loop, server, "b")


@pytest.mark.parametrize("size", [10, 60])
def test_an_edit_disturbs_no_other_entry(loop, server, size):
    start(loop, server, {"a": 30, "b": size, "new": size, "gone": 1}, "a", "b", "gone")
    waits = []
    busy = keep_busy(loop, server, "a", 60, waits)
    running = loop.create_task(server.ask("gone"))
    loop.advance(0.1)
    server.host.assign(list_for("a", {"name": "b", "source": "org/new"}, "added", attempt=1))
    with pytest.raises(ApiError, match="'gone' is not served here"):
        loop.run(server.ask("gone"))
    loop.run(busy)
    assert (running.result(), loop.run(server.ask("b")), max(waits)) == ("org/gone", "org/new", pytest.approx(0.5))
    assert sorted(engine.source for engine in server.loader.engines) == ["org/a", "org/added", "org/new"]


@pytest.mark.parametrize("step", ["prepare", "load"])
@pytest.mark.parametrize("where", "LPU")
def test_a_bad_revision_goes_back_to_the_last_good_one_wherever_that_is(loop, server, where, step):
    spec = {"sharing": {"hostMemory": 1}} if where == "U" else {}
    start(loop, server, {"a": 60, "b": 60, "new": 60}, "a", "b", **spec)
    ask(loop, server, "a" if where == "L" else "b")
    assert states(server)[0] == where
    server.loader.faults[step, "org/new"] = BAD_WEIGHTS
    start(loop, server, {}, {"name": "a", "source": "org/new"}, "b", **spec)
    ask(loop, server, "b", "a", "b", "a")
    a = server.status().models[0]
    assert (a.serving.source, a.error.revision, calls(server, step)["new"]) == ("org/a", a.wanted.id, 1)


@pytest.mark.parametrize("host_memory", [None, 1])
def test_the_old_revision_gives_way_and_comes_back_while_the_new_one_downloads(loop, server, host_memory):
    spec = {"sharing": {"hostMemory": host_memory}}
    start(loop, server, {"a": 60, "b": 60}, **spec)
    server.loader.faults["prepare", "org/new"] = HANG
    start(loop, server, {}, {"name": "a", "source": "org/new"}, "b", **spec)
    ask(loop, server, "a", "b", "a", "b", "a")
    assert server.status().models[0].is_busy


def test_an_edit_of_an_unloaded_model_is_only_recorded_and_one_of_a_parked_model_is_checked(loop, server):
    start(loop, server, dict.fromkeys(["a", "b", "c", "new"], 60), *"abc", preload=False)
    ask(loop, server, "b")
    edited = [{"name": name, "source": "org/new"} for name in "ac"]
    start(loop, server, {}, edited[0], "b", edited[1], preload=False)
    a, _, c = server.status().models
    assert (a.serving, c.serving, c.state, c.is_busy, calls(server, "load")["new"]) == (
        a.wanted,
        None,
        "Unloaded",
        False,
        1,
    )
    assert loop.run(server.ask("c")) == "org/new"


def test_an_edit_of_adapters_keeps_a_parked_engine_and_parks_others_for_their_room(loop, server):
    start(loop, server, {"a": 45, "b": 45, "c": 45, "sql": 20}, *"abc")
    ask(loop, server, "b", "c")
    start(loop, server, {}, {"name": "a", "adapters": [{"name": "sql", "source": "org/sql"}]}, "b", "c")
    assert (states(server), loop.run(server.ask("sql")), calls(server, "load")["a"]) == ("LPP", "org/a", 1)


def test_an_entry_that_the_operator_gave_up_loads_nothing_until_that_is_withdrawn(loop, server):
    server.loader.faults["load", "org/b"] = BAD_WEIGHTS
    start(loop, server, {}, "a", "b")
    assignment, failure = server.host.assignment, server.status().models[1].error
    given_up = (assignment.models[0], assignment.models[1].model_copy(update={"failure": failure}))
    other = FakeServer(loop)
    other.host.assign(assignment.model_copy(update={"models": given_up}))
    loop.advance(60)
    assert (states(other), other.status().models[1].error, calls(other, "prepare")) == ("LF", failure, {"a": 1})
    other.host.assign(assignment)
    ask(loop, other, "b")


def test_an_entry_whose_load_keeps_killing_the_server_is_given_up_alone(loop):
    state = {}
    for expected in ("L.", "L.", "LF"):
        server = FakeServer(loop, state=state)
        server.loader.faults["load", "org/b"] = HANG
        start(loop, server, {}, "a", "b")
        assert states(server) == expected
        error, state = server.status().models[1].error, server.kill()
    assert (error.reason, error.transient) == ("Killed", False)


@pytest.mark.parametrize("has_fallback", [False, True])
@pytest.mark.parametrize("culprit", "ab")
def test_a_kill_during_several_loads_fails_only_the_model_that_causes_it(loop, culprit, has_fallback):
    assignment, state, reasons = list_for("a", "b", "c"), {}, set()
    fallback = {"fallback": assignment_for("org/old").wanted} if has_fallback else {}
    entries = tuple(entry.model_copy(update=fallback) for entry in assignment.models)
    for _ in range(4):
        server = FakeServer(loop, state=state)
        server.loader.seconds["load"] = 5
        server.host.assign(assignment.model_copy(update={"models": entries}))
        for _ in range(30):
            loop.advance(1)
            # The operator gives up on any model that reports a kill.
            reasons |= {(model.name, model.error.reason) for model in server.status().models if model.error}
            if has_killed := culprit in calls(server, "load"):
                break
        sources, state = [model.serving and model.serving.source for model in server.status().models], server.kill()
    assert (reasons, has_killed) == ({(culprit, "Killed")}, False)
    assert sources == [f"org/{name}" if name != culprit else "org/old" if has_fallback else None for name in "abc"]


def test_a_model_is_parked_only_once_its_memory_is_free(loop, server):
    server.loader.seconds["park"] = 20
    start(loop, server, {"a": 60}, seconds=20, sharing={"idleTimeout": 10})
    assert (states(server), calls(server, "park")) == ("L", {"a": 1})
    loop.advance(20)
    assert (states(server), server.host.engines.ledger.held_bytes < GIB) == ("P", True)


def kept(server):
    return {revision.model.source.removeprefix("org/") for revision in server.loader.kept}


def test_the_weight_cache_may_evict_a_parked_model_which_still_wakes_and_takes_adapters(loop, server):
    server.loader.commit = "first"
    start(loop, server, {"a": 60, "b": 60})
    for name in "ab":
        ask(loop, server, name)
        assert kept(server) == {name}
    server.loader.files_version["org/a"] += 1
    ask(loop, server, "a", "b")
    assert calls(server, "prepare") == {"a": 1, "b": 1}
    start(loop, server, {}, {"name": "a", "adapters": [{"name": "sql", "source": "org/sql"}]}, "b")
    assert (loop.run(server.ask("sql")), calls(server, "prepare")) == ("org/a", {"a": 2, "b": 1})


@pytest.mark.parametrize(("room", "expected"), [(2, "PPPPL"), (0, "FFFFF")])
def test_a_weight_cache_that_is_full_only_while_others_load_fails_no_preload(loop, server, room, expected):
    perform, fetched = server.loader.perform, set()

    async def perform_within_room(step, revision):
        await perform(step, revision)
        if step == "prepare":
            if len(kept(server) & fetched) >= room:
                raise ModelError("DiskFull", "The cache is full.")
            fetched.add(revision.model.source.removeprefix("org/"))

    server.loader.perform = perform_within_room
    start(loop, server, dict.fromkeys("abcde", 60), seconds=600)
    assert sorted(states(server)) == sorted(expected)
    assert not any(model.error and model.error.transient for model in server.status().models)


def test_fetching_the_old_revision_again_for_a_rollback_does_not_evict_the_new_one(loop, server):
    start(loop, server, {"a": 60, "new": 60}, "a")
    server.loader.files_version["org/a"] += 1
    start(loop, server, {}, {"name": "a", "source": "org/new"}, seconds=1.5)
    assert (calls(server, "prepare"), kept(server)) == ({"a": 2, "new": 1}, {"a", "new"})
    loop.advance(10)
    assert kept(server) == {"new"}


def test_stopping_lets_running_requests_finish_and_refuses_the_held_ones(loop, server):
    start(loop, server, {"a": 60, "b": 60})
    ask(loop, server, "a")
    server.loader.seconds["generate"] = 20
    running, held = (loop.create_task(server.ask(name)) for name in "ab")
    loop.advance(5)
    server.host.stop()
    assert (loop.run(running), str(held.exception())) == ("org/a", "The server is shutting down.")
    assert (server.status().phase, server.status().ready, server.running.done()) == ("Stopping", False, True)


@pytest.mark.parametrize("order", [1, -1])
def test_going_between_one_model_and_a_list_is_refused(loop, server, order):
    for assignment in (assignment_for("org/a"), list_for("a"))[::order]:
        server.host.assign(assignment)
        loop.advance(10)
    assert "between spec.model and spec.models" in server.status().error.message
    assert loop.run(server.ask()) == "org/a"
