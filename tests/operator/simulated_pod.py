"""A pod whose container runs the server's real host and supervisor, on fake engines and a simulated clock.

A source's first word says how its model behaves: good, missing (fails in preparation), bad (fails its checks), huge
(gets the container killed), endless (never finishes downloading) or flaky (fails its checks on some pods).
"""

import asyncio
from dataclasses import dataclass, field
from datetime import datetime

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.states import State
from hotseat_spec.assignment import Assignment
from tests.support.fake_engine import FakeLoader, FakeServer

# A fake engine answers with its model's source.
CHECKS = [{"prompt": "a", "expect": "^(?!bad)"}]
_MAX_SECONDS = {"prepare": 5, "load": 5, "generate": 1, "stop": 1, "park": 1, "wake": 1}


def kind_of(revision):
    return revision.model.source.partition("/")[0]


@dataclass
class Hub:
    is_up: bool = True
    commit: str = "c0"


class RandomLoader(FakeLoader):
    """Each step takes a random time, and then ends as the source's first word says."""

    def __init__(self, random, hub, kill_container, gpu_memory):
        super().__init__()
        self.last_prepared, self.gpu_memory = None, gpu_memory
        self._random, self._hub, self._kill_container = random, hub, kill_container

    async def prepare(self, revision, fetch, on_progress):
        if self.gpu_memory:
            # Two models fit, beside what parked ones keep.
            self.sizes[revision.model.source] = self.gpu_memory // 3 + 1
        return await super().prepare(revision, fetch, on_progress)

    async def perform(self, step, revision):
        await asyncio.sleep(self._random.uniform(0, _MAX_SECONDS[step]))
        match step, kind_of(revision):
            case "prepare", "missing":
                raise ModelError("ModelNotFound", "There is no such model.")
            case "prepare", _ if not self._hub.is_up and revision.commit is None:
                raise ModelError("HubUnreachable", "The hub is down.")
            case "prepare", "endless":
                await asyncio.Future()
            case "prepare", _:
                self.commit, self.last_prepared = self._hub.commit, revision
            case "load", "huge":
                self._kill_container()
                await asyncio.Future()
            case "generate", "flaky" if self._random.random() < 0.4:
                raise ModelError("CheckFailed", "It fails on this pod.")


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
    annotation: Assignment | None = None
    delivered: Assignment | None = None
    """The assignment that the running container has read."""
    server: FakeServer | None = None
    state_folder: dict = field(default_factory=dict)

    def start(self, loop, random, hub, gpu_memory, assignment):
        self.server = FakeServer(loop, RandomLoader(random, hub, self.kill, gpu_memory), self.state_folder)
        self.started, self.delivered = True, None
        self.deliver(assignment)

    def deliver(self, assignment):
        """The server reads its assignment's file only when the file has changed."""
        if assignment != self.delivered:
            self.delivered = assignment
            self.server.host.assign(Assignment.model_validate_json(assignment.to_json()))

    def kill(self):
        if self.server:
            self.state_folder = self.server.kill()
            self.server, self.ready, self.deaths = None, False, self.deaths + 1

    @property
    def serving(self):
        """The revision that answers requests."""
        model = self.server and self.server.host.serving
        return model and model.revision

    @property
    def stopped_for(self):
        """The revision for which the pod has stopped answering, or is about to, because it was assigned to."""
        if self.server and self.server.supervisor.state in (State.LEAVING, State.REPLACING, State.ROLLING_BACK):
            return self.server.loader.last_prepared
        return None

    @property
    def answers(self):
        return bool(self.serving and not self.stopped_for and not self.terminating)

    @property
    def is_at_rest(self):
        """Whether the pod has read its latest assignment, and serves what that asks for."""
        if not (self.server and self.server.supervisor.state is State.SERVING):
            return False
        return self.annotation in (None, self.delivered) and self.delivered.wanted.id == self.serving.id
