"""A place for one model in a host, and what /status says of it."""

from hotseat_server.hosting.capabilities import capabilities_of
from hotseat_server.hosting.checks import Checker
from hotseat_server.hosting.engines import EnginePool
from hotseat_server.hosting.gate import Gate
from hotseat_server.hosting.history import SlotHistory
from hotseat_server.hosting.states import State
from hotseat_server.hosting.steps import Steps
from hotseat_server.hosting.supervisor import Supervisor
from hotseat_spec.server_status import ServerPhase, ServerStatus


class Slot:
    """A slot starts empty, and holds a model from when its supervisor is given an assignment."""

    def __init__(self, engines: EnginePool, history: SlotHistory, checker: Checker) -> None:
        self.history, self.labels = history, history.labels
        self.gate, self.steps = Gate(), Steps(engines, history, checker)
        self.supervisor = Supervisor(self.gate, self.steps)

    def answers_to(self, name: str) -> bool:
        return self.gate.latest is not None and self.gate.latest.answers_to(name)

    def status(self) -> ServerStatus:
        model, assignment = self.gate.model, self.supervisor.assignment
        return ServerStatus(
            phase=self._phase().value,
            ready=self.gate.accepting and not self.supervisor.is_leaving,
            restarting=self.supervisor.is_restarting,
            others_serve=assignment is not None and assignment.others_serve,
            attempt=assignment.attempt if assignment else 0,
            wanted=assignment and assignment.wanted.status(),
            serving=model and model.revision.status(),
            strategy=self.history.strategy,
            progress=self.steps.progress,
            device=model and model.engine.prepared.plan.device,
            backend=model and model.engine.backend,
            adapters=tuple(model.adapters) if model else (),
            vector_space=model and model.engine.prepared.vector_space,
            capabilities=capabilities_of(model.engine.prepared) if model else (),
            error=self.supervisor.error,
            events=tuple(self.history.events),
        )

    def _phase(self) -> ServerPhase:
        """A phase says what a user would see happening, so it is coarser than the supervisor's state."""
        if self.supervisor.state is State.STOPPING:
            return ServerPhase.STOPPING
        if self.supervisor.state is State.LEAVING:
            return ServerPhase.LEAVING
        if self.steps.current is not None:
            return self.steps.current.value
        if self.gate.model or self.supervisor.state is State.IDLE:
            at_rest = ServerPhase.SERVING if self.gate.model else ServerPhase.IDLE
            return ServerPhase.DRAINING if self.steps.engines.is_draining else at_rest
        return ServerPhase.FAILED if self.supervisor.failure else ServerPhase.STARTING
