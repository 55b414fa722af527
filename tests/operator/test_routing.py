"""The router's objects, its routes, and the Service's moves to it and back."""

from dataclasses import replace

import pytest

from hotseat_operator.planning import routers
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.workloads.children import Owner
from tests.operator.routed_world import RoutedWorld, routed_chart
from tests.operator.world import World, chart

ROUTER = {"router": {"replicas": 2}}


def names(changes):
    return [(change.child["kind"], change.child["metadata"]["name"]) for change in changes]


def secrets(world):
    return [each["secret"]["secretName"] for each in world.router_pod["volumes"] if "secret" in each]


def test_the_service_moves_once_a_router_is_ready_and_has_its_routes():
    world = RoutedWorld.settled()
    plan = world.edit(**ROUTER)
    assert names(plan.apply)[0] == ("ConfigMap", "chat-router")
    world.run_servers()
    router = world.add_router(ready=False)
    world.step()
    assert (world.to_routers, world.headline()[0], world.holding()) == (
        False,
        "StartingRouter",
        {"Reconciling", "Available"},
    )
    router.pod = replace(router.pod, ready=True)
    assert world.step().requeue_after < 1
    assert not world.to_routers
    world.deliver()
    (move,) = world.step().apply
    assert (world.to_routers, move.reason.name, "uid" in move.child["metadata"]) == (True, "ROUTER_READY", True)
    assert world.status.phase != "Ready"
    assert (world.settle().status.phase, world.status.routing.ready_replicas) == ("Ready", 2)


def test_the_servers_take_over_while_no_router_is_ready():
    world = RoutedWorld.settled(**ROUTER)
    world.routers.clear()
    world.step()
    assert not world.to_routers
    world.settle()
    assert world.to_routers


def test_routers_are_removed_only_after_the_service_has_left_them():
    world = RoutedWorld.settled(**ROUTER)
    (server,) = world.pods
    world.report(server, "Loading", serving=None, ready=False)
    assert (world.edit(router=None).delete, world.to_routers) == ((), True)
    world.succeed(server)
    assert (world.step().delete, world.to_routers) == ((), False)
    assert names(world.step().delete) == [("PodDisruptionBudget", "chat-router"), ("Deployment", "chat-router")]
    assert world.step().delete == ()
    world.routers.clear()
    assert names(world.step().delete) == [("Service", "chat-pods"), ("ConfigMap", "chat-router")]
    assert (world.status.routing, world.status.phase) == (None, "Ready")
    assert world.children.keys() == World.serving("a").children.keys()


def test_no_selector_of_the_servers_matches_a_router_nor_the_reverse():
    world = RoutedWorld.settled(**ROUTER, pod={"labels": {"team": "a"}})
    pods = {name: world.children["Deployment", name]["spec"]["template"] for name in ("chat", "chat-router")}

    def matched(selector):
        return [name for name, pod in pods.items() if selector.items() <= pod["metadata"]["labels"].items()]

    for name in pods:
        for kind in "Deployment", "PodDisruptionBudget":
            assert matched(world.children[kind, name]["spec"]["selector"]["matchLabels"]) == [name]
    assert matched(world.children["Service", "chat"]["spec"]["selector"]) == ["chat-router"]
    assert matched(world.children["Service", "chat-pods"]["spec"]["selector"]) == ["chat"]
    assert matched(dict(pair.split("=") for pair in world.status.selector.split(","))) == ["chat"]


def test_a_router_takes_what_lets_it_start_and_nothing_that_leads_to_a_gpu():
    defaults = {
        "imagePullSecrets": [{"name": "login"}],
        "runtimeClassName": "nvidia",
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "nvidia.com/gpu"}],
        "securityContext": {"runAsUser": 1000},
    }
    world = RoutedWorld(**ROUTER, rollout={"drainTimeout": 600}, resources={"limits": {"nvidia.com/gpu": 1}})
    world.step(config=routed_chart(pod_defaults=defaults, router_pod={"imagePullSecrets": [{"name": "own"}]}))
    pod = world.router_pod
    assert pod["imagePullSecrets"] == [{"name": "login"}, {"name": "own"}]
    assert not pod.keys() & {"runtimeClassName", "nodeSelector", "tolerations"}
    assert "gpu" not in str(pod)
    assert (pod["securityContext"]["runAsUser"], pod["automountServiceAccountToken"]) == (1000, False)
    assert pod["terminationGracePeriodSeconds"] > 600


def test_long_names_stay_valid_and_apart():
    owners = [Owner("default", "a" * length + end, "uid") for length in (55, 56, 57, 62) for end in "xy"]
    found = [name for owner in owners for name in (owner.router_name, owner.pods_service_name)]
    assert (max(map(len, found)), len(set(found))) == (63, len(found))


@pytest.mark.parametrize("key", [("Service", "chat-pods"), ("Deployment", "chat-router")])
def test_a_taken_name_is_reported(key):
    world = RoutedWorld(**ROUTER)
    world.children[key] = {"kind": key[0], "metadata": {"name": key[1]}}
    assert world.step().apply == ()
    assert (world.headline()[0], key[1] in world.headline()[1]) == ("NameTaken", True)


@pytest.mark.parametrize("edit", [{}, {"rollout": {"checks": [{"prompt": "a", "expect": "("}]}}], ids=["", "invalid"])
def test_every_router_learns_at_once_of_pods_that_come_and_go(edit):
    world = RoutedWorld.settled(**ROUTER)
    world.edit(**edit)
    world.router.pod = replace(world.router.pod, terminating=True)
    (old,) = world.pods
    world.change(old, terminating=True)
    world.add("new", started=True)
    plan = world.step()
    assert plan.send_routes.keys() == world.routers.keys()
    assert all(action.routes.to_json() == world.routes.to_json() for action in plan.send_routes.values())
    assert ([pod.name for pod in world.routes.pods], world.routes.service.address) == (["new"], "10.0.0.9")
    assert world.routes.models


def test_a_deleted_config_map_comes_back_though_the_spec_is_invalid():
    world = RoutedWorld.settled(**ROUTER)
    routes = world.routes
    del world.children["ConfigMap", "chat-router"]
    assert (world.edit(replicas=-1).status.phase, world.routes) == ("Stalled", routes)


def test_routes_that_are_not_confirmed_are_sent_again():
    world = RoutedWorld.settled(**ROUTER)
    world.edit(rollout={"holdTimeout": 7, "maxUnavailable": 2})
    assert world.routes.rollout.as_set() == {"holdTimeout": 7}
    assert world.step().send_routes == {}
    world.wait(2)
    assert [action.reason.name for action in world.step().send_routes.values()] == ["OVERDUE"] * 2
    world.deliver()
    world.wait(2)
    assert world.step().send_routes == {}


def test_routes_name_what_the_wanted_and_the_last_good_revision_answer_to():
    world = RoutedWorld.settled(**ROUTER, adapters=[{"name": "poet", "source": "org/poet"}])
    world.edit(model={"source": "s3://bucket/small/", "aliases": ["gpt"]}, adapters=[])
    (model,) = world.routes.models
    assert (model.name, model.aliases, model.adapters) == ("gpt", ("chat", "small", "org/old"), ("poet",))


@pytest.mark.parametrize(
    ("state", "reason", "condition"),
    [
        ({"fault": Explanation("ImageNotPulled", "No image.")}, "RouterImageNotPulled", "Stalled"),
        ({"unschedulable": Explanation("Unschedulable", "No node.")}, "RouterUnschedulable", "Reconciling"),
    ],
)
def test_a_routers_trouble_shows(state, reason, condition):
    world = RoutedWorld.settled(**ROUTER)
    world.router.pod = replace(world.router.pod, ready=False, started=False, **state)
    world.step()
    assert (world.headline()[0], world.holding()) == (reason, {condition, "Available"})


def test_an_operator_with_no_router_image_says_so_and_still_serves():
    world = RoutedWorld(**ROUTER)
    world.facts["config"] = chart()
    world.settle()
    assert (world.headline()[0], world.holding(), world.to_routers) == (
        "NoRouterImage",
        {"Stalled", "Available"},
        False,
    )


def test_routers_accept_both_secrets_until_the_rollout_ends():
    world = RoutedWorld.settled(**ROUTER, auth={"secretName": "old"})
    world.edit(auth={"secretName": "new"})
    assert secrets(world) == ["new", "old"]
    assert sum(arg.startswith("--api-keys-dir") for arg in world.router_pod["containers"][0]["args"]) == 2
    world.settle()
    assert secrets(world) == ["new"]
    world.edit(auth={"secretName": "typo"}, model={"source": "bad/model"})
    world.settle()
    assert (world.status.phase, secrets(world)) == ("Stalled", ["new"])


@pytest.mark.parametrize("edit", [{"auth": {}}, {"pod": {"env": [{"name": "VLLM_API_KEY", "value": "k"}]}}])
def test_a_router_checks_no_key_if_a_server_accepts_more_than_it_knows(edit):
    world = RoutedWorld.settled(**ROUTER, auth={"secretName": "keys"})
    world.edit(**edit)
    assert secrets(world) == []


def test_a_terminating_router_keeps_its_address_and_a_terminating_server_leaves_the_routes():
    def pod(name, ip, phase="Running", **metadata):
        containers = [{"name": "server", "state": {"running": {}}}]
        status = {"phase": phase, "podIP": ip, "containerStatuses": containers}
        return {"metadata": {"name": name} | metadata, "status": status}

    leaving = pod("a", "10.0.0.1", deletionTimestamp="now")
    pods = [leaving, pod("b", "10.0.0.2", "Pending"), pod("c", None), pod("d", "10.0.0.4", "Failed")]
    assert (routers.address(leaving), [each.name for each in routers.endpoints(pods)]) == ("10.0.0.1", ["b"])
