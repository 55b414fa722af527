"""Runs the shipped health check on the statuses that the operator's plan writes."""

from pathlib import Path

import yaml
from lupa.lua51 import LuaRuntime

from hotseat_spec import GROUP, KIND, crd
from tests.operator.world import World

PATCH = yaml.safe_load((Path(__file__).parents[2] / "examples/argocd/health.yaml").read_text())
SCRIPT = PATCH["data"][f"resource.customizations.health.{GROUP}_{KIND}"]


def check(generation, status):
    # Argo CD has Lua 5.1, and leaves out most of its library.
    lua = LuaRuntime()
    lua.execute("string, math, io, os = nil")
    resource = {"metadata": {"generation": generation}} | ({"status": status} if status else {})
    lua.globals().obj = lua.table_from(resource, recursive=True)
    result = lua.execute(SCRIPT)
    return result.status, result.message


def health(world):
    status, message = check(world.facts["generation"], world.status.to_fields())
    assert message == world.headline()[1]
    return status


def test_new_resource_is_not_healthy():
    default = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]["default"]
    assert [check(1, status)[0] for status in (None, default)] == ["Progressing"] * 2
    world = World()
    world.step()
    assert health(world) == "Progressing"


def test_edit_is_not_healthy_before_the_operator_has_seen_it():
    world = World.serving("a")
    assert health(world) == "Healthy"
    assert check(world.facts["generation"] + 1, world.status.to_fields())[0] == "Progressing"


def test_switch_progresses_until_the_last_replica_serves():
    world = World.serving("a", "b")
    plan = world.edit("org/new")
    for _ in world.pods:
        assert health(world) == "Progressing"
        world.succeed(*plan.assign)
        plan = world.step()
    assert health(world) == "Healthy"


def test_bad_model_is_degraded_while_the_old_one_serves():
    world = World.serving("a")
    world.edit("org/bad")
    world.fail("a")
    world.step()
    assert "Available" in world.holding()
    assert health(world) == "Degraded"
    assert check(world.facts["generation"] + 1, world.status.to_fields())[0] == "Progressing"


def test_paused_rollout_is_suspended():
    world = World.serving("a", "b")
    world.edit("org/new", rollout={"paused": True})
    assert health(world) == "Suspended"


def test_partition_is_suspended_once_its_replicas_serve():
    world = World.serving("a", "b")
    plan = world.edit("org/new", rollout={"partition": 1})
    assert health(world) == "Progressing"
    world.succeed(*plan.assign)
    world.step()
    assert health(world) == "Suspended"


def test_zero_replicas_are_healthy():
    assert health(World.serving()) == "Healthy"
