from pathlib import Path

import pytest

from hotseat_operator.config.policy import Policy, violation
from hotseat_spec.manifest import parse_manifest, parse_spec
from hotseat_spec.workload import PodSettings

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRATCH = {"name": "v", "emptyDir": {}}
TOKEN = {"name": "v", "projected": {"sources": [{"configMap": {"name": "c"}}, {"serviceAccountToken": {"path": "t"}}]}}
APPARMOR = "container.apparmor.security.beta.kubernetes.io/server"


def verdict(pod, image=None, **policy):
    spec = parse_spec({"model": {"source": "org/model"}, "pod": pod, "image": image})
    return violation(spec, Policy.model_validate(policy))


@pytest.mark.parametrize(
    ("field", "content", "value", "allowing"),
    [
        ("volumes", [{"name": "v", "hostPath": {"path": "/data"}}], "volumeTypes", ["hostPath"]),
        ("volumes", [SCRATCH | {"hostPath": {"path": "/data"}}], "volumeTypes", ["emptyDir", "hostPath"]),
        ("volumes", [{"name": "v", "csi": {"driver": "d"}}], "volumeTypes", ["*"]),
        ("volumes", [{"name": "v", "notInventedYet": {}}], "volumeTypes", ["*"]),
        ("serviceAccountName", "admin", "serviceAccounts", ["admin"]),
        ("runtimeClassName", "kata-qemu", "runtimeClasses", ["kata-*"]),
        ("priorityClassName", "system-node-critical", "priorityClasses", ["*"]),
        ("securityContext", {"runAsUser": 0}, "runAsRoot", True),
        ("securityContext", {"runAsNonRoot": False}, "runAsRoot", True),
        ("securityContext", {"runAsNonRoot": None}, "runAsRoot", True),
        ("securityContext", {"seccompProfile": {"type": "Unconfined"}}, "securityContextFields", ["seccompProfile"]),
        ("securityContext", {"seLinuxOptions": {"type": "spc_t"}}, "securityContextFields", ["seLinuxOptions"]),
        ("annotations", {APPARMOR: "unconfined"}, "annotations", [APPARMOR]),
        ("annotations", {"io.kubernetes.cri-o.Devices": "/dev/fuse"}, "annotations", ["io.kubernetes.*"]),
        ("labels", {"azure.workload.identity/use": "true"}, "labels", ["azure.workload.identity/*"]),
        ("env", [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}], "deniedEnv", []),
    ],
)
def test_refusal_names_the_field_and_the_value_that_lifts_it(field, content, value, allowing):
    sentence = verdict({field: content})
    assert sentence.startswith(f"spec.pod.{field}")
    assert f"policy.{value}" in sentence
    assert verdict({field: content}, **{value: allowing}) is None


def test_token_needs_a_listed_account():
    assert "projects a serviceAccountToken" in verdict({"volumes": [TOKEN]}, serviceAccounts=["reader"])
    assert "is other" in verdict({"volumes": [TOKEN], "serviceAccountName": "other"}, serviceAccounts=["reader"])
    assert verdict({"volumes": [TOKEN], "serviceAccountName": "reader"}, serviceAccounts=["reader"]) is None


def test_mounts():
    mount = {"name": "v", "mountPath": "/v"}
    assert "not in spec.pod.volumes" in verdict({"volumeMounts": [mount]})
    shared = {"volumes": [SCRATCH], "volumeMounts": [mount | {"mountPropagation": "HostToContainer"}]}
    assert "policy.mountPropagation" in verdict(shared)
    assert verdict(shared, mountPropagation=True) is None


@pytest.mark.parametrize("field", ["labels", "annotations"])
def test_our_keys_cannot_be_allowed(field):
    assert "the operator's own" in verdict({field: {"hotseat.dev/assignment": "x"}}, **{field: ["*"]})


def test_images():
    assert verdict({}, image="elsewhere/server:1") is None
    assert verdict({}, image="ours/server:1", images=["ours/*"]) is None
    assert "policy.images" in verdict({}, image="elsewhere/server:1", images=["ours/*"])


@pytest.mark.parametrize("projected", ["text", None, {"sources": "text"}, {"sources": [None, 1]}])
def test_malformed_volume_is_left_to_the_api_server(projected):
    assert verdict({"volumes": [{"name": "v", "projected": projected}]}) is None


def test_ordinary_pod_passes_and_covers_every_field():
    pod = {
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAntiAffinity": {}},
        "imagePullSecrets": [{"name": "registry"}],
        "env": [{"name": "HF_ENDPOINT", "value": "https://mirror"}],
        "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "models"}}],
        "volumeMounts": [{"name": "v", "mountPath": "/models"}],
        "labels": {"team": "search", "app.kubernetes.io/part-of": "shop"},
        "annotations": {"prometheus.io/scrape": "true"},
        "securityContext": {"runAsUser": 1000, "fsGroup": 1000, "runAsNonRoot": True},
    }
    assert verdict(pod) is None
    listed = {"serviceAccountName", "runtimeClassName", "priorityClassName"}
    assert PodSettings().model_dump().keys() == pod.keys() | listed, "decide what the policy says of the new field"


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_example_needs_no_change_of_policy(example):
    _, spec = parse_manifest(example.read_bytes())
    assert violation(spec, Policy()) is None
