"""MPI, through mpi4py: non-blocking calls on a duplicate of the user's communicator, polled."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from .. import _state
from .._dtypes import INTEGERS, Type
from .._errors import CommTimeoutError, Error, MismatchError
from .._ops import Op
from .._plan import Capabilities
from .._runtime.host import HostRuntime
from .base import Batch, Engine, Failure, Operation, Stalled
from .worker import Worker

PIECE_BYTES = 1 << 30  # MPI before 4.0 counts in a C int

_WIDE = (Type.INT32, Type.UINT32, Type.INT64, Type.UINT64)

# Only where MPI means the same. Open MPI's 8- and 16-bit sums saturate at some lengths, MPIs differ
# on the maximum of NaN, and some releases compare wide unsigned integers as if they were signed.
CAPABILITIES = Capabilities(
    frozenset(
        {(code, op) for code in (*_WIDE, Type.FLOAT32, Type.FLOAT64) for op in (Op.SUM, Op.PROD)}
        | {(code, op) for code in (Type.INT32, Type.INT64) for op in (Op.MAX, Op.MIN)}
        | {(code, op) for code in INTEGERS for op in (Op.AND, Op.OR, Op.XOR)}
    ),
    largest_count=1 << 26,
    scratch_bytes=4 << 20,
)

_OPS = {Op.SUM: "SUM", Op.PROD: "PROD", Op.MAX: "MAX", Op.MIN: "MIN"}
_OPS |= {Op.AND: "BAND", Op.OR: "BOR", Op.XOR: "BXOR"}
_TYPES = {Type.FLOAT32: "FLOAT", Type.FLOAT64: "DOUBLE"}
_TYPES |= {code: f"{code.name}_T" for code in INTEGERS}
_BY_SIZE = {1: "UINT8_T", 2: "UINT16_T", 4: "UINT32_T", 8: "UINT64_T"}


class _Halted(Exception):
    pass


class MpiEngine(Engine):
    backend = "mpi"
    capabilities = CAPABILITIES

    def __init__(self, runtime: HostRuntime, comm: Any, timeout: float, *, duplicate: bool) -> None:
        from mpi4py import MPI

        self._mpi: Any = MPI
        self.runtime, self.timeout = runtime, timeout
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._failure: Failure | None = None
        self._halted = False
        self._threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        if duplicate:  # our messages can then never match the user's
            comm, request = comm.Idup()
            try:
                self._wait([request], timeout, comm)
            except Stalled:
                raise CommTimeoutError(
                    f"init on rank {self.rank}: MPI was still waiting for other ranks after "
                    f"{timeout:g} s"
                ) from None
        self._comm = comm
        comm.Set_errhandler(MPI.ERRORS_RETURN)

    def launch(self, batches: Sequence[Batch], check: Callable[[], None]) -> None:
        for batch in batches:
            engine = batch.engine
            assert isinstance(engine, MpiEngine)
            if batch.stream and engine._threaded:
                engine.runtime.call_back(partial(engine._run_on_stream, batch), batch.stream)
                continue
            if batch.stream:  # this MPI may be called from one thread only, so catch up first
                engine._drain(batch.stream, check)
            engine._run(batch, engine.timeout)

    def _drain(self, stream: int, check: Callable[[], None]) -> None:
        event, deadline = self.runtime.create_event(), time.monotonic() + self.timeout
        try:
            self.runtime.record(event, stream)
            while not self.runtime.wait_event(event, 0.05):
                check()
                if time.monotonic() > deadline:
                    raise Stalled
        finally:
            self.runtime.destroy_event(event)

    def _run_on_stream(self, batch: Batch) -> None:
        if self._failure is None:
            try:
                self._run(batch, math.inf)  # whoever waits for the stream keeps the time
            except BaseException as error:
                known = error if isinstance(error, Error) else Error(f"MPI failed: {error!r}")
                self._failure = Failure(known, min(each.sequence for each in batch.operations))

    def _run(self, batch: Batch, seconds: float) -> None:
        requests: list[Any] = []
        expected: dict[int, int] = {}  # the bytes that each recv should get
        try:
            if self._halted:
                raise _Halted
            for operation in batch.operations:
                for request, nbytes in self._start(operation):
                    if operation.native.function == "ncclRecv":
                        expected[len(requests)] = nbytes
                    requests.append(request)
            statuses = self._wait(requests, seconds, batch.buffers, statuses=bool(expected))
        except _Halted:
            raise Error("it was aborted.") from None
        except self._mpi.Exception as error:
            _state.leaked.append((requests, batch.buffers))
            if error.Get_error_class() in (self._mpi.ERR_TRUNCATE, self._mpi.ERR_IN_STATUS):
                raise MismatchError(
                    f"a rank sent more than this one expected ({error}); "
                    "init(check=True) shows both calls"
                ) from None
            raise Error(f"MPI failed: {error}") from error
        for index, nbytes in expected.items():
            if (got := statuses[index].Get_count()) != nbytes:
                raise MismatchError(
                    f"a send and its recv differ: rank {statuses[index].Get_source()} sent {got} "
                    f"bytes, and rank {self.rank} expected {nbytes}"
                )

    def _wait(
        self, requests: list[Any], seconds: float, buffers: object, *, statuses: bool = False
    ) -> list[Any]:
        test, began = self._mpi.Request.Testall, time.monotonic()
        found: list[Any] = []
        try:
            while not test(requests, found if statuses else None):
                waited = time.monotonic() - began
                if self._halted:
                    raise _Halted
                if waited > seconds:
                    raise Stalled
                if waited > 0.5:  # MPI moves data only while it is polled, so never sleep long
                    time.sleep(5e-5)
                elif waited > 1e-4:
                    os.sched_yield()
        except BaseException:  # a collective cannot be cancelled, and keeps its buffers
            _state.leaked.append((requests, buffers))
            _state.abandon_mpi()
            raise
        return found

    def _start(self, operation: Operation) -> Iterator[tuple[Any, int]]:
        """Start an operation as requests. Each comes with its size in bytes."""
        native, source, target = operation[:3]
        mpi, comm, name, root = self._mpi, self._comm, native.function[4:], native.peer
        kind = getattr(
            mpi, _BY_SIZE[native.type.size] if native.op is None else _TYPES[native.type]
        )
        op = None if native.op is None else getattr(mpi, _OPS[native.op])
        block = native.elements * native.type.size

        def at(address: int, nbytes: int) -> Any:
            return (
                [mpi.buffer.fromaddress(address, nbytes), kind] if address or not nbytes else None
            )

        if name in ("Send", "Recv", "Broadcast", "AllReduce", "Reduce"):
            if name == "Broadcast" and self.rank == root and source != target and block:
                self.runtime.copy(target, source, block, 0)
            # A transfer ends with a short piece, empty if need be, so that lengths are compared.
            for start in range(0, block + (name in ("Send", "Recv")), PIECE_BYTES):
                length = min(PIECE_BYTES, block - start)
                x, out = (
                    at(source and source + start, length),
                    at(target and target + start, length),
                )
                given = mpi.IN_PLACE if source == target else x
                if name == "Send":
                    yield comm.Isend(x, root), length
                elif name == "Recv":
                    yield comm.Irecv(out, root, 0), length
                elif name == "Broadcast":
                    yield comm.Ibcast(out, root), length
                elif name == "AllReduce":
                    yield comm.Iallreduce(given, out, op), length
                else:
                    yield comm.Ireduce(given, out, op, root), length
        elif block:
            yield self._start_blocks(name, source, target, block, at, op, root), block

    def _start_blocks(
        self,
        name: str,
        source: int,
        target: int,
        block: int,
        at: Callable[[int, int], Any],
        op: Any,
        root: int | None,
    ) -> Any:
        comm, whole, mine, in_place = (
            self._comm,
            self.size * block,
            self.rank * block,
            self._mpi.IN_PLACE,
        )
        if name == "AlltoAll":
            return comm.Ialltoall(at(source, whole), at(target, whole))
        if name in ("AllGather", "Gather"):
            x = in_place if target and source == target + mine else at(source, block)
            if name == "Gather":
                return comm.Igather(x, at(target, whole), root)
            return comm.Iallgather(x, at(target, whole))
        overlaps = source and target == source + mine
        if name == "Scatter":
            return comm.Iscatter(
                at(source, whole), in_place if overlaps else at(target, block), root
            )
        x = at(source, whole)
        if overlaps:  # MPI's in-place form would leave the result in the first block
            x = [bytearray(x[0]), x[1]]
        return comm.Ireduce_scatter_block(x, at(target, block), op)

    def failure(self) -> Failure | None:
        return self._failure

    def awaited(self) -> str:
        return (
            "MPI does not say who is missing: a rank may have left, be slow, or have made another "
            "call. init(check=True) finds calls that differ."
        )

    def halt(self, gate: AbstractContextManager[object]) -> None:
        self._halted = True

    def close(self, *, clean: bool) -> None:
        self._halted = True
        if clean and not self._mpi.Is_finalized():
            self._comm.Free()

    def split(self, color: int | None, members: Sequence[int]) -> Engine | None:
        made: list[Any] = []
        code = self._mpi.UNDEFINED if color is None else color

        def job() -> None:
            made.append(self._comm.Split(code, members.index(self.rank) if members else 0))

        if self._threaded:  # MPI has no non-blocking split
            worker = Worker()
            try:
                worker.run(job, self.timeout)
            except BaseException:
                _state.abandon_mpi()
                raise
            finally:
                worker.stop()
        else:
            job()
        if color is None:
            return None
        return MpiEngine(self.runtime, made[0], self.timeout, duplicate=False)

    def shrink(self, exclude: Sequence[int], *, failed: bool) -> Engine:
        raise Error(
            f"shrink on rank {self.rank}: the mpi backend cannot shrink, because MPI ends the job "
            "when it loses a rank; restart from a checkpoint, or use split while all ranks live"
        )
