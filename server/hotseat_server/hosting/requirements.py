"""What a revision must meet before it serves. An edit may change that while the revision is downloaded or loaded."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.checks import checks_of
from hotseat_spec.assignment import Assignment
from hotseat_spec.settings import Check, RolloutSettings


class Requirements:
    """Each step reads these when it needs them, and so follows the latest edit without starting again."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.checks = assignment, checks_of(assignment)
        self.is_amended = False
        self._load_seconds = assignment.rollout.load_timeout
        self._on_amend: Callable[[], object] = lambda: None

    @classmethod
    def for_reload(cls, assignment: Assignment, checks: Sequence[Check] = ()) -> "Requirements":
        """For a revision that has served before, to which the wanted revision's checks do not apply."""
        requirements = cls(assignment)
        requirements.checks = tuple(checks)
        # The edit that failed may be the very edit that made the timeout too short.
        requirements._load_seconds = max(assignment.rollout.load_timeout, RolloutSettings().load_timeout)
        return requirements

    def amend(self, assignment: Assignment) -> None:
        """Takes a later assignment of the same revision."""
        self.assignment, self.checks, self.is_amended = assignment, checks_of(assignment), True
        self._load_seconds = assignment.rollout.load_timeout
        self._on_amend()

    @asynccontextmanager
    async def load_timeout(self) -> AsyncIterator[None]:
        loop, timeout = asyncio.get_running_loop(), asyncio.timeout(self._load_seconds)
        started, is_loading = loop.time(), True

        def move_deadline() -> None:
            if is_loading and not timeout.expired():
                timeout.reschedule(started + self._load_seconds)

        self._on_amend = lambda: loop.call_soon(move_deadline)
        try:
            async with timeout:
                yield
        except TimeoutError:
            problem = f"The model was not loaded and checked within rollout.loadTimeout, {self._load_seconds:g} s."
            raise ModelError("Timeout", problem) from None
        finally:
            is_loading = False
