"""The chart is installed once for all tests. tools/e2e supplies the cluster and the images."""

import os
from contextlib import suppress

import pytest

from tests.e2e import kube, setup


@pytest.fixture(scope="session", autouse=True)
def chart():
    if not (os.environ.get("KUBECONFIG") and os.environ.get("HOTSEAT_E2E_TAG")):
        pytest.exit("Run these tests with `make e2e` or tools/e2e.", returncode=1)
    with setup.chart():
        yield


@pytest.fixture(scope="session")
def toolbox(chart):
    with setup.toolbox() as toolbox:
        yield toolbox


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
            (kube.NAMESPACE, "get", "modelservers", "--output=jsonpath={.items[*].status.pods}"),
            (kube.NAMESPACE, "logs", "--selector=hotseat.dev/server", "--prefix", "--tail=60"),
            (kube.SYSTEM_NAMESPACE, "logs", kube.OPERATOR, "--tail=40"),
        ):
            with suppress(kube.CommandError):
                report.sections.append((" ".join(command), kube.kubectl(*command, namespace=namespace)))
    return report
