"""`Work`: launched calls whose NumPy or foreign buffers are not ready yet."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import time
from _thread import RLock
from collections.abc import Callable, Generator
from typing import Any

from .._arrays.claims import Claims
from .._errors import CommTimeoutError, Error
from .._glue import Task, unguard
from .._plans.dtypes import NDArray
from .._streams.pool import pool_of
from .._streams.task import TICK, Watch, raise_if_failed, review, wait

# Launched by group(wait=False) and not yet delivered. Calls that would race wait for them.
unfinished: list[Results] = []
os.register_at_fork(after_in_child=unfinished.clear)


class Results:
    """The tasks of a call or a group, and what is left to do once they are over."""

    __slots__ = ("claims", "deliveries", "guarded", "lock", "outer", "runtimes", "state", "tasks")

    def __init__(self) -> None:
        self.state = "recording"  # then "launched" or "dropped"
        self.tasks: list[Task] = []
        self.runtimes: set[Any] = set()
        self.deliveries: list[Callable[[], None]] = []  # copies into the user's NumPy arrays
        self.guarded: list[NDArray] = []  # the new ones among those
        self.claims: Claims | None = None  # while it is in `unfinished`
        self.outer: Results | None = None  # a nested group's calls belong to this one
        self.lock = RLock()  # held while delivering

    def drop(self) -> None:
        self.state, self.guarded = "dropped", []

    def require_launched(self) -> None:
        if self.state == "recording":
            raise ValueError(
                "nothing in a group runs before the group is left; use its results after the "
                "`with` block"
            )
        if self.state == "dropped":
            raise Error("the group raised an exception, so its calls have no results")

    def outermost(self) -> Results:
        return self if self.outer is None else self.outer.outermost()

    def wait(self, deadline: float = math.inf) -> bool:
        """Block until the results are delivered, or return False at `deadline`."""
        if self.outer is not None:
            return self.outer.wait(deadline)
        if self.state != "launched":
            self.require_launched()
        for task in self.tasks:
            if not (task.poll() or wait(task, deadline)):
                return False
        self.deliver()
        return True

    def over(self) -> bool:
        return all(task.poll() for task in self.tasks)

    def deliver(self) -> None:
        with self.lock:
            try:
                for task in self.tasks:
                    if task.failure is not None:
                        raise task.failure.exception()
                # Each stays in the list until it is over, and a signal handler may get to it too.
                while last := self.deliveries[-1:]:
                    last[0]()
                    del self.deliveries[-1:]
            except Exception:  # after Ctrl-C the rest is still to be delivered
                self.forget()
                raise
            for array in self.guarded:
                unguard(array)
            self.forget()
            runtimes, self.runtimes = self.runtimes, set()
        for runtime in runtimes:
            pool_of(runtime).sweep()

    def forget(self) -> None:
        self.guarded = []
        if self.claims is not None:
            self.claims = None
            with contextlib.suppress(ValueError):
                unfinished.remove(self)


class Work:
    """The calls of a `group`. Their NumPy and foreign buffers are free again once it is done.

    `await work` is `work.wait()` for asyncio: it lets the event loop run meanwhile.
    """

    __module__ = "pynccl"

    def __init__(self) -> None:
        self._results = Results()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the results are there. Raises if a call failed.

        If `timeout` seconds pass first, this raises `CommTimeoutError` and the work goes on. The
        communicator's own deadline applies in any case.
        """
        if timeout is not None and not isinstance(timeout, numbers.Real):
            raise TypeError(f"wait: timeout is {timeout!r}; pass a number of seconds, or None")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"wait: timeout is {timeout!r}; pass a number of seconds, or None")
        if not self._results.wait(math.inf if timeout is None else time.monotonic() + timeout):
            raise CommTimeoutError(
                f"wait: the group was not over after {timeout:g} s; it goes on, and can be "
                "waited for again"
            )

    def done(self) -> bool:
        """Whether the results are there. Raises if a call failed."""
        results = self._results.outermost()
        if results.state == "recording":
            return False
        results.require_launched()
        if results.over():
            results.deliver()
            return True
        review(results.tasks)
        for task in results.tasks:
            raise_if_failed(task)
        return False

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio  # slow to import, and whoever awaits has done so

        results = self._results.outermost()
        results.require_launched()
        watch, began = Watch(*results.tasks, endless=False), time.monotonic()
        next_tick = began + TICK
        while not results.over():
            if (now := time.monotonic()) >= next_tick:
                watch.tick()
                next_tick = now + TICK
            # An event loop cannot sleep for less than a millisecond, so at first it only yields.
            yield from asyncio.sleep(0 if now - began < 1e-3 else 1e-3).__await__()
        results.deliver()


def results_of(work: Work) -> Results:
    return work._results


def finish_all() -> None:
    """Deliver the results of groups that are over, though nobody has waited for them."""
    blocked: set[object] = set()  # a stream finishes in order, so one query settles the rest
    for results in list(unfinished):
        queues = {task.queue for task in results.tasks} - {None}
        if not (blocked.isdisjoint(queues) and results.over()):
            blocked |= queues
        elif any(task.failure is not None for task in results.tasks):
            results.forget()  # the failure is raised by its communicator, or by wait()
        else:
            with contextlib.suppress(OverflowError):  # of a Python int; wait() raises it again
                results.deliver()


def settled(operand: Any, writes: bool) -> Any:
    """Wait for the unfinished groups that a use of `operand` would race with, and return it."""
    for results in unfinished and list(unfinished):
        claims = results.claims
        if claims is not None and claims.conflict(operand, writes=writes):
            results.wait()
    return operand
