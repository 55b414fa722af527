"""Changing the model in running pods."""

import json
from datetime import timedelta

import pytest

from hotseat_operator.planning.reasons import Explanation
from hotseat_spec.server_status import Failure, ServerStatus
from tests.operator.world import START, World, applied, moves

CHECKS = {"checks": [{"prompt": "a", "expect": "b"}]}


def test_new_resource_starts_its_pods_on_the_spec():
    world = World(rollout=CHECKS)
    assert applied(world.step()) == ["ConfigMap", "Service", "Deployment", "PodDisruptionBudget"]
    assert world.holding() == {"Reconciling"}
    assert (world.status.observed_generation, world.status.phase, world.status.ready) == (1, "Starting", "0/1")
    initial = world.initial()
    assert (initial.name, initial.wanted.model.source, initial.fallback) == ("chat", "org/old", None)
    assert len(initial.rollout.checks) == 1


def test_settled_resource_causes_no_writes():
    world = World.serving("a", "b")
    before = world.status.to_fields()
    plan = world.step(now=START + timedelta(days=1))
    assert (plan.events, plan.apply, plan.assign, plan.delete) == ((), (), {}, ())
    assert plan.status.to_fields() == before
    assert world.holding() == {"Ready", "Available"}


def test_pods_switch_one_at_a_time_and_the_deployment_is_untouched():
    world = World.serving("a", "b", "c")
    plan = world.edit("org/new")
    assert (moves(plan), "Deployment" in applied(plan)) == ({"a": "org/new"}, False)
    assert plan.assign["a"].assignment.fallback.model.source == "org/old"
    assert [event.reason for event in plan.events] == ["Switching"]
    assert world.holding() == {"Reconciling", "Available"}

    for current, following in ("a", "b"), ("b", "c"):
        assert moves(world.step()) == {}
        world.report(current, "Loading", serving=None)
        assert moves(world.step()) == {}
        world.succeed(current)
        assert moves(world.step()) == {current: "org/new", following: "org/new"}
        assert world.initial().wanted.model.source == "org/old"

    world.succeed("c")
    plan = world.step()
    assert world.holding() == {"Ready", "Available"}
    assert world.initial().wanted.model.source == world.status.last_good.revision.model.source == "org/new"
    assert [action.assignment.fallback.model.source for action in plan.assign.values()] == ["org/new"] * 3


def test_first_pod_pins_the_commit():
    world = World.serving("a", "b")
    assert world.edit("org/new").assign["a"].assignment.wanted.commit is None
    world.succeed("a", commit="abc")
    assert world.step().assign["b"].assignment.wanted.commit == "abc"
    del world.pods["a"]
    assert world.step().status.wanted.commit == "abc"
    world.succeed("b")
    world.step()
    assert world.initial().wanted.commit == "abc"


def test_failure_is_remembered_and_returns_every_pod():
    world = World.serving("a", "b", "c")
    world.edit("org/new", rollout=CHECKS)
    world.succeed("a")
    world.step()
    world.fail("b")
    plan = world.step()
    assert moves(plan) == dict.fromkeys("bc", "org/old")
    assert plan.assign["b"].assignment.rollout.checks == ()
    assert [(event.type, event.message) for event in plan.events] == [
        ("Warning", "Returning to org/old: The file is cut short.")
    ]

    world.succeed("b", "c")
    assert moves(world.step())["a"] == "org/old"
    world.succeed("a")
    world.step()
    assert moves(world.step()) == {}
    assert world.holding() == {"Stalled", "Available"}
    assert world.headline() == ("BadWeights", "The file is cut short.")
    assert (world.status.model, world.status.wanted.source) == ("org/old", "org/new")


def test_losing_the_pod_that_failed_does_not_make_the_revision_good():
    world = World.serving("a", "b")
    world.edit("org/new")
    world.succeed("a")
    world.step()
    world.fail("b")
    world.step()
    del world.pods["b"]
    assert world.step().status.last_good.revision.model.source == "org/old"


@pytest.mark.parametrize(
    ("edit", "retries"),
    [({"replicas": 2}, False), ({"rollout": {"loadTimeout": 60}}, True), ({"server": {"disableLogStats": True}}, True)],
)
def test_any_edit_but_replicas_tries_again(edit, retries):
    world = World.serving("a")
    attempt = world.edit("org/new").assign["a"].assignment.attempt
    world.fail("a")
    world.step()
    # The pod has not yet read the rollback, so it still reports the old attempt's error.
    world.edit(**edit)
    assert ("Stalled" not in world.holding()) == retries
    expected = ("org/new", attempt + 2) if retries else ("org/old", attempt + 1)
    assert (world.assigned("a").wanted.model.source, world.assigned("a").attempt) == expected


def test_transient_fault_stalls_but_leaves_the_pod_to_retry():
    world = World.serving("a", "b")
    world.edit("org/new")
    world.fail("a", transient=True)
    assert moves(world.step()) == {}
    assert world.holding() == {"Stalled", "Available"}
    world.succeed("a")
    assert moves(world.step())["b"] == "org/new"
    assert world.holding() == {"Reconciling", "Available"}


def test_revision_that_all_pods_serve_is_good_whatever_failed_before():
    world = World.serving("a")
    wanted = world.edit("org/new").assign["a"].assignment
    world.fail("a")
    world.step()
    world.change("a", assignment=wanted)
    world.succeed("a")
    assert world.step().status.failure is None
    world.succeed("a")
    world.step()
    assert world.holding() == {"Ready", "Available"}


def test_first_model_that_fails_is_reported_and_can_be_replaced_in_all_pods_at_once():
    world = World(replicas=2)
    world.step()
    for name in "ab":
        world.start(name)
        world.fail(name)
    world.step()
    assert world.holding() == {"Stalled"}
    assert moves(world.edit("org/new")) == {"a": "org/new", "b": "org/new"}
    assert world.holding() == {"Reconciling"}


@pytest.mark.parametrize("source", ["org/newer", "org/old"])
def test_later_edit_goes_first_to_the_pod_that_is_switching(source):
    world = World.serving("a", "b", "c")
    world.edit("org/new")
    world.succeed("a")
    world.step()
    world.report("b", "Loading", serving=None)
    plan = world.edit(source)
    assert {name for name in plan.assign if world.pods[name].server.serving is None} == {"b"}
    assert "a" not in plan.assign


def test_new_pod_does_not_risk_an_untried_revision_beside_the_canary():
    world = World.serving("b")
    world.edit("org/new")
    world.edit(replicas=2)
    world.start("a")
    assert moves(world.step()) == {}
    assert world.assigned("a").wanted.model.source == "org/old"
    world.succeed("b")
    assert moves(world.step()) == {"a": "org/new"}


def test_unschedulable_pod_is_reported_and_does_not_hold_up_a_switch():
    world = World.serving("b")
    world.edit(replicas=2)
    world.add("a", unschedulable=Explanation("Unschedulable", "No GPU."))
    assert moves(world.edit("org/new")) == {"b": "org/new"}
    world.succeed("b")
    world.step()
    assert world.status.last_good.revision.model.source == "org/new"
    assert (world.headline(), world.holding()) == (("Unschedulable", "No GPU."), {"Reconciling", "Available"})


def test_settings_go_to_all_pods_at_once_and_ready_waits_for_them():
    world = World.serving("a", "b")
    assert moves(world.edit(server={"disableLogStats": True})) == {"a": "org/old", "b": "org/old"}
    assert "Ready" not in world.holding()
    world.succeed("a", "b")
    assert world.step().status.phase == "Ready"


@pytest.mark.parametrize(
    ("change", "reason", "holding"),
    [
        ({"server": None}, "PodUnreachable", {"Reconciling", "Available"}),
        ({"server": None, "ready": False, "fault": Explanation("PodCrashing", "Exits.")}, "PodCrashing", {"Stalled"}),
        ({"terminating": True}, "Starting", {"Reconciling"}),
    ],
)
def test_ready_ends_when_a_pod_is_in_trouble(change, reason, holding):
    world = World.serving("a")
    healthy = world.pods["a"]
    world.change("a", **change)
    world.step()
    assert (world.headline()[0], world.holding()) == (reason, holding)
    world.pods["a"] = healthy
    assert world.step().status.phase == "Ready"


def test_assignment_that_a_server_cannot_read_stalls():
    world = World.serving("a")
    world.edit("org/new")
    error = Failure(reason="BadAssignment", message="Unknown field.")
    world.report("a", "Serving", world.pods["a"].server.serving, error=error)
    world.step()
    assert world.headline() == ("BadAssignment", "Unknown field.")


@pytest.mark.parametrize("arrives", [True, False])
def test_newer_server_with_an_unknown_phase_and_unknown_fields_is_followed(arrives):
    def report_as_newer(phase):
        fields = world.pods["a"].server.model_dump(mode="json")
        fields |= {"phase": phase, "racks": [{"state": "Warm"}], "wanted": fields["wanted"] | {"bytes": 1}}
        world.change("a", server=ServerStatus.model_validate_json(json.dumps(fields)))

    world = World.serving("a", "b")
    world.edit("org/new", rollout={"switchTimeout": 60})
    world.report("a", "Loading", serving=None, ready=False)
    report_as_newer("Waking")
    assert (moves(world.step()), world.status.phase, world.status.pods[0].phase) == ({}, "Switching", "Waking")
    if arrives:
        world.succeed("a")
        report_as_newer("Resting")
        assert moves(world.step())["b"] == "org/new"
    else:
        assert moves(world.step(now=START + timedelta(seconds=61)))["a"] == "org/old"
        assert world.headline()[0] == "Timeout"


def test_no_replicas_is_ready_but_proves_nothing():
    world = World(replicas=0)
    world.step()
    assert (world.holding(), world.status.last_good) == ({"Ready"}, None)


def test_transition_time_moves_only_with_the_status():
    world = World.serving("a")
    world.step(now=START + timedelta(hours=1))
    world.edit("org/new")
    assert world.status.condition("Available").last_transition_time == "2026-01-01T00:00:00Z"
    assert world.status.condition("Ready").last_transition_time == "2026-01-01T01:00:00Z"
    assert {condition.observed_generation for condition in world.status.conditions} == {2}


def test_pods_are_polled_often_only_while_they_switch():
    world = World.serving("a")
    settled = world.step().requeue_after
    switching = world.edit("org/new").requeue_after
    world.fail("a", transient=True)
    retrying = world.step().requeue_after
    world.fail("a")
    world.step()
    world.succeed("a")
    assert switching < 0.5 < retrying < settled == world.step().requeue_after


def test_detour_through_an_invalid_spec_counts_as_an_edit():
    world = World.serving("a")
    world.edit("org/new")
    world.fail("a")
    world.step()
    world.edit("pvc://")
    assert moves(world.edit("org/new")) == {"a": "org/new"}
