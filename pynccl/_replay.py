"""Running a plan's steps, and the shortcut that repeats a whole plan on the caller's thread."""

from __future__ import annotations

import weakref

import numpy as np

from . import _glue
from ._dtypes import NDArray
from ._engine.base import Batch, Engine, Operation
from ._plan import Copy, Fill, Local, Native, Place, Plan, Round
from ._region import repeat_pattern
from ._runtime.base import FoldJob, Runtime

DECLINED = -1  # as in src/glue/launch.c

Bases = dict[str, int]  # the address of each of a plan's buffers; 0 if this rank has none


def _address(bases: Bases, place: Place | None) -> int:
    return 0 if place is None else (base := bases[place.buffer]) and base + place.offset


def run_local(runtime: Runtime, steps: list[Local], bases: Bases, stream: int) -> None:
    for step in steps:
        target = _address(bases, step.target)
        if isinstance(step, Copy):
            if target != (source := _address(bases, step.source)):
                runtime.copy(target, source, step.nbytes, stream)
        elif isinstance(step, Fill):
            repeat_pattern(runtime, target, step.pattern, step.repeats, stream)
        else:
            source = _address(bases, step.source)
            stride = step.stride if step.second is None else _address(bases, step.second) - source
            sizes = step.elements, stride, step.scale, step.rows
            how = step.type, step.op, step.prefixes
            runtime.fold(FoldJob(target, source, *sizes, *how), stream)


def operations(natives: list[Native], bases: Bases, label: bytes, sequence: int) -> list[Operation]:
    return [
        Operation(each, _address(bases, each.source), _address(bases, each.target), label, sequence)
        for each in natives
    ]


def _never_waits() -> None:
    """On the caller's thread an engine keeps its own deadline."""


# A communicator runs one call at a time, so its replays share their scratch memory.
_scratch: weakref.WeakKeyDictionary[Engine, NDArray] = weakref.WeakKeyDictionary()


class Replay:
    """Stands in for the C `Launch` on the CPU, where a plan is more than one call of a library."""

    def __init__(
        self, engine: Engine, runtime: Runtime, plan: Plan, label: bytes, layout: tuple[int, ...]
    ) -> None:
        self._engine, self._runtime = engine, runtime
        self._plan, self._label, self._layout = plan, label, layout
        self._bases: Bases = {}  # of the latest call, which the next is likely to share
        self._rounds: list[tuple[Round, list[Operation]]] = []

    def now(self, x: object, out: object, /) -> int:
        found = _glue.Launch.addresses(x, out, *self._layout)
        if found is None:
            return DECLINED
        engine, runtime, scratch, start = self._engine, self._runtime, None, 0
        if nbytes := self._plan.scratch_bytes:
            scratch = _scratch.get(engine)
            if scratch is None or scratch.nbytes < nbytes + 64:
                scratch = _scratch[engine] = np.empty(nbytes + 64, np.uint8)
            start = -(-_glue.address(scratch) // 64) * 64
        bases = {"x": found[0], "out": found[1], "scratch": start}
        if bases != self._bases:
            # No other call is in flight, so the engine needs no number to say which one failed.
            rounds = self._plan.rounds
            self._rounds = [
                (each, operations(each.natives, bases, self._label, 0)) for each in rounds
            ]
            self._bases = bases
        for step, calls in self._rounds:
            if step.before:
                run_local(runtime, step.before, bases, 0)
            if calls:
                engine.launch((Batch(engine, 0, calls, (x, out, scratch)),), _never_waits)
            if step.after:
                run_local(runtime, step.after, bases, 0)
        return 0

    def on_stream(self, x: int, out: int, stream: int, event: int, sequence: int, /) -> int:
        return DECLINED  # scratch on a stream needs the executor's ordering
