"""Groups: calls are recorded, and launched together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from operator import attrgetter, itemgetter

from .. import _glue
from .._arrays.claims import Claims, operands
from .._glue import Buffer, Call, Task, launch
from .._plans.arguments import flag_argument
from .._plans.overlap import Operand
from .._streams.queue import Queue
from .._streams.scope import current_scope, set_group
from . import graphs
from .check import checked
from .launch import Entry, block_on, launch_entries
from .member import Member
from .work import Results, Work, results_of, unfinished

_member, _queue, _checks = itemgetter(0), itemgetter(1), attrgetter("exchanges_checks")


class Group(_glue.Group):
    """What the outermost `with` block has recorded. src/glue/submit.c adds the entries."""

    __slots__ = ("captured", "claims", "results")
    entries: list[Entry]

    def __init__(self, results: Results) -> None:
        self.open, self.entries = True, []
        self.captured: list[int] = []  # the entries that were made during a CUDA graph capture
        self.results = results  # of the innermost block
        self.claims = claims = Claims()
        self.reads, self.writes = claims.reads, claims.writes

    def roll_back(self, length: int) -> None:
        del self.entries[length:]
        self.captured = [index for index in self.captured if index < length]
        self.claims = claims = Claims()
        self.reads, self.writes = claims.reads, claims.writes
        for _, _, calls in self.entries:
            claims.take(calls)

    def refuse_conflict(self, operand: Operand, *, writes: bool) -> None:
        self.claims.refuse_conflict(operand, writes=writes)

    def has_calls_for(self, queue: object) -> bool:
        return any(entry[1] is queue for entry in self.entries)

    def refuse_partial_capture(self) -> None:
        queues = set(map(_queue, self.entries))
        capturing = any(map(Queue.capturing, queues))
        if len(queues) > 1 and capturing and self.captured:
            raise ValueError("group: a group that is captured into a CUDA graph needs one stream")
        if len(self.captured) != capturing * len(self.entries):
            raise ValueError(
                "group: a CUDA graph capture began or ended inside the group, which launches its "
                "calls only when it is left; put the whole group inside the capture"
            )


def defer(
    member: Member, queue: Queue, calls: tuple[Call, ...], group: Group | None, capturing: bool
) -> None:
    """`submit` calls this for a call that is captured, is checked, or may race in a group."""
    if capturing:
        graphs.refuse_uncapturable(member, queue, calls)
    if group is not None:
        group.claims.take(calls)
        if capturing:
            group.captured.append(len(group.entries))
        group.entries.append((member, queue, calls))
    elif capturing:
        launch((Task(member, queue, calls),), None, True, None)
    else:
        launch_recorded([(member, queue, calls)], Results(), wait=True)


@contextlib.contextmanager
def group(wait: bool = True) -> Iterator[Work]:
    """Fuse the calls inside the `with` block, and launch them together on leaving it.

    If the block raises, nothing is launched. Leaving waits for the calls that would have blocked
    by themselves: those on NumPy or foreign buffers. With `wait=False` it returns at once, and
    those buffers must be left alone until the `Work` is done. A nested group joins the outer one.
    """
    wait, work = wait is True or flag_argument("group: wait", wait), Work()
    results, outer = results_of(work), current_scope().group
    if outer is not None:
        yield from _nested(outer, work)
        return
    recorded = Group(results)
    try:
        try:
            set_group(recorded)
            yield work
        finally:
            recorded.open = False  # first, so that not even Ctrl-C can leave it open
            set_group(None)
        recorded.refuse_partial_capture()
    except BaseException:
        results.drop()
        raise
    launch_recorded(recorded.entries, results, wait=wait)
    if not wait and recorded.entries and not recorded.captured:
        results.claims = _claims_on_borrowed(recorded.entries)
        unfinished.append(results)


def _nested(outer: Group, work: Work) -> Iterator[Work]:
    results, around, length = results_of(work), outer.results, len(outer.entries)
    try:
        outer.results = results
        yield work
    except BaseException:
        results.drop()
        outer.roll_back(length)
        raise
    finally:
        outer.results = around
    around.guarded += results.guarded
    around.deliveries += results.deliveries
    results.outer, results.guarded = around, []


def launch_recorded(entries: Sequence[Entry], results: Results, *, wait: bool) -> None:
    """Launch the calls, and wait for them if both they and the caller want that."""
    try:
        if any(map(_checks, set(map(_member, entries)))):
            for batch in checked(entries):
                launch_entries(batch, results, will_wait=wait)
        elif entries:
            launch_entries(entries, results, will_wait=wait)
    except BaseException:
        results.drop()
        raise
    results.state = "launched"
    for task in results.tasks if wait else ():
        if task.blocks:
            block_on(results)
            break


def _claims_on_borrowed(entries: Sequence[Entry]) -> Claims:
    """An `Array` orders itself. NumPy's and other libraries' arrays cannot."""
    claims = Claims()
    for _, _, calls in entries:
        for call, operand, writes in operands(calls):
            if not isinstance(operand, Buffer) or operand.allocation is None:
                claims.add(call, operand, writes=writes)
    return claims


def refuse_in_group(what: str) -> None:
    if current_scope().group is not None:
        raise ValueError(f"{what}, so it cannot be in a group or be prepared")
