"""Launching tasks: C reports what stands in the way, and this deals with it and asks again."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from .. import _glue
from .._glue import Buffer, Call, Task, commit
from .._plans.plan import Plan
from .._plans.steps import Steps
from .queue import Queue, refuse_nested
from .task import raise_if_failed, wait

_NO_STEPS = Plan(Steps([]))


def launch(
    tasks: tuple[Task, ...],
    may_wait: bool,
    clear_obstacles: Callable[[Task, int], None] | None = None,
) -> None:
    """Launch them together. `clear_obstacles` deals with those that concern a communicator."""
    overwritten: list[Buffer] = []
    while not commit(tasks, may_wait):
        for task in tasks:
            if not (obstacles := task.obstacles & ~task.cleared):
                continue
            if clear_obstacles is not None:
                clear_obstacles(task, obstacles)
            if obstacles & _glue.NESTED:
                refuse_nested()
            if obstacles & _glue.GARBAGE:
                raise_if_failed(task)
            if obstacles & _glue.SPOILT and not task.capturing:
                overwritten += _refuse_garbage(task)
            if obstacles & _glue.FOLLOWED:
                for buffer, _ in _tracked(task):
                    for queue in buffer.allocation.followers():
                        task.join(queue, task.queue.implicit)
            if obstacles & _glue.QUEUE_FULL:
                if not task.awaits_room:  # else it is another queue that is full
                    task.queue.make_room(task.cost, task.calls)
                for queue in task.sharers or ():
                    queue.make_room(2 * _glue.LAUNCH_COST)
            task.cleared |= obstacles
    for buffer in overwritten:
        buffer.allocation.heal(buffer)


def _tracked(task: Task) -> Iterator[tuple[Buffer, bool]]:
    """Its buffers that keep track of the work on them, and whether each is written."""
    for call in task.calls:
        for buffer, writes in ((call.source, False), (call.target, True)):
            if type(buffer) is Buffer and buffer.allocation is not None:
                yield buffer, writes


def _refuse_garbage(task: Task) -> Iterator[Buffer]:
    """Raise if it reads garbage. Gives the buffers in which it may overwrite some."""
    for buffer, writes in _tracked(task):
        if writes:
            buffer.allocation.note_failed_writes()
            yield buffer
        else:
            buffer.allocation.refuse_garbage(buffer)


def launch_local(plan: Plan, source: Buffer | None, target: Buffer | None, queue: Queue) -> Task:
    """Launch a copy or a fill. It blocks if the memory is CPU memory that others can see."""
    return _launch_calls(queue, Call(plan, source, target))


def launch_update(plan: Plan, source: Buffer | None, target: Buffer, queue: Queue) -> Task:
    """The same for a plan that also reads its target, so that garbage there stays garbage."""
    return _launch_calls(queue, Call(_NO_STEPS, target, None), Call(plan, source, target))


def _launch_calls(queue: Queue, *calls: Call) -> Task:
    task = Task(None, queue, calls)
    launch((task,), may_wait=True)
    if task.blocks:
        wait(task)
        raise_if_failed(task)
    return task


def touch(buffer: Buffer, queue: Queue) -> Task:
    """Count whatever is on the stream now as a write to the buffer, and keep that alive for it."""
    return launch_local(_NO_STEPS, None, buffer, queue)
