"""NCCL's calls in MPI's terms: each operation becomes one or more non-blocking requests."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._plans.dtypes import INTEGERS, Type
from .._plans.ops import Op
from .._plans.steps import Native

_TRANSFERS = ("ncclSend", "ncclRecv")
TRANSFER_PIECE_BYTES = 1 << 30  # MPI before 4.0 counts in a C int
COLLECTIVE_PIECE_BYTES = 16 << 20
_MOST_REMEMBERED = 256
_PAIRWISE_BYTES = range(128 << 10, 4 << 20)  # of one block, which then stays in a cache
_PAIRWISE_RANKS = 16
_PAIRWISE_TAG = 2  # a user's sends have tag 0, and those of a plan 1

_OPS = {Op.SUM: "SUM", Op.PROD: "PROD", Op.MAX: "MAX", Op.MIN: "MIN"}
_OPS |= {Op.AND: "BAND", Op.OR: "BOR", Op.XOR: "BXOR"}
_TYPES = {Type.FLOAT32: "FLOAT", Type.FLOAT64: "DOUBLE"}
_TYPES |= {code: f"{code.name}_T" for code in INTEGERS}
_BY_SIZE = {1: "UINT8_T", 2: "UINT16_T", 4: "UINT32_T", 8: "UINT64_T"}


@dataclass(slots=True)
class Piece:
    """A request that is ready to be started."""

    call: Callable[..., Any]
    arguments: tuple[Any, ...]
    nbytes: int
    first: Callable[[], object] | None = None  # a local copy that must come before it
    apart: bool = False  # MPI must be given a copy of the input, which is the first argument
    transfer: bool = False

    def start(self, kept: list[object]) -> Any:
        """`kept` must outlive the request: mpi4py does not keep a collective's buffers alive."""
        if self.first is not None:
            self.first()
        if not self.apart:
            return self.call(*self.arguments)
        (memory, kind), *others = self.arguments
        kept.append(bytearray(memory))
        return self.call((kept[-1], kind), *others)


class Requests:
    """Prepares requests on one MPI communicator.

    In NCCL each rank decides by itself whether to work in place. In MPI's calls without a root all
    ranks must agree, and Open MPI picks its algorithm by it. So an all-gather is always in place
    here, and the other calls without a root never are.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self._rank, self._size = comm.Get_rank(), comm.Get_size()
        self._known: dict[object, tuple[list[Piece], Native]] = {}  # with addresses, and no memory

    def pieces(self, native: Native, source: int, target: int, count: int) -> list[Piece]:
        key = id(native), source, target, count  # quicker to hash, and its entry keeps it alive
        found = self._known.get(key)
        if found is None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            cut = self._transfer if native.function in _TRANSFERS else self._collective
            pieces = list(cut(native, source, target, count * native.type.size))
            found = self._known[key] = pieces, native
        return found[0]

    def _message(self, native: Native, address: int, nbytes: int) -> Any:
        """A buffer as mpi4py takes it, or None for one that this rank does not use."""
        if nbytes and not address:
            return None
        kind = _BY_SIZE[native.type.size] if native.op is None else _TYPES[native.type]
        return self._mpi.buffer.fromaddress(address, nbytes), getattr(self._mpi, kind)

    def _op(self, native: Native) -> Any:
        assert native.op is not None
        return getattr(self._mpi, _OPS[native.op])

    def _transfer(self, native: Native, source: int, target: int, nbytes: int) -> Iterator[Piece]:
        if native.function == "ncclRecv":
            call = self._comm.Irecv
        else:  # a user's send waits for its recv, so that what runs here runs on every backend
            call = self._comm.Isend if native.internal else self._comm.Issend
        # It ends with a short piece, empty if need be, so that the two lengths are compared.
        for offset in range(0, nbytes + 1, TRANSFER_PIECE_BYTES):
            length = min(TRANSFER_PIECE_BYTES, nbytes - offset)
            message = self._message(native, (source or target) + offset, length)
            yield Piece(call, (message, native.peer, int(native.internal)), length, transfer=True)

    def _collective(self, native: Native, source: int, target: int, nbytes: int) -> Iterator[Piece]:
        if native.function in ("ncclAllReduce", "ncclReduce", "ncclBroadcast"):
            for offset in range(0, nbytes, COLLECTIVE_PIECE_BYTES):
                length = min(COLLECTIVE_PIECE_BYTES, nbytes - offset)
                addresses = source and source + offset, target and target + offset
                yield self._stretch(native, *addresses, length)
        elif (
            native.function == "ncclAllGather"
            and nbytes in _PAIRWISE_BYTES
            and 1 < self._size <= _PAIRWISE_RANKS
        ):
            yield from self._gather_pairwise(native, source, target, nbytes)
        elif nbytes:
            yield self._blocks(native, source, target, nbytes)

    def _gather_pairwise(
        self, native: Native, source: int, target: int, block: int
    ) -> Iterator[Piece]:
        """An all-gather that sends from the input.

        MPI's non-blocking one first copies the input into the result and sends from there, which
        is up to three times slower, since those bytes are then in this processor's cache alone.
        The pieces count as no bytes in flight, so that nothing waits before all are started.
        """
        rank, size, comm = self._rank, self._size, self._comm
        x, mine = self._message(native, source, block), target + rank * block
        for distance in range(1, size):
            yield Piece(comm.Isend, (x, (rank + distance) % size, _PAIRWISE_TAG), 0)
        copy = None if source == mine else partial(ctypes.memmove, mine, source, block)
        for distance in range(1, size):
            sender = (rank - distance) % size
            out = self._message(native, target + sender * block, block)
            yield Piece(
                comm.Irecv, (out, sender, _PAIRWISE_TAG), 0, copy if distance == 1 else None
            )

    def _stretch(self, native: Native, source: int, target: int, nbytes: int) -> Piece:
        comm, in_place = self._comm, source == target
        x, out = (self._message(native, address, nbytes) for address in (source, target))
        if native.op is None:
            copy = partial(ctypes.memmove, target, source, nbytes)
            return Piece(
                comm.Ibcast, (out, native.peer), nbytes, None if in_place or not source else copy
            )
        if native.peer is None:
            return Piece(comm.Iallreduce, (x, out, self._op(native)), nbytes, apart=in_place)
        given = self._mpi.IN_PLACE if in_place else x
        return Piece(comm.Ireduce, (given, out, self._op(native), native.peer), nbytes)

    def _blocks(self, native: Native, source: int, target: int, block: int) -> Piece:
        """A collective with a block for each rank. The planner keeps a block's count small."""
        comm, name, in_place = self._comm, native.function, self._mpi.IN_PLACE
        whole, mine = self._size * block, self._rank * block
        if name in ("ncclAllGather", "ncclGather"):
            out, there = self._message(native, target, whole), not target or source == target + mine
            copy = None if there else partial(ctypes.memmove, target + mine, source, block)
            if name == "ncclAllGather":
                return Piece(comm.Iallgather, (in_place, out), whole, copy)
            x = in_place if target else self._message(native, source, block)
            return Piece(comm.Igather, (x, out, native.peer), whole, copy)
        x = self._message(native, source, whole)
        if name == "ncclAlltoAll":
            return Piece(comm.Ialltoall, (x, self._message(native, target, whole)), whole)
        out, stays = self._message(native, target, block), bool(source) and target == source + mine
        if name == "ncclScatter":
            return Piece(comm.Iscatter, (x, in_place if stays else out, native.peer), whole)
        return Piece(comm.Ireduce_scatter_block, (x, out, self._op(native)), whole, apart=stays)
