"""Local work on buffers: copies, fills, and the way to and from CPU memory.

That way leads through pinned memory, because a copy from or to pageable memory can block behind
its stream.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from .._glue import Buffer, bounds, numpy_view
from .._plans.dtypes import DType, NDArray, Shape
from .._plans.plan import Plan
from .._plans.steps import OUT, Copy, Fill, Round, Steps, X, doublings, memset_width
from .._streams.launch import launch_local
from .._streams.pool import pool_of
from .._streams.queue import Queue
from .._streams.stream import spare_queue
from .._streams.task import raise_if_failed, wait
from . import records

_COPY = Plan(Steps([Round([Copy(OUT, X, 1)])]), repeats=-1)
_LONGEST_PATTERN = 16  # bytes; a longer record takes one upload, not many tiny writes


def view(buffer: Buffer, shape: Shape, dtype: DType, offset: int = 0) -> Buffer:
    address, nbytes = buffer.address + offset, math.prod(shape) * dtype.itemsize
    shared = buffer.owner, buffer.allocation, buffer.readonly
    return Buffer(buffer.runtime, address, nbytes, shape, dtype, *shared)


def copy(target: Buffer, source: Buffer, queue: Queue) -> None:
    """Queue a copy between buffers of equal size that do not overlap."""
    if target.nbytes:
        launch_local(_COPY, source, target, queue)


def duplicate(source: Buffer, queue: Queue) -> Buffer:
    target = pool_of(queue.runtime).allocate(source.shape, source.dtype, queue)
    copy(target, source, queue)
    return target


@functools.lru_cache(256)
def _filling(pattern: bytes, count: int, alignment: int) -> Plan:
    return Plan(Steps([Round([Fill(OUT, pattern, count, alignment)])]))


def fill(target: Buffer, value: NDArray, queue: Queue) -> None:
    """Queue a fill with one element of the buffer's dtype."""
    if not target.nbytes:
        return
    pattern, alignment = value.tobytes(), math.gcd(target.address, 4)
    if len(pattern) <= _LONGEST_PATTERN or memset_width(pattern, alignment):
        plan = _filling(pattern, target.nbytes // len(pattern), alignment)
        launch_local(plan, None, target, queue)
        return
    first = pool_of(queue.runtime).allocate((), target.dtype, None, "pinned")
    store(first, value)
    steps = Round([Copy(OUT, X, len(pattern)), *doublings(OUT, len(pattern), target.nbytes)])
    launch_local(Plan(Steps([steps])), first, target, queue)


def store(target: Buffer, values: NDArray) -> None:
    """Write to new CPU memory, now."""
    if target.nbytes:
        records.assign(numpy_view(target), values, new=True)


def upload(target: Buffer, values: NDArray, queue: Queue) -> None:
    """Take a snapshot of `values` now, and queue its copy into the buffer."""
    staging = pool_of(queue.runtime).allocate(target.shape, target.dtype, None, "pinned")
    store(staging, values)
    copy(target, staging, queue)


def read(source: Buffer) -> NDArray:
    """The values, when they are there. The copy is a task, so that later writers wait for it."""
    runtime, allocation = source.runtime, source.allocation
    for writer in allocation.writers:
        wait(writer)
    allocation.refuse_garbage(source)
    out = np.ndarray(source.shape, source.dtype)  # np.empty would turn S0 into S1
    if not source.nbytes:
        return out
    if runtime.forked and not runtime.is_gpu:
        records.assign(out, numpy_view(source))
        return out
    queue = spare_queue(runtime, allocation.writers, bool(allocation.followed))
    if runtime.is_gpu:
        staging = pool_of(runtime).allocate(source.shape, source.dtype, None, "pinned")
        task = launch_local(_COPY, source, staging, queue)
        wait(task)
        raise_if_failed(task)
        records.assign(out, numpy_view(staging))
    else:
        target = Buffer(runtime, bounds(out)[0], source.nbytes, None, None, out, None, False)
        target.blocks = True
        launch_local(_COPY, source, target, queue)
    return out
