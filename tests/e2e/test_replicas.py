"""Three replicas that hold the node's three GPUs: switching in turn, and mishaps in the middle of it."""

import itertools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.e2e import kube
from tests.e2e.kube import eventually
from tests.e2e.setup import GPU, GPUS
from tests.e2e.toolbox import service_url
from tests.e2e.traffic import Traffic, ask

SOURCES = [f"pvc://models/tiny-{name}" for name in "abc"]
REPLACE = {"strategy": "Replace"}


@pytest.fixture(scope="module")
def installed(toolbox):
    server = kube.ModelServer(
        "trio",
        model={"source": SOURCES[0]},
        engine={"device": "cpu", "cpuThreads": 1, "kvCacheMemoryBytes": "16Mi"},
        resources={"limits": {GPU: 1}},
        rollout=REPLACE,
        replicas=GPUS,
    )
    yield server.apply()
    server.delete()


@pytest.fixture
def trio(installed):
    """Ready on the model that the last test left, which saves a rollout."""
    good = installed.status().get("lastGood")
    installed.apply(good and good["revision"]["model"]["source"]).wait()
    return installed


def other_sources(server):
    serving = server.status()["model"]
    return [source for source in SOURCES if source != serving]


@contextmanager
def load_on(server):
    with service_url(server.name) as url, Traffic(url, server.name, clients=4) as traffic:
        traffic.wait_for(server.revision())
        yield traffic


@contextmanager
def pod_history(server):
    """Yields a list that gets every version of every pod, in the order in which the API server stored them."""
    history = []
    command = ["kubectl", "-n", kube.NAMESPACE, "get", "pods", server.selector, "--watch", r"-o=jsonpath={@}{'\n'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher, ThreadPoolExecutor() as pool:
        try:
            first = list(itertools.islice(watcher.stdout, GPUS))
            rest = pool.submit(list, watcher.stdout)
            yield history
        finally:
            watcher.terminate()
        history += [json.loads(line) for line in (*first, *rest.result()) if line.endswith("\n")]


def out_of_service(history):
    """The names of the pods that were unready, at each moment."""
    unready = frozenset()
    for pod in history:
        ready = any((each["type"], each["status"]) == ("Ready", "True") for each in pod["status"]["conditions"])
        name = {pod["metadata"]["name"]}
        unready = unready - name if ready else unready | name
        yield unready


def begin_rollout(server):
    """Returns the pods once the first has switched and the second is on its way."""
    pods, old = server.pods(), server.revision()
    server.apply(other_sources(server)[0])

    def second_has_its_order():
        wanted = server.pod_status(pods[1]["metadata"]["name"]).get("wanted")
        return wanted and wanted["id"] != old

    eventually(second_has_its_order, "the second pod's turn")
    assert server.status()["phase"] == "Switching"
    return pods


def assert_converges(server, replicas=GPUS):
    eventually(lambda: server.serving() == [server.revision()] * replicas, "all pods to serve the spec", timeout=150)
    server.wait()
    assert server.status()["lastGood"]["revision"]["id"] == server.revision()
    with service_url(server.name) as url:
        assert ask(url, server.name).fingerprints == {server.revision()}


def test_replicas_leave_the_service_in_turn_and_stop_at_a_partition(trio):
    restarts, old, source = trio.restarts(), trio.revision(), other_sources(trio)[0]
    with pod_history(trio) as history, load_on(trio) as traffic:
        trio.apply(source, rollout=REPLACE | {"partition": 1})
        eventually(lambda: trio.status()["phase"] == "Paused", "the partition")
        new = trio.revision()
        traffic.wait_for(new)
        assert trio.serving() == [pod["revision"] for pod in trio.status()["pods"]] == [new, old, old]
        trio.apply(source).wait()
        traffic.wait_for(new)
    traffic.assert_flawless([old, new])
    assert trio.restarts() == restarts
    assert trio.serving() == [new] * GPUS
    # Never two at once, and each of them once.
    assert set(out_of_service(history)) == {frozenset(), *(frozenset([name]) for name in trio.pod_statuses())}


def test_bad_model_touches_one_replica(trio):
    restarts, old = trio.restarts(), trio.revision()
    rollout = REPLACE | {"maxUnavailable": 3, "checks": [{"prompt": "a", "expect": "Timbuktu"}]}
    with pod_history(trio) as history, load_on(trio) as traffic:
        assert trio.apply(other_sources(trio)[0], rollout=rollout).wait("Stalled")["reason"] == "CheckFailed"
        eventually(lambda: trio.serving() == [old] * GPUS and trio.status()["ready"] == "3/3", "the way back")
        traffic.wait_for(old)
    traffic.assert_flawless([old])
    assert trio.restarts() == restarts
    orders = [(pod["metadata"]["name"], pod["metadata"]["annotations"]["hotseat.dev/assignment"]) for pod in history]
    assert len({name for name, order in orders if json.loads(order)["wanted"]["id"] != old}) == 1


def kill_the_operator(server, pods, toolbox):
    toolbox.kill(*kube.operator_pods())


def delete_a_pod(server, pods, toolbox):
    kube.kubectl("delete", "pod", pods[0]["metadata"]["name"], "--wait=false")


def edit_again(server, pods, toolbox):
    status = server.status()
    (third,) = set(SOURCES) - {status["wanted"]["source"], status["lastGood"]["revision"]["model"]["source"]}
    server.apply(third)


def revert(server, pods, toolbox):
    server.apply(server.status()["lastGood"]["revision"]["model"]["source"])


def scale_down(server, pods, toolbox):
    kube.kubectl("scale", f"modelserver/{server.name}", "--replicas=2")


@pytest.mark.parametrize("mishap", [kill_the_operator, delete_a_pod, edit_again, revert, scale_down])
def test_rollout_converges_with_no_failed_request_if_you(trio, toolbox, mishap):
    revisions = {trio.revision()}
    with load_on(trio) as traffic:
        pods = begin_rollout(trio)
        revisions.add(trio.revision())
        mishap(trio, pods, toolbox)
        trio.wait()
        assert_converges(trio, 2 if mishap is scale_down else GPUS)
    assert traffic.errors == []
    assert all(answer.finish_reason and len(answer.fingerprints) == 1 for answer in traffic.answers)
    assert {each for answer in traffic.answers for each in answer.fingerprints} <= revisions | {trio.revision()}


def kill_an_engine(server, pods, toolbox):
    toolbox.kill(pods[0], "engine")


def delete_the_service(server, pods, toolbox):
    kube.kubectl("delete", "service", server.name)


def delete_the_deployment(server, pods, toolbox):
    kube.kubectl("delete", "deployment", server.name)
    old = {pod["metadata"]["uid"] for pod in pods}
    eventually(lambda: old.isdisjoint(pod["metadata"]["uid"] for pod in server.pods()), "the pods to go")


@pytest.mark.parametrize("mishap", [kill_an_engine, delete_the_service, delete_the_deployment])
def test_rollout_converges_if_you(trio, toolbox, mishap):
    mishap(trio, begin_rollout(trio), toolbox)
    assert_converges(trio)


def test_container_restarted_while_the_operator_is_down_returns_with_its_model(trio, toolbox):
    old, source = trio.revision(), other_sources(trio)[0]
    trio.apply(source, rollout=REPLACE | {"partition": 1})
    eventually(lambda: trio.status()["phase"] == "Paused", "the partition")
    canary, second, _ = trio.pods()
    restarts = sum(trio.restarts().values())
    with kube.operator_stopped():
        toolbox.kill(canary)
        toolbox.kill(second)
        eventually(lambda: sum(trio.restarts().values()) == restarts + 2, "the restarts")
        eventually(lambda: all(trio.serving()), "the models")
        assert trio.serving() == [trio.revision(), old, old]
    trio.apply(source, rollout=REPLACE | {"maxUnavailable": 2})
    assert_converges(trio)
