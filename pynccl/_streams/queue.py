"""A queue: one stream, ours or someone else's, and its tasks in flight.

It caps that work, so that a full launch queue cannot block a thread inside the driver, where no
deadline reaches.
"""

from __future__ import annotations

import collections
import itertools
import os
import threading
import weakref
from typing import NoReturn

from .. import _glue
from .._devices.base import Runtime
from .._devices.cuda import PER_THREAD_STREAM
from .._devices.stream_handle import still_names
from .._errors import Error
from .._glue import Task
from .task import deferred_tasks, wait

_numbers = itertools.count()
by_handle: weakref.WeakValueDictionary[tuple[Runtime, int], Queue] = weakref.WeakValueDictionary()


class Queue(_glue.Queue):
    """Its other fields are in src/glue/core.h."""

    __slots__ = ("__weakref__", "keeper", "number", "owned")
    runtime: Runtime

    def __init__(
        self,
        runtime: Runtime,
        *,
        stream: int | None = None,
        priority: int = 0,
        implicit: bool = False,
    ) -> None:
        self.runtime, self.implicit = runtime, implicit
        self.keeper: object = None  # the object that keeps someone else's stream alive
        self.number = next(_numbers)
        self.owned, self.exposed = False, stream is not None
        self.stream = runtime.create_stream(priority) if stream is None else stream
        self.owned = stream is None
        if self.owned:
            by_handle[runtime, self.stream] = self

    def __del__(self) -> None:
        if getattr(self, "owned", False):
            self.runtime.garbage.append((self.runtime.destroy_stream, self.stream))

    def usable(self) -> bool:
        """Whether events can be put on it now: it is neither captured nor closed by its owner."""
        closed = self.keeper is not None and not still_names(self.keeper, self.stream)
        return not closed and not self.capturing()

    def make_room(self, cost: int, calls: object = None) -> None:
        """Wait until a task fits the budget. One that never will gets the queue to itself.

        One with `calls` also comes after the deferred launches, and so those count too.
        """
        self.poll()
        while True:
            later = self.deferred() if calls else []
            oldest = self.oldest or next(iter(later), None)
            if oldest is None or self.load + sum(t.cost for t in later) + cost <= _glue.BUDGET:
                return
            wait(oldest)

    def mark(self, *after: Task, in_turn: bool = False) -> Task:
        """A task that is over when the stream's earlier work and those tasks are.

        `in_turn`: so are the deferred launches. Unless the stream is exposed, that does not block.
        """
        if not in_turn and self.load + _glue.LAUNCH_COST > _glue.BUDGET:
            self.make_room(_glue.LAUNCH_COST)
        return _glue.mark(self, after, in_turn) or refuse_nested()

    def catch_up(self, task: Task) -> None:
        """The task has spent a whole budget, so wait for what it has issued so far."""
        wait(self.mark(), within=task)

    def deferred(self) -> list[Task]:
        """Its tasks that another thread has yet to put on the stream."""
        return [task for task in deferred_tasks() if task.queue is self and task.launching]

    def await_deferred(self) -> None:
        if _glue.deferred and (tasks := self.deferred()):
            self.mark(*tasks)


def refuse_nested() -> NoReturn:
    raise Error(
        "a launch on this array is still in progress, so a signal handler cannot use it; "
        "set a flag in the handler, and act on it afterwards"
    )


class Stamp:
    """A reading of a device's clock, which must outlive the work that takes it or waits for it."""

    __slots__ = ("handle", "runtime")

    def __init__(self, runtime: Runtime, handle: int) -> None:
        self.runtime, self.handle = runtime, handle

    def __del__(self) -> None:
        self.runtime.garbage.append((self.runtime.destroy_stamp, self.handle))


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.queues: dict[tuple[Runtime, str], Queue] = {}


_thread = _PerThread()
_recent: collections.deque[Queue] = collections.deque(maxlen=32)
os.register_at_fork(after_in_child=lambda: _thread.queues.clear())


def own_queue(runtime: Runtime, purpose: str) -> Queue:
    """A stream of this thread for work on arrays outside any communicator or `with` block."""
    queue = _thread.queues.get((runtime, purpose))
    if queue is None:
        runtime.poll()
        runtime.collect()
        queue = _thread.queues[runtime, purpose] = Queue(runtime, implicit=True)
    return queue


def foreign_queue(runtime: Runtime, stream: int) -> Queue:
    """The queue of a CUDA stream handle that is known to be valid on this device."""
    if stream == PER_THREAD_STREAM:  # CUDA's per-thread stream is a different one on each thread
        key = (runtime, "per-thread")
        if key not in _thread.queues:
            _thread.queues[key] = Queue(runtime, stream=stream)
        return _thread.queues[key]
    queue = by_handle.get((runtime, stream))
    if queue is None:
        queue = by_handle[runtime, stream] = Queue(runtime, stream=stream)
        _recent.append(queue)
    return queue
