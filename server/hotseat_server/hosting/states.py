"""The states of a supervisor, the moves that are allowed between them, and where its model may be meanwhile."""

from collections.abc import Mapping
from enum import Enum, auto


class State(Enum):
    STARTING = auto()
    """No model has been loaded yet, and none has failed."""
    IDLE = auto()
    """No model is wanted."""
    SERVING = auto()
    FAILED = auto()
    """No model could be loaded. The supervisor tries again after a backoff."""
    CRASHED = auto()
    """The serving engine has died, and its restart is due."""
    RESTING = auto()
    """The model is unloaded until a request comes, or memory is free."""
    VERIFYING = auto()
    """The serving model runs checks that were added after it had loaded."""
    SWITCHING = auto()
    """The wanted revision is prepared or loaded, while the old model, if there is one, goes on serving."""
    LEAVING = auto()
    """The old model serves until the pod has left its Service."""
    REPLACING = auto()
    """Requests are held while the old engine ends and the new engine loads."""
    ROLLING_BACK = auto()
    """The replacement has failed, and the old model is loaded again."""
    RESTORING = auto()
    """The last good revision is loaded, after a crash, a rest or a failed start."""
    CANCELLING = auto()
    """Work that is no longer wanted is being undone."""
    STOPPING = auto()


MOVES: Mapping[State, set[State]] = {
    State.STARTING: {State.SWITCHING, State.RESTORING, State.IDLE, State.RESTING},
    State.IDLE: {State.SWITCHING, State.RESTORING, State.RESTING},
    State.FAILED: {State.SWITCHING, State.RESTORING, State.IDLE, State.RESTING},
    State.SERVING: {State.VERIFYING, State.SWITCHING, State.IDLE, State.CRASHED, State.RESTING},
    State.CRASHED: {State.RESTORING, State.IDLE},
    State.RESTING: {State.SWITCHING, State.RESTORING, State.IDLE},
    State.VERIFYING: {State.SERVING, State.CANCELLING},
    State.SWITCHING: {State.SERVING, State.LEAVING, State.RESTORING, State.CANCELLING, State.RESTING},
    State.LEAVING: {State.REPLACING, State.CANCELLING},
    State.REPLACING: {State.SERVING, State.ROLLING_BACK},
    State.ROLLING_BACK: {State.SERVING, State.FAILED, State.RESTING},
    State.RESTORING: {State.SERVING, State.FAILED, State.RESTING},
    State.CANCELLING: {State.SERVING, State.CRASHED, State.STARTING, State.FAILED, State.RESTING},
    State.STOPPING: set(),
}
"""Besides these moves, every state can go to STOPPING."""


class Position(Enum):
    """Where the revision that serves is. It changes whatever the supervisor is doing."""

    LOADED = auto()
    CLOSING = auto()
    """New requests are held, and the running ones finish, because another model needs the memory."""
    PARKING = auto()
    PARKED = auto()
    WAKING = auto()
    UNLOADED = auto()
