"""Repairing the owned objects, and keeping away from everything else."""

import pytest

from hotseat_operator.workloads.children import covers
from tests.operator.world import World, applied


@pytest.mark.parametrize(
    ("live", "wanted", "expected"),
    [
        ({"a": 1, "added": 2}, {"a": 1}, True),
        ({"a": 2}, {"a": 1}, False),
        ({}, {"a": "x"}, False),
        ({}, {"readOnly": False, "value": "", "resources": {}}, True),
        ({"replicas": 2}, {"replicas": 0}, False),
        ({"cpu": "500m", "memory": "1536Mi", "gpu": "1"}, {"cpu": 0.5, "memory": "1.5Gi", "gpu": 1}, True),
        ({"memory": "1Gi"}, {"memory": "1G"}, False),
        ([{"name": "sidecar"}, {"name": "server", "tty": False}], [{"name": "server"}], True),
        ([{"name": "other"}], [{"name": "server"}], False),
    ],
)
def test_covers(live, wanted, expected):
    assert covers(live, wanted) == expected


@pytest.mark.parametrize("kind", ["Service", "Deployment", "ConfigMap", "PodDisruptionBudget"])
def test_deleted_child_comes_back(kind):
    world = World.serving("a")
    world.children = {key: child for key, child in world.children.items() if key[0] != kind}
    assert applied(world.step()) == [kind]


def test_edited_child_is_put_right_by_its_uid():
    world = World.serving("a")
    world.deployment["spec"]["replicas"] = 5
    (deployment,) = (change.child for change in world.step().apply)
    assert (deployment["spec"]["replicas"], deployment["metadata"]["uid"]) == (1, "uid-of-child")


@pytest.mark.parametrize(
    ("owners", "reason", "holding"),
    [
        ([], "NameTaken", {"Stalled"}),
        ([{"apiVersion": "v1", "kind": "Other", "name": "chat", "uid": "x"}], "NameTaken", {"Stalled"}),
        (
            [{"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelServer", "name": "chat", "uid": "x"}],
            "Waiting",
            {"Reconciling"},
        ),
    ],
)
def test_object_of_another_owner_is_left_alone(owners, reason, holding):
    world = World()
    world.children["Service", "chat"] = {"kind": "Service", "metadata": {"name": "chat", "ownerReferences": owners}}
    assert applied(world.step()) == []
    assert (world.headline()[0], world.holding()) == (reason, holding)


@pytest.mark.parametrize(
    ("edit", "facts", "complaint"),
    [
        ({"rollout": {"checks": [{"prompt": "a", "expect": "("}]}}, {}, "is not a regular expression"),
        ({"source": "pvc:///folder"}, {}, "write pvc://CLAIM/FOLDER"),
        ({"source": "pvc://a?b/folder"}, {}, "is not the name of a claim"),
        ({"model": {"source": "org/new", "chatTemplate": "x" * 200_000}}, {}, "take 195 KiB"),
        ({"pod": {"serviceAccountName": "admin"}}, {}, "policy.serviceAccounts does not list"),
        ({"resources": {"limits": {"memory": "lots"}}}, {"refusal": "Not a quantity."}, "Not a quantity."),
    ],
)
def test_unusable_spec_leaves_the_running_model_alone(edit, facts, complaint):
    world = World.serving("a")
    before = world.status
    world.facts |= facts
    plan = world.edit(**edit)
    assert (plan.apply, plan.assign, plan.delete) == ((), {}, ())
    assert world.holding() == {"Stalled", "Available"}
    assert complaint in world.headline()[1]
    assert (world.status.observed_generation, world.status.ready) == (2, "1/1")
    assert world.status.last_good == before.last_good


def test_disruption_budget_follows_the_rollouts_unless_somebody_has_their_own():
    world = World.serving("a", "b", "c", "d", rollout={"maxUnavailable": "50%"})
    assert world.children["PodDisruptionBudget", "chat"]["spec"]["maxUnavailable"] == 2
    world.children["PodDisruptionBudget", "chat"] = {"kind": "PodDisruptionBudget", "metadata": {"name": "chat"}}
    assert (applied(world.step()), world.status.phase) == ([], "Ready")
