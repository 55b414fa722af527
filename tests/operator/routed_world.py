"""A World with routers, each of which is only the counters of its status."""

import itertools
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from hotseat_operator.planning.observed import template_of
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.routers import Router, Routing
from hotseat_operator.workloads.names import ROUTER_LABEL
from hotseat_spec.routing import Endpoint, RouterStatus, Routes
from tests.operator.list_world import ListWorld
from tests.operator.world import World, chart

AFTER = 600
ZERO = {"scaleToZero": {"after": AFTER}}


def routed_chart(image="server:1", **fields):
    return chart(image, **{"router_image": "operator:1"} | fields)


@dataclass
class FakeRouter:
    pod: Pod
    last_active: datetime
    annotation: str = ""
    routes: Routes | None = None
    """What it has read."""
    answers: bool = True
    held: int = 0
    running: int = 0
    requests: int = 0

    def seen(self, now):
        idle = 0 if self.held or self.running else (now - self.last_active).total_seconds()
        counts = {"held": self.held, "running": self.running, "requests": self.requests, "idle_seconds": idle}
        status = RouterStatus(ready=self.pod.ready, routes_id=self.routes and self.routes.id, **counts)
        address = f"ip-of-{self.pod.name}" if self.pod.started else None
        return Router(self.pod, address, self.annotation, status if address and self.answers else None)


class RoutedWorld(World):
    def __init__(self, source="org/old", **spec):
        super().__init__(source, **spec)
        self.facts["config"] = routed_chart()
        self.routers, self.events, self._numbers = {}, [], itertools.count()

    @classmethod
    def settled(cls, **spec):
        world = cls(**spec)
        assert world.settle().status.phase == "Ready"
        return world

    @classmethod
    def at_zero(cls, **spec):
        world = cls.settled(**ZERO | spec)
        world.wait(AFTER + 1)
        assert (world.settle().status.routing.at_zero, world.pods) == (True, {})
        return world

    @property
    def now(self):
        return self.facts["now"]

    @property
    def count(self):
        return self.deployment["spec"]["replicas"]

    @property
    def router(self):
        return next(iter(self.routers.values()))

    @property
    def router_deployment(self):
        return self.children.get(("Deployment", "chat-router"))

    @property
    def router_pod(self):
        return self.router_deployment["spec"]["template"]["spec"]

    @property
    def to_routers(self):
        return ROUTER_LABEL in self.children["Service", "chat"]["spec"]["selector"]

    @property
    def routes(self):
        return Routes.model_validate_json(self.children["ConfigMap", "chat-router"]["data"]["routes.json"])

    def wait(self, seconds):
        self.facts["now"] += timedelta(seconds=seconds)

    def step(self, **facts):
        endpoints = (Endpoint(name=name, address=f"ip-of-{name}") for name, pod in self.pods.items() if pod.started)
        routing = Routing(
            tuple(router.seen(self.now) for router in self.routers.values()),
            tuple(each for each in endpoints if not self.pods[each.name].terminating),
            self.spec.get("replicas", 1),
        )
        plan = super().step(routing=routing, **facts)
        for name, action in plan.send_routes.items():
            router = self.routers[name]
            router.annotation, router.pod = action.routes.to_json(), replace(router.pod, assigned_at=self.now)
        if service := self.children.get(("Service", "chat-pods")):
            service["spec"] = service.get("spec", {}) | {"clusterIP": "10.0.0.9"}
        self.events += [event.reason for event in plan.events]
        return plan

    def new_name(self, kind):
        return f"{kind}-{next(self._numbers)}"

    def add_router(self, **fields):
        name, fields = self.new_name("router"), {"started": True, "ready": True} | fields
        pod = Pod(name, template_of(self.router_deployment), self.now, **fields)
        self.routers[name] = FakeRouter(pod, self.now, routes=self.routes)
        return self.routers[name]

    def deliver(self):
        for router in self.routers.values():
            if router.annotation:
                router.routes = Routes.model_validate_json(router.annotation)

    def run_routers(self):
        wanted = self.router_deployment
        current = wanted and template_of(wanted)
        self.routers = {name: each for name, each in self.routers.items() if each.pod.template == current}
        while wanted and len(self.routers) < wanted["spec"]["replicas"]:
            self.add_router()
        self.deliver()

    def run_servers(self):
        """The Deployment's pods come and go at once. A model whose source begins with `bad` fails."""
        keep = [name for name, pod in self.pods.items() if pod.template == template_of(self.deployment)]
        self.pods = {name: self.pods[name] for name in keep[: self.count]}
        for name in self.pods:
            self.run_server(name)
        while len(self.pods) < self.count:
            self.start(self.new_name("server"))

    def run_server(self, name):
        (self.fail if self.assigned(name).wanted.model.source.startswith("bad") else self.succeed)(name)

    def settle(self):
        """Lets everything run, with the clock stopped, until nothing changes."""
        for _ in range(30):
            before = self.status, dict(self.pods)
            plan = self.step()
            self.run_routers()
            self.run_servers()
            if before == (self.status, self.pods) and not (plan.apply or plan.delete or plan.send_routes):
                return plan
        raise AssertionError(f"It does not settle: {self.headline()}")

    def request(self):
        """A request that no pod can take."""
        self.router.held += 1
        self.router.requests += 1

    def answer(self):
        self.router.held, self.router.running, self.router.last_active = 0, 0, self.now


class RoutedListWorld(RoutedWorld, ListWorld):
    def __init__(self, **spec):
        super().__init__(**{"model": None} | spec)

    def run_server(self, name):
        if not self.has_list(name):
            self.report(name, "Loading", serving=None, ready=False)
            return super().run_server(name)
        self.read(name)
        for model in self.pods[name].models.values():
            if model.is_busy:
                (self.refuse if model.wanted.source.startswith("bad/") else self.load)(name, model.name)
        return None
