"""Scaling to zero and the router, with a list of models."""

import pytest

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
