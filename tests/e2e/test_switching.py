"""One replica that holds all of the node's GPUs: serving, switching, and edits that go wrong."""

import time

import httpx
import pytest

from tests.e2e import kube
from tests.e2e.kube import eventually
from tests.e2e.setup import GPUS
from tests.e2e.toolbox import service_url, wait_for_route
from tests.e2e.traffic import Traffic, ask, cached_tokens
from tests.support.server import wait_for

SMALL, LARGE, HYBRID = "pvc://models/small", "pvc://models/large", "pvc://models/hybrid"
CHECKS = [{"prompt": "The capital of France is", "expect": "Paris"}]
ADAPTERS = [{"name": "tuned", "source": "pvc://models/adapter"}]
RESOURCES = {"limits": {"nvidia.com/gpu": GPUS, "memory": "6Gi"}, "requests": {"cpu": 0.1, "memory": "0.5Gi"}}


@pytest.fixture(scope="module")
def installed(toolbox):
    server = kube.ModelServer(
        "chat",
        model={"source": SMALL},
        engine={"device": "cpu", "kvCacheMemoryBytes": "256Mi"},
        resources=RESOURCES,
        rollout={"checks": CHECKS},
        pod={"env": [{"name": "HF_ENDPOINT", "value": toolbox.hub}]},
    )
    yield server.apply()
    server.delete()


@pytest.fixture
def chat(installed):
    """Ready on the small model, whatever the test before has done to it."""
    installed.apply().wait()
    return installed


@pytest.fixture(scope="module")
def url(installed):
    installed.wait()
    with service_url(installed.name) as url:
        yield url


def test_streams_a_chat_answer_through_the_service(chat, url):
    answer = ask(url, "chat")
    assert "Paris" in answer.text
    assert answer.fingerprints == {chat.revision()}
    assert chat.holding() == {"Ready", "Available"}

    header, row = (line.split() for line in kube.kubectl("get", "modelserver", "chat").splitlines())
    assert header == ["NAME", "MODEL", "READY", "PHASE", "AGE"]
    assert row[:4] == ["chat", SMALL, "1/1", "Ready"]
    (pod,) = chat.pods()
    assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == str(GPUS)
    (status,) = chat.pod_statuses().values()
    assert status["backend"] == "cpu"


@pytest.mark.parametrize("strategy", ["Overlap", "Replace"])
def test_switches_there_and_back_under_load(chat, url, strategy):
    restarts, revisions = chat.restarts(), [chat.revision()]
    with Traffic(url, "chat") as traffic:
        traffic.wait_for(revisions[0])
        for source in LARGE, SMALL:
            began = time.monotonic()
            chat.apply(source, rollout={"strategy": strategy, "checks": CHECKS}).wait()
            print(f"Ready on {source} after {time.monotonic() - began:.1f} s")
            revisions.append(chat.revision())
            traffic.wait_for(revisions[-1])
            assert [status["strategy"] for status in chat.pod_statuses().values()] == [strategy]
    assert revisions[0] == revisions[2] != revisions[1]
    traffic.assert_flawless(revisions)
    assert chat.restarts() == restarts


def test_switches_from_a_llama_to_a_qwen3_5_and_back_under_load(chat, url):
    restarts, llama = chat.restarts(), chat.revision()
    with Traffic(url, "chat") as traffic:
        traffic.wait_for(llama)
        # Its weights are random, so it cannot pass the checks.
        chat.apply(HYBRID, rollout={"checks": []}).wait()
        hybrid = chat.revision()
        traffic.wait_for(hybrid)
        # The second starts from the recurrent state that the first has left in the prefix cache.
        first, second = ask(url, "chat"), ask(url, "chat")
        assert cached_tokens(url, "chat") > 0
        chat.apply().wait()
        traffic.wait_for(llama)
    assert chat.revision() == llama != hybrid
    assert first.fingerprints == {hybrid}
    assert second == first
    traffic.assert_flawless([llama, hybrid])
    assert chat.restarts() == restarts


FAILING = [{"prompt": "The capital of France is", "expect": "Timbuktu"}]
BROKEN_TEMPLATE = "{% for m in messages %}{{ m.contnet.strip() }}{% endfor %}"
CHAT_CHECKS = [{"messages": [{"role": "user", "content": "Hi"}], "expect": "."}]
BAD_EDITS = {
    "missing folder": ({"source": "pvc://models/nothing"}, "ModelNotFound", "nothing"),
    "gated model": ({"source": "test/gated"}, "AccessDenied", "credentials.secretName"),
    "missing hub model": ({"source": "test/nothing"}, "ModelNotFound", "test/nothing"),
    "missing PVC": ({"source": "pvc://typo/small"}, "ClaimNotFound", "no PersistentVolumeClaim typo"),
    "truncated weights": ({"source": "pvc://models/truncated"}, "BadWeights", "model.safetensors"),
    "broken template": ({"model": {"source": SMALL, "chatTemplate": BROKEN_TEMPLATE}}, "BadTokenizer", "contnet"),
    "no chat": (
        {"source": "pvc://models/no-chat", "rollout": {"checks": CHAT_CHECKS}},
        "CheckFailed",
        "no chat template",
    ),
    "passed deadline": ({"source": "test/stuck", "rollout": {"switchTimeout": 2}}, "Timeout", "switchTimeout (2 s)"),
    "failed check after unloading": (
        {"source": LARGE, "rollout": {"checks": FAILING, "strategy": "Replace"}},
        "CheckFailed",
        "Timbuktu",
    ),
    "bad regex": (
        {"source": LARGE, "rollout": {"checks": [{"prompt": "a", "expect": "("}]}},
        "InvalidSpec",
        "spec.rollout.checks[0].expect: '(' is not a regular expression",
    ),
    "bad quantity": ({"resources": {"limits": {"memory": "lots"}}}, "Refused", "quantities must match"),
    "unknown pod field": ({"pod": {"env": [{"name": "A", "valeu": "b"}]}}, "Refused", "valeu"),
    "host folder": ({"pod": {"volumes": [{"name": "a", "hostPath": {"path": "/a"}}]}}, "NotAllowed", "hostPath"),
}


@pytest.mark.parametrize(("edit", "reason", "cause"), BAD_EDITS.values(), ids=BAD_EDITS)
def test_bad_edit_leaves_the_old_model_answering(chat, url, edit, reason, cause):
    restarts, old = chat.restarts(), chat.revision()
    with Traffic(url, "chat", clients=2) as traffic:
        stalled = chat.apply(**edit).wait("Stalled")
        traffic.wait_for(old)
    print(stalled["message"])
    assert stalled["reason"] == reason
    assert cause in stalled["message"]
    traffic.assert_flawless([old])
    assert chat.holding() == {"Stalled", "Available"}
    assert chat.status()["model"] == SMALL
    assert chat.restarts() == restarts
    assert any(event["type"] == "Warning" and stalled["message"] in event["message"] for event in chat.events())


def test_hub_model_loads_once_the_hub_is_back(chat, url, toolbox):
    restarts, old = chat.restarts(), chat.revision()
    toolbox.shell("touch /models/down")
    try:
        print(chat.apply("test/small").wait("Stalled")["message"])
        assert ask(url, "chat").fingerprints == {old}
    finally:
        toolbox.shell("rm /models/down")
    chat.wait()
    assert ask(url, "test/small").fingerprints == {chat.revision()} != {old}
    status = chat.status()
    assert status["lastGood"]["revision"]["commit"] == status["wanted"]["commit"]
    assert chat.restarts() == restarts


def test_added_adapter_answers_with_no_reload(chat, url):
    (pod,), plain = chat.pods(), ask(url, "chat").text
    old, loads = chat.revision(), kube.kubectl("logs", pod["metadata"]["name"]).count("Loaded on")
    with httpx.Client(base_url=url, trust_env=False) as client:
        chat.apply(adapters=ADAPTERS)
        wait_for(lambda: client.get("/status").json()["wanted"]["id"] != old)
        seen, body = time.monotonic(), {"model": "tuned", "prompt": "Hello", "max_tokens": 1}
        wait_for(lambda: client.post("/v1/completions", json=body).is_success)
    print(f"The adapter answered {time.monotonic() - seen:.2f} s after the pod saw the edit")
    assert ask(url, "tuned").text != plain == ask(url, "chat").text
    assert kube.kubectl("logs", pod["metadata"]["name"]).count("Loaded on") == loads


def test_container_killed_while_loading_returns_on_the_old_model_and_its_adapter(chat, url, toolbox):
    chat.apply(adapters=ADAPTERS).wait()
    (pod,), restarts, old, tuned = chat.pods(), chat.restarts(), chat.revision(), ask(url, "tuned")
    # These checks would pass, but keep the switch open for long enough to be sure of hitting it.
    slow = [{"prompt": f"Count upwards: {n}, {n + 1},", "expect": "", "maxTokens": 400} for n in range(32)]
    chat.apply(LARGE, rollout={"strategy": "Replace", "checks": slow})
    eventually(lambda: chat.pod_statuses()[pod["metadata"]["name"]]["phase"] in ("Loading", "Checking"), "loading")
    toolbox.kill(pod)

    eventually(lambda: chat.restarts() == {uid: count + 1 for uid, count in restarts.items()}, "the restart")
    eventually(lambda: chat.holding() == {"Stalled", "Available"} and chat.serving() == [old], "the old model")
    print(chat.conditions()["Stalled"]["message"])
    assert chat.conditions()["Stalled"]["reason"] == "Killed"
    wait_for_route(url)
    assert ask(url, "chat").fingerprints == {old}
    assert ask(url, "tuned").text == tuned.text


def test_new_operator_and_default_image_write_nothing(chat):
    def versions():
        found = [kube.get("modelserver", "chat"), *kube.get("deploy,svc,cm,pods", chat.selector)["items"]]
        return {each["metadata"]["uid"]: each["metadata"]["resourceVersion"] for each in found}, len(chat.events())

    time.sleep(2)
    before = versions()
    kube.install_chart("server.image.tag=next")
    try:
        time.sleep(3)
        assert "hotseat-server:next" in kube.kubectl("logs", kube.OPERATOR, namespace=kube.SYSTEM_NAMESPACE)
        assert versions() == before
    finally:
        kube.install_chart()


def test_new_template_rolls_with_no_spare_gpu_and_a_bad_one_is_undone(chat, url):
    old_pods, bigger = chat.restarts(), RESOURCES | {"requests": {"memory": "1Gi"}}
    chat.apply(LARGE, resources=bigger).wait()
    large = chat.revision()
    assert chat.restarts().keys().isdisjoint(old_pods)
    assert any("With one replica, nothing serves" in event["message"] for event in chat.events())

    stalled = chat.apply("pvc://models/nothing", resources=RESOURCES).wait("Stalled")
    assert stalled["reason"] == "ModelNotFound"
    chat.wait("Available")
    (pod,) = chat.pods()
    assert pod["spec"]["containers"][0]["resources"]["requests"]["memory"] == "1Gi"
    wait_for_route(url)
    assert ask(url, "chat").fingerprints == {large}
    assert chat.holding() == {"Stalled", "Available"}
    eventually(lambda: len(kube.get("configmaps", chat.selector)["items"]) == 1, "unused ConfigMaps to go")


def test_delete_removes_everything(installed):
    assert installed.pods()
    installed.delete()
    owned = "deployments,replicasets,services,configmaps,pods"
    eventually(lambda: not kube.get(owned, installed.selector)["items"], "the children to go", timeout=60)
