"""The pod template, and edits that replace the pods."""

import json
from datetime import timedelta

import pytest

from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.workloads.templates import needed_pvcs
from hotseat_spec.manifest import parse_spec
from tests.operator.world import START, World, applied, chart, moves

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
        ({"cache": {"size": "1Gi"}}, False),
        ({"cache": {"claimName": "disk"}}, True),
        ({"auth": {"secretName": "keys"}}, True),
        ({"credentials": {"secretName": "hub"}}, True),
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
    assert applied(world.step(config=chart("server:2"))) == []
    world.edit(resources=BIGGER)
    assert world.pod_spec["containers"][0]["image"] == "server:2"


def test_new_default_image_reaches_a_server_that_never_worked():
    world = World()
    world.step()
    world.step(config=chart("server:2"))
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
    world.add("b", fault=Explanation("ImageNotPulled", "No such image."))
    assert world.step(now=START + timedelta(seconds=39)).status.failure is None
    world.facts["now"] = START + timedelta(seconds=41)


def never_reach_the_hub(world):
    world.start("b")
    world.fail("b", transient=True)
    assert world.step(now=START + timedelta(seconds=3599)).status.failure is None
    world.facts["now"] = START + timedelta(seconds=3601)


def wait_too_long(world):
    world.add("b", unschedulable=Explanation("Unschedulable", "No GPU."))
    assert world.step(now=START + timedelta(seconds=899)).status.failure is None
    world.facts["now"] = START + timedelta(seconds=901)


def exceed_a_quota(world):
    """Until the old pod has drained, that is just what a quota with no spare GPU looks like."""
    refusal = {"message": 'pods "b" is forbidden: exceeded quota: gpus', "lastTransitionTime": START.isoformat()}
    world.deployment["status"] = {"conditions": [{"type": "ReplicaFailure", "status": "True", **refusal}]}
    world.step(now=START + timedelta(seconds=179))
    assert world.holding() == {"Reconciling"}
    world.facts["now"] = START + timedelta(seconds=181)


def be_forbidden(world):
    world.deployment["status"] = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "No."}]}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (fail_to_load, "BadWeights"),
        (fail_to_pull, "ImageNotPulled"),
        (wait_too_long, "Unschedulable"),
        (never_reach_the_hub, "BadWeights"),
        (exceed_a_quota, "PodsRefused"),
        (be_forbidden, "PodsRefused"),
    ],
)
def test_failure_restores_template_and_revision_together(fault, reason):
    world = World.serving("a")
    before = world.deployment["spec"]["template"]
    world.edit("org/new", resources=BIGGER)
    del world.pods["a"]
    fault(world)
    world.step()
    world.pods.clear()
    world.step()
    assert world.deployment["spec"]["template"] == before
    assert world.initial().wanted.model.source == "org/old"
    assert (world.headline()[0], world.holding()) == (reason, {"Stalled"})


def test_no_pod_is_given_up_until_the_pvc_exists():
    world = World.serving("a")
    world.facts["missing_pvcs"] = ("later",)
    assert "Deployment" not in applied(world.edit("pvc://later/model"))
    assert world.headline() == ("ClaimNotFound", "There is no PersistentVolumeClaim later in namespace default.")
    assert "Deployment" in applied(world.step(missing_pvcs=()))
    assert world.holding() == {"Reconciling", "Available"}


def test_pvc_is_mounted_read_only():
    mounts = container_of(source="pvc://weights/llama/8b")["volumeMounts"]
    assert [mount["readOnly"] for mount in mounts if mount["mountPath"] == "/mnt/claims/weights"] == [True]


@pytest.mark.parametrize(
    ("resources", "has_gpu"),
    [
        ({}, False),
        ({"limits": {"nvidia.com/gpu": "0"}}, False),
        *(({"limits": {f"nvidia.com/{name}": 1}}, True) for name in ("gpu", "gpu.shared", "mig-1g.10gb")),
    ],
)
def test_gpus_are_required_or_hidden(resources, has_gpu):
    container = container_of(resources=resources)
    assert ("--require-gpu" in container["args"]) == has_gpu
    assert ({"name": "CUDA_VISIBLE_DEVICES", "value": ""} in container["env"]) != has_gpu


@pytest.mark.parametrize(
    ("gpus", "engine", "fits"),
    [
        (1, {"tensorParallelSize": 2}, False),
        ("2", {}, False),
        (4, {"tensorParallelSize": 2, "pipelineParallelSize": 2}, True),
        (0, {"tensorParallelSize": 2}, True),
        (3, {"device": "cpu"}, True),
    ],
)
def test_gpus_must_be_as_many_as_the_ranks(gpus, engine, fits):
    world = World(resources={"limits": {"nvidia.com/gpu": gpus}}, engine=engine)
    assert bool(world.step().apply) == fits
    assert fits or f"asks for {gpus} nvidia.com/gpu, but the model runs on" in world.headline()[1]


def test_shared_memory_grows_with_the_gpus():
    world = World(resources={"limits": {"nvidia.com/gpu": 4}}, engine={"tensorParallelSize": 4})
    world.step()
    assert {"name": "hotseat-shm", "emptyDir": {"medium": "Memory", "sizeLimit": "4Gi"}} in world.pod_spec["volumes"]


@pytest.mark.parametrize(("resources", "told"), [(BIGGER, True), ({"requests": {"memory": "1Gi"}}, False)])
def test_server_is_told_its_memory_limit(resources, told):
    assert any(arg.startswith("--memory-limit") for arg in container_of(resources=resources)["args"]) == told


def test_users_variables_and_mounts_replace_the_operators():
    variable, mount = {"name": "HOME", "value": "/cache"}, {"name": "mine", "mountPath": "/tmp"}
    container = container_of(
        pod={"env": [variable], "volumes": [{"name": "mine", "emptyDir": {}}], "volumeMounts": [mount]}
    )
    assert [each for each in container["env"] if each["name"] == "HOME"] == [variable]
    assert [each for each in container["volumeMounts"] if each["mountPath"] == "/tmp"] == [mount]


def test_grace_period_covers_the_drain():
    world = World(rollout={"drainTimeout": "1h"})
    world.step()
    assert world.pod_spec["terminationGracePeriodSeconds"] > 3605


def test_secrets_and_cache_are_wired_to_the_server():
    world = World(auth={"secretName": "keys"}, credentials={"secretName": "hub"}, cache={"claimName": "disk"})
    world.step()
    (container,) = world.pod_spec["containers"]
    volumes = {volume["name"]: volume for volume in world.pod_spec["volumes"]}
    mounts = {mount["mountPath"]: volumes[mount["name"]] | mount for mount in container["volumeMounts"]}
    flags = dict(arg.split("=") for arg in container["args"] if "=" in arg)
    keys, cache = mounts[flags["--api-keys-dir"]], mounts[flags["--cache-dir"]]
    assert keys["secret"] == {"secretName": "keys", "optional": True}
    assert (cache["persistentVolumeClaim"], cache["readOnly"]) == ({"claimName": "disk"}, False)
    assert world.pod_spec["securityContext"]["fsGroup"] == 65532
    assert container["envFrom"] == [{"secretRef": {"name": "hub"}}]


def test_pvc_that_is_both_source_and_cache_is_one_volume():
    world = World("pvc://disk/model", cache={"claimName": "disk"})
    world.step()
    (name,) = (volume["name"] for volume in world.pod_spec["volumes"] if "persistentVolumeClaim" in volume)
    mounts = [mount for mount in world.pod_spec["containers"][0]["volumeMounts"] if mount["name"] == name]
    assert {mount["mountPath"]: mount["readOnly"] for mount in mounts} == {
        "/var/cache/hotseat": False,
        "/mnt/claims/disk": True,
    }


def test_pod_fields_are_passed_on():
    world = World(pod={"labels": {"team": "ml"}, "annotations": {"note": "x"}, "securityContext": {"runAsUser": 7}})
    world.step()
    metadata, security = world.deployment["spec"]["template"]["metadata"], world.pod_spec["securityContext"]
    assert (metadata["labels"]["team"], metadata["annotations"]) == ("ml", {"note": "x"})
    assert (security["runAsUser"], security["runAsNonRoot"]) == (7, True)
    assert dict(pair.split("=") for pair in world.status.selector.split(",")).items() <= metadata["labels"].items()


def test_every_pvc_of_a_pod_is_looked_for():
    volumes = [{"name": "a", "persistentVolumeClaim": {"claimName": "own"}}, {"name": "b", "emptyDir": {}}]
    spec = parse_spec(
        {"model": {"source": "pvc://weights/a"}, "cache": {"claimName": "disk"}, "pod": {"volumes": volumes}}
    )
    assert needed_pvcs(spec, chart()) == ["weights", "disk", "own"]
