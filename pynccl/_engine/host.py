"""The built-in shared-memory engine of src/host, and the meaning of its failures."""

from __future__ import annotations

import ctypes
import enum
import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from .. import _glue, nccl
from .._dtypes import Type
from .._errors import (
    CommTimeoutError,
    Error,
    MismatchError,
    NcclError,
    PeerLostError,
    name_ranks,
    side_by_side,
)
from .._ops import Op
from .._plan import Capabilities
from .._runtime.base import Runtime
from .._runtime.host import library
from .base import Batch, Engine, Failure, Operation
from .library import LibraryEngine

ID_PREFIX = b"pynccl-host\0"

CAPABILITIES = Capabilities(
    frozenset((code, op) for code in Type for op in Op),
    in_rank_order=True,
    compares_calls=True,
    scratch_bytes=2 << 20,
)

# The two enums and two structs of src/host/engine.h.
Cause = enum.IntEnum(
    "Cause",
    "NONE MISMATCH DEADLOCK TRANSFER LOST TIMEOUT INTERRUPTED ABORTED SYSTEM REFUSED",
    start=0,
)
Presence = enum.IntEnum("Presence", "ABSENT PRESENT CLOSED ABORTED FAILED DEAD", start=0)


class RankReport(ctypes.Structure):
    _fields_ = (
        ("presence", ctypes.c_int),
        ("awaited", ctypes.c_int),
        ("pid", ctypes.c_int),
        ("sequence", ctypes.c_uint64),
        ("label", ctypes.c_char * 120),
    )

    @property
    def call(self) -> str:
        return str(self.label.decode(errors="replace"))


class FailureReport(ctypes.Structure):
    _fields_ = (
        ("failure", ctypes.c_int),
        ("origin", ctypes.c_int),
        ("lost", ctypes.c_int),
        ("sequence", ctypes.c_uint64),
        ("cause", ctypes.c_char * 1024),
    )


def unique_id() -> bytes:
    identifier = nccl.ncclUniqueId()
    library().ncclGetUniqueId(ctypes.byref(identifier))
    return bytes(identifier)


class HostEngine(LibraryEngine):
    backend = "host"
    capabilities = CAPABILITIES

    def __init__(
        self, runtime: Runtime, rank: int, size: int, timeout: float, identifier: bytes, name: str
    ) -> None:
        """Blocks until all ranks have joined. `name` is the user's call, for messages."""
        super().__init__(library(), runtime, rank, size, timeout)
        self._c, self._identifier, self._splits = self.library.cdll, identifier, 0
        self._shrinks: dict[tuple[int, ...], int] = {}
        self.port.label = ctypes.cast(self._c.pyncclHostLabel, ctypes.c_void_p).value
        handle = ctypes.c_void_p()
        try:
            code = self._c.pyncclHostCommInit(ctypes.byref(handle), size, identifier, rank, timeout)
            self.port.comm = handle.value
            if code:
                _glue.raise_interruption()
                found = self.failure()
                error = found.error if found else self.library.error("ncclCommInitRank", code)
                error.args = (f"{name} on rank {rank}: {error} {self.awaited()}".strip(),)
                raise error
        except BaseException:
            self.port.comm = handle.value
            self.close(clean=False)
            raise

    def issue(self, operation: Operation, stream: int) -> int:
        self._c.pyncclHostLabel(self.port.comm, operation.label, operation.sequence)
        return super().issue(operation, stream)

    def launch(self, batches: Sequence[Batch], check: Callable[[], None]) -> None:
        try:
            self.issue_all(batches)
        except NcclError:
            try:
                _glue.raise_interruption()
            except BaseException as interruption:
                raise interruption from None
            raise

    def _reports(self) -> list[RankReport]:
        reports = [RankReport() for _ in range(self.size)]
        with self.handle_lock:
            for rank, report in enumerate(reports if self.port.comm else ()):
                self._c.pyncclHostReportRank(self.port.comm, rank, ctypes.byref(report))
        return reports

    def failure(self) -> Failure | None:
        report = FailureReport()
        with self.handle_lock:
            if self.port.comm:
                self._c.pyncclHostReportFailure(self.port.comm, ctypes.byref(report))
        return Failure(self._explain(report), report.sequence) if report.failure else None

    def _explain(self, report: FailureReport) -> Error:
        cause, ranks = report.cause.decode(errors="replace"), self._reports()
        if report.failure in (Cause.MISMATCH, Cause.DEADLOCK):
            calls = [_whereabouts(rank) for rank in ranks]
            advice = "Every rank must make the same collectives, in the same order."
            if report.failure == Cause.DEADLOCK:
                advice += (
                    " A send ends only after its recv has begun, so ranks that exchange need "
                    "send_recv or a group."
                )
            return MismatchError(f"{cause}\n{side_by_side(calls)}\n{advice}")
        if report.failure == Cause.TRANSFER:
            return MismatchError(cause)
        if report.failure == Cause.LOST:
            gone = (Presence.DEAD, Presence.ABORTED)
            lost = {report.lost} | {i for i, rank in enumerate(ranks) if rank.presence in gone}
            others = f"; {name_ranks(lost)} are gone" if len(lost) > 1 else ""
            last = ranks[report.lost].call
            return PeerLostError(f"{cause}; its last call was {last}{others}.", lost - {self.rank})
        if report.failure == Cause.TIMEOUT:
            return CommTimeoutError(f"timed out after {self.timeout:g} s without progress.")
        return Error(f"{cause}.")

    def awaited(self) -> str:
        ranks = self._reports()
        absent = [index for index, rank in enumerate(ranks) if rank.presence == Presence.ABSENT]
        if absent:
            return f"Missing: {name_ranks(absent)}." if len(absent) < self.size else ""
        late = {index: _whereabouts(rank) for index, rank in enumerate(ranks) if rank.awaited}
        if not late:
            return ""
        return f"Not arrived: {name_ranks(late)}. Last call:\n{side_by_side(late)}"

    def halt(self, gate: AbstractContextManager[object]) -> None:
        with self.handle_lock:
            self.library.ncclCommRevoke(self.port.comm, 0)

    def close(self, *, clean: bool) -> None:
        handle = self.take_handle()
        if not clean:
            self.library.ncclCommRevoke(handle, 0)
        self.library.ncclCommDestroy(handle)

    def _derive(self, name: str, members: Sequence[int], *purpose: object) -> Engine:
        """The members compute the same new id, so no message is needed, even if this one failed."""
        seed = hashlib.shake_256(self._identifier + repr((name, purpose)).encode())
        identifier = ID_PREFIX + seed.digest(128 - len(ID_PREFIX))
        rank = members.index(self.rank)
        return HostEngine(self.runtime, rank, len(members), self.timeout, identifier, name)

    def split(self, color: int | None, members: Sequence[int]) -> Engine | None:
        self._splits += 1
        return None if color is None else self._derive("split", members, self._splits, color)

    def shrink(self, exclude: Sequence[int], *, failed: bool) -> Engine:
        key = tuple(exclude)
        members = [rank for rank in range(self.size) if rank not in key]
        child = self._derive("shrink", members, key, self._shrinks.get(key, 0))
        self._shrinks[key] = self._shrinks.get(key, 0) + 1
        return child


def _whereabouts(rank: RankReport) -> str:
    gone = {Presence.CLOSED: "closed", Presence.ABORTED: "aborted", Presence.DEAD: "died"}
    return rank.call + (f", and then {gone[rank.presence]}" if rank.presence in gone else "")
