"""Builds the planner's input, and stands in for the cluster between one plan and the next."""

import json
from dataclasses import replace
from datetime import UTC, datetime

from hotseat_operator.config.settings import OperatorConfig
from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.plan import make_plan, read_spec
from hotseat_operator.planning.pods import Pod
from hotseat_operator.workloads.children import Owner
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import Failure, RevisionStatus, ServerStatus
from hotseat_spec.status import ModelServerStatus

OWNER = Owner("default", "chat", "uid-1")
START = datetime(2026, 1, 1, tzinfo=UTC)


def chart(image="server:1", **fields):
    return OperatorConfig(server_image=image, **fields)


class World:
    """One ModelServer. Pods do nothing by themselves: a test says what each does next."""

    def __init__(self, source="org/old", **spec):
        self.spec = {"model": {"source": source}} | spec
        self.status = ModelServerStatus()
        self.facts = {"generation": 1, "now": START, "config": chart()}
        self.children = {}
        self.pods = {}

    @classmethod
    def serving(cls, *pods, **spec):
        world = cls(replicas=len(pods), **spec)
        world.step()
        for name in pods:
            world.start(name)
        world.step()
        world.succeed(*pods)
        assert world.step().status.phase == "Ready"
        return world

    def edit(self, source=None, **changes):
        self.spec = self.spec | changes | ({"model": {"source": source}} if source else {})
        self.facts["generation"] += 1
        return self.step()

    def step(self, **facts):
        self.facts |= facts
        observed = Observed(OWNER, children=tuple(self.children.values()), pods=tuple(self.pods.values()), **self.facts)
        plan = make_plan(read_spec(self.spec), self.status, observed)
        # The status goes through JSON, as it does in the cluster.
        self.status = ModelServerStatus.model_validate_json(json.dumps(plan.status.to_fields()))
        for change in plan.apply:
            child = change.child
            stored = child | {"metadata": child["metadata"] | {"uid": "uid-of-child"}}
            self.children[child["kind"], child["metadata"]["name"]] = stored
        for name, action in plan.assign.items():
            self.change(name, assignment=Assignment.model_validate_json(action.assignment.to_json()))
        for change in plan.delete:
            del self.children[change.child["kind"], change.child["metadata"]["name"]]
        return plan

    @property
    def deployment(self):
        return self.children["Deployment", "chat"]

    @property
    def pod_spec(self):
        return self.deployment["spec"]["template"]["spec"]

    def initial(self, template=None):
        """What a new pod of the template, or of the Deployment's, starts with."""
        config_map = self.children["ConfigMap", f"chat-{template or template_of(self.deployment)}"]
        return Assignment.model_validate_json(config_map["data"]["assignment.json"])

    def holding(self):
        return {condition.type for condition in self.status.conditions if condition.status == "True"}

    def headline(self):
        ready = self.status.condition("Ready")
        return ready.reason, ready.message

    def change(self, name, **fields):
        self.pods[name] = replace(self.pods[name], **fields)

    def add(self, name, **fields):
        self.pods[name] = Pod(name, template_of(self.deployment), self.facts["now"], **fields)

    def start(self, name):
        self.add(name, started=True)
        self.report(name, "Loading", serving=None, ready=False)

    def assigned(self, name):
        return self.pods[name].assignment or self.initial(self.pods[name].template)

    def report(self, name, phase, serving, ready=True, error=None):
        assignment = self.assigned(name)
        wanted = _status_of(assignment.wanted)
        server = ServerStatus(
            phase=phase, ready=ready, attempt=assignment.attempt, wanted=wanted, serving=serving, error=error
        )
        self.change(name, ready=ready, server=server)

    def succeed(self, *names, commit=None):
        for name in names:
            self.report(name, "Serving", _status_of(self.assigned(name).wanted, commit))

    def fail(self, name, transient=False):
        assignment, serving = self.assigned(name), self.pods[name].server.serving
        error = Failure(
            revision=assignment.wanted.id,
            attempt=assignment.attempt,
            reason="BadWeights",
            message="The file is cut short.",
            transient=transient,
        )
        self.report(name, "Serving" if serving else "Failed", serving, ready=serving is not None, error=error)


def _status_of(revision, commit=None):
    return RevisionStatus(id=revision.id, source=revision.model.source, commit=commit or revision.commit)


def moves(plan):
    """The source that each reassigned pod is asked for."""
    return {name: action.assignment.wanted.model.source for name, action in plan.assign.items()}


def applied(plan):
    return [change.child["kind"] for change in plan.apply]
