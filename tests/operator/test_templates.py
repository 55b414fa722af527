"""The pod template, and edits that replace the pods."""

import json
from datetime import timedelta

import pytest

from hotseat_operator.pods import Note
from tests.operator.world import START, World, applied, moves

BIGGER = {"limits": {"memory": "8Gi"}}


def container_of(**spec):
    world = World(**spec)
    world.step()
    (container,) = world.pod_spec["containers"]
    return container


@pytest.mark.parametrize(
    ("edit", "replaces_pods"),
    [
        ({"source": "pvc://weights/other"}, False),
        ({"source": "org/new"}, False),
        ({"engine": {"maxNumSeqs": 4}}, False),
        ({"rollout": {"drainTimeout": "1h"}}, False),
        ({"replicas": 3}, False),
        ({"pod": {"env": []}}, False),
        ({"source": "pvc://elsewhere/old"}, True),
        ({"image": "server:2"}, True),
        ({"resources": BIGGER}, True),
        ({"pod": {"nodeSelector": {"gpu": "h100"}}}, True),
    ],
)
def test_which_edits_replace_the_pods(edit, replaces_pods):
    world = World.serving("a", source="pvc://weights/old")
    before = world.deployment["spec"]["template"]
    world.edit(**edit)
    assert (world.deployment["spec"]["template"] != before) == replaces_pods


def test_model_is_not_in_the_deployment():
    world = World.serving("a")
    assert "org/old" not in json.dumps(world.deployment)
    assert world.status.wanted.id not in json.dumps(world.deployment)
    assert world.deployment["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0


def test_new_default_image_waits_for_the_next_template():
    world = World.serving("a")
    assert applied(world.step(default_image="server:2")) == []
    world.edit(resources=BIGGER)
    assert world.pod_spec["containers"][0]["image"] == "server:2"


def test_new_default_image_reaches_a_server_that_never_worked():
    world = World()
    world.step()
    world.step(default_image="server:2")
    assert world.pod_spec["containers"][0]["image"] == "server:2"


def test_new_template_starts_on_the_new_model_while_old_pods_keep_theirs():
    world = World.serving("a", "b")
    old_template = world.pods["a"].template
    assert moves(world.edit("org/new", resources=BIGGER)) == {}
    assert (world.initial().wanted.model.source, world.initial().fallback) == ("org/new", None)
    assert world.initial(old_template).wanted.model.source == "org/old"

    for old, new in "ac", "bd":
        del world.pods[old]
        assert world.step().status.last_good.template.id == old_template
        world.start(new)
        world.succeed(new)
        world.step()
    assert world.status.phase == "Ready"
    assert [name for kind, name in world.children if kind == "ConfigMap"] == [f"chat-{world.pods['c'].template}"]


def test_event_warns_of_downtime_with_one_replica():
    (event,) = World.serving("a").edit(resources=BIGGER).events
    assert event.type == "Warning"
    assert "With one replica, nothing serves" in event.message


def fail_to_load(world):
    world.start("b")
    world.fail("b")


def fail_to_pull(world):
    world.add("b", fault=Note("ImageNotPulled", "No such image."))


def wait_too_long(world):
    world.add("b", unschedulable=Note("Unschedulable", "No GPU."))
    assert world.step(now=START + timedelta(seconds=899)).status.failure is None
    world.facts["now"] = START + timedelta(seconds=901)


def exceed_a_quota(world):
    world.deployment["status"] = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "Quota."}]}


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        (fail_to_load, "BadWeights"),
        (fail_to_pull, "ImageNotPulled"),
        (wait_too_long, "Unschedulable"),
        (exceed_a_quota, "PodsRefused"),
    ],
)
def test_failure_restores_template_and_revision_together(mishap, reason):
    world = World.serving("a")
    before = world.deployment["spec"]["template"]
    world.edit("org/new", resources=BIGGER)
    del world.pods["a"]
    mishap(world)
    world.step()
    world.pods.clear()
    world.step()
    assert world.deployment["spec"]["template"] == before
    assert world.initial().wanted.model.source == "org/old"
    assert (world.headline()[0], world.holding()) == (reason, {"Stalled"})


def test_no_pod_is_given_up_until_the_claim_exists():
    world = World.serving("a")
    world.facts["missing_claim"] = "later"
    assert "Deployment" not in applied(world.edit("pvc://later/model"))
    assert world.headline() == ("ClaimNotFound", "There is no PersistentVolumeClaim later in namespace default.")
    assert "Deployment" in applied(world.step(missing_claim=None))
    assert world.holding() == {"Reconciling", "Available"}


def test_claim_is_mounted_read_only():
    mounts = container_of(source="pvc://weights/llama/8b")["volumeMounts"]
    assert [mount["readOnly"] for mount in mounts if mount["mountPath"] == "/mnt/claims/weights"] == [True]


@pytest.mark.parametrize(
    ("resources", "has_gpu"),
    [({}, False), ({"limits": {"nvidia.com/gpu": "0"}}, False), ({"limits": {"nvidia.com/gpu": 1}}, True)],
)
def test_gpus_are_required_or_hidden(resources, has_gpu):
    container = container_of(resources=resources)
    assert ("--require-gpu" in container["args"]) == has_gpu
    assert ({"name": "CUDA_VISIBLE_DEVICES", "value": ""} in container["env"]) != has_gpu


@pytest.mark.parametrize(("resources", "told"), [(BIGGER, True), ({"requests": {"memory": "1Gi"}}, False)])
def test_server_is_told_its_memory_limit(resources, told):
    assert any(arg.startswith("--memory-limit") for arg in container_of(resources=resources)["args"]) == told


def test_users_variables_and_mounts_replace_ours():
    variable, mount = {"name": "HF_HOME", "value": "/cache"}, {"name": "mine", "mountPath": "/tmp"}
    container = container_of(pod={"env": [variable], "volumeMounts": [mount]})
    assert [each for each in container["env"] if each["name"] == "HF_HOME"] == [variable]
    assert [each for each in container["volumeMounts"] if each["mountPath"] == "/tmp"] == [mount]


def test_grace_period_covers_the_drain():
    world = World(rollout={"drainTimeout": "1h"})
    world.step()
    assert world.pod_spec["terminationGracePeriodSeconds"] > 3605
