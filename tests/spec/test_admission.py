import re

import pytest

from hotseat_operator.planning.plan import read_spec
from hotseat_spec import crd
from hotseat_spec.admission import refusals
from hotseat_spec.manifest import SpecError, parse_object

GPU = "nvidia.com/gpu"
ENTRY = {"name": "a", "source": "a/b"}
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {"a_b": {}}}}}


def refused(metadata=(), **spec):
    top = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelServer", "metadata": {"name": "chat", **dict(metadata)}}
    manifest = top | {"spec": {"model": {"source": "a/b"}} | spec}
    try:
        return refusals(manifest, parse_object(manifest)[1])
    except SpecError as error:
        return list(error.problems)


def crd_messages(node):
    if isinstance(node, dict):
        yield from (rule["message"] for rule in node.get("x-kubernetes-validations", ()))
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from crd_messages(inner)


def test_each_rule_of_the_crd_is_checked():
    found = [
        refused({"name": "llama-3.1"}),
        refused(model={"source": "https://hub.example/a/b"}),
        refused(model={"source": "s3:///b"}),
        refused(model={"source": "/models/b", "revision": "v2"}),
        refused(engine={"device": "cuda", "backend": "cpu"}),
        refused(models=[ENTRY]),
        refused(model=None, models=[ENTRY], adapters=[{"name": "x", "source": "a/x"}]),
        refused(auth={"secretName": "one"}, credentials={"secretName": "one"}),
        refused(rollout={"checks": [{"messages": HI, "prompt": "a", "expect": "."}]}),
        refused(rollout={"checks": [{"prompt": "a", "expect": ".", "tools": [TOOL]}]}),
        refused(rollout={"checks": [{"messages": HI, "near": "a", "far": "b"}]}),
        refused(rollout={"checks": [{"messages": HI, "tools": [TOOL]}]}),
    ]
    assert sorted(problem.partition(": ")[2] for (problem,) in found) == sorted(set(crd_messages(crd.definition())))


@pytest.mark.parametrize(
    "spec",
    [
        {"model": {"source": "pvc://Models/a"}},
        {"resources": {"limits": {GPU: 2}}},
        {"model": {"source": "a/b", "chatTemplate": "{{ a }}" * 20_000}},
    ],
)
def test_what_the_operator_refuses_is_refused_in_its_words(spec):
    assert refused(**spec) == [str(read_spec({"model": {"source": "a/b"}} | spec))]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"engine": {"max_num_seqs": 4}}, r"spec.engine.max_num_seqs is not a known field \(did you mean maxNumSeqs"),
        ({"replicas": "2"}, "spec.replicas must be a whole number, not '2'"),
        ({"server": {"noUi": 1}}, "spec.server.noUi must be true or false"),
        ({"rollout": {"drainTimeout": 0.5}}, "drainTimeout must be a whole number, or have a unit"),
        ({"rollout": {"checks": [{"prompt": "a", "expect": "", "maxTokens": "4"}]}}, r"checks\[0\].maxTokens must"),
        ({"metadata": {"namspace": "a"}}, "did you mean namespace"),
        ({"metadata": {"labels": {"version": 2}}}, "metadata.labels.version must be text"),
        ({"resources": {"limit": {}}}, "did you mean limits"),
        ({"resources": {"limits": "8Gi"}}, "limits must be a mapping"),
        ({"resources": {"limits": {"memory": "8GB"}}}, "'8GB' is not written like"),
        ({"resources": {"limits": {"gpus": 1}}}, f"did you mean {GPU}"),
        ({"resources": {"limits": {GPU: 0.5}}}, "must be a whole number"),
        ({"resources": {"requests": {GPU: 1}}}, "needs a limit of the same size"),
        ({"resources": {"requests": {"memory": "1Gi"}, "limits": {"memory": "1G"}}}, "more than its limit of 1G"),
    ],
)
def test_what_only_a_cluster_refuses(fields, message):
    (problem,) = refused(**fields)
    assert re.search(message, problem)


def test_the_api_server_keeps_a_tools_schema_and_the_expected_arguments():
    check = {"messages": HI, "tools": [TOOL], "expectCall": {"name": "f", "arguments": {"a_b": [{"c": 1}]}}}
    # `refusals` reports each field that the CRD's schema would prune.
    assert refused(rollout={"checks": [check]}) == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"expectCall": {"name": "g"}}, "checks[0]: expectCall names g, which is not among the check's tools"),
        ({"expectCall": {"name": "f", "argument": {}}}, "is not a known field (did you mean arguments?)"),
        ({"expect": ".", "messages": []}, "checks[0].messages must not be empty"),
        ({"expect": ".", "messages": [{"role": "user", "contnet": "a"}]}, "(did you mean content?)"),
        ({"expect": ".", "messages": None}, "needs either messages or a prompt"),
    ],
)
def test_mistakes_in_a_check_with_messages(fields, message):
    assert message in "; ".join(refused(rollout={"checks": [{"messages": HI, "tools": [TOOL]} | fields]}))


def test_what_a_cluster_takes():
    resources = {"requests": {"cpu": 0.5, "hugepages-2Mi": "2Mi"}, "limits": {"cpu": "500m", GPU: "1"}}
    pod = {"affinity": {"any": {"thing": 1}}, "tolerations": [{"key": "a"}]}
    assert refused({"creationTimestamp": None}, replicas=2.0, engine=None, resources=resources, pod=pod) == []
