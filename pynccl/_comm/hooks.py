"""All that C calls in Python. `Hooks` in _glue.pyi is the protocol, and says when it calls each."""

from __future__ import annotations

import os
import time
from typing import Any

from .. import _glue
from .._devices.base import Runtime
from .._engines.base import Engine, Operation, Stalled
from .._engines.gpus import Launcher
from .._errors import Error
from .._glue import Task
from .._streams import signatures
from .._streams.mpi_progress import let_mpi_move
from .._streams.queue import Queue
from .._streams.scope import running_task as running_task
from .._streams.task import (
    TICK,
    Deadline,
    Failure,
    look_for_failures,
    report_wait,
    upstream,
    wait_for_launch,
)
from .check import run_checked as run_checked
from .group import leave_group as leave_group
from .sites import site_of as site_of
from .state import CommState
from .work import await_earlier

os.register_at_fork(after_in_child=_glue.deferred.clear)


def raise_error(library: Runtime | Engine, function: str, code: int) -> None:
    library.raise_error(function, code)


def review(state: CommState) -> None:
    state.review()


def settle(engine: Engine) -> None:
    engine.settle()


def exchange(engine: Engine, operations: list[tuple[Any, ...]], begun: object) -> None:
    engine.exchange([Operation(*each) for each in operations], begun)


def give_up_round(engine: Any, operations: object, round: object) -> None:
    engine.give_up(round, operations)


def catch_up(task: Task) -> None:
    queue: Queue = task.queue
    queue.catch_up(task)


def verify(task: Task) -> None:
    state: CommState = task.comm
    if state.ready and state.rank_log is not None and state.rank_log.disputed_number:
        state.dispute()
    state.admit(task)


def await_turn(task: Task) -> None:
    state: CommState | None = task.comm
    await_earlier(task.after or {}, within=task)
    for other in (*task.turn, *task.waits):
        try:
            _await_launch(other, state)
        except Error:
            if task.calls or state is not None or other.failure is None:
                raise
            task.spoil(other.failure)  # a mark must still wait for the rest
    if task.awaits_room:
        task.queue.make_room(task.cost)
    if state is not None and (failure := signatures.await_inputs(task)) is not None:
        raise Error(f"it was to send on the result of a call that failed: {failure.error}")


def _await_launch(other: Task, state: CommState | None) -> None:
    deadline = Deadline(other)
    while other.launching and not wait_for_launch(other, time.monotonic() + TICK):
        deadline.tick()
        if state is not None and state.failure is not None:
            raise state.failure.exception()


def await_signatures(task: Task) -> None:
    if (failure := signatures.await_signatures(task)) is not None:
        raise failure.exception()


def run_guarded(tasks: tuple[Task, ...]) -> None:
    states: list[CommState] = [task.comm for task in tasks]
    live = not tasks[0].capturing

    def check() -> int:
        for state in states:
            if live:
                state.poll()
            if state.failure is not None:
                raise state.failure.exception()
        if live:
            look_around(tasks)
        return sum(state.checks_passed for state in states)

    engine, ends = states[0].engine, []
    for state, task in zip(states, tasks, strict=True):
        if state.engine.connected is not None:
            engine = state.engine
        if state.tracer is not None:
            ends.append(state.tracer.begin(task))
    engine.run(tasks, check)
    for end in ends:
        end()


def start_launcher(task: Task) -> bool:
    try:
        Launcher(task.launcher).start()
    except RuntimeError:  # Python 3.12 starts no thread once it has begun to exit
        return False
    return True


def look_around(tasks: tuple[Task, ...]) -> None:
    let_mpi_move()
    states = look_for_failures(tasks)
    if len(upstream(tasks)) == len(tasks):  # else it may return before the earlier ones end
        report_wait(states)


def break_off(task: Task, error: BaseException) -> BaseException:
    state: CommState | None = task.comm
    if state is None:  # a copy or fill could not be issued, so its target may be half written
        text = f"a copy or fill was interrupted by {error!r}."
        failure = Failure(error if isinstance(error, Error) else Error(text))
        # Streams do not raise it again, but if it was deferred, the events behind it do.
        failure.acknowledged = _glue.latest_serial() if task.launcher else 0
        # If it was waiting behind a call that has failed, that is the cause.
        task.spoil(next((each.failure for each in upstream([task]) if each.failure), failure))
        return error
    state.give_up(error)
    task.spoil(state.failure)
    return state.failure.exception() if isinstance(error, Error | Stalled) else error
