"""Streams and events as users see them, and other libraries' streams."""

from __future__ import annotations

import numbers
from typing import Any, Self

from ._block import Block
from ._device import Device, DeviceLike, runtime_of
from ._memory import pool_of
from ._runtime.base import Runtime
from ._runtime.cuda import LEGACY_STREAM, PER_THREAD_STREAM, CudaRuntime
from ._runtime.stream_handle import handle_of, is_bare
from ._thread import current
from ._timeline import Source, Stamp, Timeline, by_handle, foreign_line, own_line, vouch

_WAITING_STREAMS = 8  # for each thread and device


class Stream:
    """A queue of work on one device. Work on different streams can overlap.

    `priority` is CUDA's integer, where lower is more urgent, or "high" or "low"; it is clamped to
    `Device.priority_range`. `with stream:` makes it this thread's current stream on its device.
    """

    __module__ = "pynccl"
    __slots__ = ("__weakref__", "_line", "_priority")

    def __init__(self, device: DeviceLike | None = None, *, priority: int | str = 0) -> None:
        if isinstance(priority, bool) or not isinstance(priority, str | numbers.Integral):
            raise TypeError(f"Stream: priority is {priority!r}; pass an integer, 'high' or 'low'")
        if isinstance(priority, str) and priority not in ("high", "low"):
            raise ValueError(f"Stream: priority is {priority!r}; pass an integer, 'high' or 'low'")
        runtime = runtime_of(device)
        runtime.collect()
        least, most = runtime.priority_range
        wanted = most if priority == "high" else least if priority == "low" else int(priority)
        self._priority = max(most, min(least, wanted))
        self._line = Timeline(runtime, priority=self._priority)

    @property
    def device(self) -> Device:
        """The device that it runs on."""
        return Device(self._line.runtime.name)

    @property
    def priority(self) -> int:
        """Its priority, as CUDA's integer. Always 0 on the CPU."""
        return self._priority

    def record(self) -> Event:
        """A new event that fires when the work queued so far is over."""
        return Event().record(self)

    def wait_for(self, event_or_stream: Any) -> None:
        """Make later work here wait for an event, or for what a stream holds. Returns at once."""
        line = self._line
        if line.capturing():
            _require_live("wait_for", line)
        if isinstance(event_or_stream, Event):
            event = event_or_stream
        elif isinstance(event_or_stream, Stream):
            event = event_or_stream.record()
        else:
            event = Event()._record(line_of(event_or_stream, line.runtime))
        other = event._line
        if other is None:
            return
        if other.runtime.is_gpu != line.runtime.is_gpu:
            raise ValueError(
                f"wait_for: a stream on {line.runtime.name} cannot wait for work on "
                f"{other.runtime.name}; call wait() on that instead"
            )
        line.after(other, event._ticket)
        line.watch(event._dependencies)
        line.mark()

    def wait(self) -> None:
        """Block until the work queued so far is over. Raises if a call among it failed."""
        _require_live("wait", self._line)
        self.record().wait()

    def done(self) -> bool:
        """Whether the work queued so far is over. Raises if a call among it failed."""
        line = self._line
        _require_live("done", line)
        # Another library may have queued work behind the last ticket.
        if not line.done(line.issued) or (line.exposed and not line.runtime.idle(line.handle)):
            for source in line.dependencies():
                source.poll()
            return False
        vouch(_unacknowledged(line))
        return True

    def __cuda_stream__(self) -> tuple[int, int]:
        """The stream's handle, for other CUDA libraries."""
        if not self._line.runtime.is_gpu:
            raise TypeError("__cuda_stream__: this stream is on the CPU, and has no CUDA handle")
        self._line.exposed = True
        return 0, self._line.handle

    def __enter__(self) -> Self:
        runtime = self._line.runtime
        current.outer_streams.append(current.streams.get(runtime))
        current.streams[runtime] = self._line
        current.changed()
        return self

    def __exit__(self, *exception: object) -> None:
        outer = current.outer_streams.pop()
        if outer is None:
            current.streams.pop(self._line.runtime, None)
        else:
            current.streams[self._line.runtime] = outer
        current.changed()

    def __repr__(self) -> str:
        return f"Stream({self._line.runtime.name!r}, priority={self._priority})"


def _unacknowledged(line: Timeline) -> dict[Source, int]:
    return {source: call for source, call in line.dependencies().items() if not source.acknowledged}


def _require_live(name: str, line: Timeline) -> None:
    """Raise if work that the user has given to the stream is only being recorded."""
    if line.capturing():
        raise ValueError(
            f"{name}: the stream is being captured into a CUDA graph; end the capture first"
        )
    if current.calls and any(call.line is line for call in current.calls):
        raise ValueError(
            f"{name}: the open group has calls for this stream, and nothing in a group runs before "
            "the group is left; do this after the `with` block"
        )


class Event:
    """A point in a stream's work. One that was never recorded counts as done."""

    __module__ = "pynccl"
    __slots__ = ("_dependencies", "_line", "_stamp", "_ticket", "_timing")

    def __init__(self, *, timing: bool = False) -> None:
        self._timing = timing
        self._line: Timeline | None = None
        self._ticket = 0
        self._stamp: Stamp | None = None
        self._dependencies: dict[Source, int] = {}

    def record(self, stream: Any = None) -> Self:
        """Place the event after the work queued so far on `stream`, or on the current stream."""
        if isinstance(stream, Stream):
            return self._record(stream._line)
        runtime = runtime_of(None)
        if stream is not None:
            return self._record(line_of(stream, runtime))
        if runtime not in current.streams:
            raise ValueError("record: there is no current stream; pass one, such as comm.stream")
        return self._record(current.streams[runtime])

    def _record(self, line: Timeline) -> Self:
        runtime = line.runtime
        _require_live("record", line)
        self._dependencies = _unacknowledged(line)
        self._stamp = Stamp(runtime, runtime.stamp(line.handle)) if self._timing else None
        self._line, self._ticket = line, line.mark()
        if self._stamp:
            pool_of(runtime).keep(self._stamp, {line: self._ticket})
            pool_of(runtime).sweep()
        return self

    def wait(self) -> None:
        """Block until the event fires. Raises if a call before it failed."""
        if self._line is not None:
            self._line.wait(self._ticket)
            pool_of(self._line.runtime).sweep()
            vouch(self._dependencies)

    def done(self) -> bool:
        """Whether the event has fired. Raises if a call before it failed."""
        if self._line is None or self._line.done(self._ticket):
            vouch(self._dependencies)
            return True
        for source in self._dependencies:
            source.poll()
        return False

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


def line_of(stream: Any, runtime: Runtime) -> Timeline:
    """The timeline of anything that `stream=` accepts, which must be on this device."""
    if isinstance(stream, Stream):
        if stream._line.runtime is not runtime:
            raise ValueError(
                f"the stream is on {stream._line.runtime.name}, but the work is on {runtime.name}; "
                f"use Stream({runtime.name!r})"
            )
        return stream._line
    if not isinstance(runtime, CudaRuntime):
        raise TypeError(f"stream is {stream!r}, but the work is on the CPU; pass a pynccl.Stream")
    handle = handle_of(stream)
    line = by_handle.get((runtime, handle))
    if line is None:
        if handle not in (LEGACY_STREAM, PER_THREAD_STREAM):
            runtime.check_stream(handle)
        line = foreign_line(runtime, handle)
    keep = not (line.owned or line.keeper is stream or type(stream) is int)
    if keep and handle > PER_THREAD_STREAM and not is_bare(stream):
        line.keeper = stream
    return line


def array_line(runtime: Runtime, *blocks: Block, may_wait: bool = False) -> Timeline:
    """Where a fill or a copy on these blocks runs: on the current stream, else on one of our own.

    Work that may have to wait for a collective gets a stream apart, so that other work is not
    stuck behind it.
    """
    line = current.streams.get(runtime)
    if line is None:
        free = own_line(runtime, "free")
        ahead = {
            other
            for block in blocks
            for other, ticket in block.pending(writing=True)
            if other is not free and not other.done(ticket)
        }
        if not (ahead or may_wait or any(block.followed for block in blocks)):
            return free
        for number in range(_WAITING_STREAMS):
            waiting = own_line(runtime, f"waiting {number}")
            if waiting in ahead or waiting.done(waiting.issued):
                break
        return waiting
    if line.capturing():
        raise ValueError(
            "the current stream is being captured into a CUDA graph, and only collectives can be "
            "captured; make and fill arrays before the capture"
        )
    return line
