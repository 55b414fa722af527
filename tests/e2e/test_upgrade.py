"""The latest release serves a model, the chart is upgraded, and today's operator drives the release's pods."""

import os
from pathlib import Path

import pytest

from tests.e2e import kube
from tests.e2e.kube import eventually
from tests.e2e.toolbox import service_url
from tests.e2e.traffic import Traffic

TAG = "release"
FAILING = {"checks": [{"prompt": "Hello", "expect": "Timbuktu"}]}


@pytest.fixture
def released_chart():
    source = Path(os.environ["HOTSEAT_E2E_RELEASE"])
    done = source / "build.code"
    code = eventually(lambda: done.exists() and done.read_text().strip(), "the release's images", timeout=400)
    assert code == "0", (source / "build.log").read_text()
    kube.helm("uninstall", kube.RELEASE, "--wait")
    try:
        kube.install_chart(source=source, tag=TAG)
        yield
    finally:
        kube.install_chart()


def images(pods):
    return [pod["spec"]["containers"][0]["image"] for pod in pods]


def test_the_new_operator_switches_and_rolls_back_the_old_pods_under_load(toolbox, released_chart, create):
    server = create(
        "upgraded",
        model={"source": "pvc://models/tiny-a"},
        engine={"device": "cpu", "cpuThreads": 1, "kvCacheMemoryBytes": "16Mi"},
        pod={"env": [{"name": "HF_ENDPOINT", "value": toolbox.hub}]},
        replicas=2,
    )
    server.wait()
    assert images(kube.operator_pods()) == [kube.image("operator", TAG)]
    restarts, last_good, first = server.restarts(), server.status()["lastGood"], server.revision()

    with service_url(server.name) as url, Traffic(url, server.name, clients=4) as traffic:
        traffic.wait_for(first)
        kube.install_chart()
        eventually(lambda: images(kube.operator_pods()) == [kube.image("operator")], "the old operator to go")
        # Only the new operator can answer this edit, which changes nothing that a pod sees. Half the clients open a
        # new connection for each request, and so reach the old pods through the router from here on.
        server.spec["router"] = {"replicas": 1}
        server.apply().wait()
        assert server.status()["routing"]["readyReplicas"] == 1
        assert server.status()["lastGood"] == last_good
        traffic.wait_for(first)

        server.apply("test/tiny-b").wait()
        second = server.revision()
        assert server.serving() == [second] * 2
        traffic.wait_for(second)

        # Replace unloads the good model first, so the old pod must really load it again.
        stalled = server.apply("pvc://models/tiny-c", rollout=FAILING | {"strategy": "Replace"}).wait("Stalled")
        assert stalled["reason"] == "CheckFailed"
        eventually(lambda: server.serving() == [second] * 2, "the rollback")
        traffic.wait_for(second)

    assert first != second
    traffic.assert_flawless([first, second])
    assert server.restarts() == restarts
    assert set(restarts.values()) == {0}
    assert images(server.pods()) == [kube.image("server", TAG)] * 2
