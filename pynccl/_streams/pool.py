"""Where memory comes from, and how it outlives the work that uses it.

A buffer holds a lease on its allocation. When the last view is dropped, the lease puts the
allocation on a free list, pending tasks and all. GPU and pinned memory is handed out again from
there, because freeing it can block behind a collective.

Threads and signal handlers share a pool without a lock: whoever pops an allocation owns it.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
import math
import os
import time
import weakref
from typing import TypeAlias

import numpy as np

from .._devices.base import MemoryKind, Runtime
from .._devices.cpu import library
from .._devices.cuda import LEGACY_STREAM, OUT_OF_MEMORY, CudaRuntime
from .._engines import gpus
from .._errors import CudaError, NcclError
from .._glue import Buffer, bounds
from .._plans.dtypes import DType, Shape
from .._stopwatch import poll_until
from .allocation import Allocation
from .launch import touch
from .queue import Queue, foreign_queue
from .task import deferred_tasks, wait

FreeList: TypeAlias = collections.deque[Allocation]

CACHE_BYTES = 1 << 30  # beyond this, unused GPU memory is returned once the device is idle
BACKLOG_BYTES = 256 << 20  # of dropped memory in use; beyond it, the streams catch up first
_UNFIT_BATCH = 16  # how many allocations it takes to be worth a wait for the whole GPU
_ALIGNMENT = 64
_LOOKS = 9  # at allocations on a free list, for one that is free
_ATTEMPTS = 8  # to find the GPU idle and empty the cache, while other threads may keep it busy


def size_class(nbytes: int) -> int:
    """Rounds up by at most an eighth, so that allocations of nearby sizes can be reused."""
    step = 512 if nbytes <= 8192 else 1 << (nbytes.bit_length() - 4)
    return -(-nbytes // step) * step


class RegistrableMemory:
    """CPU memory that other ranks can map. It is freed when this object is."""

    def __init__(self, nbytes: int) -> None:
        pointer = ctypes.c_void_p()
        try:
            library().ncclMemAlloc(ctypes.byref(pointer), max(1, nbytes))
        except NcclError:
            raise MemoryError(f"could not allocate {nbytes} bytes of registrable memory") from None
        self.address = pointer.value or 0
        weakref.finalize(self, library().ncclMemFree, self.address).atexit = False


class Pool:
    """One device's memory. This base serves the CPU, where NumPy allocates."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._dropped: FreeList = collections.deque()  # only those that were still in use
        self._fresh_bytes = 0  # allocated since the free lists were last looked over

    def allocate(
        self, shape: Shape, dtype: DType, queue: Queue | None = None, kind: MemoryKind = "device"
    ) -> Buffer:
        """New memory. It may still have work pending on `queue`, but on no other."""
        nbytes = math.prod(shape) * dtype.itemsize
        if self._dropped:
            self._release_idle(stop_at_busy=True)
        if self._time_to_look(nbytes):
            self._catch_up(kind, math.inf if kind == "pinned" else 0.25)
            self._release_idle()
        memory: object
        if kind == "registrable":
            memory = registrable = RegistrableMemory(nbytes)
            address = registrable.address
        else:
            memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
            address = bounds(memory)[0]
        allocation = Allocation(address + -address % _ALIGNMENT, nbytes, kind)
        allocation.memory = memory
        return allocation.lease(self.runtime, nbytes, shape, dtype, self._dropped)

    def dropped(self) -> list[Allocation]:
        return list(self._dropped)

    def _time_to_look(self, nbytes: int) -> bool:
        """Looking over the free lists takes a while, so it is done only once for many bytes."""
        self._fresh_bytes += nbytes
        if self._fresh_bytes < BACKLOG_BYTES // 16:
            return False
        self._fresh_bytes = 0
        return True

    def _catch_up(self, kind: MemoryKind, seconds: float) -> None:
        """Wait until no more than the backlog is held for work in flight."""
        known = set(self.dropped())
        if kind == "pinned":  # the snapshot of a deferred upload is on no free list yet
            sources = (call.source for task in deferred_tasks() for call in task.calls or ())
            known.update(filter(None, (s.allocation for s in sources if type(s) is Buffer)))
        busy = [each for each in known if each.kind == kind and not each.free_for(None)]
        busy.sort(key=lambda each: max((task.serial for task in each.uses), default=0))
        held, deadline = sum(each.size for each in busy), time.monotonic() + seconds
        for allocation in busy:
            if held <= BACKLOG_BYTES or not all(wait(t, deadline) for t in allocation.uses):
                return
            held -= allocation.size

    def _release_idle(self, *, stop_at_busy: bool = False) -> None:
        # Each is looked at where it lies, so that an interruption frees nothing that is in use.
        with contextlib.suppress(IndexError, ValueError):  # another thread was faster
            for _ in range(len(self._dropped)):
                if (oldest := self._dropped[0]).free_for(None):
                    self._dropped.remove(oldest)
                    continue
                self._dropped.rotate(-1)
                if stop_at_busy:
                    return

    def sweep(self) -> None:
        """Let go of whatever was held for work that is now over."""
        runtime = self.runtime
        if runtime.busy:
            runtime.poll()
        if runtime.garbage:
            runtime.collect()
        if self._dropped:
            self._release_idle()

    def trim(self, patience: float = 0.0) -> None:
        """Return cached memory to the system, if that cannot block, now or within `patience`."""
        self.sweep()


class GpuPool(Pool):
    runtime: CudaRuntime

    def __init__(self, runtime: CudaRuntime) -> None:
        super().__init__(runtime)
        self._lists: dict[tuple[MemoryKind | None, int], FreeList] = {}
        # Those that streams which pynccl cannot see may still be using.
        self._unfit: dict[tuple[MemoryKind | None, int], FreeList] = {}
        self._list_for = functools.lru_cache(1024)(self._find_list)
        gpu_pools.append(self)

    def allocate(
        self, shape: Shape, dtype: DType, queue: Queue | None = None, kind: MemoryKind = "device"
    ) -> Buffer:
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes:
            return Buffer(self.runtime, 0, 0, shape, dtype, None, Allocation(0, 0), False)
        free = self._list_for(kind, nbytes)
        allocation = self._reuse(free, queue) or self._obtain(free, queue, kind, size_class(nbytes))
        return allocation.lease(self.runtime, nbytes, shape, dtype, free)

    def allocate_for_graph(self, shape: Shape, dtype: DType) -> Buffer:
        """New memory during a capture, with no work pending on it.

        It has free lists of its own. Taking memory that another library has seen would use the
        default stream, and that can spoil a capture.
        """
        nbytes = math.prod(shape) * dtype.itemsize
        size = size_class(max(1, nbytes))
        free = self._lists.setdefault((None, size), collections.deque())
        allocation = self._reuse(free, None) or self._obtain(free, None, "device", size)
        return allocation.lease(self.runtime, nbytes, shape, dtype, free)

    def dropped(self) -> list[Allocation]:
        return [each for free in self._all_lists() for each in list(free)]

    def _find_list(self, kind: MemoryKind, nbytes: int) -> FreeList:
        return self._lists.setdefault((kind, size_class(nbytes)), collections.deque())

    def _all_lists(self) -> list[FreeList]:
        return [*self._lists.values(), *self._unfit.values()]

    def _reuse(self, free: FreeList, queue: Queue | None, looks: int = _LOOKS) -> Allocation | None:
        # The newest is the likeliest to be on the same stream, and the oldest to be finished.
        for attempt in range(looks):
            try:
                allocation = free.popleft() if attempt else free.pop()
            except IndexError:
                return None
            if not allocation.reusable:
                self._set_aside(allocation, free)
                continue
            if allocation.followed:  # another library may still have work on it queued
                allocation.followed = None
                whole = self.runtime, allocation.address, allocation.nbytes, None, None, None
                touch(Buffer(*whole, allocation, False), foreign_queue(self.runtime, LEGACY_STREAM))
            if allocation.free_for(queue):
                return allocation
            free.append(allocation)
            if attempt >= len(free):
                return None
        return None

    def _set_aside(self, allocation: Allocation, free: FreeList) -> None:
        """Keep an unfit allocation from reuse, until the whole GPU is known to be past it.

        The stream that a consumer named will not do: JAX computes on another one, and lets go of
        an array as soon as that work is queued. But a free waits for all streams, and unlike a
        synchronization it spoils no capture. So freeing one of a batch clears the others.
        """
        unfit = self._unfit.setdefault((allocation.kind, allocation.size), collections.deque())
        unfit.append(allocation)
        enough = max(2, min(_UNFIT_BATCH, BACKLOG_BYTES // allocation.size))
        if free or len(unfit) < enough or allocation.kind != "device":
            return
        if not self._may_free() or gpus.has_graphs_beside(self.runtime):
            return
        with gpus.launches_paused(), contextlib.suppress(IndexError):  # another thread was faster
            if self._may_free():
                first, *others = [unfit.pop() for _ in range(max(1, len(unfit)))]
                self.runtime.free(first.address, "device")
                for each in others:
                    each.reusable, each.followed = True, None
                free += others

    def _may_free(self) -> bool:
        # A free waits for every GPU, and another rank's kernel may be waiting for this thread.
        return self.runtime.poll() and gpus.all_idle() and not self.runtime.busy

    def _obtain(
        self, free: FreeList, queue: Queue | None, kind: MemoryKind, size: int
    ) -> Allocation:
        self.sweep()
        if self._time_to_look(size):
            if kind == "pinned":
                self._catch_up(kind, math.inf)
            if found := self._reuse(free, queue, len(free) + 1):
                self._fresh_bytes = BACKLOG_BYTES  # so the next miss looks too, and nothing grows
                return found
            if self.cached_bytes() > CACHE_BYTES and not gpus.has_graphs_beside(self.runtime):
                self.trim()
        address = self.runtime.allocate(size, kind)
        for attempt in range(_ATTEMPTS):
            if address is not None:
                break
            if attempt == 1:
                gc.collect()  # arrays may be caught in reference cycles
            self.drain()
            self.trim(patience=0.25)
            address = self.runtime.allocate(size, kind)
        if address is None:
            raise CudaError(
                f"out of memory: could not allocate {size} bytes of {kind} memory for "
                f"{self.runtime.name}; free some arrays, or send the data in pieces",
                OUT_OF_MEMORY,
            )
        return Allocation(address, size, kind)

    def cached_bytes(self) -> int:
        return sum(each.size for each in self.dropped())

    def drain(self) -> None:
        """Wait for the work that is on this GPU now. What has failed may never leave it."""
        for busy in self.runtime.busy.copy():
            for task in busy.tasks[-1:]:
                if task.failure is None:
                    wait(task)

    def trim(self, patience: float = 0.0) -> None:
        self.sweep()
        poll_until(self._try_to_trim, patience)

    def _try_to_trim(self) -> bool:
        """Free what is cached, if that cannot block. Returns whether nothing is left."""
        if self.cached_bytes() and self._may_free():
            with gpus.launches_paused():
                self._free_cached()
        return not self.cached_bytes()

    def _free_cached(self) -> None:
        for free in self._all_lists():
            with contextlib.suppress(IndexError):
                while free and self._may_free():
                    # An interruption here may lose an allocation, but never frees one in use.
                    allocation = free.pop()
                    assert allocation.kind is not None
                    self.runtime.free(allocation.address, allocation.kind)


gpu_pools: list[GpuPool] = []
os.register_at_fork(after_in_child=gpu_pools.clear)


def pool_of(runtime: Runtime) -> Pool:
    if runtime.pool is None:
        pool = GpuPool(runtime) if isinstance(runtime, CudaRuntime) else Pool(runtime)
        runtime.pool = runtime.pool or pool  # no other thread runs within this statement
    found: Pool = runtime.pool
    return found
