"""A place for one model in a host, and what /status says of it."""

from collections.abc import Mapping

from hotseat_server.hosting.engines import EnginePool
from hotseat_server.hosting.gate import Gate, GateState
from hotseat_server.hosting.history import SlotHistory
from hotseat_server.hosting.states import State
from hotseat_server.hosting.steps import Steps, SwitchStep
from hotseat_server.hosting.supervisor import Supervisor
from hotseat_spec.server_status import ServerPhase, ServerStatus

_PHASE_OF_STEP: Mapping[SwitchStep, ServerPhase] = {
    SwitchStep.PREPARE: ServerPhase.PREPARING,
    SwitchStep.DRAIN: ServerPhase.DRAINING,
    SwitchStep.LOAD: ServerPhase.LOADING,
    SwitchStep.CHECK: ServerPhase.CHECKING,
}


class Slot:
    """A slot starts empty, and holds a model from when its supervisor is given an assignment."""

    def __init__(self, name: str, engines: EnginePool, history: SlotHistory) -> None:
        self.name = name
        """Identifies the slot in the host and its ledger. Requests use the names of its model."""
        self.history, self.labels = history, history.labels
        self.gate = Gate()
        self.steps = Steps(name, engines, history)
        self.supervisor = Supervisor(self.gate, self.steps)

    def answers_to(self, name: str) -> bool:
        return self.gate.latest is not None and self.gate.latest.answers_to(name)

    def status(self) -> ServerStatus:
        model, assignment = self.gate.model, self.supervisor.assignment
        return ServerStatus(
            phase=self._phase().value,
            ready=self.gate.accepting and not self.supervisor.is_leaving,
            attempt=assignment.attempt if assignment else 0,
            wanted=assignment and assignment.wanted.status(),
            serving=model and model.revision.status(),
            strategy=self.history.strategy,
            progress=self.steps.progress,
            device=model and model.engine.prepared.plan.device,
            backend=model and model.engine.backend,
            adapters=tuple(model.adapters) if model else (),
            vector_space=model and model.engine.prepared.vector_space,
            error=self.supervisor.error,
        )

    def _phase(self) -> ServerPhase:
        """A phase says what a user would see happening, so it is coarser than the supervisor's state."""
        if self.supervisor.state is State.STOPPING:
            return ServerPhase.STOPPING
        if self.supervisor.state is State.LEAVING:
            return ServerPhase.LEAVING
        if self.steps.current is not None:
            return _PHASE_OF_STEP[self.steps.current]
        if self.gate.state in (GateState.OPEN, GateState.EMPTY):
            at_rest = ServerPhase.SERVING if self.gate.model else ServerPhase.IDLE
            return ServerPhase.DRAINING if self.steps.engines.is_draining else at_rest
        return ServerPhase.FAILED if self.supervisor.failure else ServerPhase.STARTING
