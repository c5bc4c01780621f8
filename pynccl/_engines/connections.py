"""Which launches cannot block inside NCCL, because it has already connected for them.

NCCL connects when it first uses an algorithm, or a peer, and then waits for the other ranks. It
picks algorithms by a call's kind, type, op and size. So a launch is known to be safe only if one
like it came before, or if its count lies between two that did, in the same power of two.
"""

from __future__ import annotations

from typing import NamedTuple

from .. import _glue
from .._plans.steps import Native

_MOST_REMEMBERED = 4096


class Need(NamedTuple):
    """An NCCL group."""

    kind: object
    count: int  # type: ignore[assignment]  # elements, if it is one collective; else 0


class Connections:
    def __init__(self) -> None:
        self.tasks: set[int] = set()  # the `kind` of each that is safe; src/glue/launch.c asks
        self._counts: dict[object, tuple[int, int]] = {}  # the least and the most of each kind

    @staticmethod
    def needs(task: _glue.Task) -> list[Need]:
        if len(task.calls) == 1:
            plan = task.calls[0].plan
            return [_need([(n, plan.repeats) for n in each.natives]) for each in plan.steps.rounds]
        # NCCL adds up the sizes of a group's calls before it chooses, so only the whole counts.
        plans = [call.plan for call in task.calls]
        return [_need([(n, p.repeats) for p in plans for r in p.steps.rounds for n in r.natives])]

    def has(self, needs: list[Need]) -> bool:
        for kind, count in needs:
            known = self._counts.get(kind)
            if known is None or not known[0] <= count <= known[1]:
                return False
        return True

    def add(self, task: _glue.Task, needs: list[Need]) -> None:
        if len(self._counts) >= _MOST_REMEMBERED:
            self._counts.clear()
        if len(self.tasks) >= _MOST_REMEMBERED:
            self.tasks.clear()
        for kind, count in needs:
            least, most = self._counts.get(kind, (count, count))
            if not least < count < most:
                self._counts[kind] = min(least, count), max(most, count)
        self.tasks.add(task.kind)

    def clear(self) -> None:
        self.tasks.clear()
        self._counts.clear()


def _need(calls: list[tuple[Native, int]]) -> Need:
    parts = []
    for native, repeats in calls:
        count = native.elements * repeats
        power = (count * native.type.size).bit_length()
        if native.function in ("ncclSend", "ncclRecv"):
            parts.append(((native.function, native.peer, power), 0))
        else:
            how = native.function, native.type, native.op, native.peer, native.scale is None, power
            parts.append((how, count))  # type: ignore[arg-type]
    return Need(*parts[0]) if len(parts) == 1 else Need(tuple(parts), 0)
