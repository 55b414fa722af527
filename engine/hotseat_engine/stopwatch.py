"""Times a wait in a loop that polls, leaving out any time for which the machine was suspended."""

import time

_MAX_TICK_SECONDS = 1.0


class Stopwatch:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._seconds, self._last_tick = 0.0, time.monotonic()

    def tick(self) -> float:
        """The seconds since the reset. However long ago the previous tick was, this one adds a second at most."""
        before, self._last_tick = self._last_tick, time.monotonic()
        self._seconds += min(self._last_tick - before, _MAX_TICK_SECONDS)
        return self._seconds
