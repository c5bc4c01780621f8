"""Groups: calls are recorded, and launched together. src/glue/group.c opens and closes them."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from .._glue import DROPPED, LAUNCHED, Call, Task, current_scope
from .._plans.arguments import flag_argument
from .._streams.launch import launch
from . import graphs
from .launch import await_call, clear_obstacles, tasks_for
from .work import Work, leave_pending, leave_to_outer, record, run_deliveries


def group(wait: bool = True) -> AbstractContextManager[Work]:
    """Fuse the calls inside the `with` block, and launch them together on leaving it.

    If the block raises, nothing is launched. Leaving waits for the calls that would have blocked
    by themselves: those on NumPy or foreign buffers. With `wait=False` it returns at once, and
    those buffers must be left alone until the `Work` is done. A nested group joins the outer one.
    """
    work = Work()
    work.waits = wait is True or (wait is not False and flag_argument("group: wait", wait))
    return work


def leave_group(work: Work) -> None:
    """Its `with` block has ended."""
    if work.outer is not None:
        return leave_to_outer(work)
    if work.state == DROPPED:
        return None
    if (tasks := work.tasks) is None:
        tasks = work.tasks = tasks_for(work.calls)
    if tasks and not tasks[0].serial:
        launch(tasks, work.waits, clear_obstacles)
    work.state = LAUNCHED
    if not work.waits and tasks and not tasks[0].capturing:
        return leave_pending(work)
    work.calls = None
    for task in tasks:
        if task.blocks and not task.is_settled:
            await_call(tasks)
            break
    return run_deliveries(work) if work.deliveries else None


def complete(left: Task | tuple[Call, ...], group: Any) -> None:
    """Do what `submit` has left: launch or wait for a task, or look closer at recorded calls."""
    if isinstance(left, Task):
        if not left.serial:
            launch((left,), True, clear_obstacles)
        if left.blocks:
            await_call((left,))
        return
    if left[0].captured:
        graphs.refuse_uncapturable(left[0].comm, left[0].queue, left)
    record(group, left)


def refuse_in_group(what: str) -> None:
    if current_scope().group is not None:
        raise ValueError(f"{what}, so it cannot be in a group or be prepared")
