"""The chart's values and the CRD's rules, against Helm and an API server. No test here loads a model."""

import json

import pytest
import yaml

from tests.e2e import kube
from tests.e2e.kube import eventually

CHART = kube.ROOT / "charts/hotseat"
IDLE = {"model": {"source": "org/model"}, "replicas": 0}
HI = [{"role": "user", "content": "Hi"}]
ACCOUNT = f"system:serviceaccount:{kube.SYSTEM_NAMESPACE}:{kube.RELEASE}-operator"


def render(*settings):
    text = kube.helm("template", kube.RELEASE, str(CHART), "--kube-version=1.30.0", *(f"--set={s}" for s in settings))
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def operator_may(verb, resource, namespace):
    attributes = {"verb": verb, "resource": resource, "namespace": namespace}
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
    body = json.dumps(review | {"spec": {"user": ACCOUNT, "resourceAttributes": attributes}})
    return json.loads(kube.kubectl("create", "--filename=-", "--output=json", stdin=body))["status"]["allowed"]


def operator_pod():
    (pod,) = (pod for pod in kube.operator_pods() if "deletionTimestamp" not in pod["metadata"])
    return pod


def ask_operator(route):
    name = operator_pod()["metadata"]["name"]
    return kube.kubectl("get", "--raw", f"/api/v1/namespaces/{kube.SYSTEM_NAMESPACE}/pods/{name}:8080/proxy/{route}")


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("server.rolloutImage=true", "rolloutImage"),
        ("server.hubEndpoint=mirror.example", "hubEndpoint"),
        ("server.pod.hostNetwork=true", "hostNetwork"),
        ("policy.serviceAccounts=reader", "serviceAccounts"),
    ],
)
def test_schema_refuses_a_mistaken_value(setting, named):
    with pytest.raises(kube.CommandError, match=f"(?s)schema.*{named}"):
        render(setting)


def test_monitoring_is_optional_and_carries_the_files():
    parts = ("podMonitor", "alerts", "dashboard")
    plain, full = render(), render(*(f"monitoring.{part}.enabled=true" for part in parts))
    assert sorted(kind for kind, _ in full.keys() - plain) == [
        "ConfigMap",
        "PodMonitor",
        "PodMonitor",
        "PrometheusRule",
    ]
    rules = full["PrometheusRule", f"{kube.RELEASE}-alerts"]["spec"]
    assert rules == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    dashboard = full["ConfigMap", f"{kube.RELEASE}-dashboard"]["data"]["hotseat.json"]
    assert json.loads(dashboard) == json.loads((CHART / "files/dashboard.json").read_text())


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"model": {"source": "hf://org/model"}}, "not another kind of URL"),
        ({"model": {"source": "pvc:///folder"}}, "must name a claim or a bucket"),
        ({"model": {"source": "s3://"}}, "must name a claim or a bucket"),
        ({"model": {"source": "s3://models/small", "revision": "v2"}}, "only a model from the hub has a revision"),
        ({"engine": {"device": "cuda", "backend": "cpu"}}, "cannot run on the device cuda"),
        ({"auth": {"secretName": "one"}, "credentials": {"secretName": "one"}}, "need separate Secrets"),
        ({"rollout": {"checks": [{"messages": HI, "prompt": "a", "expect": "."}]}}, "and not both"),
        ({"rollout": {"checks": [{"prompt": "a", "expectCall": {"name": "f"}}]}}, "need messages"),
        ({"rollout": {"checks": [{"messages": HI, "near": "a", "far": "b"}]}}, "need a prompt"),
        ({"rollout": {"checks": [{"messages": HI}]}}, "need expect or expectCall"),
    ],
)
def test_crd_rule_refuses(create, spec, complaint):
    with pytest.raises(kube.CommandError, match=complaint):
        create("refused", **IDLE | spec)


def test_crd_rules_admit_the_near_misses(create):
    model = {"source": "org/model", "revision": "v2"}
    secrets = {"auth": {"secretName": "one"}, "credentials": {"secretName": "two"}}
    create("admitted", model=model, engine={"device": "cuda", "backend": "triton"}, replicas=0, **secrets)
    assert kube.get("modelserver", "admitted")["spec"]["model"] == model


def test_a_tools_schema_is_stored_whole(create):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", None], "default": "Oslo"}}}
    call = {"name": "f", "arguments": {"city": "Oslo"}}
    checks = [{"messages": HI, "tools": [{"function": {"name": "f", "parameters": schema}}], "expectCall": call}]
    create("tools", **IDLE, rollout={"checks": checks})
    assert kube.get("modelserver", "tools")["spec"]["rollout"]["checks"] == checks


def test_kubectl_and_the_example_autoscaler_scale_it(create):
    server = create("scaled", **IDLE, pod={"nodeSelector": {"no-such": "node"}})
    server.wait()
    kube.kubectl("scale", "modelserver/scaled", "--replicas=1")
    eventually(lambda: server.status()["replicas"] == 1, "a pod")
    scale = kube.get("modelserver", "scaled", "--subresource=scale")["status"]
    assert len(kube.get("pods", f"--selector={scale['selector']}")["items"]) == scale["replicas"] == 1

    # With no metrics server, only its lower bound can move an autoscaler.
    _, autoscaler = yaml.safe_load_all((kube.ROOT / "examples/autoscaling/hpa.yaml").read_text())
    autoscaler["spec"]["minReplicas"], autoscaler["spec"]["scaleTargetRef"]["name"] = 2, "scaled"
    kube.apply(autoscaler)
    try:
        eventually(lambda: server.status()["replicas"] == 2, "the autoscaler", timeout=60)
    finally:
        kube.kubectl("delete", "hpa", autoscaler["metadata"]["name"])


def test_cluster_wide_operator_may_neither_read_secrets_nor_make_pods():
    assert operator_may("list", "pods", "default")
    for verb, resource in ("get", "secrets"), ("list", "secrets"), ("watch", "secrets"), ("create", "pods"):
        assert not operator_may(verb, resource, kube.NAMESPACE)


class TestPrivateCluster:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def release(cls):
        kube.install_chart(
            f"namespaces={{{kube.NAMESPACE}}}",
            "operator.pod.imagePullSecrets[0].name=operator-login",
            "server.hubEndpoint=https://hub.example",
            "server.s3.endpoint=https://s3.example",
            "server.proxy.https=http://proxy.example:3128",
            "server.proxy.noProxy={.svc,s3.example}",
            "server.caBundle.configMapName=roots",
            "server.caBundle.key=bundle.pem",
            "server.pod.imagePullSecrets[0].name=server-login",
            "server.pod.runtimeClassName=nvidia",
            "server.pod.priorityClassName=serving",
            "server.pod.tolerations[0].operator=Exists",
            "policy.serviceAccounts={reader}",
        )
        yield
        kube.install_chart()

    def test_operator_keeps_to_its_namespace(self, create):
        create("inside", **IDLE).wait()
        assert operator_may("list", "pods", kube.NAMESPACE)
        assert not operator_may("list", "pods", "default")
        assert operator_pod()["spec"]["imagePullSecrets"] == [{"name": "operator-login"}]
        assert ask_operator("health") == "ok"
        series = f'hotseat_modelserver_phase{{name="inside",namespace="{kube.NAMESPACE}",phase="Ready"}} 1.0'
        eventually(lambda: series in ask_operator("metrics"), "the phase among the metrics", timeout=10)

    def test_defaults_reach_the_pods_and_can_be_overridden(self, create):
        create("private", **IDLE, pod={"env": [{"name": "HF_ENDPOINT", "value": "https://own.example"}]}).wait()
        eventually(lambda: kube.kubectl("get", "deployment", "private", "--ignore-not-found"), "the Deployment")
        pod = kube.get("deployment", "private")["spec"]["template"]["spec"]
        assert (pod["runtimeClassName"], pod["priorityClassName"]) == ("nvidia", "serving")
        assert (pod["imagePullSecrets"], pod["tolerations"]) == ([{"name": "server-login"}], [{"operator": "Exists"}])

        (container,) = pod["containers"]
        assert container["image"] == kube.image("server")
        (volume,) = (each for each in pod["volumes"] if each.get("configMap", {}).get("name") == "roots")
        (item,) = volume["configMap"]["items"]
        (mount,) = (each for each in container["volumeMounts"] if each["name"] == volume["name"])
        assert item["key"] == "bundle.pem"
        assert {variable["name"]: variable.get("value") for variable in container["env"]}.items() >= {
            "HF_ENDPOINT": "https://own.example",
            "AWS_ENDPOINT_URL": "https://s3.example",
            "HTTPS_PROXY": "http://proxy.example:3128",
            "NO_PROXY": ".svc,s3.example",
            "SSL_CERT_FILE": f"{mount['mountPath']}/{item['path']}",
            "AWS_CA_BUNDLE": f"{mount['mountPath']}/{item['path']}",
        }.items()

    def test_policy_holds_back_the_deployment_until_the_spec_obeys(self, create):
        server = create("guarded", **IDLE, pod={"volumes": [{"name": "host", "hostPath": {"path": "/data"}}]})
        assert "policy.volumeTypes" in server.wait("Stalled")["message"]
        server.apply(pod={"serviceAccountName": "writer"})
        assert "policy.serviceAccounts" in server.wait("Stalled")["message"]
        assert kube.kubectl("get", "deployment", "guarded", "--ignore-not-found") == ""
        server.apply(pod={"serviceAccountName": "reader"}).wait()
        account = "--output=jsonpath={.spec.template.spec.serviceAccountName}"
        eventually(lambda: kube.kubectl("get", "deploy/guarded", account, "--ignore-not-found") == "reader", "reader")
