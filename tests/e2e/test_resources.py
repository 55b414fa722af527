"""The CRD, the chart and the objects that a ModelServer owns. No model has to load for these."""

import json

import pytest
import yaml

from tests.e2e import kube
from tests.e2e.kube import eventually

IDLE = {"model": {"source": "test/small"}, "replicas": 0}


def children(server):
    return kube.get("deployments,services,configmaps,pods", server.selector)["items"]


@pytest.mark.parametrize("example", sorted((kube.ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_api_server_admits_the_example_and_adds_only_replicas(example):
    (manifest,) = (each for each in yaml.safe_load_all(example.read_text()) if each["kind"] == "ModelServer")
    stored = kube.kubectl("create", "--dry-run=server", "--output=json", "--filename=-", stdin=json.dumps(manifest))
    assert json.loads(stored)["spec"] == {"replicas": 1} | manifest["spec"]


@pytest.mark.parametrize(
    ("name", "spec", "complaint"),
    [
        ("chat", {"model": {}}, "spec.model.source: Required value"),
        ("chat", IDLE | {"rollout": {"strategy": "Fast"}}, 'supported values: "Auto", "Overlap", "Replace"'),
        ("chat", IDLE | {"engine": {"maxNumSeq": 4}}, 'unknown field "spec.engine.maxNumSeq"'),
        ("chat", IDLE | {"resources": {"memory": "4Gi"}}, 'unknown field "spec.resources.memory"'),
        ("llama-3.1", IDLE, "the name is also a Service's"),
    ],
)
def test_api_server_refuses(create, name, spec, complaint):
    with pytest.raises(kube.CommandError, match=complaint):
        create(name, **spec)


def test_objects_of_others_are_not_taken_over(create):
    kube.kubectl("create", "service", "clusterip", "taken", "--tcp=5432")
    before = kube.get("service", "taken")
    server = create("taken", **IDLE)
    assert server.wait("Stalled")["message"].startswith("Service taken exists and does not belong to")
    assert kube.get("service", "taken") == before
    assert children(server) == []

    kube.kubectl("delete", "service", "taken")
    assert server.wait()["reason"] == "ScaledToZero"


def test_children_are_repaired(create):
    server = create("repaired", **IDLE)
    eventually(lambda: len(children(server)) == 3, "the children")
    kube.kubectl("delete", "service,configmap", server.selector)
    kube.kubectl("set", "image", "deployment/repaired", "server=localhost/other:1")

    def repaired():
        (container,) = kube.get("deployment", "repaired")["spec"]["template"]["spec"]["containers"]
        return len(children(server)) == 3 and container["image"] == kube.image("server")

    eventually(repaired, "the repair", timeout=20)


def test_any_text_reaches_the_pods(create):
    prompt = "\U0001f680 \x7f \x85 \u2028 \uffff \"'\\\n\t<é>"
    server = create("text", **IDLE, rollout={"checks": [{"prompt": prompt, "expect": "."}]})
    (config_map,) = eventually(lambda: kube.get("configmaps", server.selector)["items"], "the ConfigMap", timeout=20)
    assert json.loads(config_map["data"]["assignment.json"])["rollout"]["checks"][0]["prompt"] == prompt


def test_unschedulable_pod_is_explained(create):
    server = create(
        "greedy", model=IDLE["model"], engine={"tensorParallelSize": 64}, resources={"limits": {"nvidia.com/gpu": 64}}
    )
    eventually(lambda: server.conditions().get("Ready", {}).get("reason") == "Unschedulable", "the explanation")
    assert "Insufficient nvidia.com/gpu" in server.conditions()["Ready"]["message"]
    assert server.holding() == {"Reconciling"}


@pytest.mark.parametrize(
    ("name", "spec", "sentence"),
    [
        ("token", {"credentials": {"secretName": "lost"}}, "There is no Secret lost"),
        ("cache", {"cache": {"claimName": "lost"}}, "There is no PersistentVolumeClaim lost"),
        (
            "volume",
            {
                "pod": {
                    "volumes": [{"name": "extra", "secret": {"secretName": "lost"}}],
                    "volumeMounts": [{"name": "extra", "mountPath": "/extra"}],
                }
            },
            "There is no Secret lost",
        ),
    ],
    ids=["credentials", "cache", "volume"],
)
def test_missing_object_is_explained(create, name, spec, sentence):
    stalled = create(name, model=IDLE["model"], **spec).wait("Stalled")
    assert stalled["message"].startswith(f"{sentence} in namespace {kube.NAMESPACE}")


def test_crashing_pod_is_explained(create):
    server = create("crashing", model=IDLE["model"], image=kube.image("operator"))
    stalled = server.wait("Stalled")
    assert stalled["reason"] == "PodCrashing"
    assert "last with code 2: hotseat-operator: error:" in stalled["message"]


def test_without_the_operator_nothing_reads_as_healthy_and_deleting_works(create):
    old = create("old", **IDLE)
    eventually(lambda: len(children(old)) == 3, "the children")
    with kube.operator_stopped():
        new = create("new", **IDLE)
        assert new.status() == {"observedGeneration": -1}
        old.delete()
        eventually(lambda: not children(old), "the children to go")
    new.wait()


def test_helm_upgrades_the_crd_and_keeps_it(create):
    create("kept", **IDLE).wait()
    assert "kind: CustomResourceDefinition" in kube.helm("get", "manifest", kube.RELEASE)
    kube.helm("uninstall", kube.RELEASE, "--wait")
    try:
        assert kube.get("modelserver", "kept")["status"]["phase"] == "Ready"
    finally:
        kube.install_chart()


def test_operator_image_holds_neither_torch_nor_a_compiler():
    script = "from importlib.util import find_spec; from shutil import which; print(find_spec('torch'), which('gcc'))"
    found = kube.kubectl("exec", kube.OPERATOR, "--", "python", "-c", script, namespace=kube.SYSTEM_NAMESPACE)
    assert found.split() == ["None", "None"]
