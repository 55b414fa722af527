"""What a new server image or new defaults in the chart do to ModelServers that already serve."""

import asyncio
from datetime import timedelta

import pytest

from hotseat_operator.cluster.upgrades import Upgrades
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.workloads import templates
from tests.operator.world import START, World, applied, chart

ROLLING = chart("server:2", roll_out_server_image=True)
TOLERANT = {"tolerations": [{"operator": "Exists"}]}


def image_of(world):
    return world.pod_spec["containers"][0]["image"]


def test_new_defaults_wait_for_the_next_template():
    world = World.serving("a")
    assert applied(world.step(config=chart(pod_defaults=TOLERANT), may_upgrade=True)) == []
    world.edit(image="own:1")
    assert world.pod_spec["tolerations"] == TOLERANT["tolerations"]


def test_operator_that_renders_pods_differently_replaces_none(monkeypatch):
    world = World.serving("a")
    monkeypatch.setattr(templates, "_PRE_STOP_SECONDS", 9)
    assert applied(world.step()) == []


def test_new_image_neither_restarts_a_roll_nor_retries_a_failed_one():
    world = World.serving("a")
    world.edit(resources={"limits": {"memory": "8Gi"}})
    del world.pods["a"]
    world.add("b")
    assert applied(world.step(config=chart("server:2"))) == []
    world.change("b", fault=Explanation("ImageNotPulled", "No such image."))
    world.step(now=START + timedelta(minutes=1))
    assert "Stalled" in world.holding()
    assert applied(world.step(config=chart("server:3"))) == []
    world.edit(rollout={"nonce": "again"})
    assert image_of(world) == "server:3"


def test_image_rolls_out_in_its_turn_and_then_gives_the_turn_back():
    world = World.serving("a")
    assert applied(world.step(config=ROLLING, may_upgrade=False)) == []
    assert world.step(may_upgrade=True).status.upgrading
    assert world.step(may_upgrade=False).status.upgrading
    assert image_of(world) == "server:2"
    del world.pods["a"]
    world.start("b")
    world.succeed("b")
    world.step()
    assert (world.status.upgrading, world.status.phase, image_of(world)) == (False, "Ready", "server:2")


def test_bad_image_is_undone_and_keeps_the_turn_until_the_chart_changes():
    world = World.serving("a")
    world.step(config=ROLLING, may_upgrade=True)
    del world.pods["a"]
    world.add("b", fault=Explanation("ImageNotPulled", "No such image."))
    world.step(now=START + timedelta(minutes=1))
    world.step()
    assert (world.status.upgrading, world.status.phase, image_of(world)) == (True, "Stalled", "server:1")
    world.step(config=chart("server:1", roll_out_server_image=True))
    assert (world.status.upgrading, world.status.failure) == (False, None)


@pytest.mark.parametrize("spec", [{"image": "own:1"}, {"rollout": {"paused": True}}, {"rollout": {"partition": 1}}])
def test_own_image_and_a_pause_keep_the_pods(spec):
    assert applied(World.serving("a", **spec).step(config=ROLLING, may_upgrade=True)) == []


def test_restarted_operator_finds_whose_turn_it_is():
    class Listing:
        async def find(self, kind, namespace):
            statuses = {"first": {"upgrading": True}, "second": {"upgrading": False}}
            return [{"metadata": {"namespace": "ml", "name": name}, "status": each} for name, each in statuses.items()]

    upgrades = Upgrades()
    asyncio.run(upgrades.load(Listing(), ()))
    assert (upgrades.may_begin(("ml", "first")), upgrades.may_begin(("ml", "second"))) == (True, False)
    upgrades.under_way.discard(("ml", "first"))
    assert upgrades.may_begin(("ml", "second"))
