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
from .._plans.overlap import is_strided
from .._streams.queue import Queue, Stamp, foreign_queue
from .member import Member


def cannot_capture(reason: str) -> NoReturn:
    raise ValueError(f"this call cannot be captured into a CUDA graph, because {reason}")


def refuse_uncapturable(member: Member, queue: Queue, calls: Sequence[Call]) -> None:
    for call in calls:
        if isinstance(call.source, np.ndarray) or isinstance(call.target, np.ndarray):
            cannot_capture("host data must be staged and waited for; pass GPU arrays")
        if call.plan.blocks:
            cannot_capture("it waits for the other ranks")
        if call.plan.steps.route == "ordered":
            cannot_capture(
                "it is an ordered reduction, which allocates scratch memory; use a dtype and op "
                "that NCCL has natively, outside deterministic mode"
            )
        if call.plan.steps.scratch_bytes:
            cannot_capture("it packs strided parts in scratch memory; cut and join along axis 0")
        if is_strided(call.source) or is_strided(call.target):
            cannot_capture("an array that is not contiguous needs a temporary copy")
        if call.snapshot:
            cannot_capture("in place it needs a temporary copy; pass a separate out")
    if member.exchanges_checks:
        cannot_capture("check=True waits for the other ranks; init without it")
    if queue.stream == PER_THREAD_STREAM:
        cannot_capture("it is on the per-thread default stream; capture another one")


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
