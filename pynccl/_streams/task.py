"""Waiting for a task, under the deadline, and what becomes of tasks when one fails.

A task is one launch in flight; src/glue/task.c has its life. Its result is good when it is done
and has no `failure`. It gets one if its communicator failed first, or if its inputs have one.
"""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from .. import _glue
from .._errors import CommTimeoutError, Error
from .._glue import Task
from .._process import is_own_thread
from .._stopwatch import Stall
from .._timeout import DEFAULT_TIMEOUT, read_timeout
from .._watch import circles
from .mpi_progress import let_mpi_move

TICK = 0.05  # how often a waiting thread asks the communicators how they are
_QUICK_SECONDS = 1e-3
GRACE = 2.0  # how long a failed communicator's work may take to drain


class Failure(_glue.Failure):
    """Why a communicator stopped, or a launch broke off. All the tasks that it spoils share it."""

    __slots__ = ("reported",)
    error: Error

    def __init__(self, error: Error) -> None:
        self.error = copy.copy(error)  # without its traceback, which would keep arrays alive
        self.reported = False  # it has been raised to the user
        self.acknowledged = math.inf  # the serial of the last task before the user moved on

    def report(self) -> None:
        self.reported |= not is_own_thread(threading.current_thread().name)

    def exception(self) -> Error:
        self.report()
        return copy.copy(self.error)  # each raise gets its own traceback and notes

    def acknowledge(self) -> None:
        """Streams stop raising it. The arrays that it has spoilt go on doing so."""
        self.acknowledged = min(self.acknowledged, _glue.latest_serial())


def raise_if_failed(task: Task) -> None:
    if task.failure is not None:
        raise task.failure.exception()


def deferred_tasks() -> list[Task]:
    """Those whose launch has been put off, or is just being made, oldest first."""
    return [task for tasks in _glue.deferred.copy() for task in tasks]


def spread_failure(state: Any, runtime: _glue.Runtime) -> list[Any]:
    """Spoil a failed communicator's tasks now, and all that use their results.

    Retiring would do it too, but only after the streams have drained. Returns the other
    communicators that have such tasks.
    """
    tasks = [task for queue in runtime.busy.copy() for task in queue.tasks] + deferred_tasks()
    if state.holder is not None:
        tasks.append(state.holder)
    others: dict[Any, None] = {}
    exposed: set[Task] = set()  # spoilt, on GPU memory that other libraries' kernels can read
    for task in sorted(tasks, key=attrgetter("serial")):
        if task.comm is state and task.sequence > state.good:
            task.spoil(state.failure)
        for each in task.inputs:
            if each.failure is not None:
                task.spoil(each.failure)
        if task.is_shared and state.runtime.is_gpu:
            if exposed and task.comm and not exposed.isdisjoint(upstream([task])):
                task.spoil(state.failure)  # such a kernel may have made its input from theirs
            if task.failure is state.failure:
                exposed.add(task)
        if task.failure is state.failure and (other := task.comm) not in (None, state):
            others[other] = None
    return list(others)


def upstream(tasks: Iterable[Task]) -> list[Task]:
    """These tasks and all that they may be waiting for, if not yet done, oldest first."""
    found: set[Task] = set()
    searched: dict[object, float] = {}  # how far each queue has been
    ahead = list(tasks)
    while ahead:
        task = ahead.pop()
        queue, ticket = task.queue, task.ticket or math.inf
        if queue is None or task in found:
            continue
        found.add(task)
        ahead += task.waits + task.turn
        if not task.here and ticket > searched.get(queue, 0):
            searched[queue] = ticket
            ahead += (earlier for earlier in queue.tasks if earlier.ticket < ticket)
    return sorted(found, key=attrgetter("serial"))


def look_for_failures(tasks: Iterable[Task]) -> dict[Any, Task]:
    """Let the communicators that these tasks wait for notice a failure. Returns `_oldest`."""
    tasks = list(tasks)
    for state in _oldest(tasks):
        state.poll()
    oldest = _oldest(tasks)
    for state, task in oldest.items():
        if task.sequence and task.comm is state:
            state.look(task)
    return oldest


def _oldest(tasks: list[Task]) -> dict[Any, Task]:
    """Each communicator's first task, among these and all that they may be waiting for."""
    found: dict[Any, Task] = {}
    for task in upstream(tasks):
        if (state := task.comm) is not None:
            found.setdefault(state, task)
    return found


def report_wait(states: Iterable[Any]) -> None:
    """Tell the other ranks that this thread makes no call before those have made progress."""
    circles.note_blocked(sorted(each.watcher.name for each in states if each.watcher is not None))


class Deadline:
    """Keeps the time for one wait.

    A communicator that makes no progress for its timeout is failed, which releases its streams.
    """

    def __init__(self, *tasks: Task, endless: bool = True) -> None:
        """`endless`: the thread does nothing else until the tasks are over."""
        self._tasks, self._endless, self._stall = tasks, endless, Stall()

    def tick(self) -> None:
        let_mpi_move()
        states, ahead = look_for_failures(self._tasks), upstream(self._tasks)
        if self._endless:
            report_wait(states)
        else:
            circles.note_unblocked()
        for state, oldest in states.items():
            # It is also progress when what the communicator is queued behind moves on.
            alive, before = state.failure is None, upstream([oldest])
            progress = state.good, state.checks_passed, alive, len(before) * alive
            seconds = state.stall.seconds_in(progress)
            if alive and seconds > state.timeout:
                state.expire()
                for other in states:  # they were only behind it
                    other.stall = Stall()
                return
            if not alive and (seconds > GRACE or state.halting.is_held()):
                raise state.failure.exception()
        if self._stall.seconds_in(len(ahead)) > default_timeout() and ahead and not states:
            raise CommTimeoutError(
                f"a stream made no progress for {default_timeout():g} s, and no call of pynccl is "
                "pending on it; look for a stuck kernel of another library, or raise PYNCCL_TIMEOUT"
            )


def wait(task: Task, deadline: float = math.inf, *, within: Task | None = None) -> bool:
    """Block until the task is done, for better or worse, or return False at `deadline`.

    `within` is the launch that this thread is in the middle of. The wait ends if that fails.
    """
    if task.poll():
        return True
    began, queue = time.monotonic(), task.queue
    if queue is not None and task.event and not task.launching and deadline - began > TICK:
        queue.runtime.wait_event(task.event, _QUICK_SECONDS, 0)  # most waits need no more
        if task.poll():
            return True
    clock = Deadline(task, *([within] if within else []), endless=deadline == math.inf)
    next_tick = began + TICK
    while not task.poll():
        now, queue, event = time.monotonic(), task.queue, task.event
        if now >= next_tick or now >= deadline:
            clock.tick()
            next_tick = now + TICK
            if within is not None and within.comm and within.comm.failure:
                raise within.comm.failure.exception()
            if now >= deadline:
                return task.poll()
        elif task.launching:  # on another thread, so its event is not recorded yet
            wait_for_launch(task, min(deadline, next_tick))
        elif queue is not None and event:
            queue.runtime.wait_event(event, min(deadline, next_tick) - now, now - began)
    return True


def wait_for_launch(task: Task, deadline: float) -> bool:
    """Whether another thread has finished launching the task by `deadline`."""
    if _glue.is_launching(task):
        raise Error(
            "a launch on this array or stream is still in progress on this thread, so a signal "
            "handler cannot wait for it; set a flag in the handler, and act on it afterwards"
        )
    if (queue := task.queue) is not None and queue.runtime.forked:  # its thread is the parent's
        queue.runtime.raise_error("", 0)
    began = time.monotonic()
    while task.launching and (now := time.monotonic()) < deadline:
        time.sleep(min((now - began) / 8, 1e-3))
    return not task.launching


def default_timeout() -> float:
    try:
        return read_timeout("a wait")
    except ValueError:  # `init` is where a bad value is explained
        return DEFAULT_TIMEOUT
