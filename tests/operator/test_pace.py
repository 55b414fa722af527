"""How many pods switch at once, whether they leave the Service, and where a rollout stops."""

import json
from datetime import timedelta

import pytest

from hotseat_operator.planning.pods import evictions
from hotseat_operator.planning.reasons import Explanation
from hotseat_spec.manifest import SpecError, parse_spec
from hotseat_spec.server_status import Progress
from tests.operator.world import START, World, moves

BIGGER = {"limits": {"memory": "8Gi"}}
NO_ROOM = Explanation("Unschedulable", "No GPU.")


def modes(plan):
    return {name: action.assignment.mode for name, action in plan.assign.items()}


def deployment_pace(world):
    spec = world.deployment["spec"]
    return spec["strategy"]["rollingUpdate"]["maxUnavailable"], spec["paused"]


def replace_pod(world, old, new):
    del world.pods[old]
    world.start(new)
    world.step()
    world.succeed(new)
    return world.step()


@pytest.mark.parametrize(("allowed", "followers"), [(1, "b"), (2, "bc"), ("75%", "bcd"), ("10%", "b"), (9, "bcde")])
def test_canary_goes_alone_and_the_rest_within_the_budget(allowed, followers):
    world = World.serving(*"abcde")
    assert list(world.edit("org/new", rollout={"maxUnavailable": allowed}).assign) == ["a"]
    assert moves(world.step()) == {}
    world.succeed("a")
    assert modes(world.step()) == {"a": "hold"} | dict.fromkeys(followers, "leave")


@pytest.mark.parametrize("allowed", [0, "0%", "101%", "two"])
def test_budget_must_let_a_pod_switch(allowed):
    with pytest.raises(SpecError, match=r"spec\.rollout\.maxUnavailable"):
        parse_spec({"model": {"source": "org/old"}, "rollout": {"maxUnavailable": allowed}})


def test_only_pod_holds_and_one_of_several_leaves_until_it_is_the_last():
    assert modes(World.serving("a").edit("org/new")) == {"a": "hold"}
    world = World.serving("a", "b")
    assert modes(world.edit("org/new")) == {"a": "leave"}
    world.report("a", "Loading", serving=None, ready=False)
    assert modes(world.step()) == {}
    world.change("b", terminating=True)
    plan = world.step()
    assert (modes(plan), moves(plan)) == ({"a": "hold"}, {"a": "org/new"})


def test_next_pod_waits_until_the_service_has_the_last_one_back():
    world = World.serving("a", "b")
    world.edit("org/new")
    world.succeed("a")
    world.change("a", ready=False)
    assert "b" not in world.step().assign
    world.change("a", ready=True)
    assert "b" in world.step().assign


def test_pod_that_is_down_uses_the_budget_and_is_reassigned_at_once():
    world = World.serving("a", "b")
    world.change("b", ready=False, server=None, fault=Explanation("PodCrashing", "Exits."))
    assert moves(world.edit("org/new")) == {"b": "org/new"}


def test_pod_that_waits_for_a_departing_pods_gpu_uses_the_budget():
    world = World.serving("a", "b")
    world.change("b", terminating=True)
    world.add("c", unschedulable=NO_ROOM)
    assert moves(world.edit("org/new")) == {}


def test_assignment_is_repeated_if_the_kubelet_has_not_delivered_it():
    world = World.serving("a")
    world.edit("org/new")
    world.change("a", assigned_at=START)
    assert moves(world.step(now=START + timedelta(seconds=1))) == {}
    assert moves(world.step(now=START + timedelta(seconds=2))) == {"a": "org/new"}
    world.report("a", "Loading", serving=None)
    assert moves(world.step()) == {}


def test_operators_own_settings_reach_no_server():
    rollout = {
        "maxUnavailable": 2,
        "partition": 1,
        "paused": False,
        "switchTimeout": 9,
        "nonce": "x",
        "drainTimeout": 5,
    }
    assignment = World.serving("a").edit(rollout=rollout).assign["a"].assignment
    assert assignment.rollout.as_set() == {"drainTimeout": 5}
    assert assignment.model_fields_set.isdisjoint({"mode", "cache_size"})
    assert World.serving("a").edit(cache={"size": "1Ki"}).assign["a"].assignment.cache_size == 1024


def test_with_no_size_the_cache_keeps_within_the_pods_ephemeral_storage():
    def size(**spec):
        plan = World(resources={"limits": {"ephemeral-storage": "200G"}}, **spec).step()
        (config_map,) = (change.child for change in plan.apply if change.child["kind"] == "ConfigMap")
        return json.loads(config_map["data"]["assignment.json"]).get("cacheSize")

    own = {
        "volumes": [{"name": "own", "persistentVolumeClaim": {"claimName": "own"}}],
        "volumeMounts": [{"name": "own", "mountPath": "/var/cache/hotseat"}],
    }
    assert (size(), size(cache={"size": "1Ki"})) == (190 * 10**9, 1024)
    assert (size(cache={"claimName": "shared"}), size(pod=own)) == (None, None)


def test_partition_stops_the_rollout_even_if_only_the_canary_runs():
    world = World.serving("a", "b")
    world.edit("org/new", rollout={"partition": 1})
    assert world.status.phase == "Switching"
    world.succeed("a")
    assert "b" not in world.step().assign
    assert (world.status.phase, world.headline()[0]) == ("Paused", "Partitioned")
    assert world.holding() == {"Reconciling", "Available"}

    del world.pods["b"]
    world.step()
    world.start("c")
    assert (moves(world.step()), world.assigned("c").wanted.model.source) == ({}, "org/old")
    world.succeed("c")
    assert moves(world.edit(rollout={}))["c"] == "org/new"


def test_pause_lets_a_switch_end_but_starts_no_other():
    world = World.serving("a", "b")
    world.edit("org/new")
    assert world.edit(rollout={"paused": True}).status.phase == "Switching"
    world.succeed("a")
    assert "b" not in world.step().assign
    assert (world.status.phase, world.headline()[0]) == ("Paused", "Paused")
    assert moves(world.edit(rollout={"paused": False})) == {"b": "org/new"}


def test_pause_neither_stops_nor_clears_a_rollback():
    world = World.serving("a", "b")
    world.edit("org/new")
    world.edit(rollout={"paused": True})
    world.fail("a")
    assert moves(world.step())["a"] == "org/old"
    world.edit(rollout={})
    assert "Stalled" in world.holding()


def test_nonce_resolves_the_branch_again():
    world = World.serving("a")
    world.edit("org/new")
    world.succeed("a", commit="abc")
    pinned = world.step().assign["a"].assignment.wanted
    again = world.edit(rollout={"nonce": "2"}).assign["a"].assignment.wanted
    assert (pinned.commit, again.commit) == ("abc", None)
    assert again.id != pinned.id


def test_first_pods_that_resolved_different_commits_are_brought_to_one():
    world = World(replicas=2)
    world.step()
    world.start("a")
    world.start("b")
    world.step()
    world.succeed("a", commit="abc")
    world.succeed("b", commit="def")
    assert world.step().assign["b"].assignment.wanted.commit == "abc"
    assert "Ready" not in world.holding()


def test_container_that_dies_during_its_switch_fails_the_revision():
    world = World.serving("a")
    world.change("a", deaths=3)
    world.edit("org/new")
    assert world.step().status.failure is None
    world.change("a", deaths=4, last_exit="with code 137.", server=None, ready=False)
    assert moves(world.step()) == {"a": "org/old"}
    assert world.headline() == ("Killed", "While it switched to org/new, the container of pod a died with code 137.")


@pytest.mark.parametrize(("retrying", "reason"), [(False, "Timeout"), (True, "BadWeights")])
def test_deadline_spares_only_a_transient_fault(retrying, reason):
    world = World.serving("a")
    world.edit("org/new", rollout={"switchTimeout": "10m"})
    world.step()
    assert world.step(now=START + timedelta(seconds=600)).status.failure is None
    if retrying:
        world.fail("a", transient=True)
    assert moves(world.step(now=START + timedelta(seconds=601))) == ({} if retrying else {"a": "org/old"})
    assert world.headline()[0] == reason


def test_download_shows_in_the_status_in_ten_writes():
    world = World.serving("a")
    old = world.status.wanted.id
    world.edit("org/new")
    world.report("a", "Preparing", world.pods["a"].server.serving)
    written = []
    for done in range(100):
        progress = Progress(step="Downloading", done_bytes=done * 2**28, total_bytes=100 * 2**28)
        world.change("a", server=world.pods["a"].server.model_copy(update={"progress": progress}))
        if (status := world.step().status) not in written:
            written.append(status)
    (pod,) = written[4].pods
    assert len(written) == 10
    assert (pod.name, pod.phase, pod.revision, pod.progress) == ("a", "Preparing", old, "Downloaded 40% of 25.0 GiB")


def test_first_new_pod_comes_alone_and_the_rest_within_the_budget():
    world = World.serving(*"abcd")
    world.edit(resources=BIGGER, rollout={"maxUnavailable": 3})
    assert deployment_pace(world) == (1, False)
    replace_pod(world, "a", "e")
    assert deployment_pace(world) == (3, False)


def test_pause_and_partition_hold_back_new_pods_too():
    world = World.serving("a", "b")
    before = world.deployment["spec"]["template"]
    world.edit(resources=BIGGER, rollout={"paused": True})
    assert (world.deployment["spec"]["template"], world.status.phase) == (before, "Paused")
    world.edit(rollout={"partition": 1})
    assert deployment_pace(world) == (1, False)
    replace_pod(world, "a", "c")
    assert (deployment_pace(world), world.status.phase) == ((1, True), "Paused")
    world.edit(rollout={})
    assert deployment_pace(world) == (1, False)


def test_no_pod_is_replaced_while_another_is_switching():
    world = World.serving("a", "b")
    world.edit("org/new")
    assert moves(world.edit(resources=BIGGER)) == {"a": "org/old"}
    assert deployment_pace(world) == (1, True)
    world.report("a", "Loading", serving=None)
    world.step()
    assert deployment_pace(world) == (1, True)
    world.succeed("a")
    world.step()
    assert deployment_pace(world) == (1, False)


def test_pod_that_never_had_room_does_not_hold_up_a_new_template():
    world = World.serving("a")
    world.edit(replicas=2)
    world.add("b", unschedulable=NO_ROOM)
    world.step()
    world.edit(resources=BIGGER)
    assert deployment_pace(world) == (2, False)
    del world.pods["b"]
    world.add("c", unschedulable=NO_ROOM)
    world.facts["now"] = START + timedelta(hours=1)
    replace_pod(world, "a", "d")
    assert (world.status.failure, world.status.last_good.template.id) == (None, world.pods["d"].template)


@pytest.mark.parametrize("way_back", ["failure", "revert"])
def test_canary_stays_out_of_the_service_during_its_rollback(way_back):
    world = World.serving(*"abc")
    world.edit("org/new")
    world.report("a", "Loading", serving=None, ready=False)
    if way_back == "failure":
        world.fail("a")
    else:
        world.edit("org/old")
    for _ in range(2):
        world.step()
        assert (world.assigned("a").wanted.model.source, world.assigned("a").mode) == ("org/old", "leave")


def test_a_model_that_gets_its_pod_evicted_is_not_given_to_the_next():
    world = World.serving("a")
    world.edit("org/new")
    assert world.step(evicted=(("long-gone", "Low on memory."),)).status.failure is None
    del world.pods["a"]
    world.start("b")
    world.step(
        evicted=evictions([{"metadata": {"name": "a"}, "status": {"reason": "Evicted", "message": "No disk. "}}])
    )
    assert world.headline() == ("Evicted", "Pod a was evicted while it switched to org/new: No disk.")
    assert world.assigned("b").wanted.model.source == "org/old"


def test_a_new_pod_is_told_the_names_of_the_previous_revision():
    world = World.serving("a", model={"source": "org/old", "aliases": ["steady"], "dtype": "float16"})
    assert world.initial().previous is None
    world.edit("org/new")
    world.succeed("a")
    world.step()
    world.edit(replicas=2)
    assert world.initial().previous.as_set() == {"source": "org/old", "aliases": ["steady"]}


def test_rollback_is_not_blocked_by_replicas_that_have_no_room():
    world = World.serving("a", "b")
    good = world.pods["a"].template
    world.edit(resources=BIGGER, replicas=3)
    replace_pod(world, "a", "c")
    world.add("d", unschedulable=NO_ROOM)
    assert world.step(now=START + timedelta(hours=1)).status.failure.reason == "Unschedulable"
    del world.pods["d"]
    world.add("e", unschedulable=NO_ROOM)
    world.step()
    assert (world.pods["e"].template, deployment_pace(world)) == (good, (2, False))
