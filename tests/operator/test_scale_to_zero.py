"""When the server pods go, and what brings them back."""

from dataclasses import replace

import pytest

from hotseat_operator.planning.observed import template_of
from hotseat_operator.planning.reasons import Explanation
from tests.operator.routed_world import AFTER, ZERO, RoutedWorld, routed_chart

BIGGER = {"limits": {"memory": "8Gi"}}
INVALID = {"checks": [{"prompt": "a", "expect": "("}]}


def server_reports(world, **fields):
    name = next(iter(world.pods))
    world.change(name, server=world.pods[name].server.model_copy(update=fields))


def test_idle_pods_go_on_time_and_the_resource_stays_healthy():
    world = RoutedWorld.settled(**ZERO, replicas=3)
    available = world.status.condition("Available")
    world.wait(AFTER - 4)
    assert (world.step().requeue_after, world.count) == (5, 3)
    world.wait(5)
    (change,) = world.step().apply
    assert (change.reason.name, world.count, world.events[-2:]) == ("IDLE", 0, ["ScalingToZero", "ScaledToZero"])
    plan = world.settle()
    assert (world.holding(), world.status.replicas, world.status.ready) == ({"Ready", "Available"}, 0, "0/0")
    assert world.status.condition("Available").last_transition_time == available.last_transition_time
    assert (len(plan.await_demand), plan.requeue_after, world.routes.no_pods) == (2, 600, None)
    status = world.status
    world.wait(3600)
    assert world.step().status == status


@pytest.mark.parametrize(
    "disturb",
    [
        pytest.param(lambda world: world.answer(), id="a recent request"),
        pytest.param(lambda world: setattr(world.router, "running", 1), id="a long request"),
        pytest.param(lambda world: setattr(world.router, "answers", False), id="a silent router"),
        pytest.param(lambda world: world.add_router(terminating=True), id="a draining router"),
        pytest.param(lambda world: world.routers.clear(), id="no router"),
        pytest.param(lambda world: world.children.pop(("Service", "chat")), id="not in the path"),
        pytest.param(lambda world: server_reports(world, idle_seconds=5), id="a request past the router"),
        pytest.param(lambda world: world.spec.update(model={"source": "org/new"}), id="a rollout"),
        pytest.param(lambda world: world.start("loading"), id="a loading pod"),
    ],
)
def test_what_keeps_the_pods(disturb):
    world = RoutedWorld.settled(**ZERO)
    world.wait(AFTER + 1)
    disturb(world)
    world.step()
    assert (world.count, world.status.routing.at_zero) == (1, False)


def test_a_router_on_a_dead_node_does_not_keep_the_pods():
    world = RoutedWorld.settled(**ZERO)
    world.add_router(terminating=True, ready=False).answers = False
    world.wait(AFTER + 1)
    assert world.step().status.routing.at_zero


def test_after_counts_from_when_the_router_entered_the_path():
    world = RoutedWorld(**ZERO)
    world.step()
    world.add_router(ready=False)
    world.add_router(ready=False)
    world.wait(AFTER * 2)
    for router in world.routers.values():
        router.pod = replace(router.pod, ready=True)
    world.settle()
    assert (world.to_routers, world.count) == (True, 1)


@pytest.mark.parametrize("edit", [{}, {"rollout": INVALID}], ids=["", "invalid spec"])
def test_a_request_brings_back_the_replicas_that_an_autoscaler_last_chose(edit):
    world = RoutedWorld.at_zero(replicas=2)
    assert world.edit(replicas=4, **edit).await_demand
    assert world.count == 0
    world.request()
    plan = world.step()
    assert (world.count, plan.await_demand, plan.events[0].reason) == (4, (), "Waking")
    world.answer()
    world.settle()
    assert (world.count, len(world.routes.pods)) == (4, 4)


def test_neither_new_routers_nor_a_longer_after_wake():
    world = RoutedWorld.settled(**ZERO)
    world.request()
    world.answer()
    world.wait(AFTER + 1)
    world.settle()
    world.edit(scaleToZero={"after": AFTER * 10})
    world.routers.clear()
    world.settle()
    assert (world.status.phase, world.to_routers, "Waking" in world.events, world.count) == ("Ready", True, False, 0)


@pytest.mark.parametrize("template", [{}, {"resources": BIGGER}], ids=["in place", "new template"])
@pytest.mark.parametrize(
    ("source", "phase", "good"), [("org/new", "Ready", "org/new"), ("bad/x", "Stalled", "org/old")]
)
def test_an_edit_at_zero_is_tried_on_one_pod(template, source, phase, good):
    world = RoutedWorld.at_zero(replicas=3)
    assert world.edit(source, **template).await_demand
    assert (world.count, "Ready" in world.holding()) == (1, False)
    world.settle()
    assert (world.count, world.status.phase, world.status.last_good.revision.model.source) == (0, phase, good)
    assert template_of(world.deployment) == world.status.last_good.template.id
    world.request()
    world.settle()
    assert [pod.server.serving.source for pod in world.pods.values()] == [good] * 3


def test_a_first_model_that_cannot_load_gives_up_its_pods_until_an_edit():
    world = RoutedWorld("bad/model", **ZERO, replicas=2)
    world.settle()
    world.wait(AFTER + 1)
    world.request()
    world.settle()
    assert (world.count, world.headline()[0], world.holding()) == (0, "BadWeights", {"Stalled"})
    assert "The file is cut short." in world.routes.no_pods
    world.wait(AFTER * 10)
    assert (world.step().apply, world.count) == ((), 0)
    world.answer()
    world.wait(AFTER)
    world.edit("org/good")
    assert (world.count, world.routes.no_pods) == (1, None)
    assert (world.settle().status.phase, world.count) == ("Ready", 0)


@pytest.mark.parametrize(
    ("state", "seconds", "reason"),
    [
        ({"server": None, "fault": Explanation("ImageNotPulled", "No image.")}, AFTER, "ImageNotPulled"),
        ({}, 3600, "Timeout"),
    ],
)
def test_a_first_pod_that_never_starts_is_given_up_until_a_request(state, seconds, reason):
    world = RoutedWorld(**ZERO)
    world.step()
    world.start("a")
    world.change("a", **state)
    for _ in range(4):
        world.run_routers()
        world.step()
    world.wait(seconds - 1)
    assert not world.step().status.routing.at_zero
    world.wait(2)
    world.step()
    world.settle()
    assert (world.count, world.headline()[0], world.routes.no_pods) == (0, reason, None)
    world.request()
    assert (world.settle().status.phase, world.count) == ("Ready", 1)


def test_a_proof_that_meets_a_lasting_transient_fault_is_given_up():
    world = RoutedWorld.at_zero()
    world.edit("org/new")
    world.start("a")
    world.succeed("a")
    world.step()
    world.fail("a", transient=True)
    world.step()
    world.wait(AFTER)
    world.step()
    world.settle()
    assert (world.count, world.holding()) == (0, {"Stalled", "Available"})


def test_a_proof_whose_pod_never_starts_is_given_up():
    world = RoutedWorld.at_zero()
    world.edit("org/new")
    world.add("cannot-attach-its-volume")
    world.wait(3599)
    assert (world.step().status.routing.failure, world.count) == (None, 1)
    world.wait(2)
    world.step()
    assert (world.count, world.headline()[0]) == (0, "Timeout")


def test_a_fault_that_clears_at_the_last_moment_gives_up_nothing():
    world = RoutedWorld.settled(**ZERO, replicas=2)
    (canary,) = world.edit("org/new").assign
    world.fail(canary, transient=True)
    world.step()
    world.wait(AFTER + 1)
    world.succeed(canary)
    assert (world.step().status.routing.failure, world.count) == (None, 2)


@pytest.mark.parametrize("edit", [{}, {"rollout": INVALID}], ids=["", "invalid spec"])
def test_a_request_whose_client_gave_up_wakes_unless_that_was_long_ago(edit):
    for ago, count in (5, 1), (AFTER + 5, 0):
        world = RoutedWorld.at_zero()
        world.edit(**edit)
        world.wait(10)
        world.request()
        world.answer()
        world.wait(ago)
        world.step()
        assert world.count == count


def test_no_replicas_means_off():
    world = RoutedWorld.at_zero()
    world.request()
    assert (world.edit(replicas=0).await_demand, world.count) == ((), 0)
    assert "spec.replicas is 0" in world.routes.no_pods
    world.answer()
    world.wait(AFTER * 2)
    world.edit(replicas=2)
    world.settle()
    assert (world.count, world.routes.no_pods) == (2, None)


@pytest.mark.parametrize("router", [None, {}])
def test_removing_scale_to_zero_brings_the_pods_back_first(router):
    world = RoutedWorld.at_zero(replicas=2)
    world.edit(scaleToZero=None, router=router)
    assert (world.step().delete, world.count, world.to_routers) == ((), 2, True)
    assert (world.settle().status.phase, world.to_routers) == ("Ready", router is not None)


@pytest.mark.parametrize("edit", [{"source": "org/new"}, {"resources": BIGGER}], ids=["in place", "new template"])
@pytest.mark.parametrize("rollout", [{"paused": True}, {"partition": 0}])
def test_a_paused_edit_starts_no_pod_and_keeps_none(edit, rollout):
    world = RoutedWorld.at_zero(replicas=2)
    good = world.status.last_good
    world.edit(**edit, rollout=rollout)
    assert (world.settle().status.phase, world.count) == ("Paused", 0)
    world.request()
    world.settle()
    assert [(pod.template, pod.serving) for pod in world.pods.values()] == [(good.template.id, good.revision.id)] * 2
    world.answer()
    world.wait(AFTER + 1)
    assert (world.settle().status.phase, world.count) == ("Paused", 0)
    world.edit(rollout={})
    assert (world.settle().status.phase, world.count, world.status.last_good == good) == ("Ready", 0, False)


def test_an_edit_under_a_partition_is_not_promoted_by_one_pod():
    world = RoutedWorld.at_zero(replicas=3)
    world.edit("org/new", rollout={"partition": 1})
    world.settle()
    world.wait(AFTER * 2)
    assert world.settle().status.phase == "Paused"
    assert sorted(pod.server.serving.source for pod in world.pods.values()) == ["org/new", "org/old", "org/old"]


def test_under_a_partition_the_pods_come_back_on_the_old_template():
    world = RoutedWorld.at_zero(replicas=3)
    good = world.status.last_good.template.id
    world.edit(resources=BIGGER, rollout={"partition": 1})
    assert (world.count, template_of(world.deployment)) == (3, good)
    world.run_servers()
    world.step()
    assert template_of(world.deployment) != good


def test_a_new_server_image_is_proven_at_zero_in_its_turn():
    world = RoutedWorld.at_zero(replicas=2)
    world.step(config=routed_chart("server:2"))
    assert world.count == 0
    world.step(config=routed_chart("server:2", roll_out_server_image=True), may_upgrade=False)
    assert world.count == 0
    assert (world.step(may_upgrade=True).status.upgrading, world.count) == (True, 1)
    assert (world.settle().status.upgrading, world.count) == (False, 0)
    assert "server:2" in world.status.last_good.template.manifest


KEY = {"env": [{"name": "HOTSEAT_API_KEYS", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]}
OWN_KEYS = {
    "volumes": [{"name": "k", "emptyDir": {}}],
    "volumeMounts": [{"name": "k", "mountPath": "/etc/hotseat/keys"}],
}


@pytest.mark.parametrize(
    ("spec", "defaults", "complaint"),
    [
        ({"scaleToZero": {"after": "0s"}}, {}, "spec.scaleToZero.after must be more than 0"),
        ({"pod": KEY}, {}, "spec.pod.env sets HOTSEAT_API_KEYS"),
        ({}, KEY, "server.pod.env sets HOTSEAT_API_KEYS"),
        ({"pod": OWN_KEYS, "auth": {"secretName": "keys"}}, {}, "volumeMounts replaces /etc/hotseat/keys"),
    ],
)
def test_what_cannot_work_is_refused_by_name(spec, defaults, complaint):
    world = RoutedWorld(**ZERO | spec)
    assert world.step(config=routed_chart(pod_defaults=defaults)).apply == ()
    assert (world.headline()[0], complaint in world.headline()[1]) == ("InvalidSpec", True)
