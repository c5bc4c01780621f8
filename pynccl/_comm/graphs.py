"""Calls that are captured into a CUDA graph. It can be replayed at any time, unknown to pynccl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn, cast

import numpy as np

from .._arrays.claims import operands
from .._devices.cuda import LEGACY_STREAM, PER_THREAD_STREAM
from .._engines.captures import Operand
from .._engines.nccl import NcclEngine
from .._glue import Buffer, Call, Task
from .._plans.dtypes import Type
from .._streams.pool import GpuPool, pool_of
from .._streams.queue import Queue, Stamp, foreign_queue
from .state import CommState


def cannot_capture(reason: str) -> NoReturn:
    raise ValueError(f"this call cannot be captured into a CUDA graph, because {reason}")


def refuse_uncapturable(state: CommState, queue: Queue, calls: Sequence[Call]) -> None:
    for call in calls:
        if isinstance(call.source, np.ndarray) or isinstance(call.target, np.ndarray):
            cannot_capture("host data must be staged and waited for; pass GPU arrays")
        if call.plan.blocks:
            cannot_capture("it waits for the other ranks")
    if state.exchanges_checks:
        cannot_capture("check=True waits for the other ranks; init without it")
    if queue.stream == PER_THREAD_STREAM:
        cannot_capture("it is on the per-thread default stream; capture another one")


def capture(task: Task) -> None:
    """Make a task ready to go into the graph that its stream is capturing."""
    if not (task.capturing and all(call.captured for call in task.calls)):
        raise ValueError(
            "group: a CUDA graph capture began or ended inside the group, which launches its "
            "calls only when it is left; put the whole group inside the capture"
        )
    refuse_uncapturable(task.comm, task.queue, task.calls)
    if needed := task.plan_bytes + task.staging_bytes:
        task.scratch = _scratch(task, needed)
    _order_replays(task)
    _keep_buffers(task.comm, task.queue, task.calls)


def _scratch(task: Task, needed: int) -> Buffer:
    """The communicator's own will not do, because a replay may run beside its other calls.

    Launches that a graph takes from one stream run one after another, so they share theirs.
    """
    queue, key = task.queue, ("scratch", task.queue.stream)
    held = task.comm.engine.held_by_graph(queue.stream)
    memory: Buffer = held.get(key)
    if needed > (had := 0 if memory is None else memory.nbytes):
        # Earlier launches keep the smaller memory. Doubling bounds the sum of all of them.
        pool = cast(GpuPool, pool_of(queue.runtime))
        memory = pool.allocate_for_graph((max(needed, 2 * had),), Type.UINT8.dtype)
        held[key] = held[memory.address] = memory
    return memory


def _order_replays(task: Task) -> None:
    """Make every replay wait for the work that other streams still have on the buffers."""
    ahead = set()
    for _, buffer, writes in operands(task.calls):
        if isinstance(buffer, Buffer) and (allocation := buffer.allocation) is not None:
            if not writes:
                allocation.refuse_garbage(buffer)
            ahead |= {other.queue for other in (allocation.uses if writes else allocation.writers)}
    runtime, held = task.queue.runtime, task.comm.engine.held_by_graph(task.queue.stream)
    for other in ahead - {None, task.queue}:
        # A stream known by its handle alone may be gone, and the default one cannot be touched.
        if (other.owned or other.keeper is not None) and other.usable():
            other.await_deferred()
            stamp = Stamp(runtime, runtime.stamp(other.stream))
            held[stamp] = stamp
            runtime.graph_wait(task.queue.stream, stamp.handle)


def _keep_buffers(state: CommState, queue: Queue, calls: Sequence[Call]) -> None:
    """Keep them alive, and order their later use with replays on the likely streams."""
    held = cast(NcclEngine, state.engine).held_by_graph(queue.stream)
    for _, buffer, writes in operands(calls):
        assert isinstance(buffer, Buffer)
        held.setdefault(Operand(buffer.address, buffer.nbytes, writes), buffer)
        if (allocation := buffer.allocation) is not None:
            allocation.reusable = False
            allocation.follow(foreign_queue(queue.runtime, LEGACY_STREAM))
            if queue.owned or queue.keeper is not None:
                allocation.follow(queue)
