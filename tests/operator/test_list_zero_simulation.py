"""Edits and faults meet a list that scales to zero, on real hosts. HOTSEAT_SIMULATION_SEEDS runs more seeds."""

import os
from dataclasses import replace

import pytest

from hotseat_operator.planning.observed import template_of
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.routers import Routing
from hotseat_spec.routing import Routes
from tests.operator.routed_world import FakeRouter, routed_chart
from tests.operator.simulated_cluster import Cluster
from tests.operator.test_list_simulation import EDITS, FAULTS, STEADY, Run
from tests.support.fake_engine import SimulatedLoop

SEEDS = int(os.environ.get("HOTSEAT_SIMULATION_SEEDS", "2"))
ROUNDS, EVENTS_PER_ROUND = 3, 5


class RoutedCluster(Cluster):
    """Its one router starts at once, and always has the latest routes."""

    def __init__(self, loop, random, spec, **sizes):
        super().__init__(loop, random, spec | {"scaleToZero": {"after": 20}, "router": {"replicas": 1}}, **sizes)
        self.config, self.router = routed_chart(), None

    def observe(self):
        if deployment := self.children.get(("Deployment", "chat-router")):
            pod = Pod("router", template_of(deployment), self.now, started=True, ready=True)
            self.router = self.router or FakeRouter(pod, self.now)
            self.router.annotation = self.children["ConfigMap", "chat-router"]["data"]["routes.json"]
            self.router.routes = Routes.model_validate_json(self.router.annotation)
        routers = (self.router.seen(self.now),) if self.router else ()
        return replace(super().observe(), routing=Routing(routers, spec_replicas=self.spec["replicas"]))


class ZeroRun(Run):
    def __init__(self, loop, seed):
        super().__init__(loop, seed, RoutedCluster)
        self.history = [self.cluster.spec]

    def run_until(self, is_done):
        for _ in range(400):
            self.tick(with_requests=False)
            if is_done():
                return
        pytest.fail(f"It did not end: {self.cluster.status.condition('Ready')}")

    def rest(self):
        """With no request the pods go, whatever has failed, and then nothing is written."""
        cluster = self.cluster
        self.edit({"paused": False, "partition": None}, replicas=cluster.spec["replicas"] or 2)

        def is_at_rest():
            plan = cluster.decide()
            is_empty = not (cluster.pods or cluster.children["Deployment", "chat"]["spec"]["replicas"])
            return is_empty and plan.status == cluster.status and not (plan.apply or plan.delete or plan.events)

        self.run_until(is_at_rest)
        status = cluster.status
        assert status.routing.at_zero and status.phase in ("Ready", "Stalled")
        if not status.routing.failure:
            assert status.failure or not status.next_template
            assert all(model.failure or model.last_good.id == model.wanted.id for model in status.models)

    def wake(self):
        """A held request goes to the first pod that takes it, and again if that pod dies."""
        cluster, name, asked = self.cluster, self.random.choice(STEADY), []
        cluster.router.held, cluster.router.requests = 1, cluster.router.requests + 1

        def is_answered():
            asked[:] = [(pod, server, task) for pod, server, task in asked if pod.server is server]
            for pod in cluster.replicas:
                models = pod.server.status().models if pod.server and not asked else ()
                if any(model.name == name and model.accepting for model in models):
                    asked.append((pod, pod.server, cluster.loop.create_task(pod.server.ask(name))))
            return any(task.done() and task.result() == f"good/{name}" for _, _, task in asked)

        self.run_until(is_answered)
        cluster.router.held, cluster.router.last_active = 0, cluster.now


@pytest.mark.parametrize("seed", range(SEEDS))
def test_the_pods_always_go_and_a_request_always_brings_them_back(seed):
    with SimulatedLoop() as loop:
        run = ZeroRun(loop, seed)
        run.tick()
        run.rest()
        for _ in range(ROUNDS):
            for _ in range(EVENTS_PER_ROUND):
                run.happen(run.random.choice(run.random.choice([EDITS, EDITS, FAULTS])))
                for _ in range(run.random.choice([0, 1, 3, 12])):
                    run.tick()
            run.rest()
            run.wake()
            if run.random.random() < 0.5:
                run.rest()
