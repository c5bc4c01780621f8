"""MPI, through mpi4py: non-blocking calls on a duplicate of the user's communicator, polled."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

from .. import _state
from .._dtypes import INTEGERS, Type
from .._errors import CommTimeoutError, Error, MismatchError
from .._ops import Op
from .._plan import Capabilities
from .._runtime.host import HostRuntime
from .base import Batch, Engine, Failure, Stalled
from .mpi_requests import TRANSFERS, Piece, Requests
from .worker import Worker

WINDOW_BYTES = 64 << 20  # of collectives in flight, for each of which MPI allocates as much again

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
    slow_from_bytes=128 << 10,  # the non-blocking ones allocate their temporaries on every call
    folds_apart=True,
    scratch_bytes=4 << 20,
)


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
                self._wait([request], timeout, [])
            except BaseException as error:
                _state.leaked.append((request, comm))
                _state.abandon_mpi()
                if not isinstance(error, Stalled):
                    raise
                raise CommTimeoutError(
                    f"init on rank {self.rank}: MPI was still waiting for other ranks after "
                    f"{timeout:g} s"
                ) from None
        self._comm, self._requests = comm, Requests(MPI, comm)
        comm.Set_errhandler(MPI.ERRORS_RETURN)

    def launch(self, batches: Sequence[Batch], check: Callable[[], None]) -> None:
        if len(batches) == 1 and not batches[0].stream:
            self._run(batches, self.timeout)
            return
        # Batches that one thread runs are started together, since they may wait for each other.
        by_stream: dict[int, list[Batch]] = {}
        for batch in batches:
            if batch.stream and not self._threaded:  # MPI must stay on this thread, so catch up
                self._drain(batch.stream, check)
            by_stream.setdefault(batch.stream if self._threaded else 0, []).append(batch)
        for stream, together in by_stream.items():
            if stream:
                self.runtime.call_back(partial(self._run_on_stream, together), stream)
            else:
                self._run(together, min(batch.engine.timeout for batch in together))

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

    def _run_on_stream(self, batches: list[Batch]) -> None:
        batches = [batch for batch in batches if _engine(batch)._failure is None]
        try:
            self._run(batches, math.inf)  # whoever waits for the stream keeps the time
        except BaseException as error:
            known = error if isinstance(error, Error) else Error(f"MPI failed: {error!r}")
            for batch in batches:
                first = min(operation.sequence for operation in batch.operations)
                _engine(batch)._failure = Failure(known, first)

    def _run(self, batches: Sequence[Batch], seconds: float) -> None:
        requests: list[Any] = []  # the sends and recvs first
        kept: list[object] = []
        expected: dict[int, int] = {}  # the bytes that each recv should get
        statuses: list[Any] = []
        try:
            collectives: list[Piece] = []
            for engine, _, operations, _ in batches:
                assert type(engine) is MpiEngine
                if engine._halted:
                    raise _Halted
                for operation in operations:
                    function, pieces = operation.native.function, engine._requests.pieces(operation)
                    if function not in TRANSFERS:
                        collectives += pieces
                        continue
                    for piece in pieces:
                        if function == "ncclRecv":
                            expected[len(requests)] = piece.nbytes
                        requests.append(piece.start(kept))
            transfers, in_flight = len(requests), 0
            for piece in collectives:
                requests.append(piece.start(kept))
                if (in_flight := in_flight + piece.nbytes) >= WINDOW_BYTES:
                    self._wait(requests[transfers:], seconds, batches)
                    del requests[transfers:], kept[:]
                    in_flight = 0
            self._wait(requests, seconds, batches, statuses if expected else None)
        except BaseException as error:  # a collective cannot be cancelled, and keeps its buffers
            if requests:
                _state.leaked.append((requests, kept, batches))
                _state.abandon_mpi()
            if isinstance(error, _Halted):
                raise Error("it was aborted.") from None
            if not isinstance(error, self._mpi.Exception):
                raise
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
                    f"bytes, and this rank expected {nbytes}"
                )

    def _wait(
        self,
        requests: list[Any],
        seconds: float,
        batches: Sequence[Batch],
        statuses: list[Any] | None = None,
    ) -> None:
        test, began = self._mpi.Request.Testall, time.monotonic()
        while not test(requests, statuses):
            waited = time.monotonic() - began
            for batch in batches:
                if batch.engine._halted:  # type: ignore[attr-defined]
                    raise _Halted
            if waited > seconds:
                raise Stalled
            if waited > 0.5:  # MPI moves data only while it is polled, so never sleep long
                time.sleep(5e-5)
            elif waited > 1e-4:
                os.sched_yield()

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


def _engine(batch: Batch) -> MpiEngine:
    return cast(MpiEngine, batch.engine)
