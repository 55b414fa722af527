"""Two replicas of two ranks each: engines that freeze or die under load, and the Events that the pods cause."""

import openai
import pytest

from tests.e2e import kube
from tests.e2e.kube import eventually
from tests.e2e.toolbox import service_url
from tests.e2e.traffic import Traffic

# A tiny model would be back before two probes could fail. With this, an engine and its rank take 4 s to start.
SLOW_FORKS = "import os, time; os.register_at_fork(after_in_child=lambda: time.sleep(2))"


@pytest.fixture(scope="module")
def pair(toolbox):
    toolbox.shell(f"mkdir -p /models/slow && echo '{SLOW_FORKS}' >/models/slow/sitecustomize.py")
    server = kube.ModelServer(
        "pair",
        model={"source": "pvc://models/tiny-a"},
        engine={"device": "cpu", "cpuThreads": 2, "tensorParallelSize": 2, "kvCacheMemoryBytes": "16Mi"},
        server={"stepTimeout": "5s"},
        pod={"env": [{"name": "PYTHONPATH", "value": "/mnt/claims/models/slow"}]},
        replicas=2,
    )
    server.apply().wait()
    yield server
    server.delete()


def ready_since(server):
    """When each pod last entered the Service, or None while it is out."""
    found = [next(each for each in pod["status"]["conditions"] if each["type"] == "Ready") for pod in server.pods()]
    return [each["lastTransitionTime"] if each["status"] == "True" else None for each in found]


def warnings(server, reason):
    return {
        event["metadata"]["name"]: event["message"]
        for event in server.events()
        if (event["type"], event["reason"]) == ("Warning", reason)
    }


@pytest.mark.parametrize(
    ("signal", "what", "cause"),
    [("SIGSTOP", "engine", "no step in 5 s"), ("SIGSTOP", "rank", "no step in 5 s"), ("SIGKILL", "engine", "killed")],
)
def test_only_its_streams_fail_and_the_pod_leaves_and_returns(pair, toolbox, signal, what, cause):
    eventually(lambda: all(status.get("othersServe") for status in pair.pod_statuses().values()), "the assignments")
    victim, revision, restarts = pair.pods()[0], pair.revision(), pair.restarts()
    since, earlier = ready_since(pair), warnings(pair, "EngineDied")
    with service_url(pair.name) as url, Traffic(url, pair.name, clients=2, unstreamed=2) as traffic:
        traffic.wait_for(revision)
        toolbox.kill(victim, what, signal)
        eventually(lambda: ready_since(pair)[0] not in (None, since[0]), "the pod to leave and return")
        answered = len(traffic.answers)
        eventually(lambda: len(traffic.answers) > answered + 8, "further answers")
    print(f"{len(traffic.answers)} answers, and these errors: {traffic.errors}")
    # The client raises this very class only for an error event in a stream that has begun.
    assert [type(error) for error in traffic.errors] in ([openai.APIError] * count for count in range(3))
    assert all(answer.finish_reason and answer.fingerprints == {revision} for answer in traffic.answers)

    pair.wait()
    assert (pair.serving(), pair.restarts(), ready_since(pair)[1]) == ([revision] * 2, restarts, since[1])
    (message,) = (message for name, message in warnings(pair, "EngineDied").items() if name not in earlier)
    print(message)
    assert message.startswith(f"Pod {victim['metadata']['name']}: ")
    assert cause in message


def test_a_switch_that_loses_chat_with_no_check_succeeds_with_one_warning(pair):
    assert pair.status()["capabilities"] == ["chat", "completions"]
    pair.apply("pvc://models/no-chat").wait()
    assert (pair.serving(), pair.status()["capabilities"]) == ([pair.revision()] * 2, ["completions"])
    assert [status["events"][-1]["reason"] for status in pair.pod_statuses().values()] == ["CapabilityLost"] * 2
    (message,) = warnings(pair, "CapabilityLost").values()
    assert "offers no chat" in message
    assert "rollout.checks" in message
