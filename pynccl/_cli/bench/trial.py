"""One call on its buffers: how to fill them, make the call, and count what it got wrong."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from ... import Communicator, Stream, native, premul_sum
from ..._plans.dtypes import DType, NDArray
from . import values
from .buffers import Buffers
from .collectives import Collective
from .values import PERIOD

_CHUNK = PERIOD * 1024  # elements that are filled or checked at a time


class Work(Protocol):
    """Something that can be timed and checked."""

    name: str
    count: int
    size: int
    bus_factor: float | None  # None if nothing is communicated
    call: Callable[[], object]

    def fill(self, seed: int) -> None: ...

    def wrong(self, seed: int) -> int: ...


class Request(NamedTuple):
    """A row of the table, as the flags ask for it."""

    collective: Collective
    nbytes: int
    dtype: DType
    op: str
    root: int


class Trial:
    def __init__(
        self,
        comm: Communicator,
        request: Request,
        buffers: Buffers,
        *,
        in_place: bool = False,
        prepared: bool = False,
        stream: Stream | None = None,
    ) -> None:
        collective, nbytes, dtype, op, root = request
        rank, ranks = comm.rank, comm.size
        self.name, self.arrays = collective.name, not isinstance(buffers[0], np.ndarray)
        self.count = count = collective.count(nbytes, dtype.itemsize, ranks)
        self.size = collective.size(count, dtype.itemsize, ranks)
        self.bus_factor: float | None = collective.bus_factor(ranks)
        self._rank, self._ranks, self._root = rank, ranks, root
        self._dtype, self._op = dtype, op if collective.reduces else None

        def part_of(buffer: Any, length: int) -> Any:
            return buffer[: length * dtype.itemsize].view(dtype)

        sent = count * ranks if collective.sends_blocks else count
        received = count * ranks if collective.receives_blocks else count
        if in_place:  # NCCL's rule: the smaller buffer is this rank's block of the larger
            whole = part_of(buffers[1], max(sent, received))
            block = whole if sent == received else whole[rank * count : (rank + 1) * count]
            self._x, self._out = (block, whole) if sent < received else (whole, block)
        else:
            self._x, self._out = part_of(buffers[0], sent), part_of(buffers[1], received)

        options: dict[str, Any] = {"out": self._out}
        if stream is not None:
            options["stream"] = stream
        if collective.reduces:
            options["op"] = _like_nccl_tests(op, rank)
        if collective.rooted:
            options["root"] = root
        if collective.sends_blocks != collective.receives_blocks:
            options["tiled"] = True
        if self.name == "send_recv":
            options.update(dest=(rank + 1) % ranks, source=(rank - 1) % ranks)
        self.call: Callable[[], object] = (
            comm.prepare(self.name, self._x, **options)
            if prepared
            else functools.partial(getattr(comm, self.name), self._x, **options)
        )

    def fill(self, seed: int) -> None:
        """Set the input, and make the rest of the output wrong in every element. Blocks."""
        table = values.inputs(self._dtype, self._op, self._ranks, seed)
        for start, period in self._expected(table):
            spoiled = (
                ~period if period.dtype.kind == "b" else (~period.view("u1")).view(period.dtype)
            )
            for part, data in _chunks(start, self.count, spoiled):
                self._out[part] = data
        for part, data in _chunks(0, len(self._x), table[self._rank]):
            self._x[part] = data
        if self.arrays:
            self._x.wait()
            self._out.wait()

    def wrong(self, seed: int) -> int:
        """How many elements differ from the result of one call after `fill(seed)`."""
        total = 0
        for start, period in self._expected(
            values.inputs(self._dtype, self._op, self._ranks, seed)
        ):
            for part, expected in _chunks(start, self.count, period):
                found = np.asarray(self._out[part])
                if self._op is None or self._dtype.kind == "b":  # bit for bit, NaN too
                    bits = "V16" if self._dtype.itemsize == 16 else f"u{self._dtype.itemsize}"
                    found, expected = found.view(bits), expected.view(bits)
                with np.errstate(invalid="ignore"):
                    total += int(np.count_nonzero(found != expected))
        return total

    def _expected(self, table: NDArray) -> list[tuple[int, NDArray]]:
        """Where each block of the output starts, and the period that it must repeat."""
        name, rank, count = self.name, self._rank, self.count
        if name in ("reduce", "gather") and rank != self._root:
            return []
        if self._op is not None:
            periods = [values.reduced(table[: rank + 1] if name == "scan" else table, self._op)]
        elif name in ("broadcast", "scatter"):
            periods = [table[self._root]]
        elif name == "send_recv":
            periods = [table[rank - 1]]
        else:
            periods = list(table)
        skipped = rank * count if name in ("reduce_scatter", "scatter", "all_to_all") else 0
        return [(block * count, np.roll(each, -skipped)) for block, each in enumerate(periods)]


def _like_nccl_tests(op: Any, rank: int) -> object:
    """NCCL's own operation, where it has one."""
    if op in ("and", "or", "xor"):
        return op
    return native(premul_sum(values.scale_of(rank)) if op == "mulsum" else op)


def _chunks(start: int, length: int, period: NDArray) -> Iterator[tuple[slice, NDArray]]:
    data = np.tile(period, -(-min(length, _CHUNK) // PERIOD))
    for offset in range(0, length, _CHUNK):
        taken = min(_CHUNK, length - offset)
        yield slice(start + offset, start + offset + taken), data[:taken]


class Matmul:
    """A product of two square float32 matrices of `nbytes` each, on the calling thread."""

    name = "matmul"
    bus_factor: float | None = None

    def __init__(self, nbytes: int) -> None:
        side = math.isqrt(nbytes // 4)
        self.count, self.size = side * side, side * side * 4
        self._a, self._b, self._out = np.empty((3, side, side), np.float32)
        self.call: Callable[[], object] = lambda: np.matmul(self._a, self._b, out=self._out)

    def fill(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        self._a[:], self._b[:] = random.integers(1, 5, (2, *self._a.shape), np.int8)
        self._out[:] = 0

    def wrong(self, seed: int) -> int:
        """How many rows have the wrong sum, which takes no second product to know."""
        expected = self._a @ self._b.sum(axis=1, dtype=np.float64)
        return int(np.count_nonzero(self._out.sum(axis=1, dtype=np.float64) != expected))
