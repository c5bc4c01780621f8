"""Groups: calls are recorded, and launched together. src/glue/group.c opens and closes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from .._glue import (
    DROPPED,
    GOES_ON,
    LAUNCHED,
    MAY_WAIT,
    NEVER_WAITS,
    Call,
    Task,
    commit,
    current_scope,
    lone_task,
)
from .._plans.arguments import flag_argument
from .._streams.launch import launch
from . import graphs
from .check import checked
from .launch import await_call, prepare, tasks_for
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
    intent, task = MAY_WAIT if work.waits else NEVER_WAITS, lone_task(work.calls)
    work.tasks = () if task is None else (task,)
    try:
        if task is None:
            state = None
            for tasks in _launches(work.calls, intent):
                work.tasks += tasks
        else:
            state = task.comm
            if not commit(work.tasks, intent):
                launch(work.tasks, intent, prepare)
        tasks, work.state = work.tasks, LAUNCHED
        if not work.waits and tasks and not tasks[0].capturing:
            return leave_pending(work, [state] if state else {call.comm for call in work.calls})
        work.calls = None
        for task in tasks:
            if task.blocks and not task.is_settled:
                await_call(tasks)
                break
    except BaseException as error:  # such as Ctrl-C. The caller will take its arrays for free.
        for task in work.tasks:
            if task.serial and task.blocks and task.comm is not None:
                task.comm.give_up(error)
        raise
    return run_deliveries(work) if work.deliveries else None


def _launches(calls: Sequence[Call], intent: int) -> Iterator[tuple[Task, ...]]:
    """Launch recorded calls: all at once, or in batches if they are checked first."""
    checks = any(call.comm.exchanges_checks for call in calls)
    for batch in checked(calls) if checks else [calls]:
        if tasks := tasks_for(batch):
            launch(tasks, GOES_ON if checks and intent == NEVER_WAITS else intent, prepare)
            yield tasks


def complete(left: Task | tuple[Call, ...], group: Work | None) -> None:
    """Do what `submit` has left: launch or wait for a task, or look closer at recorded calls."""
    if isinstance(left, Task):
        tasks: tuple[Task, ...] = (left,)
        if not left.serial:
            launch(tasks, MAY_WAIT, prepare)
    else:
        if left[0].captured:
            graphs.refuse_uncapturable(left[0].comm, left[0].queue, left)
        if group is not None:
            return record(group, left)
        tasks = sum(_launches(left, MAY_WAIT), ())
    for task in tasks:
        if task.blocks:
            return await_call(tasks)
    return None


def refuse_in_group(what: str) -> None:
    if current_scope().group is not None:
        raise ValueError(f"{what}, so it cannot be in a group or be prepared")
