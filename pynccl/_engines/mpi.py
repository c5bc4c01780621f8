"""MPI, through mpi4py: non-blocking calls on a duplicate of the user's communicator, polled."""

from __future__ import annotations

import copy
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .. import _glue, _process
from .._devices.cpu import CpuRuntime
from .._errors import CommTimeoutError, Error, MismatchError
from .._plans.dtypes import INTEGERS, Type
from .._plans.ops import Op
from .._plans.steps import Capabilities
from .._stopwatch import Stopwatch
from .base import Engine, Operation, Report, Stalled
from .mpi_requests import Piece, Requests
from .worker import Worker

WINDOW_BYTES = 64 << 20  # of collectives in flight, for each of which MPI allocates as much again

_TESTS_BEFORE_THE_CLOCK = 32
_LOOK_SECONDS = 0.05
_SLOW_YIELD_SECONDS, _SECONDS_WITHOUT_YIELD = 1e-3, 0.1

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

    def __init__(self, runtime: CpuRuntime, comm: Any, timeout: float, *, duplicate: bool) -> None:
        from mpi4py import MPI

        self._mpi: Any = MPI
        self._test_all = MPI.Request.Testall
        self.runtime, self.timeout = runtime, timeout
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._failure: Report | None = None
        self._halted, self._no_yield_until = False, 0.0
        self._threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self.main_only = not self._threaded
        if duplicate:  # our messages can then never match the user's
            comm, request = comm.Idup()
            try:
                self._wait([request], timeout, [])
            except BaseException as error:
                _process.leaked.append((request, comm))
                _process.abandon_mpi(timeout)
                if not isinstance(error, Stalled):
                    raise
                raise CommTimeoutError(
                    f"init on rank {self.rank}: MPI was still waiting for other ranks after "
                    f"{timeout:g} s"
                ) from None
        self._comm, self._requests = comm, Requests(MPI, comm)
        comm.Set_errhandler(MPI.ERRORS_RETURN)

    def exchange(self, operations: list[Operation]) -> None:
        """Run one round, for all of MPI's communicators in a launch."""
        if not operations[0][1]:
            self._run(operations, self.timeout)
            return
        # Those that one thread runs are started together, since they may wait for each other.
        by_stream: dict[int, list[Operation]] = {}
        for operation in operations:
            by_stream.setdefault(operation[1], []).append(operation)
        for stream, together in by_stream.items():
            if self._threaded:
                self.runtime.call_back(partial(self._run_on_stream, together), stream)
            else:  # MPI must stay on this thread, so that has to catch up with the stream
                self._drain(stream, together[0][0])
        if not self._threaded:
            self._run(operations, min(operation[0].timeout for operation in operations))

    def _drain(self, stream: int, engine: MpiEngine) -> None:
        passed, stopwatch = threading.Event(), Stopwatch()
        self.runtime.call_back(passed.set, stream)
        while not passed.wait(0.05):
            if engine._halted:
                raise Error("it was aborted.")
            _glue.look_around()
            if stopwatch.read() > engine.timeout:
                raise Stalled

    def _run_on_stream(self, operations: list[Operation]) -> None:
        operations = [operation for operation in operations if operation[0]._failure is None]
        try:
            self._run(operations, math.inf)  # whoever waits for the stream keeps the time
        except BaseException as error:
            known = (
                copy.copy(error) if isinstance(error, Error) else Error(f"MPI failed: {error!r}")
            )
            for engine, *_, sequence, _, _ in reversed(operations):  # so the first call counts
                engine._failure, engine.troubled = Report(known, sequence), True

    def _run(self, operations: list[Operation], seconds: float) -> None:
        requests: list[Any] = []  # the sends and recvs first
        kept: list[object] = []
        expected: dict[int, int] = {}  # the bytes that each recv should get
        statuses: list[Any] = []
        try:
            collectives: list[Piece] = []
            for engine, _, native, source, target, count, _, _, _ in operations:
                if engine._halted:
                    raise _Halted
                for piece in engine._requests.pieces(native, source, target, count):
                    if not piece.transfer:
                        collectives.append(piece)
                        continue
                    if native.function == "ncclRecv":
                        expected[len(requests)] = piece.nbytes
                    requests.append(piece.start(kept))
            transfers, in_flight = len(requests), 0
            for piece in collectives:
                requests.append(piece.start(kept))
                if (in_flight := in_flight + piece.nbytes) >= WINDOW_BYTES:
                    self._wait(requests[transfers:], seconds, operations)
                    del requests[transfers:], kept[:]
                    in_flight = 0
            self._wait(requests, seconds, operations, statuses if expected else None)
        except BaseException as error:  # a collective cannot be cancelled, and keeps its buffers
            if requests:
                _process.leaked.append((requests, kept, operations))
                _process.abandon_mpi(self.timeout)
            if isinstance(error, _Halted):
                raise Error("it was aborted.") from None
            if not isinstance(error, self._mpi.Exception):
                raise
            if error.Get_error_class() in (self._mpi.ERR_TRUNCATE, self._mpi.ERR_IN_STATUS):
                raise MismatchError(
                    f"a rank sent more than this one expected ({error}); the counts of a send and "
                    "its recv, or of a _v call, must fit"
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
        operations: Sequence[Operation],
        statuses: list[Any] | None = None,
    ) -> None:
        test = self._test_all
        for _ in range(_TESTS_BEFORE_THE_CLOCK):
            if test(requests, statuses):
                return
        stopwatch, next_look = Stopwatch(), _LOOK_SECONDS
        while not test(requests, statuses):
            waited = stopwatch.read()
            if waited < 1e-4:
                continue
            if waited > next_look:
                next_look = waited + _LOOK_SECONDS
                _glue.look_around()
            if any(operation[0]._halted for operation in operations):
                raise _Halted
            if waited > seconds:
                raise Stalled
            self._pause(waited)

    def _pause(self, waited: float) -> None:
        """Let others run. MPI moves data only while it is polled, so never for long.

        On a busy machine each yield gives away a whole time slice, and a short sleep does not.
        """
        began = time.monotonic()
        if waited > 0.5 or began < self._no_yield_until:
            time.sleep(5e-5)
            return
        os.sched_yield()
        if (now := time.monotonic()) - began > _SLOW_YIELD_SECONDS:
            self._no_yield_until = now + _SECONDS_WITHOUT_YIELD

    def failure(self) -> Report | None:
        return self._failure

    def awaited(self) -> str:
        return (
            "MPI does not say who is missing: a rank may have left, be slow, or have made another "
            "call."
        )

    def halt(self, is_safe: Callable[[], bool]) -> None:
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
                _process.abandon_mpi()  # that thread is still inside MPI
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
