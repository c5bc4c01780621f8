"""Calls that are captured into a CUDA graph. It can be replayed at any time, unknown to pynccl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn, cast

import numpy as np

from .._arrays import copies
from .._arrays.claims import operands
from .._devices.cuda import LEGACY_STREAM, PER_THREAD_STREAM
from .._engines.captures import Operand
from .._engines.nccl import NcclEngine
from .._glue import STAGED, Buffer, Call, Task, commit
from .._plans.dtypes import DType, Shape, Type
from .._plans.plan import Plan
from .._streams.pool import GpuPool, pool_of
from .._streams.queue import Queue, Stamp, foreign_queue
from .member import Member

_ALIGNMENT = 256  # of each part of a launch's scratch


def cannot_capture(reason: str) -> NoReturn:
    raise ValueError(f"this call cannot be captured into a CUDA graph, because {reason}")


def refuse_uncapturable(member: Member, queue: Queue, calls: Sequence[Call]) -> None:
    for call in calls:
        if isinstance(call.source, np.ndarray) or isinstance(call.target, np.ndarray):
            cannot_capture("host data must be staged and waited for; pass GPU arrays")
        if call.plan.blocks:
            cannot_capture("it waits for the other ranks")
    if member.exchanges_checks:
        cannot_capture("check=True waits for the other ranks; init without it")
    if queue.stream == PER_THREAD_STREAM:
        cannot_capture("it is on the per-thread default stream; capture another one")


def allocate(shape: Shape, dtype: DType, queue: Queue) -> Buffer:
    """Memory for a call on the queue, which may be capturing."""
    pool = pool_of(queue.runtime)
    if queue.exposed and queue.capturing():
        return cast(GpuPool, pool).allocate_for_graph(shape, dtype)
    return pool.allocate(shape, dtype, queue)


class Scratch:
    """The temporary memory of one captured launch: that of its steps, and then its copies.

    The communicator's own will not do, because a replay may run beside its other calls. Launches
    that a graph takes from one stream run one after another, so they share theirs.
    """

    def __init__(self, task: Task, step_bytes: int) -> None:
        self._used = _aligned(step_bytes)
        needed = self._used + sum(map(_copied_bytes, task.calls))
        queue, key = task.queue, ("scratch", task.queue.stream)
        held = task.member.engine.held_by_graph(queue.stream)
        self.memory: Buffer = held.get(key)
        if needed > (had := 0 if self.memory is None else self.memory.nbytes):
            # Earlier launches keep the smaller memory. Doubling bounds the sum of all of them.
            self.memory = allocate((max(needed, 2 * had),), Type.UINT8.dtype, queue)
            held[key] = held[self.memory.address] = self.memory

    def allocate(self, shape: Shape, dtype: DType, queue: Queue) -> Buffer:
        part = copies.view(self.memory, shape, dtype, self._used)
        self._used += _aligned(part.nbytes)
        return part


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _copied_bytes(call: Call) -> int:
    """At least as many as `Chores` allocates to stage the call."""
    copies_x = call.snapshot or call.source_doubts & STAGED
    copies_out = call.target_doubts & STAGED
    sizes = [call.plan.in_bytes] * bool(copies_x) + [call.plan.out_bytes] * bool(copies_out)
    return sum(_aligned(max(1, nbytes)) for nbytes in sizes)


def launch_copy(plan: Plan, source: Buffer, target: Buffer, queue: Queue) -> Task:
    """Put a copy into the graph. Nothing runs now, so there is nothing to order or wait for."""
    task = Task(None, queue, (Call(plan, source, target),))
    task.capture(None)
    commit((task,), False)
    return task


def order_replays(task: Task) -> None:
    """Make every replay wait for the work that other streams still have on the buffers."""
    ahead = set()
    for _, buffer, writes in operands(task.calls):
        if isinstance(buffer, Buffer) and (allocation := buffer.allocation) is not None:
            if not writes:
                allocation.refuse_garbage(buffer)
            ahead |= {other.queue for other in (allocation.uses if writes else allocation.writers)}
    runtime, held = task.queue.runtime, task.member.engine.held_by_graph(task.queue.stream)
    for other in ahead - {None, task.queue}:
        # A stream known by its handle alone may be gone, and the default one cannot be touched.
        if (other.owned or other.keeper is not None) and other.usable():
            stamp = Stamp(runtime, runtime.stamp(other.stream))
            held[stamp] = stamp
            runtime.graph_wait(task.queue.stream, stamp.handle)


def keep_buffers(member: Member, queue: Queue, calls: Sequence[Call]) -> None:
    """Keep them alive, and order their later use with replays on the likely streams."""
    held = cast(NcclEngine, member.engine).held_by_graph(queue.stream)
    for _, buffer, writes in operands(calls):
        assert isinstance(buffer, Buffer)
        held.setdefault(Operand(buffer.address, buffer.nbytes, writes), buffer)
        if (allocation := buffer.allocation) is not None:
            allocation.reusable = False
            allocation.follow(foreign_queue(queue.runtime, LEGACY_STREAM))
            if queue.owned or queue.keeper is not None:
                allocation.follow(queue)
