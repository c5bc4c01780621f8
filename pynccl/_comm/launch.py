"""Launching a communicator's tasks, and waiting for those whose buffers need that."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter

from .. import _glue
from .._errors import Error
from .._glue import Call, Task
from .._plans.dtypes import Type
from .._plans.signature import Signature
from .._streams import cache
from .._streams.queue import Queue
from .._streams.task import wait
from . import graphs
from .state import CommState
from .work import await_earlier, finish_oldest, is_decided, pending_before

_KEPT_BYTES = 1 << 20  # of staging that a communicator keeps; more comes from the pool each time
_SIGNATURES_AT_ONCE = 1024
_BYTE = Type.UINT8.dtype


def clear_obstacles(task: Task, obstacles: int) -> None:
    """Deal with what stands in the way of its launch, or raise. Nothing has been sent so far."""
    state: CommState = task.comm
    if obstacles & _glue.UNHEALTHY:
        state.admit(task)
    if obstacles & _glue.CHANGED:
        raise ValueError(
            "the shape, dtype or flags of an array have changed since the call was prepared or put "
            "in its group; make the call anew"
        )
    if obstacles & _glue.TO_SELF:
        _refuse_lone_halves(task.calls)
    if obstacles & _glue.CAPTURING:
        graphs.capture(task)
    if obstacles & _glue.PENDING:
        earlier = pending_before(task.calls)
        later = {work: earlier[work] for work in earlier if task.may_defer and not is_decided(work)}
        await_earlier({work: earlier[work] for work in earlier if work not in later})
        if later:
            task.after = later
    if obstacles & _glue.CACHE_FULL:
        _glue.tidy_after(cache.tidy())
    if obstacles & _glue.NO_MEMORY:
        _find_memory(state, task)
    if obstacles & _glue.NESTED and _glue.is_launching(state):
        state.refuse_nested()


def _find_memory(state: CommState, task: Task) -> None:
    pool, nbytes = state.pool, task.plan_bytes + task.staging_bytes
    if task.scratch is None and task.staging_bytes > _KEPT_BYTES:
        task.scratch = pool.allocate((nbytes,), _BYTE, task.queue)
    elif task.scratch is None and nbytes:
        task.scratch = state.scratch = pool.allocate((nbytes,), _BYTE)
    if task.pinned is None and task.pinned_bytes:
        task.pinned = pool.allocate((task.pinned_bytes,), _BYTE, None, "pinned")
        if task.pinned_bytes <= _KEPT_BYTES:
            state.pinned = task.pinned
    while not task.take_signatures():
        nbytes = max(_SIGNATURES_AT_ONCE, task.signature_room) * _glue.SIGNATURE_BYTES
        state.signatures, state.signatures_used = pool.allocate((nbytes,), _BYTE, None, "pinned"), 0


def _refuse_lone_halves(calls: Sequence[Call]) -> None:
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


def tasks_for(calls: Sequence[Call]) -> tuple[Task, ...]:
    """Recorded calls as tasks. Those of one communicator become one, on the first's stream."""
    by_comm: dict[CommState, list[Call]] = {}
    queues: dict[CommState, dict[Queue, None]] = {}
    for call in calls:
        by_comm.setdefault(call.comm, []).append(call)
        queues.setdefault(call.comm, {})[call.queue] = None
    every = list(chain.from_iterable(queues.values()))
    if len(set(every)) > 1 and any(call.captured for call in calls):
        raise ValueError("group: a group that is captured into a CUDA graph needs one stream")
    # Two ranks on one stream would each wait for the other behind it.
    shared = len(set(every)) < len(every) and not every[0].capturing()
    tasks = []
    for state, ours in by_comm.items():
        ours.sort(key=attrgetter("plan.transfer"))  # sends and recvs run last
        task = Task(state, state.queue if shared else next(iter(queues[state])), tuple(ours))
        for queue in queues[state]:
            task.join(queue, True)
        tasks.append(task)
    return tuple(tasks)


def _wait_as_blocked(task: Task) -> None:
    if (state := task.comm) is not None:  # else another thread has just seen it end
        try:
            state.blocked += 1
            wait(task)
        finally:
            state.blocked -= 1


def await_call(tasks: Sequence[Task]) -> None:
    """The wait of a blocking call. It cannot be resumed, so an interruption is final."""
    state, began = tasks[0].comm, time.monotonic()
    try:
        for task in tasks:
            if not task.poll():
                _wait_as_blocked(task)
        for task in tasks:
            if task.failure is not None:
                raise task.failure.exception()
            task.deliver()
    except BaseException as error:
        for task in tasks:
            if task.comm is not None:
                task.comm.give_up(error)
        if isinstance(error, Error):
            raise error from None
        raise
    if state is not None:
        if state.unfinished:
            finish_oldest(state.unfinished)
        state.pool.sweep()
        if state.tracer is not None:
            state.tracer.waited(began)
