"""Bounds how many models are prepared, or loaded, at once."""

import math
from dataclasses import dataclass

_MAX_RECENT = 2
# A job that takes longer, such as a large download, stops counting as recent, so that it keeps no other model waiting.
_RECENT_SECONDS = 10.0
_MAX_BACKGROUND = 4
_MAX_JOBS = 12
MAX_JOB_WAIT_SECONDS = 60.0
"""A download or a load that takes longer than this does not keep the other models out."""


@dataclass(frozen=True)
class _Job:
    started: float
    is_urgent: bool


class JobLimit:
    """A job is urgent if a request waits for it. Urgent jobs never wait for those in the background."""

    def __init__(self) -> None:
        self.is_serial = False
        """Each job waits for the one before it, even an urgent one."""
        self._jobs: dict[object, _Job] = {}

    @property
    def last_start(self) -> float:
        """Of the jobs that still run."""
        return max((job.started for job in self._jobs.values()), default=-math.inf)

    def start(self, key: object, is_urgent: bool, now: float) -> None:
        self._jobs[key] = _Job(now, is_urgent)

    def end(self, key: object) -> None:
        self._jobs.pop(key, None)

    def free_at(self, is_urgent: bool) -> float:
        """When another job may start, unless one ends sooner."""
        starts = sorted(job.started for job in self._jobs.values() if job.is_urgent or not is_urgent)
        if len(self._jobs) >= (_MAX_JOBS if is_urgent else _MAX_BACKGROUND):
            return math.inf
        if self.is_serial:
            return self.last_start + MAX_JOB_WAIT_SECONDS
        return starts[-_MAX_RECENT] + _RECENT_SECONDS if len(starts) >= _MAX_RECENT else -math.inf
