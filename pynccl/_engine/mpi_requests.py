"""NCCL's calls in MPI's terms: each operation is started as one or more non-blocking requests."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._dtypes import INTEGERS, Type
from .._ops import Op
from .._plan import Native
from .base import Operation

TRANSFER_PIECE_BYTES = 1 << 30  # MPI before 4.0 counts in a C int
COLLECTIVE_PIECE_BYTES = 16 << 20
_MOST_MESSAGES = 256

_OPS = {Op.SUM: "SUM", Op.PROD: "PROD", Op.MAX: "MAX", Op.MIN: "MIN"}
_OPS |= {Op.AND: "BAND", Op.OR: "BOR", Op.XOR: "BXOR"}
_TYPES = {Type.FLOAT32: "FLOAT", Type.FLOAT64: "DOUBLE"}
_TYPES |= {code: f"{code.name}_T" for code in INTEGERS}
_BY_SIZE = {1: "UINT8_T", 2: "UINT16_T", 4: "UINT32_T", 8: "UINT64_T"}


@dataclass(slots=True)
class Started:
    request: Any
    nbytes: int
    copy: bytearray | None = None  # of the input; mpi4py does not keep a collective's buffers alive


class Requests:
    """Starts requests on one MPI communicator.

    In NCCL each rank decides by itself whether to work in place. In MPI's calls without a root all
    ranks must agree, and Open MPI picks its algorithm by it. So an all-gather is always in place
    here, and the other calls without a root never are.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self._rank, self._size = comm.Get_rank(), comm.Get_size()
        self._messages: dict[
            object, Any
        ] = {}  # they own no memory, and cost more than a small call

    def _message(self, native: Native, address: int, nbytes: int) -> Any:
        """A buffer as mpi4py takes it, or None for one that this rank does not use."""
        key = native.type, native.op is None, address, nbytes
        message = self._messages.get(key)
        if message is None and (address or not nbytes):
            if len(self._messages) >= _MOST_MESSAGES:
                self._messages.clear()
            kind = _BY_SIZE[native.type.size] if native.op is None else _TYPES[native.type]
            memory = self._mpi.buffer.fromaddress(address, nbytes)
            message = self._messages[key] = (memory, getattr(self._mpi, kind))
        return message

    def transfer(self, operation: Operation) -> Iterator[Started]:
        native, address = operation.native, operation.source or operation.target
        nbytes = native.elements * native.type.size
        if native.function == "ncclRecv":
            start = self._comm.Irecv
        else:  # a user's send waits for its recv, so that what runs here runs on every backend
            start = self._comm.Isend if native.internal else self._comm.Issend
        # It ends with a short piece, empty if need be, so that the two lengths are compared.
        for offset in range(0, nbytes + 1, TRANSFER_PIECE_BYTES):
            length = min(TRANSFER_PIECE_BYTES, nbytes - offset)
            message = self._message(native, address + offset, length)
            yield Started(start(message, native.peer, tag=int(native.internal)), length)

    def collective(self, operation: Operation) -> Iterator[Started]:
        native, source, target = operation[:3]
        nbytes = native.elements * native.type.size
        if native.function in ("ncclAllReduce", "ncclReduce", "ncclBroadcast"):
            for offset in range(0, nbytes, COLLECTIVE_PIECE_BYTES):
                length = min(COLLECTIVE_PIECE_BYTES, nbytes - offset)
                addresses = source and source + offset, target and target + offset
                yield self._piece(native, *addresses, length)
        elif native.op is not None and nbytes:
            in_place = target == source + self._rank * nbytes
            start, whole = self._comm.Ireduce_scatter_block, self._size * nbytes
            out = self._message(native, target, nbytes)
            yield self._reduce_apart(start, native, source, whole, out, copy=in_place)
        elif nbytes:
            yield Started(self._move_blocks(native, source, target, nbytes), self._size * nbytes)

    def _reduce_apart(
        self, start: Any, native: Native, source: int, nbytes: int, out: Any, *, copy: bool
    ) -> Started:
        memory, kind = self._message(native, source, nbytes)
        kept = bytearray(memory) if copy else None
        request = start([kept or memory, kind], out, self._op(native))
        return Started(request, nbytes, kept)

    def _op(self, native: Native) -> Any:
        assert native.op is not None
        return getattr(self._mpi, _OPS[native.op])

    def _piece(self, native: Native, source: int, target: int, nbytes: int) -> Started:
        comm, out, in_place = self._comm, self._message(native, target, nbytes), source == target
        if native.op is None:
            if source and not in_place:
                ctypes.memmove(target, source, nbytes)
            return Started(comm.Ibcast(out, native.peer), nbytes)
        if native.peer is None:
            return self._reduce_apart(comm.Iallreduce, native, source, nbytes, out, copy=in_place)
        x = self._mpi.IN_PLACE if in_place else self._message(native, source, nbytes)
        return Started(comm.Ireduce(x, out, self._op(native), native.peer), nbytes)

    def _move_blocks(self, native: Native, source: int, target: int, block: int) -> Any:
        """A collective with a block for each rank. The planner keeps a block's count small."""
        comm, name, in_place = self._comm, native.function, self._mpi.IN_PLACE
        whole, mine = self._size * block, self._rank * block
        if name in ("ncclAllGather", "ncclGather"):
            out = self._message(native, target, whole)
            if target and source != target + mine:
                ctypes.memmove(target + mine, source, block)
            if name == "ncclAllGather":
                return comm.Iallgather(in_place, out)
            x = in_place if target else self._message(native, source, block)
            return comm.Igather(x, out, native.peer)
        if name == "ncclAlltoAll":
            x, out = (self._message(native, address, whole) for address in (source, target))
            return comm.Ialltoall(x, out)
        stays = source and target == source + mine
        out = in_place if stays else self._message(native, target, block)
        return comm.Iscatter(self._message(native, source, whole), out, native.peer)
