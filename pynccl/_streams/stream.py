"""Streams and events as users see them, and other libraries' streams."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any, Self

from .._devices.base import Runtime
from .._devices.cuda import LEGACY_STREAM, PER_THREAD_STREAM, CudaRuntime
from .._devices.device import Device, DeviceLike, runtime_of
from .._devices.stream_handle import handle_of, is_bare
from .._glue import Buffer, Task, current_scope
from .launch import touch
from .pool import pool_of
from .queue import Queue, Stamp, by_handle, foreign_queue, own_queue
from .scope import enter_queue, leave_queue
from .task import look_for_failures, wait

_WAITING_STREAMS = 8  # for each thread and device


class Stream:
    """A queue of work on one device. Work on different streams can overlap.

    `priority` is CUDA's integer, where lower is more urgent, or "high" or "low"; it is clamped to
    `Device.priority_range`. `with stream:` makes it this thread's current stream on its device.
    """

    __module__ = "pynccl"
    __slots__ = ("__weakref__", "_priority", "_queue")

    def __init__(self, device: DeviceLike | None = None, *, priority: int | str = 0) -> None:
        if isinstance(priority, bool) or not isinstance(priority, str | numbers.Integral):
            raise TypeError(f"Stream: priority is {priority!r}; pass an integer, 'high' or 'low'")
        if isinstance(priority, str) and priority not in ("high", "low"):
            raise ValueError(f"Stream: priority is {priority!r}; pass an integer, 'high' or 'low'")
        runtime = runtime_of(device)
        pool_of(runtime).sweep()
        least, most = runtime.priority_range
        wanted = most if priority == "high" else least if priority == "low" else int(priority)
        self._priority = max(most, min(least, wanted))
        self._queue = Queue(runtime, priority=self._priority)

    @property
    def device(self) -> Device:
        """The device that it runs on."""
        return Device(self._queue.runtime.name)

    @property
    def priority(self) -> int:
        """Its priority, as CUDA's integer. Always 0 on the CPU."""
        return self._priority

    def record(self) -> Event:
        """A new event that fires when the work queued so far is over."""
        return Event().record(self)

    def wait_for(self, event_or_stream: Any) -> None:
        """Make later work here wait for an event, or for what a stream holds. Returns at once."""
        queue = self._queue
        if queue.capturing():
            _require_live("wait_for", queue)
        if isinstance(event_or_stream, Event):
            event = event_or_stream
        elif isinstance(event_or_stream, Stream):
            event = event_or_stream.record()
        else:
            event = Event()._record(queue_of(event_or_stream, queue.runtime))
        if event._task is None or event._runtime is None:
            return
        if event._runtime.is_gpu != queue.runtime.is_gpu:
            raise ValueError(
                f"wait_for: a stream on {queue.runtime.name} cannot wait for work on "
                f"{event._runtime.name}; call wait() on that instead"
            )
        queue.mark(event._task, in_turn=True)

    def wait(self) -> None:
        """Block until the work queued so far is over. Raises if a call among it failed."""
        _require_live("wait", self._queue)
        self.record().wait()

    def done(self) -> bool:
        """Whether the work queued so far is over. Raises if a call among it failed."""
        queue = self._queue
        _require_live("done", queue)
        # Another library may have queued work behind the last task.
        busy = queue.deferred() or not queue.poll()
        if busy or (queue.exposed and not queue.runtime.idle(queue.stream)):
            look_for_failures(queue.tasks[-1:])
            return False
        if queue.failure is not None and queue.failure.acknowledged == math.inf:
            raise queue.failure.exception()
        return True

    def __cuda_stream__(self) -> tuple[int, int]:
        """The stream's handle, for other CUDA libraries."""
        if not self._queue.runtime.is_gpu:
            raise TypeError("__cuda_stream__: this stream is on the CPU, and has no CUDA handle")
        self._queue.exposed = True
        self._queue.await_deferred()
        return 0, self._queue.stream

    def __enter__(self) -> Self:
        enter_queue(self._queue)
        return self

    def __exit__(self, *exception: object) -> None:
        leave_queue()

    def __repr__(self) -> str:
        return f"Stream({self._queue.runtime.name!r}, priority={self._priority})"


def _require_live(name: str, queue: Queue) -> None:
    """Raise if work that the user has given to the stream is only being recorded."""
    if queue.capturing():
        raise ValueError(
            f"{name}: the stream is being captured into a CUDA graph; end the capture first"
        )
    group = current_scope().group
    if group is not None and any(call.queue is queue for call in group.calls):
        raise ValueError(
            f"{name}: the open group has calls for this stream, and nothing in a group runs before "
            "the group is left; do this after the `with` block"
        )


class Event:
    """A point in a stream's work. One that was never recorded counts as done."""

    __module__ = "pynccl"
    __slots__ = ("_runtime", "_stamp", "_task", "_timing")

    def __init__(self, *, timing: bool = False) -> None:
        self._timing = timing
        self._runtime: Runtime | None = None
        self._task: Task | None = None
        self._stamp: Stamp | None = None

    def record(self, stream: Any = None) -> Self:
        """Place the event after the work queued so far on `stream`, or on the current stream."""
        if isinstance(stream, Stream):
            return self._record(stream._queue)
        runtime = runtime_of(None)
        if stream is not None:
            return self._record(queue_of(stream, runtime))
        queue = current_queue(runtime)
        if queue is None:
            raise ValueError("record: there is no current stream; pass one, such as comm.stream")
        return self._record(queue)

    def _record(self, queue: Queue) -> Self:
        runtime = queue.runtime
        _require_live("record", queue)
        if self._timing:
            queue.await_deferred()
            self._stamp = Stamp(runtime, runtime.stamp(queue.stream))
            task = touch(Buffer(runtime, 0, 0, None, None, self._stamp, None, False), queue)
            runtime.collect()
        else:
            task = queue.mark(in_turn=True)
        self._runtime, self._task = runtime, task
        return self

    def wait(self) -> None:
        """Block until the event fires. Raises if a call before it failed."""
        if self._task is not None and self._runtime is not None:
            wait(self._task)
            pool_of(self._runtime).sweep()
            self.done()

    def done(self) -> bool:
        """Whether the event has fired. Raises if a call before it failed."""
        if (task := self._task) is None:
            return True
        if not task.poll():
            look_for_failures([task])
            return False
        if task.behind is not None:
            raise task.behind.exception()
        return True

    def elapsed_ms(self, later: Event) -> float:
        """Milliseconds from this event to `later`. Waits for both, which need `timing=True`."""
        if not isinstance(later, Event):
            raise TypeError(f"elapsed_ms: later is {later!r}; pass an Event")
        first, second = self._stamp, later._stamp
        if first is None or second is None:
            raise ValueError("elapsed_ms: make both events with timing=True, and record them")
        if first.runtime is not second.runtime:
            raise ValueError(
                f"elapsed_ms: the events are on {first.runtime.name} and {second.runtime.name}; "
                "record both on one device"
            )
        self.wait()
        later.wait()
        return first.runtime.elapsed_ms(first.handle, second.handle)


def queue_of(stream: Any, runtime: Runtime) -> Queue:
    """The queue of anything that `stream=` accepts, which must be on this device."""
    if isinstance(stream, Stream):
        if stream._queue.runtime is not runtime:
            raise ValueError(
                f"the stream is on {stream._queue.runtime.name}, but the work is on "
                f"{runtime.name}; use Stream({runtime.name!r})"
            )
        return stream._queue
    if not isinstance(runtime, CudaRuntime):
        raise TypeError(f"stream is {stream!r}, but the work is on the CPU; pass a pynccl.Stream")
    handle = handle_of(stream)
    queue = by_handle.get((runtime, handle))
    if queue is None:
        if handle not in (LEGACY_STREAM, PER_THREAD_STREAM):
            runtime.check_stream(handle)
        queue = foreign_queue(runtime, handle)
    keep = not (queue.keeper is stream or queue.owned or type(stream) is int)
    if keep and handle > PER_THREAD_STREAM and not is_bare(stream):
        queue.keeper = stream
    return queue


def current_queue(runtime: Runtime) -> Queue | None:
    """The queue of that device's current stream."""
    queues: tuple[Queue, ...] = current_scope().queues
    for queue in reversed(queues):
        if queue.runtime is runtime:
            return queue
    return None


def queue_for_arrays(runtime: Runtime, *buffers: Buffer, may_wait: bool = False) -> Queue:
    """Where a fill or a copy on these buffers runs: on the current stream, else on one of ours."""
    queue = current_queue(runtime)
    if queue is None:
        allocations = [buffer.allocation for buffer in buffers]
        may_wait = may_wait or any(each.followed for each in allocations)
        return spare_queue(runtime, [task for each in allocations for task in each.uses], may_wait)
    if queue.capturing():
        raise ValueError(
            "the current stream is being captured into a CUDA graph, and only collectives can be "
            "captured; make and fill arrays before the capture"
        )
    return queue


def spare_queue(runtime: Runtime, after: Iterable[Task], may_wait: bool) -> Queue:
    """One of this thread's own streams, for work that comes after these tasks.

    Work that may have to wait for a collective gets a stream apart, so that other work is not
    stuck behind it.
    """
    free = own_queue(runtime, "free")
    ahead = {task.queue for task in after if task.queue is not free and not task.poll()}
    if not (ahead or may_wait):
        return free
    for number in range(_WAITING_STREAMS):
        waiting = own_queue(runtime, f"waiting {number}")
        if waiting in ahead or (waiting.poll() and not waiting.deferred()):
            break
    return waiting
