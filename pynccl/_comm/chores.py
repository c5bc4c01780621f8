"""What a launch needs beyond its own steps: staging, scratch, and waits for other streams."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from .. import _glue
from .._arrays import copies, parts, records
from .._arrays.claims import operands
from .._devices.cuda import PER_THREAD_STREAM
from .._glue import Buffer, Call, Task
from .._plans.dtypes import NDArray, Type
from .._plans.halos import HaloPlan
from .._plans.plan import Plan
from .._plans.signature import Signature
from .._streams.allocation import Sharing, launch_local
from .._streams.pool import pool_of
from .._streams.queue import Queue
from . import graphs
from .member import Member
from .work import finish_all, settled, unfinished


class StagedCall(Call):
    """Stands in for a call whose buffers the engine cannot use as they are."""

    __slots__ = ("original",)
    original: Call


def _staged(call: Call, plan: Plan, source: Any, target: Any) -> StagedCall:
    staged = StagedCall(plan, source, target)
    staged.original, staged.blocks, staged.site = call, call.blocks, call.site
    return staged


class Chores:
    """Making it does all that comes before the launch. Nothing has been sent if that fails."""

    __slots__ = ("_after", "_launch", "_staged", "_strided", "deliveries", "downloads", "tasks")

    def __init__(
        self, tasks: tuple[Task, ...], joins: Mapping[Member, Sequence[Queue]] | None
    ) -> None:
        self.downloads: list[Task] = []
        self.deliveries: list[Callable[[], None]] = []
        # Results that will be on a GPU, each with pinned memory for its way back if there is some.
        self._staged: list[tuple[NDArray, Buffer, Queue, Buffer | None]] = []
        self._strided: list[Callable[..., Task]] = []  # copies into a strided array there
        self._after: list[Callable[[], None]] = []
        self._launch: Callable[..., Task] = launch_local  # how a copy reaches the stream
        if unfinished and not tasks[0].capturing:
            _await_unfinished(tasks)
        self.tasks: tuple[Task, ...] = ()
        for task in tasks:
            self.tasks += (self._prepare(task, joins.get(task.member, ()) if joins else ()),)

    def _prepare(self, task: Task, joins: Sequence[Queue]) -> Task:
        member, queue, calls = task.member, task.queue, task.calls
        staging, scratch_bytes, to_self = False, 0, False
        for call in calls:
            plan = call.plan
            staging |= call.snapshot or (call.source_doubts | call.target_doubts) >= _glue.STAGED
            to_self |= plan.to_self
            if plan.steps.scratch_bytes > scratch_bytes:
                scratch_bytes = plan.steps.scratch_bytes
        if to_self:
            refuse_lone_halves(calls)
        if task.capturing:
            return self._prepare_capture(task, scratch_bytes)
        if not member.open:
            member.admit(task)
        if scratch_bytes:
            _reserve_scratch(member, scratch_bytes)
        if queue.stream == PER_THREAD_STREAM:  # on the worker thread, that means another stream
            queue, joins = member.queue, [queue, *joins]
        if staging:
            for other in joins:  # the copies read what the work on those streams writes
                _glue.mark(queue, (_glue.mark(other, ()),))
            allocate = pool_of(queue.runtime).allocate
            calls = tuple(map(self._stage, calls, repeat(queue), repeat(allocate)))
        if staging or queue is not task.queue:
            task = Task(member, queue, calls)
        if task.chores or joins:
            self._after.append(partial(self._hand_back, Sharing(task, joins), task, queue))
        return task

    def _prepare_capture(self, task: Task, scratch_bytes: int) -> Task:
        member, queue, calls = task.member, task.queue, task.calls
        scratch = graphs.Scratch(task, scratch_bytes)
        graphs.order_replays(task)
        self._after.append(partial(graphs.keep_buffers, member, queue, calls))
        self._launch = graphs.launch_copy
        task = Task(member, queue, tuple(self._stage(c, queue, scratch.allocate) for c in calls))
        task.capture(scratch.memory)
        return task

    def _hand_back(self, sharing: Sharing, task: Task, queue: Queue) -> None:
        sharing.after(_glue.mark(queue, ()) if self._strided else task)

    def _stage(self, call: Call, queue: Queue, allocate: Callable[..., Buffer]) -> Call:
        plan, x, out, on_gpu = call.plan, call.source, call.target, queue.runtime.is_gpu
        if type(plan) is HaloPlan and call.target_doubts & _glue.STAGED:
            return self._stage_halo(call, plan, queue, allocate)
        source: Any = x
        target: Any = out
        pinned = None
        if type(x) is Buffer:
            if call.snapshot or x.strides:
                source = allocate(x.shape, x.dtype, queue)
                (copies.restride if x.strides else copies.copy)(source, x, queue, self._launch)
        elif x is not None and on_gpu:
            source = allocate(plan.shape, plan.dtype, queue)
            pinned = copies.upload(source, x, queue)
        elif x is not None and (call.snapshot or call.source_doubts):
            source = records.contiguous(x, plan.dtype)
        if call.target_doubts & _glue.STAGED and on_gpu:
            # The copy of x is pynccl's own, so a call that has an in-place form may overwrite it.
            updates = source is not x and not plan.in_place and plan.shape == plan.out_shape
            target = source if updates else allocate(plan.out_shape, plan.dtype, queue)
            if type(out) is Buffer:
                self._strided.append(partial(copies.restride, out, target, queue))
            else:
                self._staged.append((out, target, queue, pinned if updates else None))
        elif call.target_doubts & _glue.STAGED:
            target = np.ndarray(plan.out_shape, plan.dtype)
            self.deliveries.append(partial(records.assign, out, target))
        return call if source is x and target is out else _staged(call, plan, source, target)

    def _stage_halo(
        self, call: Call, plan: HaloPlan, queue: Queue, allocate: Callable[..., Buffer]
    ) -> Call:
        u, packed = call.target, plan.packed()
        shapes = packed.shape, packed.out_shape
        if type(u) is Buffer:
            source, target = (allocate(shape, plan.dtype, queue) for shape in shapes)
            if plan.faces:
                parts.queue_copy(source, u, plan.faces, queue, self._launch)
                self._strided.append(partial(parts.queue_copy, u, target, plan.ghosts, queue))
            return _staged(call, packed, source, target)
        faces, ghosts = (np.ndarray(shape, plan.dtype) for shape in shapes)
        parts.pack(faces, u, plan.faces)
        self.deliveries.append(partial(parts.unpack, u, plan.ghosts, ghosts))  # the last runs first
        small = Call(packed, faces, ghosts)
        small.site = call.site
        return self._stage(small, queue, allocate)

    def follow_up(self) -> None:
        for each in self._strided:
            self.downloads.append(each(self._launch))
        for job in self._after:
            job()
        for out, target, queue, spare in self._staged:
            task, pinned = copies.download(target, queue, spare)
            self.downloads.append(task)
            self.deliveries.append(partial(copies.load, out, pinned))


def _await_unfinished(tasks: Sequence[Task]) -> None:
    finish_all()
    for task in tasks:
        for _, operand, writes in operands(task.calls):
            if not isinstance(operand, Buffer) or operand.allocation is None:
                settled(operand, writes)


def _reserve_scratch(member: Member, nbytes: int) -> None:
    if member.scratch is None or member.scratch.nbytes < nbytes:
        larger = pool_of(member.runtime).allocate((nbytes,), Type.UINT8.dtype)
        if member.scratch is None or member.scratch.nbytes < nbytes:  # another thread may have come
            member.scratch = larger


def refuse_lone_halves(calls: Sequence[Call]) -> None:
    halves: dict[str | None, list[Signature]] = {"send": [], "recv": []}
    for call in calls:
        if call.plan.to_self:
            halves[call.plan.signature.transfer].append(call.plan.signature)
    sends, recvs = ([each.digest() for each in side] for side in halves.values())
    if sends != recvs:
        listed = ", ".join(str(signature) for side in halves.values() for signature in side)
        raise ValueError(
            f"{listed}: a send to this same rank needs a recv of equal shape and dtype in the "
            "same group; use send_recv or a group"
        )
