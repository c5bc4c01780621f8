"""Which memory a set of calls reads and writes, to find those that would race."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from .._glue import Buffer, Call, Spans, bounds, current_scope
from .._plans.dtypes import NDArray
from .._plans.overlap import Operand, overlap


def _pattern(array: NDArray) -> tuple[int, int]:
    """(period, width): the array lies in the first `width` bytes of every `period`."""
    axes = sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True) if n > 1)
    best, width = (1, 1), array.itemsize
    for index, (stride, length) in enumerate(axes):
        period = math.gcd(*(outer for outer, _ in axes[index:]))
        if width * best[0] < best[1] * period:
            best = period, width
        width += stride * (length - 1)
    return best


class _Columns:
    """Strided arrays that lie among each other, as the columns of a matrix do.

    Their bounds all overlap, so they are told apart by where they lie within their period.
    """

    def __init__(self, period: int) -> None:
        self.period, self._calls = period, Spans()

    def _arcs(self, start: int, width: int) -> list[tuple[int, int]]:
        start, stop = start % self.period, start % self.period + min(width, self.period)
        return [(start, stop), (0, max(0, stop - self.period))]

    def add(self, start: int, width: int, call: Call) -> None:
        for arc in self._arcs(start, width):
            self._calls.add(*arc, call)

    def near(self, operand: Operand) -> list[Call]:
        start, stop = bounds(operand)
        period, width = (1, 1) if isinstance(operand, Buffer) else _pattern(operand)
        width = width if period % self.period == 0 else stop - start
        return [call for arc in self._arcs(start, width) for call in self._calls.find(*arc)]


class Claims:
    def __init__(self, reads: Spans | None = None, writes: Spans | None = None) -> None:
        """A group's spans are filled by C, for as long as no bounds overlap."""
        self.reads = Spans() if reads is None else reads  # of calls, and of _Columns of them
        self.writes = Spans() if writes is None else writes
        self._columns: dict[object, _Columns] = {}

    def clear(self) -> None:
        for each in (self.reads, self.writes, self._columns):
            each.clear()

    def add(self, call: Call) -> None:
        for _, operand, writes in operands((call,)):
            self._add(call, operand, writes=writes)

    def _add(self, call: Call, operand: Operand, *, writes: bool) -> None:
        spans, (start, stop) = self.writes if writes else self.reads, bounds(operand)
        period, width = (1, 1) if isinstance(operand, Buffer) else _pattern(operand)
        if period == 1 or start >= stop:
            spans.add(start, stop, call)
            return
        reach = 1 << (stop - start).bit_length()
        key = writes, period, reach, start // reach
        if key not in self._columns:
            self._columns[key] = _Columns(period)
            spans.add(start // reach * reach, (start // reach + 2) * reach, self._columns[key])
        self._columns[key].add(start, width, call)

    def conflict(self, operand: Operand, *, writes: bool) -> tuple[Call, bool] | None:
        """A call that a read of `operand`, or a write to it, would race with, and if it writes."""
        for spans in (self.writes, self.reads) if writes else (self.writes,):
            written = spans is self.writes
            for found in spans.find(*bounds(operand)):
                for call in found.near(operand) if isinstance(found, _Columns) else (found,):
                    if overlap(call.target if written else call.source, operand):
                        return call, written
        return None

    def conflict_with(self, call: Call) -> tuple[Call, bool] | None:
        found = (self.conflict(operand, writes=writes) for _, operand, writes in operands((call,)))
        return next(filter(None, found), None)

    def refuse_conflict(self, operand: Operand, *, writes: bool) -> None:
        """Raise ValueError if an open group has not yet done something that must come first."""
        if found := self.conflict(operand, writes=writes):
            call, written = found
            raise ValueError(
                f"this array is {'written' if written else 'read'} by {call.plan.signature.name} "
                "in the same group, and nothing in a group runs before the group is left; use it "
                "after the `with` block"
            )


def claims_of(group: Any) -> Claims:
    """Those of a group that is recording, which it shares with the groups around it."""
    while group.outer is not None:
        group = group.outer
    if group.claims is None:
        group.claims = Claims(group.reads, group.writes)
    claims: Claims = group.claims
    return claims


def refuse_early_use(operand: Operand, *, writes: bool) -> None:
    """Raise if using it now would come before a call of the open group that has to come first."""
    if (group := current_scope().group) is not None:
        claims_of(group).refuse_conflict(operand, writes=writes)


def operands(calls: Sequence[Call]) -> Iterator[tuple[Call, Operand, bool]]:
    """Each buffer that the calls use, and whether it is written."""
    for call in calls:
        if call.source is not None:
            yield call, call.source, False
        if call.target is not None:
            yield call, call.target, True
