"""A list of models and its pod template."""

import pytest

from hotseat_operator.planning.advance import advance
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.plan import read_spec
from tests.operator.list_world import ListWorld, entry
from tests.operator.world import OWNER, START, World, chart

BIGGER = {"limits": {"memory": "8Gi"}}


def is_paused(world):
    return world.deployment["spec"]["paused"]


def single(*pods):
    world = ListWorld()
    vars(world).update(vars(World.serving(*pods)))
    return world


def claims(world):
    volumes = world.pod_spec["volumes"]
    return {each["persistentVolumeClaim"]["claimName"] for each in volumes if "persistentVolumeClaim" in each}


def test_the_deployment_waits_until_every_model_has_passed_on_a_new_template():
    world = ListWorld.serving("abc", "xy")
    world.edit(resources=BIGGER)
    assert not is_paused(world)
    world.replace_pod("a", "new")
    world.step()
    world.read()
    world.load("new", "x")
    world.step()
    assert world.pods["new"].ready and is_paused(world)
    world.load("new", "y")
    world.step()
    assert not is_paused(world)


def test_a_template_on_which_a_last_good_model_fails_is_rolled_back():
    world = ListWorld.serving("a", "xy")
    good = world.template
    world.edit(resources=BIGGER)
    world.replace_pod("a", "new")
    world.step()
    world.load("new", "x")
    world.step()
    assert world.headline()[0] == "ReplacingPods"
    world.refuse("new", "y")
    (event,) = world.step().events
    assert event.message == "Returning to the list of models: Model y fails in the new pods: The file is cut short."
    world.step()
    assert (world.template, is_paused(world), world.status.last_good.template.id) == (good, False, good)


def test_failed_and_broken_models_hold_up_no_template():
    world = ListWorld.serving("a", "xyz")
    world.edit(models=[entry("x"), entry("y", "bad/y"), entry("z"), entry("w", "bad/w")])
    world.settle()
    world.refuse("a", "z")
    world.step()
    world.edit(resources=BIGGER)
    world.replace_pod("a", "new")
    world.step()
    world.refuse("new", "z")
    status = world.settle()
    assert (status.failure, status.last_good.template.id) == (None, world.template)
    assert [model.name for model in status.models if model.phase == "Stalled"] == ["y", "z", "w"]


def test_an_entry_that_passed_only_on_a_failed_template_is_not_the_last_good_one():
    world = ListWorld.serving("ab", "xy")
    world.edit(resources=BIGGER, models=[entry("x", "org/big"), entry("y")])
    assert set(world.sources("x").values()) == {"org/x"}
    world.replace_pod("a", "new")
    world.step()
    world.load("new", "x")
    world.step()
    world.refuse("new", "y")
    world.step()
    assert (world.status.failure.reason, world.model("x").source) == ("BadWeights", "org/x")


def test_a_missing_claim_holds_back_only_its_entry():
    world = ListWorld.serving("a", "xy")
    template = world.template
    world.facts["missing_pvcs"] = ("later", "never")
    world.edit(models=[entry("x", "pvc://later/x"), entry("y", "org/new"), entry("z", "pvc://never/z")])
    world.settle()
    assert world.headline()[0] == "ClaimNotFound" and "Model x: " in world.headline()[1]
    assert (world.template, world.model("y").source, world.sources("x")) == (template, "org/new", {"a": "org/x"})
    assert world.pods["a"].assigned_models["z"].failure.reason == "ClaimNotFound"

    world.step(missing_pvcs=("never",))
    world.replace_pod("a", "b")
    world.settle()
    assert (claims(world), world.model("x").source) == ({"later"}, "pvc://later/x")

    world.edit_entry("x", "pvc://other/x")
    assert claims(world) == {"later", "other"}


def test_going_to_a_list_and_back_replaces_the_pods_with_todays_image():
    world = single("a")
    world.facts["config"] = chart("server:2")
    world.edit(model=None, models=[entry("x"), entry("old"), entry("w", "bad/w")])
    assert world.pod_spec["containers"][0]["image"] == "server:2" and not world.assigned("a").models
    world.replace_pod("a", "b")
    status = world.settle()
    assert status.last_good.is_list and world.model("w").state == "Failed"
    assert world.pods["b"].assigned_models["old"].previous.aliases == ("org/old",)

    good = world.template
    world.edit("org/other", models=None)
    assert [each.name for each in world.assigned("b").models] == ["x", "old"]
    del world.pods["b"]
    World.start(world, "c")
    world.fail("c")
    world.step()
    assert world.template == good and [each.name for each in world.initial().models] == ["x", "old"]

    world.edit("org/fixed")
    del world.pods["c"]
    World.start(world, "d")
    world.step()
    world.succeed("d")
    status = world.step().status
    assert (status.phase, status.model, status.models, status.previous) == ("Ready", "org/fixed", (), None)


@pytest.mark.parametrize("failing", ["x", "old"])
def test_a_list_is_undone_if_it_fails_the_single_models_clients(failing):
    world = single("a", "b")
    good = world.template
    world.edit(model=None, models=[entry("x"), entry("old"), entry("y")])
    world.replace_pod("a", "new")
    world.step()
    world.load("new", "y")
    world.refuse("new", failing)
    world.step()
    assert (world.template, world.status.model) == (good, "org/old")
    assert world.headline()[1].startswith(f"Model {failing} fails")


def test_an_image_that_is_too_old_for_lists_is_named():
    world = single("a")
    good = world.template
    world.edit(model=None, models=[entry("x")], image="server:0")
    del world.pods["a"]
    World.start(world, "new")
    world.fail("new")
    world.step()
    assert world.headline()[0] == "ImageTooOld" and "too old for spec.models" in world.headline()[1]
    assert world.template == good


def test_with_no_pods_only_an_untried_entry_needs_proof():
    def needs_proof():
        spec = read_spec(world.spec | {"replicas": 0})
        return advance(spec, world.status, Observed(OWNER, 1, START, chart())).needs_proof

    world = ListWorld.serving("a", "xy")
    assert not needs_proof()
    for source in "org/new", "bad/x":
        world.edit_entry("x", source)
        assert needs_proof()
        world.settle()
        assert not needs_proof()
    world.edit(models=[entry("x", "org/held")], rollout={"paused": True})
    assert not needs_proof()
