"""What the operator passes on from the pods' /status: events to the ModelServer, and capabilities to other pods."""

import asyncio
from datetime import timedelta
from unittest.mock import create_autospec

import pytest

from hotseat_operator.cluster.api import KubernetesApi, KubernetesError
from hotseat_operator.cluster.execute import execute
from hotseat_operator.planning.observed import Observed
from hotseat_spec.server_status import CAPABILITY_LOST, ServerEvent
from tests.operator.world import OWNER, START, World, chart


def tell(world, pod, **fields):
    world.change(pod, server=world.pods[pod].server.model_copy(update=fields))


def record(world, pod, time, reason="EngineDied", message="It died."):
    tell(world, pod, events=(*world.pods[pod].server.events, ServerEvent(time=time, reason=reason, message=message)))


def keys(plan):
    return {event.key for event in plan.server_events}


def test_each_event_is_posted_once_even_if_the_pod_is_silent_for_a_while_or_its_clock_goes_back():
    world = World.serving("a", "b")
    for pod, time in ("a", "3"), ("a", "4"), ("b", "4"):
        record(world, pod, time)
    assert [event.message for event in world.step().server_events] == ["Pod a: It died."] * 2 + ["Pod b: It died."]
    server = world.pods["a"].server
    world.change("a", server=None)
    world.step()
    world.change("a", server=server)
    assert keys(world.step()) == set()
    record(world, "a", "2")
    assert len(keys(world.edit("pvc://"))) == 1
    del world.pods["b"]
    assert (keys(world.step()), world.status.last_events) == (set(), {"a": "2"})


def test_a_loss_that_every_replica_reports_is_one_event_for_each_rollout():
    world, found = World.serving("a", "b"), []
    for source in "org/plain", "org/other":
        world.edit(source)
        for pod in "ab":
            world.succeed(pod)
            record(world, pod, source + pod, CAPABILITY_LOST, "It has no chat.")
            found += keys(world.step())
    assert found[0] == found[1] != found[2] == found[3]


@pytest.mark.parametrize(("code", "is_recorded"), [(None, True), (409, True), (403, False), (500, False)])
def test_an_event_is_recorded_as_posted_only_once_it_exists(code, is_recorded):
    world, api = World.serving("a"), create_autospec(KubernetesApi, instance=True)
    record(world, "a", "1", message="long " * 1000)
    plan, api.create.side_effect = world.step(), code and KubernetesError(code, "No.")
    asyncio.run(execute(api, plan, resource={}, observed=Observed(OWNER, 1, START, chart())))
    (_, (event,), _), (_, (_, status), _) = api.method_calls
    assert (event["metadata"]["name"], len(event["message"])) == (f"chat-{plan.server_events[0].key}", 1024)
    assert status.get("lastEvents") == ({"a": "1"} if is_recorded else None)


def test_a_replaced_pod_is_told_what_the_last_good_revision_offers():
    world = World.serving("a")
    tell(world, "a", capabilities=("chat", "completions"))
    world.step()
    world.edit("org/plain", resources={"limits": {"memory": "8Gi"}})
    assert world.initial().capabilities == world.status.capabilities == ("chat", "completions")
    del world.pods["a"]
    world.start("b")
    world.succeed("b")
    tell(world, "b", capabilities=("completions",))
    assert world.step().status.capabilities == world.initial().capabilities == ("completions",)


def test_only_a_server_that_knows_the_field_is_told_that_others_serve_and_again_if_it_does_not_confirm():
    world = World.serving("a", "b")
    tell(world, "a", others_serve=False)
    assert {name: action.reason.name for name, action in world.step().assign.items()} == {"a": "OTHERS_SERVE"}
    world.change("a", assigned_at=START)
    assert world.step(now=START + timedelta(seconds=2)).assign["a"].reason.name == "OVERDUE"
    tell(world, "a", others_serve=True)
    assert world.step().assign == {}
    world.change("a", server=None)
    assert world.step().assign == {}
