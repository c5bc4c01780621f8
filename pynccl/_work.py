"""`Work`: launched calls whose NumPy or foreign buffers are not ready yet."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import threading
import time
from collections.abc import Callable

from ._claims import Buffer, Claims
from ._errors import CommTimeoutError, Error
from ._memory import pool_of
from ._timeline import Source, Timeline, vouch

# Launched by group(wait=False) and not yet delivered. Calls that would race wait for them.
unfinished: list[Work] = []
os.register_at_fork(after_in_child=unfinished.clear)


class Work:
    """The calls of a `group`. Their NumPy and foreign buffers are free again once it is done."""

    __module__ = "pynccl"

    def __init__(self) -> None:
        self._state = "recording"  # then "launched" or "dropped"
        self._tickets: dict[Timeline, int] = {}
        self._dependencies: dict[Source, int] = {}
        self._deliveries: list[Callable[[], None]] = []
        self._claims: Claims | None = None
        self._lock = threading.RLock()
        self._outer: Work | None = None  # a nested group's calls belong to this one

    def wait(self, timeout: float | None = None) -> None:
        """Block until the results are there. Raises if a call failed.

        If `timeout` seconds pass first, this raises `CommTimeoutError` and the work goes on. The
        communicator's own deadline applies in any case.
        """
        if timeout is not None and not isinstance(timeout, numbers.Real):
            raise TypeError(f"wait: timeout is {timeout!r}; pass a number of seconds, or None")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"wait: timeout is {timeout!r}; pass a number of seconds, or None")
        if self._outer is not None:
            return self._outer.wait(timeout)
        self._require_launched()
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        for line, ticket in self._tickets.items():
            if not line.wait(ticket, deadline):
                raise CommTimeoutError(
                    f"wait: the group was not over after {timeout:g} s; it goes on, and can be "
                    "waited for again"
                )
        self._deliver()

    def done(self) -> bool:
        """Whether the results are there. Raises if a call failed."""
        if self._outer is not None:
            return self._outer.done()
        if self._state == "recording":
            return False
        self._require_launched()
        if self._over():
            self._deliver()
            return True
        for source, sequence in self._dependencies.items():
            source.poll()
            if source.error is not None and sequence > source.good:
                raise source.failure()
        return False

    def _over(self) -> bool:
        return all(line.done(ticket) for line, ticket in self._tickets.items())

    def _require_launched(self) -> None:
        if self._state == "recording":
            raise ValueError(
                "nothing in a group runs before the group is left; use its results after the "
                "`with` block"
            )
        if self._state == "dropped":
            raise Error("the group raised an exception, so its calls have no results")

    def _deliver(self) -> None:
        with self._lock:
            try:
                vouch(self._dependencies)
                while self._deliveries:
                    self._deliveries[-1]()
                    self._deliveries.pop()
            except Exception:  # after Ctrl-C the rest is still to be delivered
                self._forget()
                raise
            self._forget()
        for line in self._tickets:
            pool_of(line.runtime).sweep()

    def _forget(self) -> None:
        if self._claims is not None:
            self._claims = None
            with contextlib.suppress(ValueError):
                unfinished.remove(self)


def finish_all() -> None:
    """Deliver the results of groups that are over, though nobody has waited for them."""
    blocked: set[Timeline] = set()  # a stream finishes in order, so one query settles the rest
    for work in list(unfinished):
        if blocked.isdisjoint(work._tickets) and work._over():
            for source, sequence in work._dependencies.items():
                source.confirm(sequence)
            if all(sequence <= source.good for source, sequence in work._dependencies.items()):
                work._deliver()
            else:
                work._forget()  # the failure is raised by its communicator, or by wait()
        else:
            blocked.update(work._tickets)


def await_buffer(buffer: Buffer, *, writes: bool) -> None:
    """Wait for the unfinished groups that a use of `buffer` would race with."""
    for work in list(unfinished):
        claims = work._claims
        if claims is not None and claims.conflict(buffer, writes=writes):
            work.wait()
