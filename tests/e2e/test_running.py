"""Secrets, the cache, eviction and upgrades, on models that load at once."""

import json
import time

import openai
import pytest

from tests.e2e import kube
from tests.e2e.kube import eventually
from tests.e2e.toolbox import CACHE_PVC, service_url
from tests.e2e.traffic import ask

ENGINE = {"cpuThreads": 1, "kvCacheMemoryBytes": "16Mi"}


@pytest.fixture(scope="module")
def private(toolbox):
    """A gated model, cached on a PVC, whose Secret of API keys does not exist yet."""
    kube.put_secret("hub", HF_TOKEN="hf_test")
    server = kube.ModelServer(
        "private-chat",
        model={"source": "test/gated"},
        engine=ENGINE,
        auth={"secretName": "keys"},
        credentials={"secretName": "hub"},
        cache={"claimName": CACHE_PVC, "size": "1Gi"},
        pod={"env": [{"name": "HF_ENDPOINT", "value": toolbox.hub}]},
    )
    yield server.apply()
    server.delete()


def set_keys(server, keys):
    kube.put_secret("keys", keys=keys)
    # The kubelet would get round to the Secret within a minute or two. Any change to the pod brings that forward.
    kube.kubectl("annotate", "pods", server.selector, f"touched={time.time()}", "--overwrite")


def is_accepted(url, server, key):
    try:
        return ask(url, server.name, key).fingerprints == {server.revision()}
    except openai.AuthenticationError:
        return False


def test_keys_are_waited_for_and_rotate_with_no_restart(private):
    stalled = private.wait("Stalled")
    assert stalled["reason"] == "NoApiKeys"
    assert "the Secret that auth.secretName names does not exist" in stalled["message"]
    assert "Available" not in private.holding()
    restarts = private.restarts()

    set_keys(private, "first")
    private.wait()
    with service_url(private.name) as url:
        assert (is_accepted(url, private, "first"), is_accepted(url, private, "second")) == (True, False)
        set_keys(private, "second")
        eventually(lambda: is_accepted(url, private, "second"), "the new key")
        assert not is_accepted(url, private, "first")
    assert private.restarts() == restarts


def test_download_is_kept_on_the_pvc(private, toolbox):
    eventually(lambda: private.serving() == [private.revision()], "the model")
    size = toolbox.shell("stat --format=%s /models/gated/model.safetensors").strip()
    assert toolbox.shell(f"find /models/cache -type f -size {size}c")


def test_single_replica_may_be_evicted(private):
    set_keys(private, "any")
    private.wait()
    eventually(lambda: kube.get("pdb", private.name)["status"]["currentHealthy"] == 1, "the budget to count the pod")
    name = private.pods()[0]["metadata"]["name"]
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    url = f"/api/v1/namespaces/{kube.NAMESPACE}/pods/{name}/eviction"
    kube.kubectl("create", "--raw", url, "--filename=-", stdin=eviction)
    assert name not in [pod["metadata"]["name"] for pod in private.pods()]
    private.delete()


def test_new_chart_defaults_roll_out_one_server_at_a_time_across_an_operator_restart(toolbox, create):
    servers = [create(name, model={"source": "pvc://models/tiny-a"}, engine=ENGINE) for name in ("one", "two")]
    for server in servers:
        server.wait()
    most = 0

    def upgraded():
        nonlocal most
        statuses = [each["status"] for each in kube.get("modelservers")["items"]]
        most = max(most, sum(status["phase"] != "Ready" for status in statuses))
        labels = [pod["metadata"]["labels"] for server in servers for pod in server.pods()]
        return sum(each.get("release") == "next" for each in labels)

    try:
        kube.install_chart("server.rollOutImage=true", "server.pod.labels.release=next")
        eventually(lambda: upgraded() == 1, "the first server")
        toolbox.kill(*kube.operator_pods())
        eventually(lambda: upgraded() == 2, "the second server")
        for server in servers:
            server.wait()
    finally:
        kube.install_chart()
    assert most == 1
