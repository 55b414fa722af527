"""Drives the planner and real supervisors through seeded edits and faults, and checks what the pods really do.

HOTSEAT_SIMULATION_SEEDS=2000 runs more seeds.
"""

import itertools
import os
from collections import Counter
from random import Random

import pytest

from hotseat_spec.assignment import Revision
from tests.operator.simulated_cluster import Cluster
from tests.operator.simulated_pod import CHECKS, kind_of
from tests.support.fake_engine import SimulatedLoop

SEEDS = int(os.environ.get("HOTSEAT_SIMULATION_SEEDS", "35"))
ROUNDS, EVENTS_PER_ROUND = 4, 15
SOURCES = ["good"] * 6 + ["missing", "bad", "bad", "huge", "endless", "flaky"]
EDITS = ["model"] * 5 + ["revert", "scale", "settings", "template", "pause", "partition", "invalid"]
FAULTS = ["delete_pod", "kill_container", "kill_engine", "delete_child", "operator_down", "hub_down", "push_commit"]
FAULTS += ["kill_engine", "kill_all_engines"]


class Run:
    def __init__(self, loop, seed):
        self.random = random = Random(seed)
        self.budget, self.numbers, self.operator_down_for = random.choice([1, 1, 2, 3]), itertools.count(), 0
        rollout = {
            "strategy": random.choice(["Replace", "Replace", "Overlap"]),
            "maxUnavailable": self.budget,
            "checks": CHECKS,
            "switchTimeout": 60,
            "loadTimeout": 60,
        }
        self.first = {"model": {"source": "good/first"}, "replicas": random.randint(1, 5), "rollout": rollout}
        self.cluster = Cluster(loop, random, self.first, gpus=random.choice([3, 5, 5]))
        self.history = [self.first]
        # These pods had been taken out by a fault when they got their current assignment, so they use no budget.
        self.excused = set()
        self.deaths = Counter()

    def edit(self, pace=None, **changes):
        spec = self.cluster.spec
        self.history.append(spec)
        self.cluster.write(spec | changes | {"rollout": spec["rollout"] | (pace or {})})

    def happen(self, event):
        cluster, random = self.cluster, self.random
        pod = random.choice(cluster.replicas) if cluster.replicas else None
        match event:
            case "model":
                self.edit(model={"source": f"{random.choice(SOURCES)}/{next(self.numbers)}"})
            case "revert":
                cluster.write(random.choice(self.history[-3:]))
            case "scale":
                self.edit(replicas=random.choice([0, 1, 2, 3, 3, 4, 5]))
            case "settings":
                self.edit(server={"maxConnectionAge": next(self.numbers)})
            case "template":
                self.edit(image=random.choice([None, None, "server:2", "server:3", "broken", "greedy"]))
            case "pause":
                self.edit({"paused": not cluster.spec["rollout"].get("paused")})
            case "partition":
                self.edit({"partition": random.choice([None, None, 0, 1, 2])})
            case "invalid":
                self.edit(model={"source": "pvc://"})
            case "delete_pod" if pod:
                pod.terminating = True
            case "kill_container" if pod:
                pod.kill()
            case "kill_engine" if pod and pod.serving:
                self.kill_engine(pod)
            case "kill_all_engines":
                for each in cluster.replicas:
                    if each.serving:
                        self.kill_engine(each)
            case "delete_child" if cluster.children:
                del cluster.children[random.choice(list(cluster.children))]
            case "operator_down":
                cluster.carry_out(self.decide(), writes=random.randint(0, 3))
                self.operator_down_for = random.randint(1, 8)
            case "hub_down":
                cluster.hub.is_up = not cluster.hub.is_up
            case "push_commit":
                cluster.hub.commit = f"c{next(self.numbers)}"

    def kill_engine(self, pod):
        self.deaths[pod.name] += 1
        pod.server.engine.die()

    def tick(self):
        plan = None
        if self.operator_down_for:
            self.operator_down_for -= 1
        else:
            self.cluster.carry_out(plan := self.decide())
        before = {pod.name for pod in self.cluster.replicas if pod.stopped_for}
        replaced = self.cluster.tick()
        self.check_budget(before, replaced)
        return plan

    def decide(self):
        plan = self.cluster.decide()
        self.check_assignments(plan)
        self.check_dead_engines(plan)
        for pod in self.cluster.replicas:
            if pod.name in plan.assign and pod.ready and pod.is_at_rest:
                self.excused.discard(pod.name)
            elif pod.name in plan.assign and not (pod.serving or pod.stopped_for):
                self.excused.add(pod.name)
        if plan.status.phase == "Ready":
            self.check_all_serve(Revision.of(self.cluster.parsed), self.cluster.replicas)
            assert len(self.cluster.replicas) == self.cluster.spec["replicas"]
        assert sum(each.status == "True" for each in plan.status.conditions if each.type != "Available") == 1
        return plan

    def check_assignments(self, plan):
        """A healthy pod is sent to another model only if enough others answer, and only as far as the user allows."""
        cluster, status = self.cluster, plan.status
        sent = [
            pod
            for pod in cluster.replicas
            if (action := plan.assign.get(pod.name))
            and pod.ready
            and pod.is_at_rest
            and action.assignment.wanted.id != pod.serving.id
        ]
        if not sent:
            return
        placed = [pod for pod in cluster.replicas if pod.placed]
        assert sum(not pod.answers for pod in placed) + len(sent) <= self.budget
        assignments = {pod.name: pod.annotation for pod in cluster.replicas}
        assignments |= {name: action.assignment for name, action in plan.assign.items()}
        revision = assignments[sent[0].name].wanted.id
        if status.last_good and revision != status.last_good.revision.id:
            pace = cluster.parsed.rollout
            template = [pod for pod in placed if pod.template == sent[0].template]
            assigned = [
                pod for pod in template if assignments[pod.name] and assignments[pod.name].wanted.id == revision
            ]
            assert not pace.paused
            assert pace.partition is None or len(assigned) <= pace.partition
            proven = any(pod.serving and pod.serving.id == revision for pod in template)
            assert proven or len(sent) == 1

    def check_dead_engines(self, plan):
        """A pod whose engine is down is told to stay out of the Service if, and only if, another pod answers."""
        pods = self.cluster.replicas
        if plan.status.condition("Ready").reason == "InvalidSpec":
            return
        for pod in pods:
            assignment = plan.assign[pod.name].assignment if pod.name in plan.assign else pod.annotation
            if assignment and pod.server and pod.server.supervisor.is_restarting:
                answering = [each for each in pods if each.ready and each.serving and each.server.status().ready]
                assert assignment.others_serve == bool(answering)

    def check_events(self):
        """No death has two Events, and each has one unless its container has died too."""
        for pod in self.cluster.replicas:
            posted = sum(each.message.startswith(f"Pod {pod.name}: ") for each in self.cluster.events.values())
            assert (len(pod.server.status().events) if pod.server else 0) <= posted <= self.deaths[pod.name]

    def check_budget(self, stopped_before, replaced):
        """Faults may take any number of pods out. Switches and replacements together keep within the budget."""
        pods = self.cluster.replicas
        stopped = [pod for pod in pods if pod.stopped_for and pod.name not in self.excused]
        if any(pod.name not in stopped_before for pod in stopped):
            assert len(stopped) <= self.budget
            untried = Counter(pod.stopped_for.id for pod in stopped if kind_of(pod.stopped_for) == "bad")
            assert max(untried.values(), default=0) <= 1
        if replaced:
            left = sum(pod.ready and not pod.stopped_for for pod in pods)
            wanted = self.cluster.children["Deployment", "chat"]["spec"]["replicas"]
            assert left >= min(wanted, self.cluster.gpus) - self.budget

    def check_all_serve(self, revision, pods):
        assert all(pod.answers and pod.serving.id == revision.id for pod in pods)
        assert len({pod.serving.commit for pod in pods}) <= 1

    def settle(self):
        """Runs until nothing moves and nothing is written."""
        cluster, quiet = self.cluster, 0
        for _ in range(400):
            before, plan = cluster.status, self.tick()
            still = (
                plan and plan.status == before and not (plan.apply or plan.assign or plan.delete or plan.server_events)
            )
            at_rest = all(pod.ready and pod.answers and pod.is_at_rest for pod in cluster.pods if pod.placed)
            full = sum(pod.placed for pod in cluster.pods) == min(cluster.spec["replicas"], cluster.gpus)
            is_replacing = cluster.status.next_template and not cluster.status.failure
            mixed = len({pod.template for pod in cluster.pods}) > 1
            quiet = quiet + 1 if still and at_rest and full and not (is_replacing or mixed) else 0
            if quiet == 2:
                return
        pytest.fail(f"It did not settle: {cluster.status.condition('Ready')}")

    def converge(self):
        """Once faults end, every pod serves the spec or the last good release. A sound edit always gets through."""
        cluster = self.cluster
        cluster.hub.is_up = True
        model = {"source": "missing/0"} if cluster.spec["model"]["source"] == "pvc://" else cluster.spec["model"]
        self.edit({"paused": False, "partition": None}, model=model, replicas=cluster.spec["replicas"] or 2)
        self.settle()
        status, placed = cluster.status, [pod for pod in cluster.pods if pod.placed]
        self.check_all_serve(status.last_good.revision, placed)
        assert {pod.template for pod in placed} == {status.last_good.template.id}
        assert kind_of(status.last_good.revision) in ("good", "flaky")
        assert status.failure or (status.last_good.revision.id, status.next_template) == (status.wanted.id, None)

        self.edit(model={"source": f"good/{next(self.numbers)}"}, image=self.random.choice([None, "server:2"]))
        self.settle()
        self.check_all_serve(Revision.of(cluster.parsed), [pod for pod in cluster.pods if pod.placed])
        self.check_events()
        fits = cluster.spec["replicas"] <= cluster.gpus
        assert cluster.status.condition("Ready").reason == ("Serving" if fits else "Unschedulable")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_budget_and_convergence_hold(seed, caplog):
    with SimulatedLoop() as loop:
        run = Run(loop, seed)
        run.settle()
        for _ in range(ROUNDS):
            for _ in range(EVENTS_PER_ROUND):
                run.happen(run.random.choice(run.random.choice([EDITS, EDITS, FAULTS])))
                for _ in range(run.random.choice([0, 1, 1, 2, 3, 5, 12])):
                    run.tick()
            run.converge()
    # A supervisor logs a bug of its own and treats it as a failed switch, from which the pods would still converge.
    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == []
