"""MPI, on a duplicate of the user's communicator. src/glue/mpi.h makes the calls.

This half keeps the deadline, puts rounds on streams, and words the errors.
"""

from __future__ import annotations

import copy
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import _glue, _process
from .._devices.cpu import CpuRuntime
from .._errors import SAME_ORDER, CommTimeoutError, Error, MismatchError, describe_mismatch
from .._plans.steps import Capabilities
from .._stopwatch import Stopwatch, poll_until
from . import mpi_library
from .base import Engine, Operation, Report, Stalled
from .worker import Worker

CAPABILITIES = Capabilities(
    mpi_library.REDUCTIONS,
    signs_messages=True,
    reduce_scatters=False,  # MPI's is slower than the ordered one, and allocates a whole input
    largest_count=1 << 26,
    short_block_bytes=2048,
    folds_apart=True,
    scratch_bytes=4 << 20,
)

_TEXT_BYTES = 128  # `struct text` of src/glue/core.h
_EXPLAIN_SECONDS = 2.0
_PIECE_SECONDS = 0.5  # how long a rank that gives up waits for the piece that MPI is moving
_FINALIZED = -1
_ONE_THREAD = (
    "init: MPI was started without MPI_THREAD_MULTIPLE, so pynccl cannot call it in the "
    "background. Every call blocks until it is over, also on Arrays and in group(wait=False). "
    "mpi4py asks for that level unless mpi4py.rc.thread_level or MPI4PY_RC_THREAD_LEVEL is set."
)


class Fault(NamedTuple):
    """Why a round has stopped."""

    position: int  # of the operation
    code: int  # MPI's; 0 for a mismatch
    peer: int
    nbytes: int
    sent_bytes: int  # this and the next are those of the send that a recv has met
    sent_call: bytes


def _spell(call: bytes) -> str:
    """A call's label and its site, side by side, in words."""
    texts = (
        call[at + 8 : at + _TEXT_BYTES].partition(b"\0")[0].decode(errors="replace")
        for at in (0, _TEXT_BYTES)
    )
    return " at ".join(filter(None, texts))


def _input_has_failed(task: _glue.Task) -> bool:
    """A CPU stream goes on by itself after a failure, which Python may not have noticed yet."""
    ahead, seen = [task], {task}
    for each in ahead:
        report = (state := each.comm) and state.engine.failure()
        if each.failure or (report and each.sequence >= (report.sequence or 0)):
            return True
        ahead += (fresh := set(each.inputs) - seen)
        seen |= fresh
    return False


def _await_round(round: object, operations: list[Operation], seconds: float) -> None:
    engines, stopwatch = {each.engine for each in operations}, Stopwatch()
    while not _glue.advance_round(round):
        _glue.look_around()
        if any(engine._halted for engine in engines):
            raise Error("it was aborted.")
        if stopwatch.read() > seconds:
            raise Stalled
    if (found := _glue.fault_of_round(round)) is not None:
        fault = Fault(*found)
        operation = operations[fault.position]
        raise operation.engine._explain(operation, fault)


class MpiEngine(Engine):
    backend = "mpi"
    capabilities = CAPABILITIES

    def __init__(self, runtime: CpuRuntime, comm: Any, timeout: float, *, duplicate: bool) -> None:
        self._mpi = mpi = mpi_library.load()
        self.runtime, self.timeout = runtime, timeout
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._failure: Report | None = None
        self._halted = False
        self._threaded = mpi.Query_thread() == mpi.THREAD_MULTIPLE
        self.main_only = not self._threaded
        if duplicate:  # our messages can then never match the user's
            comm, request = comm.Idup()
            if not self._finishes(request, comm, timeout):
                raise CommTimeoutError(
                    f"init on rank {self.rank}: MPI was still waiting for other ranks after "
                    f"{timeout:g} s"
                )
            if self.main_only and self.rank == 0:
                warnings.warn(_ONE_THREAD, RuntimeWarning, stacklevel=2)
        comm.Set_errhandler(mpi.ERRORS_RETURN)
        self._comm = comm
        self._memory = _glue.open_mpi_comm(self, mpi_library.handle_of(comm), self.rank, self.size)

    def _finishes(self, request: Any, memory: object, seconds: float) -> bool:
        """Wait for a request of mpi4py's. It cannot be cancelled, and keeps its memory."""
        try:
            return poll_until(lambda: any(request.Test() for _ in range(100)), seconds)
        finally:
            if request:
                _process.leaked.append((request, memory))
                _process.abandon_mpi(self.timeout)

    def exchange(self, operations: list[Operation], begun: object) -> None:
        """Run one round, for all of MPI's communicators in a launch."""
        if begun is not None:
            _await_round(begun, operations, self.timeout)
            return
        # Those that one thread runs are started together, since they may wait for each other.
        by_stream: dict[int, list[Operation]] = {}
        for operation in operations:
            by_stream.setdefault(operation.stream, []).append(operation)
        for stream, together in by_stream.items():
            if self._threaded:
                self.runtime.call_back(partial(self._run_on_stream, together), stream)
            else:  # MPI must stay on this thread, so that has to catch up with the stream
                self._drain(stream, together[0].engine)
        if not self._threaded:
            self._run(operations, min(each.engine.timeout for each in operations))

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
        operations = [each for each in operations if each.engine._failure is None]
        try:
            self._run(operations, math.inf)  # whoever waits for the stream keeps the time
        except BaseException as error:
            known = (
                copy.copy(error) if isinstance(error, Error) else Error(f"MPI failed: {error!r}")
            )
            for each in reversed(operations):  # so the first call counts
                each.engine._failure, each.engine.troubled = Report(known, each.sequence), True

    def _run(self, operations: list[Operation], seconds: float) -> None:
        if any(each.engine._halted for each in operations):
            raise Error("it was aborted.")
        if any(map(_input_has_failed, {each.task for each in operations})):
            raise Error("it was to send on the result of a call that failed.")
        round = _glue.begin_round(b"".join(each.packed for each in operations))
        try:
            _await_round(round, operations, seconds)
        except BaseException:
            self.give_up(round, operations)
            raise

    def give_up(self, round: object, operations: object) -> None:
        """MPI cannot be stopped, so it keeps the round's memory, and the operations' buffers."""
        has_requests, is_inside = _glue.give_up_round(round, _PIECE_SECONDS)
        if has_requests or is_inside:
            _process.leaked.append((round, operations))
            _process.abandon_mpi(0 if is_inside else self.timeout)

    def _explain(self, operation: Operation, fault: Fault) -> Error:
        if fault.code == _FINALIZED:
            return Error("MPI has been finalized; close the communicator before MPI.Finalize().")
        if fault.code:
            return Error(f"MPI failed: {self._mpi.Get_error_string(fault.code)}")
        plan = operation.call.plan
        mine = (plan.label + (operation.call.site or b"")).ljust(2 * _TEXT_BYTES, b"\0")
        if not fault.sent_call:
            return self._explain_collective(mine)
        rows = dict(sorted({self.rank: _spell(mine), fault.peer: _spell(fault.sent_call)}.items()))
        what, advice = "a send and its recv differ", ""
        if not plan.transfer:
            what += f": {self.names([fault.peer])} sent {fault.sent_bytes} bytes, and this rank "
            what += f"expected {fault.nbytes}"
            advice = "The counts of a _v call must fit those of the other ranks."
        return MismatchError(describe_mismatch(rows, self.names, what=what, advice=advice))

    def _explain_collective(self, mine: bytes) -> MismatchError:
        """Every rank has found the mismatch, so every rank comes here to show its call."""
        calls = np.zeros((self.size, len(mine)), np.uint8)
        request = self._comm.Iallgather(mine, calls)
        if self._finishes(request, (mine, calls), _EXPLAIN_SECONDS):
            rows = {rank: _spell(call.tobytes()) for rank, call in enumerate(calls)}
        else:
            rows = {self.rank: _spell(mine)}
        return MismatchError(describe_mismatch(rows, self.names, advice=SAME_ORDER))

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
        if self._mpi.Is_finalized():
            raise Error(f"split on rank {self.rank}: MPI has been finalized")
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
