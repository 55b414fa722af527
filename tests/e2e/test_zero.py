"""Scaling to zero, and the router's coming and going."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.e2e import kube
from tests.e2e.kube import eventually
from tests.e2e.setup import GPU
from tests.e2e.toolbox import service_url
from tests.e2e.traffic import Traffic, ask, connect

ENGINE = {"device": "cpu", "cpuThreads": 1, "kvCacheMemoryBytes": "16Mi"}
KEY = "right"


@pytest.fixture(scope="module")
def sleeper(toolbox):
    kube.put_secret("sleeper-keys", keys=KEY)
    server = kube.ModelServer(
        "sleeper",
        model={"source": "pvc://models/tiny-a"},
        engine=ENGINE,
        resources={"limits": {GPU: 1}},
        auth={"secretName": "sleeper-keys"},
        scaleToZero={"after": "4s"},
    )
    server.apply().wait()
    yield server
    server.delete()


def deployment(server):
    return kube.get("deployment", server.name)


def wait_for_zero(server):
    eventually(lambda: not kube.get("pods", server.selector)["items"], "the last pod to go")


def test_strangers_probes_and_lists_wake_nothing(sleeper):
    wait_for_zero(sleeper)
    generation = deployment(sleeper)["metadata"]["generation"]
    with service_url(sleeper.name) as url:
        with pytest.raises(openai.AuthenticationError):
            ask(url, sleeper.name, "wrong")
        with pytest.raises(openai.NotFoundError):
            ask(url, "another", KEY)
        assert httpx.post(f"{url}/v1/completions", json={"prompt": "a"}, trust_env=False).status_code == 401
        assert httpx.get(f"{url}/health", trust_env=False).is_success
        with connect(url, KEY) as client:
            assert sleeper.name in [model.id for model in client.models.list()]
    time.sleep(2)
    assert deployment(sleeper)["metadata"]["generation"] == generation
    assert kube.get("modelserver", sleeper.name)["spec"]["replicas"] == 1
    assert sleeper.holding() == {"Ready", "Available"}


def test_fifty_first_requests_and_one_that_arrives_as_the_last_pod_goes(sleeper):
    wait_for_zero(sleeper)
    with service_url(sleeper.name) as url, ThreadPoolExecutor(50) as pool:
        started = time.monotonic()
        answers = list(pool.map(lambda _: ask(url, sleeper.name, KEY), range(50)))
        print(f"50 answers {time.monotonic() - started:.1f} s after zero")
        assert {answer.fingerprints for answer in answers} == {frozenset([sleeper.revision()])}

        # The first request may still reach the pod that is going. The second comes as that pod gets its SIGTERM.
        for delay in (0, 5):
            eventually(lambda: deployment(sleeper)["spec"]["replicas"] == 0, "the count to be lowered")
            time.sleep(delay)
            started = time.monotonic()
            assert ask(url, sleeper.name, KEY) == answers[0]
            print(f"Sent {delay} s after the count was lowered, and answered in {time.monotonic() - started:.1f} s")


def test_edits_at_zero_are_proven_or_rolled_back_by_a_pod(sleeper):
    wait_for_zero(sleeper)
    assert sleeper.status()["routing"]["atZero"]
    sleeper.apply("pvc://models/tiny-b").wait()
    good = sleeper.status()["lastGood"]["revision"]
    assert good["model"]["source"] == "pvc://models/tiny-b"
    wait_for_zero(sleeper)
    assert sleeper.apply("pvc://models/truncated").wait("Stalled")["reason"] == "BadWeights"
    with service_url(sleeper.name) as url:
        assert ask(url, sleeper.name, KEY).fingerprints == {good["id"]}


def test_a_router_comes_and_goes_under_load(toolbox, create):
    server = create("routed", model={"source": "pvc://models/tiny-a"}, engine=ENGINE)
    server.wait()
    restarts, revision = server.restarts(), server.revision()

    def selector():
        return kube.get("service", server.name)["spec"]["selector"]

    with service_url(server.name) as url, Traffic(url, server.name, clients=2, unstreamed=2) as traffic:
        traffic.wait_for(revision)
        server.apply(router={"replicas": 1}).wait()
        assert selector() == {"hotseat.dev/router": server.name}
        traffic.wait_for(revision)
        server.apply().wait()
        eventually(lambda: not kube.get("pods", "--selector=hotseat.dev/router=routed")["items"], "the router to go")
        assert selector() == {"hotseat.dev/server": server.name}
        traffic.wait_for(revision)
    traffic.assert_flawless([revision])
    assert server.restarts() == restarts
