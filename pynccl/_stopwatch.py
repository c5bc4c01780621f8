"""The clock of deadlines, which leaves out the time spent suspended, and waits that poll."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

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


class Stall:
    """How long something has been found in the same state, by those who wait for it."""

    def __init__(self) -> None:
        self._state: object = None
        self._stopwatch = Stopwatch()

    def seconds_in(self, state: object) -> float:
        if state != self._state:
            self._state, self._stopwatch = state, Stopwatch()
        return self._stopwatch.read()


def pauses(longest: float) -> Callable[[], None]:
    """A sleep for polling loops: short at first, so that a prompt peer costs little."""
    began = time.monotonic()
    return lambda: time.sleep(min(longest, 0.0002 + (time.monotonic() - began) / 10))


def poll_until(
    is_done: Callable[[], object], seconds: float = math.inf, *, longest_pause: float = 1e-3
) -> bool:
    """Sleep until `is_done()` is true, and return True. Return False after `seconds`."""
    stopwatch, pause = Stopwatch(), pauses(longest_pause)
    while not is_done():
        if stopwatch.read() >= seconds:
            return False
        pause()
    return True
