"""Drives the planner and real hosts through seeded edits of a list of models, and through faults, under requests.

The models named steady-* are never edited, and must notice nothing. HOTSEAT_SIMULATION_SEEDS runs more seeds.
"""

import itertools
import os
from collections import Counter, defaultdict
from random import Random

import pytest

from tests.operator.simulated_cluster import Cluster
from tests.operator.simulated_pod import CHECKS, kind_of
from tests.support.fake_engine import GIB, SimulatedLoop

SEEDS = int(os.environ.get("HOTSEAT_SIMULATION_SEEDS", "4"))
ROUNDS, EVENTS_PER_ROUND = 2, 12
STEADY, EDITED = ("steady-1", "steady-2"), ("a", "b", "c")
SOURCES = ["good"] * 6 + ["missing", "bad", "bad", "huge", "endless", "flaky"]
NEVER_PASS = ("missing", "bad", "huge", "endless")
EDITS = ["entry"] * 7 + ["remove", "rename", "revert", "scale", "sharing", "template", "pause", "partition"]
FAULTS = ["delete_pod", "delete_pod", "kill_container", "operator_down", "operator_down", "hub_down", "push_commit"]


def entry(name, source):
    return {"name": name, "source": source, "checks": CHECKS}


class Run:
    def __init__(self, loop, seed, cluster=Cluster):
        self.random = random = Random(seed)
        self.budget, self.numbers, self.operator_down_for = random.choice([1, 1, 2]), itertools.count(), 0
        rollout = {
            "strategy": random.choice(["Auto", "Replace"]),
            "maxUnavailable": self.budget,
            "switchTimeout": 120,
            "loadTimeout": 120,
        }
        models = [entry(name, f"good/{name}") for name in (*STEADY, *EDITED[:2])]
        spec = {"models": models, "replicas": random.randint(1, 3), "rollout": rollout}
        self.all_fit = random.random() < 0.5
        self.cluster = cluster(loop, random, spec, gpus=4, gpu_memory=None if self.all_fit else 24 * GIB)
        self.history, self.requests, self.commits = [spec], [], {}

    def edit(self, pace=None, **changes):
        spec = self.cluster.spec
        self.history.append(spec)
        self.cluster.write(spec | changes | {"rollout": spec["rollout"] | (pace or {})})

    def happen(self, event):
        cluster, random = self.cluster, self.random
        pod, name = random.choice(cluster.replicas or [None]), random.choice(EDITED)
        models = {each["name"]: each for each in cluster.spec["models"]}
        match event:
            case "entry":
                models[name] = entry(name, f"{random.choice(SOURCES)}/{next(self.numbers)}")
                self.edit(models=list(models.values()))
            case "remove":
                self.edit(models=[each for each in models.values() if each["name"] != name])
            case "rename" if free := [each for each in EDITED if each not in models]:
                self.edit(models=[each | {"name": free[0]} if key == name else each for key, each in models.items()])
            case "revert":
                cluster.write(random.choice(self.history[-3:]))
            case "scale":
                self.edit(replicas=random.choice([0, 1, 2, 3, 4]))
            case "sharing":
                self.edit(sharing=random.choice([{}, {"idleTimeout": 10}]))
            case "template":
                self.edit(image=random.choice([None, "server:2", "server:3", "broken"]))
            case "pause":
                self.edit({"paused": not cluster.spec["rollout"].get("paused")})
            case "partition":
                self.edit({"partition": random.choice([None, None, 0, 1, 2])})
            case "delete_pod" if pod:
                pod.terminating = True
            case "kill_container" if pod:
                pod.kill()
            case "operator_down":
                cluster.carry_out(self.decide(), writes=random.randint(0, 3))
                self.operator_down_for = random.randint(1, 8)
            case "hub_down":
                cluster.hub.is_up = not cluster.hub.is_up
            case "push_commit":
                cluster.hub.commit = f"c{next(self.numbers)}"

    def tick(self, with_requests=True):
        plan = None
        if self.operator_down_for:
            self.operator_down_for -= 1
        else:
            self.cluster.carry_out(plan := self.decide())
        if with_requests and (pods := [pod for pod in self.cluster.replicas if pod.ready]):
            self.request(self.random.choice(pods), self.random.choice((*STEADY, *EDITED)))
        self.cluster.tick()
        self.check_steady_models()
        return plan

    def request(self, pod, name):
        if any(model.name == name for model in pod.server.status().models):
            self.requests.append((name, pod, pod.server, self.cluster.loop.create_task(pod.server.ask(name))))

    def check_steady_models(self):
        """A request for a steady model fails only with its container, and with room to spare none is loaded twice."""
        for name, pod, server, task in self.requests:
            if task.done() and not task.cancelled():
                answer = task.exception() or task.result()
                assert name not in STEADY or pod.server is not server or answer == f"good/{name}"
                assert name in STEADY or not str(answer).startswith("bad/")
        self.requests = [each for each in self.requests if not each[-1].done()]
        for pod, name in itertools.product(self.cluster.replicas, self.commits if self.all_fit else ()):
            assert not pod.server or pod.server.loader.calls["load", f"good/{name}"] <= 1

    def decide(self):
        plan = self.cluster.decide()
        status, pods, reports = plan.status, self.cluster.replicas, self.reports()
        for model in status.models:
            if model.name in STEADY and model.last_good:
                assert not model.failure
                assert self.commits.setdefault(model.name, model.last_good) == model.last_good
            assert not model.last_good or kind_of(model.last_good) not in NEVER_PASS
            self.check_turns(model, reports[model.name], plan)
            if status.phase == "Ready" and pods and not (status.routing and status.routing.at_zero):
                assert model.last_good.id == model.wanted.id
                assert any(each.serving and each.serving.id == model.wanted.id for each in reports[model.name].values())
        return plan

    def reports(self):
        """What the servers say, by model and pod."""
        found = defaultdict(dict)
        for pod in self.cluster.replicas:
            for model in pod.server.status().models if pod.server else ():
                found[model.name][pod.name] = model
        return found

    def check_turns(self, model, reports, plan):
        """An unproven revision goes to the model's home alone, and pods that have the model switch within budget."""
        switching, sent = set(), set()
        for pod in self.cluster.replicas:
            before = revision_in(pod.annotation, model.name)
            after = revision_in(plan.assign[pod.name].assignment, model.name) if pod.name in plan.assign else before
            report = reports.get(pod.name)
            if after and report and report.serving and report.state != "Unloaded" and report.serving.id != after:
                switching.add(pod.name)
                if before == report.serving.id and report.state != "Failed":
                    sent.add(pod.name)
            if model.last_good and after not in (before, None, model.last_good.id):
                assert not self.cluster.parsed.rollout.paused
                assert pod.name == model.home or any(e.serving and e.serving.id == after for e in reports.values())
        assert not sent or len(switching) <= self.budget

    def settle(self):
        cluster, quiet = self.cluster, 0
        for _ in range(600):
            before, plan = cluster.status, self.tick(with_requests=False)
            still = plan and plan.status == before and not (plan.apply or plan.assign or plan.delete)
            pods = cluster.pods
            running = len(pods) == cluster.spec["replicas"] and all(pod.ready and not pod.terminating for pod in pods)
            read = running and all(pod.annotation == pod.delivered for pod in pods)
            idle = read and not any(model.is_busy for pod in pods for model in pod.server.status().models)
            will_retry = any(model.reason == "HubUnreachable" and not model.failure for model in cluster.status.models)
            is_replacing = cluster.status.next_template and not cluster.status.failure
            quiet = quiet + 1 if still and idle and not (will_retry or is_replacing) else 0
            if quiet == 4:
                return
        pytest.fail(f"It did not settle: {cluster.status.condition('Ready')}")

    def converge(self):
        """Once faults end, each entry has passed or failed, and every pod answers with its last good revision."""
        cluster = self.cluster
        cluster.hub.is_up = True
        self.edit({"paused": False, "partition": None}, replicas=cluster.spec["replicas"] or 2)
        self.settle()
        status = cluster.status
        assert {pod.template for pod in cluster.pods} == {status.last_good.template.id}
        homes = Counter(model.home for model in status.models if model.last_good)
        counts = [homes[pod.name] for pod in cluster.pods]
        assert max(counts) - min(counts) <= 1 and sum(counts) == homes.total()
        for model in status.models:
            assert (model.phase == "Stalled") if model.failure else (model.last_good.id == model.wanted.id)
            if model.last_good and kind_of(model.last_good) == "good":
                assert self.reports()[model.name][model.home].state in ("Loaded", "Parked")
                for pod in cluster.pods:
                    assert cluster.loop.run(pod.server.ask(model.name)) == model.source
                commits = {each.serving.commit for each in self.reports()[model.name].values()}
                assert commits == {model.last_good.commit}

        models = [each for each in cluster.spec["models"] if each["name"] in STEADY]
        self.edit(models=models + [entry(name, f"good/{next(self.numbers)}") for name in EDITED[:2]], image=None)
        self.settle()
        assert cluster.status.condition("Ready").reason == "Serving"


def revision_in(assignment, name):
    entries = assignment.models if assignment else ()
    return next((each.wanted.id for each in entries if each.name == name and not each.failure), None)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_untouched_models_are_not_disturbed_and_all_converge(seed, caplog):
    with SimulatedLoop() as loop:
        run = Run(loop, seed)
        run.settle()
        for _ in range(ROUNDS):
            for _ in range(EVENTS_PER_ROUND):
                run.happen(run.random.choice(run.random.choice([EDITS, EDITS, FAULTS])))
                for _ in range(run.random.choice([0, 1, 2, 3, 5, 12])):
                    run.tick()
            run.converge()
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == []
