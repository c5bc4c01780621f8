"""`Work`: a group's calls, and then their results."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import os
import time
from _thread import RLock
from collections.abc import Generator, Sequence
from typing import Any

from .. import _glue
from .._arrays.claims import Claims, claims_of, operands
from .._arrays.pending import guarded
from .._errors import CommTimeoutError, Error
from .._glue import DROPPED, LAUNCHED, Buffer, Call, bounds, pending_reads, pending_writes, unguard
from .._plans.dtypes import DType, NDArray, Shape
from .._plans.overlap import Operand
from .._streams.task import TICK, Deadline, look_for_failures, raise_if_failed, wait

_abandoned: dict[Work, None] = {}
os.register_at_fork(after_in_child=_abandoned.clear)


class Work(_glue.Work):
    """The calls of a `group`. Their NumPy and foreign buffers are free again once it is done.

    `await work` is `work.wait()` for asyncio: it lets the event loop run meanwhile.
    """

    __module__ = "pynccl"
    __slots__ = ("__weakref__",)  # its fields are in src/glue/core.h

    def wait(self, timeout: float | None = None) -> None:
        """Block until the results are there. Raises if a call failed.

        If `timeout` seconds pass first, this raises `CommTimeoutError` and the work goes on. The
        communicator's own deadline applies in any case.
        """
        if timeout is not None and not isinstance(timeout, numbers.Real):
            raise TypeError(f"wait: timeout is {timeout!r}; pass a number of seconds, or None")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"wait: timeout is {timeout!r}; pass a number of seconds, or None")
        work = self if self.state == LAUNCHED else _launched(self)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        for task in work.tasks:
            if not wait(task, deadline):
                raise CommTimeoutError(
                    f"wait: the group was not over after {timeout:g} s; it goes on, and can be "
                    "waited for again"
                )
        _deliver(work)

    def done(self) -> bool:
        """Whether the results are there. Raises if a call failed."""
        if _outermost(self).state not in (LAUNCHED, DROPPED):
            return False
        if _is_over(work := _launched(self)):
            _deliver(work)
            return True
        look_for_failures(work.tasks)
        for task in work.tasks:
            raise_if_failed(task)
        return False

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio  # slow to import, and whoever awaits has done so

        work = _launched(self)
        deadline, began = Deadline(*work.tasks, endless=False), time.monotonic()
        next_tick = began + TICK
        while not _is_over(work):
            if (now := time.monotonic()) >= next_tick:
                deadline.tick()
                next_tick = now + TICK
            # An event loop cannot sleep for less than a millisecond, so at first it only yields.
            yield from asyncio.sleep(0 if now - began < 1e-3 else 1e-3).__await__()
        _deliver(work)


# While it records


def record(work: Work, calls: Sequence[Call]) -> None:
    """Add the parts of one call, or raise ValueError if they race with an earlier one."""
    claims = claims_of(work)
    for _, operand, writes in operands(calls):
        claims.refuse_conflict(operand, writes=writes)
    for call in calls:
        claims.add(call)
    work.calls += calls


def guarded_result(work: Work, shape: Shape, dtype: DType, *, scalar: bool) -> NDArray:
    """A new NumPy result, which waits for the group when it is used."""
    result = guarded(shape, dtype, work.wait, scalar=scalar)
    work.deliveries.append(functools.partial(unguard, result))
    return result


def leave_to_outer(work: Work) -> None:
    """A nested block has ended. Its calls now belong to the outer one, unless it has raised."""
    if work.state != DROPPED:
        work.outer.deliveries += work.deliveries
        work.calls = work.deliveries = None
        return
    del work.calls[work.first :]
    claims = claims_of(work)
    claims.clear()
    for call in work.calls:
        claims.add(call)


# Once it is launched


def _outermost(work: Work) -> Work:
    while work.outer is not None and work.state != DROPPED:
        work = work.outer
    return work


def _launched(work: Work) -> Work:
    """The group that has launched its calls. Raises if none has."""
    work = _outermost(work)
    if work.state == DROPPED:
        raise Error("the group raised an exception, so its calls have no results")
    if work.state != LAUNCHED:
        raise ValueError(
            "nothing in a group runs before the group is left; use its results after the `with` "
            "block"
        )
    return work


def _is_over(work: Work) -> bool:
    return all(map(_glue.Task.poll, work.tasks))


def leave_pending(work: Work) -> None:
    """Nobody waits for it yet. Calls that would race with it will, and later groups finish it."""
    work.lock, calls = RLock(), work.calls
    _glue.add_pending(work)
    if work.calls:
        work.comms = [calls[0].comm] if len(work.tasks) == 1 else {call.comm for call in calls}
        for state in work.comms:
            if state.unfinished:
                finish_oldest(state.unfinished)
            state.unfinished[work] = None


def _deliver(work: Work) -> None:
    """Its tasks are done. Raise if one has failed, or else complete its NumPy results."""
    with work.lock or contextlib.nullcontext():
        try:
            for task in work.tasks:
                if task.failure is not None:
                    raise task.failure.exception()
                task.deliver()
            if work.deliveries:
                run_deliveries(work)
        except Exception:  # after Ctrl-C the rest is still to be delivered
            _forget(work)
            raise
        _forget(work)


def run_deliveries(work: Work) -> None:
    # Each stays in the list until it is over, and a signal handler may get to it too.
    while last := work.deliveries[-1:]:
        last[0]()
        del work.deliveries[-1:]


def _forget(work: Work) -> None:
    _glue.remove_pending(work)
    for task in work.tasks:
        if task.failure is not None:
            work.deliveries.clear()
    for state in work.comms or ():
        state.unfinished.pop(work, None)
        state.pool.sweep()
    work.claims = work.comms = None


def _finish(work: Work) -> None:
    """Its tasks are done. What went wrong is raised by its communicator, or by `wait`."""
    if any(task.failure for task in work.tasks):
        _forget(work)
    else:
        with contextlib.suppress(OverflowError):  # of a Python int
            _deliver(work)


def finish_oldest(unfinished: dict[Work, None]) -> None:
    """Deliver a communicator's groups that nobody has waited for, up to one that is not over."""
    while unfinished:
        try:
            work = next(iter(unfinished))
        except (StopIteration, RuntimeError):  # another thread is at it too
            return
        if not _is_over(work):
            return
        _finish(work)
        unfinished.pop(work, None)


def finish_all(unfinished: dict[Work, None]) -> None:
    """The same for all that are over. One may be held up by another communicator."""
    for work in filter(_is_over, [*unfinished, *_abandoned]):
        _finish(work)
        _abandoned.pop(work, None)


def abandon(unfinished: dict[Work, None]) -> None:
    """The communicator is gone, so others finish those of its groups that are still in flight."""
    finish_all(unfinished)
    _abandoned.update(unfinished)


def pending_on(operand: Operand, *, writes: bool) -> list[Work]:
    """The unfinished groups that a use of `operand` would race with."""
    span, found = bounds(operand), []
    near = pending_writes.find(*span) + (pending_reads.find(*span) if writes else [])
    for work in dict.fromkeys(near):
        if (claims := work.claims) is None:
            claims = Claims()
            for call in work.calls or ():
                claims.add(call)
            work.claims = claims if work.calls else None
        if claims.conflict(operand, writes=writes):
            found.append(work)
    return found


def await_pending(operand: Operand, *, writes: bool) -> None:
    if pending_writes or pending_reads:
        await_earlier(dict.fromkeys(pending_on(operand, writes=writes), not writes))


def pending_before(calls: Sequence[Call]) -> dict[Work, bool]:
    """The groups that these calls must come after, and whether they read each one's results."""
    found: dict[Work, bool] = {}
    for _, operand, writes in operands(calls):
        if not isinstance(operand, Buffer) or operand.allocation is None:
            for work in pending_on(operand, writes=writes):
                found[work] = found.get(work, False) or not writes
    return found


def await_earlier(earlier: dict[Work, bool], within: _glue.Task | None = None) -> None:
    """Wait for those. Their failure matters only to a call that reads their results."""
    for work, reads in earlier.items():
        for task in work.tasks:
            if not (reads and task.failure):  # a failed task may still be far back in its stream
                wait(task, within=within)
            if reads:
                raise_if_failed(task)
        _finish(work)


def is_decided(work: Work) -> bool:
    return _is_over(work) or any(task.failure for task in work.tasks)
