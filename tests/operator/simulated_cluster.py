"""Kubernetes as far as a rollout meets it: a Deployment's controller, a scheduler short of GPUs, and slow kubelets."""

import itertools
from dataclasses import dataclass
from datetime import datetime, timedelta

from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.plan import make_plan, read_spec
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_spec.assignment import Assignment
from hotseat_spec.status import ModelServerStatus
from tests.operator.simulated_server import Killed, Server
from tests.operator.world import OWNER, START, chart

TICK = timedelta(seconds=1)


@dataclass
class Hub:
    is_up: bool = True
    commit: str = "c0"


@dataclass
class SimulatedPod:
    name: str
    template: str
    image: str
    created: datetime
    placed: bool = False
    started: bool = False
    ready: bool = False
    terminating: bool = False
    deaths: int = 0
    killed_by: str | None = None
    annotation: Assignment | None = None
    server: Server | None = None

    @property
    def answers(self):
        server = self.server
        return bool(server and server.serving and server.ready and not server.stopped_for and not self.terminating)

    @property
    def is_at_rest(self):
        """It has read its latest order, and serves what that asks for."""
        server = self.server
        if not (server and server.is_idle and self.annotation in (None, server.assignment)):
            return False
        return server.assignment.wanted.id == server.serving.id

    def kill(self):
        if self.server:
            loading = self.server.step in ("Loading", "Overlapping")
            self.killed_by = self.server.loading.id if loading else None
            self.server, self.ready, self.deaths = None, False, self.deaths + 1


class Cluster:
    def __init__(self, random, spec, gpus):
        self.random, self.gpus, self.hub = random, gpus, Hub()
        self.status, self.now, self.generation, self.config = ModelServerStatus(), START, 0, chart()
        self.children, self.pods = {}, []
        self._names = itertools.count()
        # Each template's ReplicaSet: its image and its size.
        self._images, self._sizes = {}, {}
        self.write(spec)

    def write(self, spec):
        self.spec, self.parsed, self.generation = spec, read_spec(spec), self.generation + 1

    @property
    def replicas(self):
        return [pod for pod in self.pods if not pod.terminating]

    def decide(self):
        pods = tuple(map(self._seen, self.pods))
        observed = Observed(OWNER, self.generation, self.now, self.config, tuple(self.children.values()), pods)
        return make_plan(self.parsed, self.status, observed)

    def carry_out(self, plan, writes=None):
        """With `writes`, the operator dies after that many."""
        for _ in itertools.islice(self._writes(plan), writes):
            pass

    def _writes(self, plan):
        self.status = plan.status
        yield
        for change in plan.apply:
            child = change.child
            stored = child | {"metadata": child["metadata"] | {"uid": "uid-of-child"}}
            self.children[child["kind"], child["metadata"]["name"]] = stored
            yield
        for name, action in plan.assign.items():
            next(pod for pod in self.pods if pod.name == name).annotation = action.assignment
            yield
        for change in plan.delete:
            del self.children[change.child["kind"], change.child["metadata"]["name"]]
            yield

    def _seen(self, pod):
        fault = None
        if pod.placed and pod.image == "broken":
            fault = Explanation("ImageNotPulled", "No such image.")
        elif pod.deaths >= 2 and not pod.server:
            fault = Explanation("PodCrashing", "It keeps exiting.")
        return Pod(
            pod.name,
            pod.template,
            pod.created,
            started=pod.started,
            ready=pod.ready,
            terminating=pod.terminating,
            assignment=pod.annotation,
            server=pod.server.status() if pod.server and not pod.terminating else None,
            unschedulable=None if pod.placed else Explanation("Unschedulable", "No GPU."),
            fault=fault,
            deaths=pod.deaths,
        )

    def tick(self):
        """Returns the pods that were ready when the Deployment took them away to replace them."""
        self.now += TICK
        self.pods = [pod for pod in self.pods if not pod.terminating or (pod.started and self.random.random() < 0.4)]
        replaced = self._run_deployment()
        for pod in self.replicas:
            if not pod.placed:
                pod.placed = pod.image != "greedy" and sum(each.placed for each in self.pods) < self.gpus
            elif self.random.random() < 0.8:
                self._run_kubelet(pod)
            if pod.server:
                try:
                    pod.server.tick()
                except Killed:
                    pod.kill()
        return replaced

    def _run_kubelet(self, pod):
        if pod.server:
            pod.ready = pod.server.ready
            if pod.annotation:
                pod.server.assign(pod.annotation)
        elif pod.image != "broken" and (config_map := self.children.get(("ConfigMap", f"chat-{pod.template}"))):
            first = pod.annotation or Assignment.model_validate_json(config_map["data"]["assignment.json"])
            pod.server, pod.started = Server(self.random, self.hub, first, pod.killed_by), True
            pod.killed_by = None

    def _run_deployment(self):
        deployment = self.children.get(("Deployment", "chat"))
        if deployment is None:
            self._sizes = {}
            self._fill_replica_sets()
            return []
        spec, new = deployment["spec"], template_of(deployment)
        self._images[new] = spec["template"]["spec"]["containers"][0]["image"]
        self._sizes = {template: size for template, size in self._sizes.items() if size}
        self._scale(spec["replicas"], None if spec["paused"] else new)
        self._fill_replica_sets()
        if spec["paused"]:
            return []
        self._roll(new, spec["replicas"] - spec["strategy"]["rollingUpdate"]["maxUnavailable"])
        return self._fill_replica_sets()

    def _scale(self, replicas, new):
        while sum(self._sizes.values()) > replicas:
            self._sizes[max(self._sizes, key=self._sizes.get)] -= 1
        if grown := new or next(iter(self._sizes), None):
            self._sizes[grown] = self._sizes.get(grown, 0) + replicas - sum(self._sizes.values())

    def _roll(self, new, min_available):
        def ready(template):
            return sum(pod.ready for pod in self.replicas if pod.template == template)

        old = [template for template in self._sizes if template != new]
        allowed = sum(self._sizes.values()) - min_available - (self._sizes[new] - ready(new))
        if allowed <= 0:
            return
        for template in old:
            unhealthy = min(allowed, self._sizes[template] - ready(template))
            self._sizes[template] -= unhealthy
            allowed -= unhealthy
        allowed = sum(map(ready, self._sizes)) - min_available
        for template in old:
            count = max(0, min(allowed, self._sizes[template]))
            self._sizes[template] -= count
            allowed -= count

    def _fill_replica_sets(self):
        removed = []
        for template in dict.fromkeys([*self._sizes, *(pod.template for pod in self.pods)]):
            size = self._sizes.get(template, 0)
            pods = [pod for pod in self.replicas if pod.template == template]
            for pod in sorted(pods, key=lambda pod: (pod.placed, pod.ready), reverse=True)[size:]:
                removed += [pod] if pod.ready else []
                pod.terminating = True
            for _ in range(size - len(pods)):
                name = f"{self.random.randrange(100):02}-{next(self._names)}"
                self.pods.append(SimulatedPod(name, template, self._images[template], self.now))
        return removed
