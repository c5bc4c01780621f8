"""Launching recorded calls, and waiting for a launch whose buffers need that."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import TypeAlias

from .._errors import Error
from .._glue import Call, Task, launch
from .._streams.queue import Queue
from .chores import Chores
from .member import Member
from .work import Results

# What a group records of one public call.
Entry: TypeAlias = tuple[Member, Queue, tuple[Call, ...]]

_place, _calls, _is_transfer = itemgetter(0, 1), itemgetter(2), attrgetter("plan.transfer")


def conclude(
    tasks: tuple[Task, ...], chores: Chores | None, pending: bool, results: Results | None
) -> None:
    """The tasks are on their streams. src/glue/submit.c calls this if more is to be done."""
    if chores is not None:
        chores.follow_up()
    lone = results is None
    if results is None:
        if not (pending or (chores is not None and chores.deliveries)):
            return
        results = Results()
    results.tasks += tasks
    for task in tasks:
        if task.queue is not None:
            results.runtimes.add(task.queue.runtime)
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
    for (member, queue), run in groupby(entries, _place):
        if member not in calls:
            calls[member], queues[member] = [], [queue]
        elif queue not in queues[member]:
            queues[member].append(queue)
        calls[member] += chain.from_iterable(map(_calls, run))
    shared = len(calls) > 1 and _share_a_stream(list(chain.from_iterable(queues.values())))
    tasks, joins = [], {}
    for member, ours in calls.items():
        ours.sort(key=_is_transfer)  # sends and recvs run last
        queue = member.queue if shared else queues[member][0]
        tasks.append(Task(member, queue, tuple(ours)))
        if queues[member] != [queue]:
            joins[member] = queues[member]
    launch(tuple(tasks), results, will_wait, joins or None)


def _share_a_stream(queues: list[Queue]) -> bool:
    """Two ranks that did would each wait for the other behind it."""
    return len(set(queues)) < len(queues) and not queues[0].capturing()
