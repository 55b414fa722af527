"""Kubernetes as far as a rollout meets it: a Deployment's controller, a scheduler short of GPUs, and slow kubelets."""

import itertools
from datetime import timedelta

from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.plan import make_plan, read_spec
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_spec.assignment import Assignment
from hotseat_spec.status import ModelServerStatus
from tests.operator.simulated_pod import Hub, SimulatedPod
from tests.operator.world import OWNER, START, chart

TICK_SECONDS = 2


class Cluster:
    def __init__(self, loop, random, spec, gpus, gpu_memory=None):
        self.loop, self.random, self.gpus, self.hub = loop, random, gpus, Hub()
        self.status, self.now, self.generation, self.config = ModelServerStatus(), START, 0, chart()
        self.children, self.pods, self.gpu_memory = {}, [], gpu_memory
        self.events = {}
        """The Events that came from the servers, by key."""
        self._names = itertools.count()
        # These hold the image and the size of each template's ReplicaSet.
        self._images, self._sizes = {}, {}
        self.write(spec)

    def write(self, spec):
        self.spec, self.parsed, self.generation = spec, read_spec(spec), self.generation + 1

    @property
    def replicas(self):
        return [pod for pod in self.pods if not pod.terminating]

    def observe(self):
        pods = tuple(map(self._seen, self.pods))
        return Observed(OWNER, self.generation, self.now, self.config, tuple(self.children.values()), pods)

    def decide(self):
        return make_plan(self.parsed, self.status, self.observe())

    def carry_out(self, plan, writes=None):
        """If `writes` is given, the operator dies after that many writes."""
        for _ in itertools.islice(self._writes(plan), writes):
            pass

    def _writes(self, plan):
        for event in plan.server_events:
            self.events.setdefault(event.key, event)
            yield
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
        self.now += timedelta(seconds=TICK_SECONDS)
        for pod in [pod for pod in self.pods if pod.terminating]:
            if not pod.started or self.random.random() < 0.6:
                pod.kill()
                self.pods.remove(pod)
        replaced = self._run_deployment()
        for pod in self.replicas:
            if not pod.placed:
                pod.placed = pod.image != "greedy" and sum(each.placed for each in self.pods) < self.gpus
            elif self.random.random() < 0.8:
                self._run_kubelet(pod)
        self.loop.advance(TICK_SECONDS)
        return replaced

    def _run_kubelet(self, pod):
        if pod.server:
            pod.ready = pod.server.status().ready
            if pod.annotation:
                pod.deliver(pod.annotation)
        elif pod.image != "broken" and (config_map := self.children.get(("ConfigMap", f"chat-{pod.template}"))):
            first = pod.annotation or Assignment.model_validate_json(config_map["data"]["assignment.json"])
            pod.start(self.loop, self.random, self.hub, self.gpu_memory, first)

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
