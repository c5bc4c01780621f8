"""The clock of deadlines, which leaves out the time for which the process was suspended."""

from __future__ import annotations

import time

# A wait reads its stopwatch many times a second. A longer gap than this means that it was not
# running: after Ctrl-Z, in a debugger, or while a scheduler had stopped the job.
LONGEST_GAP = 0.25


class Stopwatch:
    """For one wait, on one thread. src/host/engine/wait.c keeps time in the same way."""

    __slots__ = ("_last", "_seconds")

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 0.0

    def read(self) -> float:
        """How many seconds the wait has lasted."""
        before, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - before, LONGEST_GAP)
        return self._seconds
