"""The real supervisor on fake engines. A fake prepares in 1 s, loads in 2 s and answers in 0.5 s."""

import asyncio

import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.client import EngineGone
from hotseat_server.hosting.states import State
from hotseat_server.http.errors import ApiError
from tests.support.fake_engine import GIB, HANG, FakeServer, assignment_for

OLD, NEW, THIRD = "org/old", "org/new", "org/third"
CHECKS = [{"prompt": "a", "expect": "org/"}]
NEVER = [{"prompt": "a", "expect": "never"}]
ADAPTERS = [{"name": "sql", "source": "org/sql"}]


@pytest.fixture
def serving(loop, server):
    assert loop.run(server.supervisor.settle(assignment_for(OLD))) is None
    return server


def phases(loop, server, seconds):
    """The phases that a reader of /status sees in that time."""
    seen = []
    for _ in range(int(seconds * 10)):
        loop.advance(0.1)
        if [phase := server.status().phase] != seen[-1:]:
            seen.append(phase)
    return seen


def outcome(server):
    """What serves, and why the wanted revision does not. The ledger must agree with the engines that exist."""
    status, engines = server.status(), server.loader.engines
    assert engines == ([server.engine] if status.serving else [])
    assert server.host.engines.ledger.held_bytes == sum(engine.prepared.plan.host_bytes for engine in engines)
    return status.serving and status.serving.source, status.error and status.error.reason


def with_fallback(assignment, source):
    return assignment.model_copy(update={"fallback": assignment_for(source).wanted})


def test_a_move_that_the_table_lacks_is_refused_and_stopping_is_final(server):
    with pytest.raises(RuntimeError, match="from STARTING to REPLACING"):
        server.supervisor._move(State.REPLACING)
    server.supervisor.stop()
    server.supervisor._move(State.SERVING)
    assert server.supervisor.state is State.STOPPING


def test_the_first_model_refuses_requests_until_it_has_loaded_and_passed_its_checks(loop, server):
    assert phases(loop, server, 1) == ["Starting"]
    server.supervisor.assign(assignment_for(OLD, rollout={"checks": CHECKS}))
    loop.advance(0.1)
    assert (server.status().ready, server.status().progress.step) == (False, "Downloading")
    with pytest.raises(ApiError, match="still loading"):
        loop.run(server.ask())
    assert phases(loop, server, 5) == ["Preparing", "Loading", "Checking", "Serving"]
    assert (loop.run(server.ask()), server.status().ready, server.status().progress) == (OLD, True, None)


def test_overlap_lets_the_old_engine_finish_its_requests_beside_the_new(loop, serving):
    serving.loader.seconds["generate"] = 5
    serving.supervisor.assign(assignment_for(NEW))
    loop.advance(2)
    early = loop.create_task(serving.ask())
    assert phases(loop, serving, 2) == ["Loading", "Draining"]
    assert serving.host.engines.ledger.held_bytes == 2 * GIB
    assert (loop.run(serving.ask()), early.result(), serving.status().strategy) == (NEW, OLD, "Overlap")
    assert outcome(serving) == (NEW, None)


def test_replace_stays_ready_and_holds_requests_for_the_new_model(loop, serving):
    serving.loader.seconds["generate"] = 2
    running = loop.create_task(serving.ask())
    serving.supervisor.assign(assignment_for(NEW, rollout={"strategy": "Replace"}))
    assert phases(loop, serving, 2.5) == ["Preparing", "Draining", "Loading"]
    assert (serving.status().ready, serving.status().serving, serving.loader.engines) == (True, None, [])
    assert (running.result(), loop.run(serving.ask())) == (OLD, NEW)


def test_replace_holds_requests_within_its_limits_and_cuts_off_at_the_drain_timeout(loop, serving):
    serving.loader.faults["generate", OLD] = HANG
    stuck = loop.create_task(serving.ask())
    rollout = {"strategy": "Replace", "drainTimeout": 30, "maxHeldRequests": 1, "holdTimeout": 20}
    serving.supervisor.assign(assignment_for(NEW, rollout=rollout))
    loop.advance(2)
    with pytest.raises(ApiError, match="was not ready within 20 s"):
        loop.run(serving.ask())
    held = loop.create_task(serving.ask())
    with pytest.raises(ApiError, match="1 requests are waiting already"):
        loop.run(serving.ask())
    with pytest.raises(EngineGone, match="did not finish within the 30 s"):
        loop.run(stuck)
    assert loop.run(held) == NEW


@pytest.mark.parametrize(
    ("size", "asked", "strategy", "expected"),
    [
        (98, "Auto", "Overlap", (NEW, None)),
        (99, "Auto", "Replace", (NEW, None)),
        (99, "Overlap", None, (OLD, "OutOfMemory")),
    ],
)
def test_the_ledger_decides_whether_two_engines_overlap(loop, serving, size, asked, strategy, expected):
    serving.loader.sizes[NEW] = size * GIB
    failure = loop.run(serving.supervisor.settle(assignment_for(NEW, rollout={"strategy": asked})))
    loop.advance(1)
    assert (serving.status().strategy, outcome(serving)) == (strategy, expected)
    assert failure is None or "need 1.0 GiB and 99.0 GiB, and do not fit in memory together" in failure.message


def test_a_switch_waits_for_an_engine_that_still_drains(loop, serving):
    serving.loader.seconds["generate"] = 8
    loop.create_task(serving.ask())
    loop.run(serving.supervisor.settle(assignment_for(NEW)))
    serving.supervisor.assign(assignment_for(THIRD))
    assert phases(loop, serving, 4) == ["Preparing", "Draining"]
    assert serving.loader.calls["load", THIRD] == 0
    loop.advance(5)
    assert outcome(serving) == (THIRD, None)


@pytest.mark.parametrize(("traffic_seconds", "leaves_for"), [(0, 3.5), (6, 7), (60, 15)])
def test_a_replica_that_has_peers_leaves_the_service_before_it_holds(loop, serving, traffic_seconds, leaves_for):
    async def traffic():
        for _ in range(2 * traffic_seconds + 1):
            await serving.ask()

    leave = assignment_for(NEW, rollout={"strategy": "Replace"}).model_copy(update={"mode": "leave"})
    serving.supervisor.assign(leave)
    loop.advance(1)
    loop.create_task(traffic())
    assert phases(loop, serving, leaves_for - 0.2) == ["Leaving"]
    assert (serving.status().ready, serving.engine.source) == (False, OLD)
    loop.advance(1)
    assert (serving.status().ready, serving.engine) == (False, None)
    loop.advance(3)
    assert (serving.status().ready, outcome(serving)) == (True, (NEW, None))


def test_a_replica_that_overlaps_never_leaves_the_service(loop, serving):
    serving.supervisor.assign(assignment_for(NEW).model_copy(update={"mode": "leave"}))
    while serving.engine.source == OLD:
        assert serving.status().ready
        loop.advance(0.1)


@pytest.mark.parametrize("strategy", ["Overlap", "Replace"])
@pytest.mark.parametrize(
    ("step", "fault", "reason"),
    [
        ("prepare", ModelError("ModelNotFound", "It is not there."), "ModelNotFound"),
        ("prepare_adapter", ModelError("BadAdapter", "It is bad."), "BadAdapter"),
        ("load", ModelError("BadWeights", "They are bad."), "BadWeights"),
        ("load", KeyError("a bug"), "EngineFailed"),
        ("load", HANG, "Timeout"),
        ("load_adapter", ModelError("OutOfMemory", "It is too large."), "OutOfMemory"),
        ("generate", EngineGone("It died."), "EngineFailed"),
        ("generate", HANG, "Timeout"),
    ],
)
def test_a_failure_at_any_step_fails_no_request_and_is_not_retried(loop, serving, strategy, step, fault, reason):
    async def traffic():
        return {await serving.ask() for _ in range(30)}

    serving.loader.faults[step, NEW] = fault
    answers = loop.create_task(traffic())
    rollout = {"strategy": strategy, "checks": CHECKS, "loadTimeout": 5}
    serving.supervisor.assign(assignment_for(NEW, adapters=ADAPTERS, rollout=rollout))
    loop.advance(600)
    assert (outcome(serving), answers.result()) == ((OLD, reason), {OLD})
    assert (serving.status().phase, serving.loader.calls[step, NEW], serving.state) == ("Serving", 1, {})


def test_a_rollback_is_not_held_to_the_timeout_or_the_checks_of_the_bad_edit(loop, serving):
    rollout = {"strategy": "Replace", "loadTimeout": "1ms", "checks": NEVER}
    loop.run(serving.supervisor.settle(assignment_for(NEW, rollout=rollout, server={"maxLength": 7})))
    assert outcome(serving) == (OLD, "Timeout")
    assert serving.host.serving.settings.max_length != 7


def test_a_rollback_that_fails_refuses_the_held_requests_and_is_retried(loop, serving):
    serving.loader.faults["load", OLD] = serving.loader.faults["load", NEW] = ModelError("BadWeights", "They are bad.")
    serving.supervisor.assign(assignment_for(NEW, rollout={"strategy": "Replace"}))
    loop.advance(2)
    with pytest.raises(ApiError, match=r"No model is loaded\. They are bad"):
        loop.run(serving.ask())
    assert (serving.status().phase, serving.status().ready) == ("Failed", False)
    serving.loader.faults.clear()
    loop.advance(10)
    assert outcome(serving) == (OLD, "BadWeights")


def test_replace_does_not_unload_a_model_that_could_not_come_back(loop, serving):
    engine = serving.engine
    serving.loader.files_version[OLD] += 1
    serving.loader.faults["prepare", OLD] = ModelError("ModelNotFound", "It is gone.")
    failure = loop.run(serving.supervisor.settle(assignment_for(NEW, rollout={"strategy": "Replace"})))
    assert ("could not come back" in failure.message, serving.engine) == (True, engine)


def test_another_attempt_retries_a_revision_that_failed(loop, serving):
    serving.loader.faults["prepare", NEW] = ModelError("ModelNotFound", "It is not there.")
    loop.run(serving.supervisor.settle(assignment_for(NEW)))
    serving.loader.faults.clear()
    assert loop.run(serving.supervisor.settle(assignment_for(NEW))).reason == "ModelNotFound"
    assert loop.run(serving.supervisor.settle(assignment_for(NEW, attempt=1))) is None


def test_a_transient_failure_is_retried_with_a_backoff_of_up_to_a_minute(loop, serving):
    serving.loader.seconds["prepare"] = 0
    serving.loader.faults["prepare", NEW] = ModelError("HubUnreachable", "It is down.")
    assert loop.run(serving.supervisor.settle(assignment_for(NEW))).transient
    loop.advance(1 + 2 + 4 + 8 + 16 + 32 + 60 + 60 + 0.5)
    assert serving.loader.calls["prepare", NEW] == 9
    serving.loader.faults.clear()
    loop.advance(65)
    assert outcome(serving) == (NEW, None)


def test_the_backoff_keeps_the_wait_that_a_source_asks_for(loop, serving):
    serving.loader.seconds["prepare"] = 0
    serving.loader.faults["prepare", NEW] = ModelError("HubUnreachable", "It is busy.", retry_after=200)
    loop.run(serving.supervisor.settle(assignment_for(NEW)))
    serving.loader.faults.clear()
    loop.advance(199)
    assert serving.loader.calls["prepare", NEW] == 1
    loop.advance(30)
    assert outcome(serving) == (NEW, None)


def test_a_new_pod_serves_the_fallback_with_no_checks_if_the_wanted_revision_fails(loop, server):
    loop.run(server.supervisor.settle(with_fallback(assignment_for(NEW, rollout={"checks": NEVER}), OLD)))
    assert outcome(server) == (OLD, "CheckFailed")
    assert loop.run(server.ask(OLD)) == OLD
    assert (
        loop.run(server.supervisor.settle(with_fallback(assignment_for(OLD, rollout={"checks": NEVER}), OLD))) is None
    )


@pytest.mark.parametrize(("after", "phase"), [(0.5, "Preparing"), (2, "Loading"), (3.2, "Checking")])
def test_a_newer_assignment_cancels_a_switch_that_has_not_stopped_the_old_engine(loop, serving, after, phase):
    engine = serving.engine
    serving.supervisor.assign(assignment_for(NEW, rollout={"checks": CHECKS}))
    loop.advance(after)
    assert serving.status().phase == phase
    serving.supervisor.assign(assignment_for(OLD))
    loop.advance(0.01)
    assert (serving.status().phase, outcome(serving), serving.engine) == ("Serving", (OLD, None), engine)


def test_a_newer_assignment_waits_for_a_replacement_that_holds_requests(loop, serving):
    serving.supervisor.assign(assignment_for(NEW, rollout={"strategy": "Replace"}))
    loop.advance(2)
    serving.supervisor.assign(assignment_for(THIRD))
    assert loop.run(serving.ask()) == NEW
    loop.advance(4)
    assert outcome(serving) == (THIRD, None)


def test_names_settings_and_adapters_change_on_the_running_engine(loop, serving):
    engine, rollout = serving.engine, {"strategy": "Replace"}
    loop.run(serving.supervisor.settle(assignment_for(OLD, {"aliases": ["a"]}, adapters=ADAPTERS, rollout=rollout)))
    assert (list(serving.host.listings()), engine.adapters.keys) == (["a", OLD, "sql"], {"org/sql"})
    loop.run(serving.supervisor.settle(assignment_for(OLD, adapters=ADAPTERS, server={"maxLength": 7})))
    assert (serving.loader.calls["prepare_adapter", OLD], serving.host.serving.settings.max_length) == (1, 7)
    loop.run(serving.supervisor.settle(assignment_for(OLD)))
    assert (serving.engine, engine.adapters.keys) == (engine, set())


def test_the_previous_names_answer_until_the_next_switch(loop, serving):
    loop.run(serving.supervisor.settle(assignment_for(NEW)))
    assert (list(serving.host.listings()), loop.run(serving.ask(OLD))) == ([NEW], NEW)
    loop.run(serving.supervisor.settle(assignment_for(THIRD)))
    assert loop.run(serving.ask(NEW)) == THIRD
    with pytest.raises(ApiError, match="'org/old' is not served here"):
        loop.run(serving.ask(OLD))


@pytest.mark.parametrize(("checks", "reason"), [(CHECKS, None), (NEVER, "CheckFailed")])
def test_checks_that_come_after_their_model_are_run_and_the_model_stays(loop, serving, checks, reason):
    loop.run(serving.supervisor.settle(assignment_for(OLD, rollout={"checks": checks})))
    assert (outcome(serving), serving.loader.calls["generate", OLD]) == ((OLD, reason), 1)


def test_a_bug_in_a_check_that_comes_after_its_model_is_reported_and_the_model_stays(loop, serving):
    serving.loader.faults["generate", OLD] = KeyError("a bug")
    loop.run(serving.supervisor.settle(assignment_for(OLD, rollout={"checks": CHECKS})))
    assert outcome(serving) == (OLD, "EngineFailed")


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_dead_engine_is_restarted_and_checked_again_only_if_its_files_changed(loop, server, overwritten):
    loop.run(server.supervisor.settle(assignment_for(OLD, rollout={"checks": CHECKS})))
    server.loader.files_version[OLD] += overwritten
    server.engine.die()
    assert (server.status().ready, loop.run(server.ask()), outcome(server)) == (True, OLD, (OLD, None))
    assert server.loader.calls["generate", OLD] == 2 + overwritten


def test_an_engine_that_cannot_restart_is_reported_and_retried(loop, serving):
    serving.loader.faults["load", OLD] = ModelError("BadWeights", "They are bad.")
    serving.engine.die()
    assert phases(loop, serving, 4) == ["Loading", "Failed", "Loading"]
    serving.loader.faults.clear()
    loop.advance(2)
    assert outcome(serving) == (OLD, None)


@pytest.mark.parametrize(("after", "expected"), [(0.5, (NEW, None)), (2, (OLD, "Killed")), (3.2, (OLD, "Killed"))])
def test_the_serving_engines_death_fails_a_load_beside_it_but_not_a_download(loop, serving, after, expected):
    serving.supervisor.assign(assignment_for(NEW, rollout={"checks": CHECKS}))
    loop.advance(after)
    serving.engine.die()
    assert loop.run(serving.ask()) == OLD
    loop.advance(60)
    assert outcome(serving) == expected


def test_while_the_old_engine_drains_its_death_is_no_loss_and_the_new_ones_is_made_good(loop, serving):
    old, serving.loader.faults["generate", OLD] = serving.engine, HANG
    stuck = loop.create_task(serving.ask())
    loop.run(serving.supervisor.settle(assignment_for(NEW)))
    serving.engine.die()
    assert (loop.run(serving.ask()), stuck.done()) == (NEW, False)
    new = serving.engine
    old.die()
    loop.advance(1)
    assert (type(stuck.exception()), serving.engine, outcome(serving)) == (EngineGone, new, (NEW, None))


def test_a_load_that_got_the_server_killed_is_not_tried_again(loop, serving):
    serving.supervisor.assign(assignment_for(NEW))
    loop.advance(2)
    restarted = FakeServer(loop, state=serving.kill())
    loop.run(restarted.supervisor.settle(assignment_for(NEW)))
    assert (outcome(restarted), restarted.loader.calls["load", NEW]) == ((OLD, "Killed"), 0)


def test_a_first_load_that_got_the_server_killed_is_tried_again(loop, server):
    server.supervisor.assign(assignment_for(NEW))
    loop.advance(2)
    restarted = FakeServer(loop, state=server.kill())
    assert loop.run(restarted.supervisor.settle(assignment_for(NEW))) is None


def test_the_weight_cache_keeps_the_last_good_revision_and_the_fallback(loop, serving):
    loop.run(serving.supervisor.settle(with_fallback(assignment_for(NEW), THIRD)))
    assert [revision.model.source for revision in serving.loader.kept] == [NEW, THIRD]


def test_an_unreadable_assignment_is_reported_and_changes_nothing(loop, serving):
    serving.host.reject("It is not YAML.")
    assert outcome(serving) == (OLD, "InvalidSpec")
    serving.host.assign(assignment_for(OLD))
    assert outcome(serving) == (OLD, None)


def test_unloading_lets_running_requests_finish(loop, serving):
    running = loop.create_task(serving.ask())
    serving.supervisor.assign(None)
    assert phases(loop, serving, 1) == ["Draining", "Idle"]
    assert (running.result(), outcome(serving), serving.loader.kept) == (OLD, (None, None), [])
    with pytest.raises(ApiError, match="An admin can load one"):
        loop.run(serving.ask())


def test_stopping_gives_up_a_replacement_and_refuses_the_held_requests(loop, serving):
    settling = loop.create_task(serving.supervisor.settle(assignment_for(NEW, rollout={"strategy": "Replace"})))
    loop.advance(2)
    held = loop.create_task(serving.ask())
    loop.advance(0.1)
    serving.host.stop()
    loop.run(asyncio.wait([held, settling, serving.running]))
    assert (settling.result().reason, str(held.exception())) == ("Stopping", "The server is shutting down.")
    assert (serving.status().phase, outcome(serving)) == ("Stopping", (None, None))
