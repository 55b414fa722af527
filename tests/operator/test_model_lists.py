"""Each entry of spec.models rolls out by itself."""

import json
from collections import Counter
from datetime import timedelta

import pytest

from hotseat_spec.server_status import ServerEvent
from tests.operator.list_world import ListWorld, entry
from tests.operator.world import START

LATER = START + timedelta(hours=2)


def everywhere(world, name, state="Loaded"):
    for pod in world.pods:
        world.load(pod, name, state)


def test_a_list_is_ready_once_each_model_has_passed_at_its_home():
    world = ListWorld(replicas=2, model=None, models=[entry("x"), entry("y")])
    world.step()
    world.start("a")
    world.start("b")
    world.step()
    assert (world.sources("x"), world.sources("y")) == ({"a": "org/x"}, {"b": "org/y"})
    world.load("a", "x", "Parked", commit="c1")
    world.step()
    assert set(world.sources("x")) == {"a", "b"} and world.pods["b"].assigned_models["x"].wanted.commit == "c1"
    assert (world.status.phase, world.model("y").phase) == ("Starting", "Starting")

    status = world.settle()
    assert world.headline() == ("Serving", "Serving 2 models.")
    assert (status.model, status.placement) == ("x,y (1 Loaded, 1 Parked)", "x=Parked(a) y=Loaded(b)")
    assert (world.model("x").parked, world.model("y").loaded) == (("a",), ("b",))
    assert "spec://" not in json.dumps({**status.to_fields(), "lastGood": None})


def test_an_edit_goes_to_the_canary_then_to_unloaded_pods_at_once_and_to_loaded_ones_in_turn():
    world = ListWorld.serving("abcd", "xy")
    for pod, state in ("b", "Parked"), ("c", "Loaded"), ("d", "Unloaded"):
        world.load(pod, "x", state)
    others = {pod: world.pods[pod].assigned_models["y"] for pod in world.pods}

    world.edit_entry("x", "org/new")
    assert world.sources("x") == {"a": "org/new", "b": "org/x", "c": "org/x", "d": "org/x"}
    assert world.initial().models[0].wanted.model.source == "org/x"
    assert world.headline() == ("Switching", "Switching model x.")
    world.read()
    world.load("a", "x")
    world.step()
    assert world.sources("x") == {"a": "org/new", "b": "org/new", "c": "org/x", "d": "org/new"}
    assert world.model("x").source == "org/x"

    assert world.settle().phase == "Ready"
    assert world.model("x").source == world.initial().models[0].wanted.model.source == "org/new"
    assert world.pods["d"].models["x"].state == "Unloaded"
    assert others == {pod: world.pods[pod].assigned_models["y"] for pod in world.pods}


def test_a_bad_entry_goes_back_while_another_edit_goes_on():
    world = ListWorld.serving("ab", "xyz")
    world.edit(models=[entry("x", "bad/x"), entry("y", "org/new"), entry("z")])
    world.refuse("a", "x")
    (event,) = world.step().events
    assert (event.type, event.reason) == ("Warning", "BadWeights")
    assert event.message == "Returning x to org/x: Model x: The file is cut short."
    world.settle()
    assert world.headline() == ("BadWeights", "Model x: The file is cut short.")
    assert set(world.sources("x").values()) == {"org/x"} and world.model("y").source == "org/new"

    world.edit_entry("w", "bad/w")
    world.refuse(world.model("w").home, "w")
    (event,) = world.step().events
    assert event.message == "Model w: The file is cut short. Also stalled (1): model x."
    assert world.sources("w") == {} and world.initial().models[-1].failure.reason == "BadWeights"
    assert world.model("w").state == "Failed"

    world.remove_entry("w")
    world.edit_entry("x")
    assert world.settle().phase == "Ready"


@pytest.mark.parametrize(
    ("edit", "retries"),
    [
        ({"router": {"replicas": 3}, "scaleToZero": {"after": "1h"}, "sharing": {"idleTimeout": 60}}, False),
        ({"replicas": 2, "rollout": {"maxUnavailable": 2}, "server": {"logPrompts": True}}, False),
        ({"models": [entry("y", "org/new"), entry("x", "bad/x")]}, False),
        ({"models": [entry("x", "bad/x", nonce="2"), entry("y")]}, True),
        ({"rollout": {"loadTimeout": 5}}, True),
        ({"engine": {"maxNumSeqs": 5}}, True),
        ({"credentials": {"secretName": "hub"}}, True),
    ],
)
def test_only_an_edit_of_the_entry_or_of_what_it_inherits_retries_it(edit, retries):
    world = ListWorld.serving("a", "xy")
    world.edit_entry("x", "bad/x")
    world.settle()
    plan = world.edit(**edit)
    assert (world.model("x").failure is None) == retries
    assert retries or not plan.events


def test_sharing_reaches_the_pods_and_replaces_none():
    world = ListWorld.serving("a", "x")
    template, attempt = world.template, world.status.attempt
    world.edit(sharing={"idleTimeout": 60}, router={"replicas": 1})
    assert (world.assigned("a").sharing.idle_timeout, world.template, world.status.attempt) == (60, template, attempt)


def test_a_transient_fault_stalls_until_it_clears():
    world = ListWorld.serving("ab", "x")
    world.edit_entry("x", "org/new")
    world.refuse("a", "x", "HubUnreachable", transient=True)
    world.step()
    world.step(now=LATER)
    assert (world.headline()[0], world.model("x").failure) == ("HubUnreachable", None)
    world.load("a", "x")
    assert world.settle().phase == "Ready"


def test_a_transient_fault_that_only_a_request_would_retry_stalls_nothing():
    world = ListWorld.serving("ab", "xy")
    world.refuse("b", "x", "HubUnreachable", transient=True)
    assert world.step().status.phase == "Ready"


def two_switches():
    world = ListWorld.serving("a", "xy")
    world.edit(models=[entry("x", "org/x2"), entry("y", "org/y2")])
    world.work_on("a", "y")
    world.step()
    return world


def failures(world):
    return {model.name: model.failure.reason for model in world.status.models if model.failure}


def test_a_timeout_counts_against_the_model_at_work_and_not_the_one_that_waits():
    world = two_switches()
    assert (world.model("x").progress, world.model("y").progress) == (None, "Downloaded 50% of 2.0 GiB")
    world.step(now=LATER)
    world.step()
    assert failures(world) == {"y": "Timeout"}
    world.step(now=LATER + timedelta(hours=2))
    assert failures(world) == {"x": "Timeout", "y": "Timeout"}


def test_a_kill_counts_against_the_model_that_the_next_server_names():
    world = two_switches()
    world.change("a", deaths=1, server=None, ready=False)
    world.step()
    assert failures(world) == {}
    world.refuse("a", "x", "Killed", transient=True)
    world.settle()
    assert (failures(world), world.model("y").source) == ({"x": "Killed"}, "org/y2")


def test_a_kill_counts_against_the_only_model_that_switches():
    world = ListWorld.serving("a", "xy")
    world.edit_entry("x", "org/new")
    world.step()
    world.change("a", deaths=1, server=None, ready=False, last_exit="with code 137.")
    world.step()
    assert (failures(world), world.sources("x")) == ({"x": "Killed"}, {"a": "org/x"})


@pytest.mark.parametrize(("evicted", "failed"), [((("a", "No disk."),), {"y": "Evicted"}), ((), {})])
def test_an_evicted_canary_fails_its_model_and_a_deleted_one_is_succeeded(evicted, failed):
    world = two_switches()
    world.replace_pod("a", "b")
    world.step(evicted=evicted)
    world.settle()
    assert (failures(world), world.model("x").source) == (failed, "org/x2")


def test_a_pause_and_a_partition_hold_back_edits_but_no_rollback():
    world = ListWorld.serving("abc", "xy")
    everywhere(world, "x")
    world.edit(models=[entry("x", "org/new"), entry("y")], rollout={"paused": True})
    assert (world.settle().phase, set(world.sources("x").values())) == ("Paused", {"org/x"})
    world.edit(rollout={"partition": 2})
    world.settle()
    assert (world.headline()[0], Counter(world.sources("x").values())["org/new"]) == ("Partitioned", 2)

    world.edit(models=[entry("x"), entry("y")], rollout={"paused": True})
    assert Counter(world.sources("x").values())["org/new"] == 1
    assert world.settle().phase == "Ready"


def test_a_renamed_entry_keeps_its_commit_and_its_vector_space():
    world = ListWorld.serving("a", "x")
    world.edit_entry("e")
    world.load("a", "e", commit="c1", vector_space="space")
    world.settle()
    world.edit(models=[entry("x"), entry("f", "org/e")])
    renamed = world.pods["a"].assigned_models["f"]
    assert (renamed.wanted.commit, renamed.vector_space, world.status.phase) == ("c1", "space", "Starting")
    world.settle()

    world.edit(models=[entry("x"), entry("g", "org/e", aliases=["f"])])
    assert world.initial().models[1].previous.aliases == ("f",)


def test_an_earlier_alias_yields_to_the_entry_that_takes_it():
    world = ListWorld.serving("a", "xy")
    for aliases in ["old", "kept"], []:
        world.edit_entry("x", aliases=aliases)
        world.settle()
    world.edit_entry("y", aliases=["old"])
    assert world.pods["a"].assigned_models["x"].previous.aliases == ("kept",)


def test_homes_are_balanced_and_only_as_many_move_as_must():
    world = ListWorld.serving("abc", [f"m{index}" for index in range(12)])
    before = world.homes()
    assert set(Counter(before.values()).values()) == {4}

    del world.pods["c"]
    world.settle()
    fewer = world.homes()
    assert Counter(fewer.values()) == {"a": 6, "b": 6}
    assert all(fewer[name] == home for name, home in before.items() if home != "c")

    world.start("d")
    world.settle()
    assert Counter(home for name, home in world.homes().items() if home != fewer[name]) == {"d": 4}
    assert all(model.state == "Loaded" for model in world.status.models)

    settled = world.homes()
    world.change("a", server=None, ready=False, deaths=1)
    world.step()
    assert world.homes() == settled


def test_parking_and_waking_write_no_annotation_and_the_status_only_now_and_then():
    world = ListWorld.serving("a", "xy")
    before = world.status
    world.tell("a", "x", state="Parked")
    plan = world.step(now=START + timedelta(seconds=1))
    assert (plan.status, plan.assign, plan.requeue_after) == (before, {}, 5)
    assert world.step(now=START + timedelta(seconds=6)).status.models[0].state == "Parked"


def test_a_server_event_names_its_model():
    world = ListWorld.serving("a", "xy")
    event = ServerEvent(time="t", reason="EngineDied", message="It died.", model="y")
    world.change("a", server=world.pods["a"].server.model_copy(update={"events": (event,)}))
    assert [each.message for each in world.step().server_events] == ["Pod a: Model y: It died."]


def test_last_good_revisions_of_many_specs_never_overflow_an_annotation():
    world, template = ListWorld.serving("a", "xyz"), "t" * 90_000
    for name in "xyz":
        world.edit_entry(name, chatTemplate=template)
        assert len(world.assigned("a").to_json()) < 230_000
        world.settle()
        reason = world.model(name).reason
        world.edit_entry(name, f"bad/{name}")
        world.settle()
    assert reason == "ListTooLong"


@pytest.mark.slow
def test_the_longest_list_on_fifty_pods_fits_the_api_servers_limits():
    pods, names = [f"{'p' * 60}{index}" for index in range(50)], [f"model-{index}" for index in range(256)]
    world = ListWorld.serving(pods, names, rollout={"maxUnavailable": "100%"})
    for name, pod in world.pods.items():
        loaded = [each.model_copy(update={"state": "Loaded", "serving": each.wanted}) for each in pod.server.models]
        world.change(name, server=pod.server.model_copy(update={"models": tuple(loaded)}))
    world.edit(models=[entry(name, f"org/{'n' * 90}") for name in names])
    for name, home in world.homes().items():
        world.load(home, name)
    for _ in range(2):
        world.step()
        world.read()
    assert all(model.switches and model.loaded_replicas == 50 for model in world.status.models)
    assert len(json.dumps(world.status.to_fields())) < 600 * 1024
    assert max(len(pod.assignment.to_json()) for pod in world.pods.values()) < 200 * 1024
