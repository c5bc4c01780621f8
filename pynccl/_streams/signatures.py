"""Waiting for the signatures of calls across machines (src/glue/signatures.c).

A result that leaves pynccl's sight, for another library or another rank, could not be called back.
So the CPU first waits until its call is known to match. That is so once the other ranks have begun
the call, and the data can still be on its way.
"""

from __future__ import annotations

import time

from .._glue import Task
from .._stopwatch import pauses
from .task import TICK, Deadline, Failure

_SPIN_SECONDS = 1e-3


def await_signatures(task: Task) -> Failure | None:
    """Block until it and all that went into it have passed, or return why they never will."""
    return _await_own(task) or await_inputs(task)


def await_inputs(task: Task) -> Failure | None:
    """The same, for just what went into it."""
    while (source := task.unverified_input) is not None:
        if (failure := _await_own(source)) is not None:
            return failure
    return None


def _await_own(task: Task) -> Failure | None:
    began, deadline, pause = time.monotonic(), Deadline(task), pauses(1e-3)
    next_tick = began + TICK
    while not (task.is_verified or task.failure or task.poll()):
        if task.unverified_signature is None and (queue := task.queue) is not None:
            queue.runtime.poll()  # only the verdict on an earlier call is missing
        if (now := time.monotonic()) >= next_tick:
            deadline.tick()
            next_tick = now + TICK
        elif now - began > _SPIN_SECONDS:
            pause()
    failure: Failure | None = task.failure
    return failure
