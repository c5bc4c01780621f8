"""A stream's progress, as numbered tickets, and the one loop in which pynccl waits.

Every piece of work on a stream is followed by an event and gets the next ticket. The events are
reused in a ring, which also caps the work in flight, so that a full launch queue cannot block a
thread inside the driver where no deadline reaches.
"""

from __future__ import annotations

import collections
import itertools
import math
import os
import threading
import time
import weakref
from typing import Any, Protocol

from ._errors import CommTimeoutError, Error
from ._glue import Counters
from ._runtime.base import Runtime
from ._runtime.cuda import PER_THREAD_STREAM
from ._runtime.stream_handle import still_names
from ._thread import current

RING = 256
TICK = 0.05  # how often a waiting thread asks the communicators how they are
GRACE = 2.0  # how long a failed communicator's work may take to drain


class Source(Protocol):
    """A communicator, as seen by whoever depends on its calls. They are numbered from 1."""

    issued: int  # the latest call
    good: int  # every call up to this one has finished, and correctly
    error: Error | None  # once set, the calls after `good` never will
    acknowledged: bool  # the user has moved on from the failure
    timeout: float

    def confirm(self, sequence: int) -> None:
        """The stream has passed this call: advance `good` to it, or set `error`."""

    def poll(self) -> None:
        """Advance `good` as far as the streams have come, or set `error`."""

    def expire(self) -> None:
        """The deadline has passed: set `error`."""

    def drained(self) -> bool:
        """Whether the streams have passed all its calls, for better or worse."""

    def failure(self) -> Error:
        """`error`, ready to be raised."""


def vouch(dependencies: dict[Source, int]) -> None:
    """Given that the streams have passed these calls, raise unless they succeeded."""
    for source, sequence in dependencies.items():
        source.confirm(sequence)
        if sequence > source.good:
            raise source.failure()


# Threads share the tables of tickets without a lock. Python switches threads only at calls and
# loops, so these two have none between their test and their change.


def advance(table: dict[Any, Any], key: object, number: float) -> None:
    if key not in table or table[key] < number:
        table[key] = number


def discard(table: dict[Any, Any], key: object, number: float) -> None:
    if key in table and table[key] == number:
        del table[key]


class Stamp:
    """A reading of a device's clock, which must outlive the work that takes it or waits for it."""

    __slots__ = ("handle", "runtime")

    def __init__(self, runtime: Runtime, handle: int) -> None:
        self.runtime, self.handle = runtime, handle

    def __del__(self) -> None:
        self.runtime.garbage.append((self.runtime.destroy_stamp, self.handle))


_numbers = itertools.count()
by_handle: weakref.WeakValueDictionary[tuple[Runtime, int], Timeline]
by_handle = weakref.WeakValueDictionary()


class Timeline(Counters):
    """One stream, ours or someone else's."""

    __slots__ = (
        "__weakref__",
        "events",
        "exposed",
        "handle",
        "implicit",
        "keeper",
        "limit",
        "lock",
        "number",
        "owned",
        "runtime",
        "watched",
    )

    def __init__(
        self,
        runtime: Runtime,
        *,
        handle: int | None = None,
        priority: int = 0,
        implicit: bool = False,
    ) -> None:
        self.runtime = runtime
        self.events: list[int] = []  # ticket t is marked by events[(t - 1) % RING]
        self.owned = False
        self.handle = runtime.create_stream(priority) if handle is None else handle
        self.owned = handle is None
        self.exposed = not self.owned  # other libraries know it, and may capture it
        self.implicit = implicit  # pynccl chose it, so the user will not order anything after it
        self.keeper: object = None  # the object that keeps someone else's stream alive
        self.issued = self.retired = 0
        self.limit = 0  # the last ticket that has a free event
        self.lock = threading.RLock()
        self.number = next(_numbers)
        # The calls that work here may wait for. Infinity: the communicator runs here now.
        self.watched: dict[Source, float] = {}
        if self.owned:
            by_handle[runtime, self.handle] = self

    def __del__(self) -> None:
        runtime = self.runtime
        runtime.garbage.extend((runtime.destroy_event, event) for event in self.events)
        if self.owned:
            runtime.garbage.append((runtime.destroy_stream, self.handle))

    def capturing(self) -> bool:
        """Whether it is being captured into a CUDA graph."""
        return self.exposed and self.runtime.capturing(self.handle)

    def usable(self) -> bool:
        """Whether events can be put on it now: it is neither captured nor closed by its owner."""
        closed = self.keeper is not None and not still_names(self.keeper, self.handle)
        return not closed and not self.capturing()

    def make_room(self) -> None:
        """Free an event for the next ticket. Waits if RING tickets are in flight."""
        with self.lock:
            if len(self.events) < RING:
                self.events.append(self.runtime.create_event())
                self.limit = len(self.events)
                return
        issued = self.issued
        if not self.done(issued) and not self.done(issued - RING // 2):
            self.wait(issued + 1 - RING)
        self.limit = self.retired + RING

    def reserve(self, launches: int = 1) -> None:
        """Wait for room now, so that the mark behind this many launches will not have to."""
        for _ in range(launches // 2):  # they count against the cap on work in flight
            self.mark()
        if self.issued >= self.limit:
            self.make_room()

    def mark(self) -> int:
        """A ticket for everything queued so far."""
        while True:
            with self.lock:
                if self.issued < self.limit:
                    self.runtime.record(self.events[self.issued % RING], self.handle)
                    self.issued += 1
                    return self.issued
            self.make_room()

    def done(self, ticket: int, seconds: float = 0.0) -> bool:
        """Whether the stream passes the ticket within `seconds`."""
        if ticket > self.retired:
            fired = self.runtime.wait_event(self.events[(ticket - 1) % RING], seconds)
            if fired and ticket > self.retired:
                self.retired = ticket
        return ticket <= self.retired

    def after(self, other: Timeline, ticket: int) -> None:
        """Make later work here wait for a ticket of another stream. Returns at once."""
        if other is self:
            return
        if ticket > other.retired:
            self.runtime.stream_wait(self.handle, other.events[(ticket - 1) % RING])
            self.watch(other.dependencies())

    def watch(self, dependencies: dict[Source, int]) -> None:
        for source, sequence in dependencies.items():
            advance(self.watched, source, sequence)

    def dependencies(self) -> dict[Source, int]:
        """The calls, not yet known to be good, that the work queued so far may wait for."""
        found = {}
        for source, bound in list(self.watched.items()):
            if bound <= source.good or (source.acknowledged and source.drained()):
                discard(self.watched, source, bound)
            elif source.issued > source.good:
                found[source] = int(min(bound, source.issued))
        return found

    def wait(self, ticket: int, deadline: float = math.inf) -> bool:
        """Block until the ticket is done, or return False at `deadline` on the monotonic clock.

        A communicator that makes no progress for its timeout is failed, which releases its
        streams. So this returns for garbage too: the caller asks the sources about the result.
        """
        if self.done(ticket):
            return True
        began = time.monotonic()
        seen: dict[Source, tuple[tuple[int, bool], float]] = {}
        alone_since, retired = began, self.retired
        while not self.done(ticket, max(0.0, min(TICK, deadline - time.monotonic()))):
            now = time.monotonic()
            for source, sequence in self.dependencies().items():
                source.poll()
                if sequence <= source.good or (source.error and source.drained()):
                    continue
                alone_since = now
                state = (source.good, source.error is not None)
                before, since = seen.get(source, (state, began if not state[1] else now))
                seen[source] = (state, since if state == before else now)
                if source.error is None and now - seen[source][1] > source.timeout:
                    source.expire()
                    break  # the others may only have been queued behind it
                if source.error is not None and now - seen[source][1] > GRACE:
                    raise source.failure()
            if now >= deadline:
                return False
            if self.done(self.retired + 1 if self.retired < ticket else ticket):
                alone_since, retired = now, self.retired
            elif retired == self.retired and now - alone_since > default_timeout():
                raise CommTimeoutError(
                    f"a stream on {self.runtime.name} made no progress for {default_timeout():g} "
                    "s, and no call of pynccl is pending on it; look for a stuck kernel of another "
                    "library, or raise PYNCCL_TIMEOUT"
                )
        return True


def default_timeout() -> float:
    try:
        return float(os.environ.get("PYNCCL_TIMEOUT") or 600.0)
    except ValueError:  # `init` is where a bad value is explained
        return 600.0


def own_line(runtime: Runtime, purpose: str) -> Timeline:
    """A stream of this thread for work on arrays outside any communicator or `with` block."""
    line = current.own_streams.get((runtime, purpose))
    if line is None:
        runtime.collect()
        line = current.own_streams[runtime, purpose] = Timeline(runtime, implicit=True)
    return line


_recent: collections.deque[Timeline] = collections.deque(maxlen=32)


def foreign_line(runtime: Runtime, handle: int) -> Timeline:
    """The timeline of a CUDA stream handle that is known to be valid on this device."""
    if handle == PER_THREAD_STREAM:  # CUDA's per-thread stream is a different one on each thread
        key = (runtime, "per-thread")
        if key not in current.own_streams:
            current.own_streams[key] = Timeline(runtime, handle=handle)
        return current.own_streams[key]
    line = by_handle.get((runtime, handle))
    if line is None:
        line = by_handle[runtime, handle] = Timeline(runtime, handle=handle)
        _recent.append(line)
    return line
