"""`check=True` on engines that do not compare calls themselves.

The launch is made call by call. Before each, the ranks exchange a note: its digest and its text.
"""

from __future__ import annotations

import itertools
from collections import deque
from typing import TypeAlias

from .._arrays.copies import view
from .._errors import SAME_ORDER, MismatchError, describe_mismatch
from .._glue import Call, Task, numpy_view, run_batches
from .._plans.dtypes import NDArray
from .._plans.signature import Signature
from .._streams.task import wait
from .sites import where_from
from .state import NOTE, CommState

_Halves: TypeAlias = tuple[deque[Call], deque[Call]]  # the sends to a peer, and the recvs
_Batches: TypeAlias = dict[Task, list[Call]]
_SHOWN = Signature("a check")  # the same on all ranks, since notes must travel even if calls differ


def _note(call: Call | None) -> tuple[int, bytes]:
    if call is None:
        return 0, b""
    shown = call.plan.signature
    return shown.digest(), f"{shown}{where_from(call.site)}".encode()


def _text(note: tuple[int, bytes]) -> str:
    return note[1].decode(errors="replace")


def _notes(task: Task) -> NDArray:
    """A row for each rank: the notes on a send and a recv for it, and then its two."""
    return numpy_view(task.comm.notes)


def _gathered(task: Task) -> NDArray:
    """The start of the same memory, where a collective's check has one note for each rank."""
    return _notes(task).reshape(-1)[: task.comm.size]


def _note_call(task: Task, name: str, peer: int | None, count: int, index: int) -> Call:
    """A call that moves `count` notes, at that index of all the communicator's."""
    state: CommState = task.comm
    if (name, peer) not in state.note_calls:
        assert state.notes is not None
        plan = state.plans.fixed(name, None, peer, False, (count,), NOTE, shown=_SHOWN)
        at = view(state.notes, (count,), NOTE, index * NOTE.itemsize)
        target = view(state.notes, plan.out_shape, NOTE, 0) if peer is None else at
        state.note_calls[name, peer] = plan, at, target
    return Call(*state.note_calls[name, peer])


def _run(batches: _Batches) -> None:
    for task, calls in batches.items():
        task.batch = tuple(calls)
    if batches:
        run_batches(tuple(batches))


def _exchange(batches: _Batches) -> None:
    _run(batches)
    for task in batches:
        task.queue.catch_up(task)
    for task in batches:
        task.comm.review()  # a stream also goes on after a failure
        if task.comm.failure is not None:
            raise task.comm.failure.exception()
        task.comm.checks_passed += 1  # which counts as progress


def _refuse(failures: dict[CommState, tuple[Call, str]]) -> None:
    for state, (call, text) in failures.items():
        # Nothing is in flight, and halting could cut off a rank that is still reading our note.
        state.fail(MismatchError(text), halt=False, call=str(call.plan.signature))
    for state in failures:
        raise state.failure.exception()


def _check_collectives(calls: dict[Task, Call]) -> _Batches:
    """Tell all ranks each task's next collective."""
    for task, call in calls.items():
        _gathered(task)[task.comm.rank] = _note(call)
    _exchange({t: [_note_call(t, "all_gather", None, 1, t.comm.rank)] for t in calls})
    failures = {}
    for task, call in calls.items():
        notes = _gathered(task).tolist()
        if len({digest for digest, _ in notes}) > 1:
            text = describe_mismatch(list(map(_text, notes)), task.comm.names, advice=SAME_ORDER)
            failures[task.comm] = call, text
    _refuse(failures)
    return {task: [call] for task, call in calls.items()}


def _check_transfers(waiting: dict[tuple[Task, int], _Halves]) -> _Batches:
    """Tell each peer the next send and the next recv for it. Takes out those that match."""
    pairs = {key: [side[0] if side else None for side in halves] for key, halves in waiting.items()}
    calls: _Batches = {}
    for (task, peer), mine in pairs.items():
        _notes(task)[peer, :2] = list(map(_note, mine))
        calls.setdefault(task, []).append(_note_call(task, "send", peer, 2, 4 * peer))
        calls[task].append(_note_call(task, "recv", peer, 2, 4 * peer + 2))
    _exchange(calls)

    cleared: _Batches = {}
    failures = {}
    for (task, peer), mine in pairs.items():
        state, theirs, halves = task.comm, _notes(task)[peer, 2:].tolist(), waiting[task, peer]
        met = [(side, call, theirs[1 - side]) for side, call in enumerate(mine) if call]
        matched = [(side, call, note) for side, call, note in met if _text(note)]
        cleared.setdefault(task, []).extend(halves[side].popleft() for side, _, _ in matched)
        if not any(halves):
            del waiting[task, peer]
        wrong = [(side, call, note) for side, call, note in matched if note[0] != _note(call)[0]]
        if wrong or not matched:
            _, call, note = (wrong or met)[0]
            other = _text(note) or _text(theirs[0]) or _text(theirs[1])
            texts = {state.rank: _text(_note(call)), peer: other}
            what = "a send and its recv differ" if wrong else "each rank is waiting for the other"
            failures[state] = call, describe_mismatch(texts, state.names, what=what)
    _refuse(failures)
    return cleared


def run_checked(tasks: tuple[Task, ...]) -> None:
    """Issue the steps of a launch. One call goes at a time, so ranks may group theirs unequally."""
    collectives: _Batches = {}
    waiting: dict[tuple[Task, int], _Halves] = {}
    unchecked_collectives: _Batches = {}  # those of other communicators
    unchecked_transfers: _Batches = {}  # and those to this rank
    for task in tasks:
        checks = task.comm.exchanges_checks
        # Let the earlier calls end first, or a mismatch here would fail them too.
        if checks and task.comm.last is not None:
            wait(task.comm.last, within=task)
        for call in task.calls:
            plan, shown = call.plan, call.plan.signature
            if plan.leaf:  # it goes with the call that packs it
                continue
            if not plan.transfer:
                (collectives if checks else unchecked_collectives).setdefault(task, []).append(call)
            elif plan.to_self or not checks:
                unchecked_transfers.setdefault(task, []).append(call)
            else:
                halves = waiting.setdefault((task, shown.peer), (deque(), deque()))
                halves[shown.transfer == "recv"].append(call)
    for row in itertools.zip_longest(*collectives.values()):
        calls = {task: call for task, call in zip(collectives, row, strict=True) if call}
        _run(_check_collectives(calls) | unchecked_collectives)
        unchecked_collectives = {}  # they went with the first checked ones
    _run(unchecked_collectives)
    _run(unchecked_transfers)
    while waiting:
        _run(_check_transfers(waiting))
