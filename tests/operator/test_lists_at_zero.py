"""Scaling to zero and the router, with a list of models."""

import pytest

from hotseat_operator.planning.reasons import Explanation
from tests.operator.list_world import entry
from tests.operator.routed_world import AFTER, ZERO, RoutedListWorld

MODELS = [entry("a"), entry("b")]


def good(world):
    return {model.name: model.last_good and model.last_good.model.source for model in world.status.models}


def test_a_list_at_zero_is_ready_and_the_router_knows_its_names():
    world = RoutedListWorld.at_zero(models=[entry("a", aliases=["x"]), entry("b")], replicas=2)
    assert (world.holding(), world.step().requeue_after) == ({"Ready", "Available"}, 600)
    assert [(model.name, model.aliases) for model in world.routes.models] == [("a", ("x",)), ("b", ())]
    world.request()
    assert (world.settle().status.phase, world.count) == ("Ready", 2)


@pytest.mark.parametrize(
    ("name", "source", "phase", "expected"),
    [
        ("b", "org/new", "Ready", {"b": "org/new"}),
        ("b", "bad/new", "Stalled", {}),
        ("c", "org/new", "Ready", {"c": "org/new"}),
        ("c", "bad/new", "Stalled", {"c": None}),
    ],
)
def test_an_entry_that_is_edited_or_added_at_zero_is_tried_on_one_pod(name, source, phase, expected):
    world = RoutedListWorld.at_zero(models=MODELS, replicas=3)
    world.edit_entry(name, source)
    assert (world.count, "Ready" in world.holding()) == (1, False)
    assert (world.settle().status.phase, world.count, world.routes.no_pods) == (phase, 0, None)
    assert good(world) == {"a": "org/a", "b": "org/b"} | expected


def test_an_entry_is_proven_while_another_has_long_been_stalled():
    world = RoutedListWorld.at_zero(models=MODELS)
    world.edit_entry("a", "bad/a")
    world.settle()
    world.wait(AFTER * 10)
    world.edit_entry("b", "org/new")
    world.run_servers()
    world.step()
    (pod,) = world.pods
    world.work_on(pod, "b")
    world.wait(AFTER + 1)
    world.step()
    assert (world.settle().status.phase, world.count, good(world)) == ("Stalled", 0, {"a": "org/a", "b": "org/new"})


def test_removing_an_entry_starts_no_pod():
    world = RoutedListWorld.at_zero(models=MODELS)
    world.remove_entry("b")
    assert (world.count, world.status.phase, [model.name for model in world.routes.models]) == (0, "Ready", ["a"])


@pytest.mark.parametrize("rollout", [{"paused": True}, {"partition": 0}])
def test_a_pause_holds_back_an_edited_entry_and_not_a_new_one(rollout):
    world = RoutedListWorld.at_zero(models=MODELS, replicas=2)
    world.edit(models=[entry("a", "org/new"), entry("b"), entry("c")], rollout=rollout)
    assert (world.settle().status.phase, world.count) == ("Paused", 0)
    assert good(world) == {"a": "org/a", "b": "org/b", "c": "org/c"}


def test_a_list_of_which_nothing_loads_gives_up_its_pods_whatever_is_asked():
    world = RoutedListWorld(**ZERO, models=[entry("a", "bad/a")], replicas=2)
    world.settle()
    world.wait(AFTER + 1)
    world.request()
    world.settle()
    assert (world.count, world.holding(), "cut short" in world.routes.no_pods) == (0, {"Stalled"}, True)
    world.answer()
    world.wait(AFTER)
    world.edit_entry("a")
    assert (world.settle().status.phase, world.count, world.routes.no_pods) == ("Ready", 0, None)


def test_the_router_knows_both_kinds_of_name_on_the_way_to_a_list_and_leaves_after_the_way_back():
    world = RoutedListWorld.settled(model={"source": "org/a"})
    world.edit(model=None, models=MODELS)
    assert [(model.name, model.aliases) for model in world.routes.models][1:] == [("b", ()), ("chat", ("org/a",))]
    assert (world.settle().status.phase, len(world.routes.models), world.to_routers) == ("Ready", 2, True)
    world.edit("org/a", models=None)
    assert world.to_routers
    assert (world.settle().status.phase, world.to_routers, world.status.routing) == ("Ready", False, None)


def preloads(world, pod):
    return [name for name, model in world.pods[pod].assigned_models.items() if model.preload]


def start_pod(world):
    world.run_servers()
    world.step()
    (pod,) = world.pods
    return pod


def test_the_pod_that_proves_an_entry_is_to_load_no_other():
    world = RoutedListWorld.at_zero(models=[entry(name) for name in "abcd"], replicas=2)
    world.edit_entry("e")
    assert preloads(world, start_pod(world)) == ["e"]
    assert [model.phase for model in world.status.models] == ["Ready"] * 4 + ["Starting"]
    world.request()
    assert world.settle().status.phase == "Ready"
    assert sorted(name for pod in world.pods for name in preloads(world, pod)) == list("abcde")


def test_the_pod_that_proves_a_template_loads_every_entry():
    world = RoutedListWorld.at_zero(models=MODELS, replicas=2)
    world.edit(image="server:2")
    assert preloads(world, start_pod(world)) == ["a", "b"]
    assert (world.settle().status.phase, world.count, world.status.next_template) == ("Ready", 0, None)


def test_a_pod_that_starts_late_takes_over_the_models_that_still_wait():
    world = RoutedListWorld.at_zero(models=[entry(name) for name in "abcd"], replicas=2)
    world.request()
    world.step()
    world.start("first")
    world.add("late", unschedulable=Explanation("Unschedulable", "No GPU."))
    world.step()
    world.work_on("first", "d")
    world.start("late")
    world.read("late")
    world.step()
    assert (preloads(world, "first"), preloads(world, "late")) == (["a", "d"], ["b", "c"])


@pytest.mark.parametrize(("waited", "worked", "fails"), [(150, 90, False), (150, 110, True), (210, 0, True)])
def test_an_edit_after_a_wake_has_more_time_while_it_waits_for_other_models(waited, worked, fails):
    world = RoutedListWorld.at_zero(models=MODELS, rollout={"switchTimeout": 100})
    world.request()
    world.step()
    pod = start_pod(world)
    world.work_on(pod, "a")
    world.edit_entry("b", "org/new")
    world.work_on(pod, "a")
    world.step()
    world.wait(waited)
    world.step()
    world.load(pod, "a")
    world.work_on(pod, "b")
    world.step()
    world.wait(worked)
    world.step()
    assert (world.model("b").reason == "Timeout") == fails


def test_a_partition_brings_back_all_pods_only_for_an_entry_that_it_holds_back():
    world = RoutedListWorld.at_zero(models=MODELS, replicas=3, rollout={"partition": 1})
    world.edit_entry("c")
    assert world.count == 1
    assert (world.settle().status.phase, world.count) == ("Ready", 0)
    world.edit_entry("c", "org/new")
    assert (world.settle().status.phase, world.count) == ("Paused", 3)


def test_one_failed_entry_does_not_make_the_slow_rollout_of_another_look_stuck():
    world = RoutedListWorld.settled(**ZERO, models=MODELS, replicas=2)
    world.edit_entry("a", "bad/a")
    world.settle()
    for pod in world.pods:
        world.load(pod, "b")
    world.edit_entry("b", "org/new")
    world.work_on(world.homes()["b"], "b")
    world.step()
    world.wait(AFTER + 1)
    world.load(world.homes()["b"], "b")
    world.settle()
    assert (good(world)["b"], world.status.routing.failure, world.count) == ("org/new", None, 0)


def test_a_proof_is_given_up_with_its_own_cause_though_its_pod_never_gets_ready():
    world = RoutedListWorld.at_zero(models=[*MODELS, entry("c")])
    world.edit_entry("a", "bad/a")
    world.settle()
    world.edit_entry("b", "org/new")
    world.refuse(start_pod(world), "b", reason="HubUnreachable", transient=True)
    world.step()
    world.wait(AFTER + 1)
    world.step()
    assert (world.count, world.headline()[0], world.headline()[1][:8]) == (0, "HubUnreachable", "Model b:")


def test_a_failed_entry_is_no_reason_to_poll_at_zero_but_a_missing_claim_is():
    world = RoutedListWorld.at_zero(models=MODELS)
    world.edit_entry("a", "bad/a")
    assert world.settle().requeue_after == 600
    world.facts["missing_pvcs"] = ("weights",)
    world.edit_entry("c", "pvc://weights/c")
    world.settle()
    assert world.step().requeue_after == 3


def test_a_list_at_zero_is_not_available_once_no_entry_could_load():
    world = RoutedListWorld.at_zero(models=[entry("a", "pvc://weights/a")])
    world.facts["missing_pvcs"] = ("weights",)
    for _ in range(3):
        world.step()
    assert (world.count, world.holding()) == (0, {"Stalled"})


@pytest.mark.parametrize(("source", "phase"), [("org/new", "Ready"), ("bad/new", "Stalled")])
@pytest.mark.parametrize("to_list", [True, False])
def test_going_between_a_model_and_a_list_at_zero_is_proven_or_undone(to_list, source, phase):
    def spec(source, is_list):
        return {"model": None if is_list else {"source": source}, "models": [entry("a", source)] if is_list else None}

    world = RoutedListWorld.at_zero(**spec("org/old", not to_list), replicas=2)
    world.edit(**spec(source, to_list))
    assert world.count == 1
    assert (world.settle().status.phase, world.count, world.routes.no_pods) == (phase, 0, None)
    assert (world.status.last_good.is_list, "Available" in world.holding()) == (to_list == (phase == "Ready"), True)
    world.request()
    assert (world.settle().status.phase, world.status.ready_replicas) == (phase, 2)
