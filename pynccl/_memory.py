"""Where memory comes from, and how it outlives the work that uses it.

Dropping a block only queues it. GPU and pinned memory is cached by size and handed out again with
its pending uses attached, because freeing it can block behind a collective.
"""

from __future__ import annotations

import collections
import gc
import threading
import time

import numpy as np

from . import _glue
from ._block import Block
from ._errors import CudaError
from ._runtime.base import MemoryKind, Runtime
from ._runtime.cuda import LEGACY_STREAM, OUT_OF_MEMORY, CudaRuntime
from ._timeline import Timeline, by_handle, foreign_line

Uses = dict[Timeline, int]

CACHE_BYTES = 1 << 30  # beyond this, unused GPU memory is returned once the device is idle
BACKLOG_BYTES = 256 << 20  # beyond this, allocating lets the streams catch up first
_ALIGNMENT = 64
_ATTEMPTS = 8  # to find the GPU idle and empty the cache, while other threads may keep it busy


def size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that blocks of nearby sizes can be reused."""
    step = max(512, 1 << max(0, nbytes.bit_length() - 4))
    return -(-nbytes // step) * step


def _pending(uses: Uses) -> bool:
    return any(ticket > line.retired for line, ticket in list(uses.items()))


class Pool:
    """One device's memory. This base serves the CPU, where NumPy allocates."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        # From finalizers: the owner, uses and size of memory that work in flight still needs.
        self.dropped: collections.deque[tuple[object, Uses, int]] = collections.deque()
        self._held: dict[Timeline, collections.deque[tuple[object, Uses, int]]] = {}
        self._held_bytes = 0
        self._next_sweep = 0.0
        self._sweeping = threading.Lock()

    def allocate(
        self, nbytes: int, line: Timeline | None = None, kind: MemoryKind = "device"
    ) -> Block:
        """New memory. It may still have work pending on `line`, but on no other stream."""
        self.sweep(patient=self._held_bytes > BACKLOG_BYTES)
        owner = np.empty(nbytes + _ALIGNMENT, np.uint8)
        address = _glue.address(owner)
        return Block(self, address + -address % _ALIGNMENT, nbytes, owner=owner)

    def keep(self, owner: object, uses: Uses) -> None:
        """Hold on to `owner` until the work is over."""
        self.dropped.append((owner, uses, 0))

    def sweep(self, *, patient: bool = False) -> None:
        """Let go of whatever was held for work that is now over."""
        if self.runtime.garbage:
            self.runtime.collect()
        if not (self.dropped or self._held) or self._sweeping.locked():
            return
        # An entry joins its next queue before it leaves the last, so an interruption frees nothing.
        with self._sweeping:
            while self.dropped:
                self._hold(self.dropped[0])
                self.dropped.popleft()
            for line, queue in list(self._held.items()):
                line.done(line.issued)  # usually settles the whole queue with one query
                while queue and line.done(queue[0][1][line], 0.25 if patient else 0.0):
                    self._hold(queue[0])
                    self._held_bytes -= queue.popleft()[2]
                    patient = patient and self._held_bytes > BACKLOG_BYTES
                if not queue:
                    del self._held[line]

    def sweep_now_and_then(self) -> None:
        """For hot loops, which would spend more time asking than launching."""
        if len(self.dropped) >= 32 or time.monotonic() > self._next_sweep:
            self._next_sweep = time.monotonic() + 1e-3
            self.sweep()

    def _hold(self, entry: tuple[object, Uses, int]) -> None:
        for line, ticket in entry[1].items():
            if ticket > line.retired:
                if line not in self._held:
                    self._held[line] = collections.deque()
                self._held[line].append(entry)
                self._held_bytes += entry[2]
                return

    def trim(self) -> None:
        """Return cached memory to the system, if that cannot block."""
        self.sweep()


class GpuPool(Pool):
    runtime: CudaRuntime

    def __init__(self, runtime: CudaRuntime) -> None:
        super().__init__(runtime)
        # From finalizers: kind, address, size, uses, whether it was exported, and is reusable.
        self.returned: collections.deque[tuple[MemoryKind, int, int, Uses, bool, bool]]
        self.returned = collections.deque()
        self._cached: dict[tuple[MemoryKind, int], collections.deque[tuple[int, Uses]]] = {}
        self._unfit: list[tuple[MemoryKind, int]] = []  # to be freed rather than reused
        self._cached_bytes = 0
        self._lock = threading.RLock()

    def allocate(
        self, nbytes: int, line: Timeline | None = None, kind: MemoryKind = "device"
    ) -> Block:
        if not nbytes:
            return Block(self, 0, 0)
        self.sweep()
        size = size_class(nbytes)
        with self._lock:
            self._take_back()
            found = self._reuse(kind, size, line)
            if found is None and self._cached_bytes > CACHE_BYTES:
                self.trim()
        if found is None:
            found = self._allocate_new(size, kind), {}
        return Block(self, found[0], nbytes, kind=kind, uses=found[1])

    def _take_back(self) -> None:
        while self.returned:
            kind, address, nbytes, uses, exported, reusable = self.returned.popleft()
            size = size_class(nbytes)
            self._cached_bytes += size
            if not reusable:
                self._unfit.append((kind, address))
                continue
            if exported:  # the other library may still have work on it queued
                legacy = foreign_line(self.runtime, LEGACY_STREAM)
                uses[legacy] = legacy.mark()
            self._cached.setdefault((kind, size), collections.deque()).append((address, uses))

    def _reuse(self, kind: MemoryKind, size: int, line: Timeline | None) -> tuple[int, Uses] | None:
        cached = self._cached.get((kind, size))
        if not cached:
            return None
        # The newest is the likeliest to be on the same stream, and the oldest to be finished.
        for index in (len(cached) - 1, *range(min(len(cached) - 1, 8))):
            address, uses = cached[index]
            if all(other is line or other.done(ticket) for other, ticket in uses.items()):
                del cached[index]
                self._cached_bytes -= size
                return address, uses if _pending(uses) else {}
        cached.rotate(-8)
        return None

    def _allocate_new(self, size: int, kind: MemoryKind) -> int:
        address = self.runtime.allocate(size, kind)
        for attempt in range(_ATTEMPTS):
            if address is not None:
                break
            if attempt == 1:
                gc.collect()  # arrays may be caught in reference cycles
            for line in self._lines():
                line.wait(line.issued)
            self.trim()
            address = self.runtime.allocate(size, kind)
        if address is None:
            raise CudaError(
                f"out of memory: could not allocate {size} bytes of {kind} memory for "
                f"{self.runtime.name}; free some arrays, or send the data in pieces",
                OUT_OF_MEMORY,
            )
        return address

    def _lines(self) -> list[Timeline]:
        while True:
            try:
                return [line for line in list(by_handle.values()) if line.runtime is self.runtime]
            except RuntimeError:  # another thread made a stream meanwhile
                time.sleep(0)

    def trim(self) -> None:
        self.sweep()
        with self._lock:
            self._take_back()
            if not all(line.done(line.issued) for line in self._lines()):
                return
            # Out of the cache first: an interruption may lose a block, but never frees one in use.
            unused, self._cached, self._cached_bytes = self._cached, {}, 0
            for (kind, _), cached in unused.items():
                self._unfit += [(kind, address) for address, _ in cached]
            while self._unfit:
                kind, address = self._unfit.pop()
                self.runtime.free(address, kind)


_pools_lock = threading.Lock()


def pool_of(runtime: Runtime) -> Pool:
    if runtime.pool is None:
        pool = GpuPool(runtime) if isinstance(runtime, CudaRuntime) else Pool(runtime)
        with _pools_lock:
            runtime.pool = runtime.pool or pool
    found: Pool = runtime.pool
    return found
