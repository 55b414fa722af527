"""Installs the chart and puts models on a node. tools/e2e supplies the cluster and the images."""

import json
import os
from contextlib import suppress

import pytest

from tests.e2e import kube
from tests.e2e.toolbox import Toolbox

GPU = "nvidia.com/gpu"


@pytest.fixture(scope="session", autouse=True)
def chart():
    if not (os.environ.get("KUBECONFIG") and os.environ.get("HOTSEAT_E2E_TAG")):
        pytest.exit("Run these tests with `make e2e` or tools/e2e.", returncode=1)
    _clear()
    for namespace in kube.NAMESPACE, kube.SYSTEM_NAMESPACE:
        kube.kubectl("create", "namespace", namespace)
    kube.kubectl("label", "namespace", kube.NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
    kube.install_chart()
    yield
    _clear()


def _clear():
    """Also removes what an interrupted run has left."""
    kube.helm("uninstall", kube.RELEASE, "--ignore-not-found")
    kube.kubectl("delete", "namespace", kube.NAMESPACE, kube.SYSTEM_NAMESPACE, "--ignore-not-found")
    kube.kubectl("delete", "persistentvolumes", f"--selector=app.kubernetes.io/instance={kube.RELEASE}")


@pytest.fixture(scope="session")
def gpu_node():
    """A node that offers one GPU. It is only advertised, so the models run on the CPU."""
    node = next(node for node in kube.get("nodes")["items"] if not node["spec"].get("taints"))
    name, before = node["metadata"]["name"], node["status"]["capacity"].get(GPU)

    def advertise(count):
        amounts = {GPU: count}
        patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
        kube.kubectl("patch", "node", name, "--subresource=status", "--patch", patch)

    advertise("1")
    yield name
    advertise(before)


@pytest.fixture(scope="session")
def toolbox(chart, gpu_node):
    toolbox = Toolbox(gpu_node)
    toolbox.start()
    yield toolbox
    toolbox.shell("rm -rf /models/*")


@pytest.fixture
def create():
    """Creates ModelServers, and deletes them after the test."""
    created = []

    def create(name, **spec):
        created.append(kube.ModelServer(name, **spec))
        return created[-1].apply()

    yield create
    for server in created:
        server.delete()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """Shows the cluster's state with a failure, since the node may be gone by the time anybody reads it."""
    report = yield
    if report.failed and call.when != "teardown":
        for namespace, *command in (
            (kube.NAMESPACE, "get", "modelservers,pods", "--output=wide"),
            (kube.NAMESPACE, "logs", "--selector=hotseat.dev/server", "--prefix", "--tail=60"),
            (kube.SYSTEM_NAMESPACE, "logs", kube.OPERATOR, "--tail=40"),
        ):
            with suppress(kube.CommandError):
                report.sections.append((" ".join(command), kube.kubectl(*command, namespace=namespace)))
    return report
