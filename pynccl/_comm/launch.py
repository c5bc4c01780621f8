"""The one way from calls to their streams, for a lone call, a group or a prepared one."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TypeAlias

from .._errors import Error
from .._glue import Call, Task, commit
from .._streams.queue import Queue
from .chores import Chores
from .member import Member
from .work import Results, unfinished

# What a group records of one public call.
Entry: TypeAlias = tuple[Member, Queue, tuple[Call, ...]]

_is_transfer = attrgetter("plan.transfer")


def launch(
    tasks: tuple[Task, ...],
    results: Results | None = None,
    will_wait: bool = True,
    joins: Mapping[Member, Sequence[Queue]] | None = None,
) -> None:
    """Launch a task for each communicator, together.

    With `results`, they are added to it. Without, this waits for them if their buffers need that.
    `joins` has the further streams that a communicator's calls were given.
    """
    chores = None
    for task in tasks:
        if task.chores or unfinished or joins:
            chores = Chores(tasks, joins)
            tasks = chores.tasks
            break
    pending = commit(tasks, will_wait)  # src/glue/launch.c
    if chores is not None:
        chores.follow_up()
    elif not pending and results is None:
        return
    lone = results is None
    if results is None:
        if not (pending or (chores is not None and chores.deliveries)):
            return
        results = Results()
    results.tasks += tasks
    results.runtimes.update(task.queue.runtime for task in tasks if task.queue is not None)
    if chores is not None:
        results.tasks += chores.downloads
        results.deliveries += chores.deliveries
    if lone:
        results.state = "launched"
        block_on(results)


def block_on(results: Results) -> None:
    """The wait of a blocking call. It cannot be resumed, so an interruption is final."""
    member, began = results.tasks[0].member, time.monotonic()
    try:
        results.wait()
    except BaseException as error:
        for task in results.tasks:
            if (unfinished_member := task.member) is not None:
                unfinished_member.give_up(error)
                unfinished_member.failure.reported = True
        if isinstance(error, Error):
            raise error from None
        raise
    if member is not None and member.tracer is not None:
        member.tracer.waited(began)


def launch_entries(entries: Sequence[Entry], results: Results, *, will_wait: bool) -> None:
    """Launch recorded calls. Those of one communicator become one task, on the first's stream."""
    calls: dict[Member, list[Call]] = {}
    queues: dict[Member, list[Queue]] = {}
    for member, queue, its_calls in entries:
        if member not in calls:
            calls[member], queues[member] = [], [queue]
        elif queue not in queues[member]:
            queues[member].append(queue)
        calls[member] += its_calls
    everywhere = [queue for each in queues.values() for queue in each]
    # Two ranks that shared a stream would each wait for the other behind it.
    shared = len(set(everywhere)) < len(everywhere) and not everywhere[0].capturing()
    tasks, joins = [], {}
    for member, ours in calls.items():
        ours.sort(key=_is_transfer)  # sends and recvs run last
        queue = member.queue if shared else queues[member][0]
        tasks.append(Task(member, queue, tuple(ours)))
        if queues[member] != [queue]:
            joins[member] = queues[member]
    launch(tuple(tasks), results, will_wait, joins)
