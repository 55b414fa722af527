"""A place for one model in a host, and what /status says of it."""

import math

from hotseat_server.hosting.arbiter import Arbiter
from hotseat_server.hosting.checks import Checker
from hotseat_server.hosting.history import SlotHistory
from hotseat_server.hosting.ledger import device_bytes
from hotseat_server.hosting.loaded_model import names_of
from hotseat_server.hosting.residency import Residency
from hotseat_server.hosting.states import Position, State
from hotseat_server.hosting.steps import Steps
from hotseat_server.hosting.supervisor import Supervisor
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.server_status import ModelState, ModelStatus, RevisionStatus, ServerPhase, ServerStatus


class Slot:
    """A slot starts empty, and holds a model from when its supervisor is given an assignment."""

    def __init__(self, arbiter: Arbiter, history: SlotHistory, checker: Checker, is_on_demand: bool) -> None:
        self.history, self.labels = history, history.labels
        self.residency = Residency(arbiter, history, is_on_demand)
        self.gate, self.steps = self.residency.gate, Steps(self.residency, checker)
        self.supervisor = Supervisor(self.steps)
        # The model's latest status, and the assignment and the count of changes that it was made for. Keeping the
        # last good revision itself would keep its tokenizer in memory.
        self._described: tuple[Assignment, int, ModelStatus] | None = None

    @property
    def state(self) -> ModelState:
        position = self.residency.position
        if self.residency.is_awake:
            return ModelState.LOADED
        if position is not Position.UNLOADED:
            is_coming = position is Position.WAKING or self.residency.is_demanded
            # The memory is free only once parking has ended.
            at_rest = ModelState.LOADED if position is Position.PARKING else ModelState.PARKED
            return ModelState.LOADING if is_coming else at_rest
        if self.supervisor.error and not self.gate.accepting and not self.supervisor.is_busy:
            return ModelState.FAILED
        is_coming = self.supervisor.is_busy or self.gate.num_held > 0
        return ModelState.LOADING if is_coming else ModelState.UNLOADED

    @property
    def idle_seconds(self) -> float | None:
        if self.gate.num_active:
            return 0.0
        last_used = self.gate.last_used
        return None if last_used == -math.inf else self.gate.now() - last_used

    def names(self) -> tuple[str, ...]:
        """All that a request may give besides the model's own name."""
        return self._describe().names

    def model_status(self) -> ModelStatus:
        """For a slot that has an assignment. Of hundreds of slots, most have not changed since the last call."""
        residency, supervisor, gate = self.residency, self.supervisor, self.gate
        described, state = self._describe(), self.state
        serving, plan = described.serving, residency.plan
        answers: Revision | RevisionStatus | None = described.wanted
        if residency.model or supervisor.error:
            answers = serving or (supervisor.assignment.fallback if supervisor.assignment else None)
        fields = {
            "state": state.value,
            "revision": answers.id if answers and state is not ModelState.FAILED else None,
            "bytes": device_bytes(plan) if plan else 0,
            "parked_bytes": residency.copy_bytes,
            "error": supervisor.error,
            "accepting": gate.accepting,
            "pinned": residency.is_pinned,
            "running": max(gate.num_active - gate.num_held, 0),
            "waiting": gate.num_held,
            "idle_seconds": self.idle_seconds,
            "is_busy": supervisor.is_busy,
            "progress": self.steps.progress,
        }
        if not fields.items() <= vars(described).items():
            assert self._described is not None
            self._described = (*self._described[:2], described := described.model_copy(update=fields))
        return described

    def status(self) -> ServerStatus:
        """What a server with only this slot says. A model that has given up its memory still counts as serving."""
        supervisor, assignment = self.supervisor, self.supervisor.assignment
        good = supervisor.last_good if self.residency.model or self._is_resting() else None
        return ServerStatus(
            phase=self.phase().value,
            ready=self.gate.accepting and not supervisor.is_leaving,
            restarting=supervisor.is_restarting,
            others_serve=assignment is not None and assignment.others_serve,
            attempt=assignment.attempt if assignment else 0,
            wanted=assignment and assignment.wanted.status(),
            serving=good and good.revision.status(),
            strategy=self.history.strategy,
            progress=self.steps.progress,
            device=good and good.device,
            backend=good and good.backend,
            adapters=tuple(good.soft_tokens) if good else (),
            vector_space=good and good.vector_space,
            capabilities=good.capabilities if good else (),
            error=supervisor.error,
        )

    def phase(self) -> ServerPhase:
        """A phase says what a user would see happening, so it is coarser than the supervisor's state."""
        state = self.supervisor.state
        if state is State.STOPPING:
            return ServerPhase.STOPPING
        if state is State.LEAVING:
            return ServerPhase.LEAVING
        if self.steps.current is not None:
            return self.steps.current.value
        if self.residency.model or self._is_resting() or state is State.IDLE:
            at_rest = ServerPhase.IDLE if state is State.IDLE else ServerPhase.SERVING
            return ServerPhase.DRAINING if self.residency.drains else at_rest
        return ServerPhase.FAILED if self.supervisor.failure else ServerPhase.STARTING

    def _is_resting(self) -> bool:
        good = self.supervisor.last_good
        return good is not None and good.model is None and self.gate.accepting

    def _describe(self) -> ModelStatus:
        assignment, good = self.supervisor.assignment, self.supervisor.last_good
        assert assignment is not None
        changes = self.residency.num_changes
        if self._described is None or self._described[0] is not assignment or self._described[1] != changes:
            wanted = assignment.wanted
            names = [*names_of(wanted.model, assignment), *(adapter.name for adapter in wanted.adapters)]
            name = assignment.name or (good.names if good else names)[0]
            names += [*good.names, *good.soft_tokens, *good.former_names] if good else ()
            for model in filter(
                None, (assignment.fallback.model if assignment.fallback else None, assignment.previous)
            ):
                names += names_of(model, assignment)
            status = ModelStatus(
                name=name,
                state=ModelState.UNLOADED,
                names=tuple(each for each in dict.fromkeys(names) if each != name),
                attempt=assignment.attempt,
                wanted=wanted.status(),
                serving=good and good.revision.status(),
                vector_space=good and good.vector_space,
                capabilities=good.capabilities if good else assignment.capabilities,
            )
            self._described = assignment, changes, status
        return self._described[2]
