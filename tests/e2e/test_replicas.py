"""More than one replica."""

from tests.e2e.kube import eventually
from tests.e2e.toolbox import service_url
from tests.e2e.traffic import Traffic


def test_replicas_switch_in_turn(toolbox, create):
    engine = {"cpuThreads": 1, "kvCacheMemoryBytes": "128Mi"}
    server = create(
        "pair", model={"source": "pvc://models/small"}, engine=engine, replicas=2, rollout={"strategy": "Replace"}
    )
    server.wait()
    restarts, old = server.restarts(), server.revision()
    seen = set()

    def both_switched():
        seen.add(tuple(state(status) for status in server.pod_statuses().values()))
        return ("new", "new") in seen

    def state(status):
        if status["wanted"]["id"] == old:
            return "old"
        return "new" if status.get("serving") and status["serving"]["id"] != old else "switching"

    with service_url("pair") as url, Traffic(url, "pair", clients=4) as traffic:
        traffic.wait_for(old)
        server.apply("pvc://models/large")
        eventually(both_switched, "both pods to switch")
        server.wait()
        traffic.wait_for(server.revision())

    assert ("switching", "switching") not in seen
    assert {("old", "switching"), ("switching", "new")} <= seen
    traffic.assert_flawless([old, server.revision()])
    assert server.restarts() == restarts
