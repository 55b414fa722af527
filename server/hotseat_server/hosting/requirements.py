"""What a revision must meet before it serves. An edit may change that while the revision is downloaded or loaded."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.capabilities import Capability
from hotseat_server.hosting.checks import checks_of
from hotseat_server.hosting.loaded_model import LastGood
from hotseat_spec.assignment import Assignment
from hotseat_spec.settings import RolloutSettings


class Requirements:
    """Each step reads these when it needs them, and so follows the latest edit without starting again."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment, self.checks = assignment, checks_of(assignment)
        self.is_amended = False
        self.has_trials = True
        self.trials_decide = not assignment.wants_last_good
        """The last good revision serves even if it fails one, since one route must not take the others down."""
        self._offered_before: Collection[str] = assignment.capabilities
        self._load_seconds = assignment.rollout.load_timeout
        self._on_amend: Callable[[], object] = lambda: None

    @classmethod
    def for_reload(cls, assignment: Assignment, changed: LastGood | None = None) -> "Requirements":
        """For a revision that has served before, to which the wanted revision's checks do not apply.

        If the files of the model `changed` were overwritten, it must pass its trials and its own checks again.
        """
        requirements = cls(assignment.model_copy(update={"server": changed.settings}) if changed else assignment)
        requirements.checks, requirements.has_trials = changed.passed_checks if changed else (), changed is not None
        requirements.trials_decide = True
        # The edit that failed may be the very edit that made the timeout too short.
        requirements._load_seconds = max(assignment.rollout.load_timeout, RolloutSettings().load_timeout)
        return requirements

    def succeed(self, predecessor: LastGood | None) -> None:
        """Says which model's place the revision takes, if this server has had one."""
        if predecessor is not None:
            self._offered_before = predecessor.capabilities

    @property
    def capabilities_in_use(self) -> Collection[str]:
        """What clients may be counting on the revision for, because the model before it offered that."""
        return () if self.assignment.wants_last_good or self.assignment.chosen_by_request else self._offered_before

    @property
    def needs_template(self) -> bool:
        """Whether a broken chat template fails the revision, and does not only leave it with no chat.

        A model may have come with a broken template, and be wanted only for completions.
        """
        is_owners = self.assignment.wanted.model.chat_template is not None
        return (is_owners and not self.assignment.wants_last_good) or Capability.CHAT in self.capabilities_in_use

    def amend(self, assignment: Assignment) -> None:
        """Takes a later assignment of the same revision."""
        self.assignment, self.checks, self.is_amended = assignment, checks_of(assignment), True
        self.trials_decide = not assignment.wants_last_good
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
