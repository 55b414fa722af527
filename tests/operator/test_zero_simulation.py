"""Requests race with scaling to zero, while routers and the operator restart and the spec is edited.

The operator reconciles only when something would prompt it, so a wake that it failed to arrange leaves a request held.
"""

import copy
from dataclasses import dataclass, replace
from random import Random

import pytest

from hotseat_operator.planning.observed import template_of
from tests.operator.routed_world import FakeRouter, RoutedWorld

AFTER = 12
HOLD_TIMEOUT = 45
BUSY_SECONDS = 200


@dataclass
class Request:
    router: FakeRouter
    arrived: int
    pod: str | None = None


class Simulation:
    def __init__(self, seed):
        self.random = Random(seed)
        self.world = RoutedWorld.settled(scaleToZero={"after": AFTER}, replicas=self.random.randint(1, 2))
        self.time = self.due = self.down_until = self.last_request = 0
        self.requests, self.polled, self.seen, self.is_wanted = [], (), None, False

    def tick(self, is_busy):
        world, chance = self.world, self.random.random
        self.time += 1
        world.wait(1)
        if is_busy:
            self.disturb()
        self.run_servers()
        self.run_routers()
        was_at_zero = world.status.routing.at_zero
        self.reconcile(may_die=is_busy)
        went = world.status.routing.at_zero and not was_at_zero
        if went:
            assert not self.requests and self.time - self.last_request >= AFTER
        if was_at_zero and not world.status.routing.at_zero:
            assert self.is_wanted, "The pods came back with no request."
        self.is_wanted &= not went
        # This request comes after the operator has looked, and before any router knows what it decided.
        if is_busy and chance() < (0.4 if went else 0.03):
            self.arrive()

    def disturb(self):
        world, chance = self.world, self.random.random()
        if chance < 0.01:
            router = self.random.choice(list(world.routers.values()))
            router.pod = replace(router.pod, terminating=True)
        elif chance < 0.02:
            change = self.random.choice(["org", "bad"]) + f"/{self.time}"
            world.spec = world.spec | {"model": {"source": change}}
        elif chance < 0.025:
            world.spec = world.spec | {"replicas": self.random.randint(1, 3)}

    def arrive(self):
        router = self.random.choice(
            [each for each in self.world.routers.values() if not each.pod.terminating] or [None]
        )
        if router:
            router.requests += 1
            self.requests.append(Request(router, self.time))
            self.last_request, self.is_wanted = self.time, True
            self.dispatch()

    def dispatch(self):
        pods = self.world.pods
        for request in self.requests:
            # A terminating pod answers too, for as long as a router has it in its routes.
            known = (pods.get(pod.name) for pod in request.router.routes.pods)
            request.pod = request.pod or next((pod.name for pod in known if pod and pod.serving), None)
            assert self.time - request.arrived < HOLD_TIMEOUT, self.world.headline()
        for router in self.world.routers.values():
            own = [request for request in self.requests if request.router is router]
            router.running = sum(request.pod is not None for request in own)
            router.held = len(own) - router.running

    def run_routers(self):
        world = self.world
        for request in [each for each in self.requests if each.pod and self.random.random() < 0.5]:
            self.requests.remove(request)
            request.router.last_active = world.now
        if self.random.random() < 0.6:
            world.deliver()
        self.dispatch()
        for name, router in list(world.routers.items()):
            if router.pod.terminating and not (router.held or router.running) and self.random.random() < 0.3:
                del world.routers[name]
        if sum(not router.pod.terminating for router in world.routers.values()) < 2:
            world.add_router()

    def run_servers(self):
        world, busy = self.world, {request.pod for request in self.requests}
        live = [name for name, pod in world.pods.items() if not pod.terminating]
        for name in live[world.count :]:
            world.change(name, terminating=True)
        for name, pod in list(world.pods.items()):
            if self.random.random() < 0.5:
                if not pod.terminating:
                    world.run_server(name)
                elif name not in busy:
                    del world.pods[name]
        # A new pod needs the GPU that a terminating one still has.
        if len(live) < world.count and len(live) == len(world.pods):
            world.start(world.new_name("server"))
        assert all(pod.template == template_of(world.deployment) for pod in world.pods.values())

    def watched(self):
        world = self.world
        pods = (*world.pods.values(), *(router.pod for router in world.routers.values()))
        return world.spec, world.status, world.count, [(pod.name, pod.ready, pod.terminating) for pod in pods]

    def reconcile(self, may_die):
        world = self.world
        demand = any(router.held and f"ip-of-{name}" in self.polled for name, router in world.routers.items())
        if self.time < self.down_until or not (demand or self.time >= self.due or self.watched() != self.seen):
            return
        self.seen, dies = self.watched(), may_die and self.random.random() < 0.05
        before = dies and (copy.copy(world.children), dict(world.pods))
        plan = world.step()
        self.due, self.polled = self.time + plan.requeue_after, plan.await_demand
        if dies:
            # Only the routes and the status were written. The next operator begins with a reconcile.
            (world.children, world.pods), self.polled, self.due = before, (), 0
            self.down_until = self.time + self.random.randint(1, 4)


@pytest.mark.parametrize("seed", range(12))
def test_every_request_is_answered_and_the_pods_go_when_none_comes(seed):
    simulation = Simulation(seed)
    world = simulation.world
    for second in range(BUSY_SECONDS + 80):
        simulation.tick(is_busy=second < BUSY_SECONDS)
    assert (simulation.requests, world.pods, world.status.routing.at_zero) == ([], {}, True)
    assert world.status.phase == ("Stalled" if world.spec["model"]["source"].startswith("bad") else "Ready")
    assert "Waking" in world.events
