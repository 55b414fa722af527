"""Each action names the rule that called for it, and the executor logs that rule."""

import asyncio
import logging
from datetime import timedelta
from unittest.mock import create_autospec

import pytest

from hotseat_operator.cluster.api import KubernetesApi
from hotseat_operator.cluster.execute import execute
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.reasons import Explanation
from tests.operator.world import OWNER, START, World, chart

BIGGER = {"limits": {"memory": "8Gi"}}


def rules(plan):
    """The rule of each action and each wait, by the name of the pod or the kind of the object."""
    found = {change.child["kind"]: change.reason for change in (*plan.apply, *plan.delete)}
    found |= plan.waiting | {name: action.reason for name, action in plan.assign.items()}
    return {name: rule.name for name, rule in found.items()}


def transitions(plan):
    return [rule.name for rule in plan.status_reasons]


def test_a_switch_is_explained_from_the_edit_to_the_promotion():
    world = World.serving(*"abc")
    plan = world.edit("org/new")
    assert transitions(plan) == ["SPEC_EDITED"]
    assert rules(plan) == {"ConfigMap": "INITIAL_ASSIGNMENT", "a": "CANARY", "b": "CANARY_FIRST", "c": "CANARY_FIRST"}
    world.succeed("a")
    assert rules(world.step()) == {"a": "STAY_IN_SERVICE", "b": "WITHIN_BUDGET", "c": "BUDGET_SPENT"}
    world.succeed("b")
    world.step()
    world.succeed("c")
    assert transitions(world.step()) == ["ALL_RUNNING_PASSED"]
    plan = world.step()
    assert (transitions(plan), rules(plan)) == ([], {})


def test_a_failed_template_is_explained_there_and_back():
    world = World.serving("a")
    assert rules(world.edit(resources=BIGGER))["Deployment"] == "SPEC_NEEDS_NEW"
    del world.pods["a"]
    world.start("b")
    world.fail("b")
    plan = world.step()
    assert (transitions(plan), rules(plan)["Deployment"]) == (["ROLLBACK"], "BACK_TO_LAST_GOOD")


@pytest.mark.parametrize(
    ("state", "rollout", "rule"),
    [
        ({"server": None}, {}, "UNREACHABLE"),
        ({"server": None, "ready": False, "started": False}, {}, "NOT_STARTED"),
        ({"server": None, "ready": False}, {}, "ALREADY_UNAVAILABLE"),
        ({"server": None, "ready": False, "fault": Explanation("PodCrashing", "Exits.")}, {}, "BROKEN"),
        ({}, {"paused": True}, "AT_PARTITION"),
    ],
)
def test_why_a_pod_moves_or_waits(state, rollout, rule):
    world = World.serving("a")
    world.change("a", **state)
    assert rules(world.edit("org/new", rollout=rollout))["a"] == rule


def test_no_pod_switches_while_the_deployment_scales_down():
    world = World.serving("a", "b")
    waits = rules(world.edit("org/new", replicas=1))
    assert (waits["a"], waits["b"]) == ("DEPLOYMENT_REMOVES_PODS",) * 2


def test_a_repeated_assignment_is_told_from_a_new_one():
    world = World.serving("a")
    world.edit("org/new")
    world.change("a", assigned_at=START)
    assert rules(world.step(now=START + timedelta(seconds=2))) == {"a": "OVERDUE"}


def test_drift_is_told_from_scaling_and_from_deletion():
    world = World.serving("a")
    world.deployment["spec"]["replicas"] = 5
    del world.children["Service", "chat"]
    assert rules(world.step()) == {"Deployment": "DRIFTED", "Service": "MISSING"}
    assert rules(world.edit(replicas=2)) == {"Deployment": "SCALED"}


def test_why_a_whole_rollout_waits():
    upgrade = chart("server:2", roll_out_server_image=True)
    world = World.serving("a")
    assert rules(world.step(config=upgrade, may_upgrade=False)) == {"chat": "QUEUED"}
    world.facts["may_upgrade"] = True
    assert rules(world.edit("org/new"))["chat"] == "NOT_READY"
    world = World.serving("a")
    world.facts["missing_pvcs"] = ("later",)
    assert rules(world.edit("pvc://later/model"))["chat"] == "PVC_MISSING"


def test_the_executor_writes_the_status_first_and_logs_each_reason(caplog):
    plan, api = World.serving("a", "b").edit("org/new"), create_autospec(KubernetesApi, instance=True)
    with caplog.at_level(logging.DEBUG, "hotseat_operator"):
        asyncio.run(execute(api, plan, resource={}, observed=Observed(OWNER, 1, START, chart())))
    assert [call[0] for call in api.method_calls] == ["write_status", "create", "apply", "annotate"]
    explained = [(record.levelname, record.message) for record in caplog.records if ", because " in record.message]
    assert [(level, message.rpartition(" ")[2]) for level, message in explained] == [
        ("INFO", "(SPEC_EDITED)"),
        ("INFO", "(INITIAL_ASSIGNMENT)"),
        ("INFO", "(CANARY)"),
        ("DEBUG", "(CANARY_FIRST)"),
    ]
    assert explained[-1][1] == "default/chat: b waits, because the canary has not passed yet (CANARY_FIRST)"
