"""The built-in shared-memory engine of src/host, and the meaning of its failures."""

from __future__ import annotations

import ctypes
import enum
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn, Self

from .. import _glue, nccl
from .._devices.base import Runtime
from .._devices.cpu import address_of, library
from .._errors import (
    SAME_ORDER,
    CommTimeoutError,
    Error,
    MismatchError,
    NcclError,
    PeerLostError,
    describe_mismatch,
    name_ranks,
    side_by_side,
)
from .._plans.dtypes import Type
from .._plans.ops import Op
from .._plans.steps import Capabilities
from .base import Engine, Report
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
        ("gone", ctypes.c_int),
        ("sequence", ctypes.c_uint64),
        ("label", ctypes.c_char * 120),
        ("excuse_for", ctypes.c_uint64),
        ("excuse", ctypes.c_char * 160),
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


def derived_id(*shared: object) -> bytes:
    """An id that ranks can compute, each for itself, from a secret that they have in common."""
    return ID_PREFIX + hashlib.shake_256(repr(shared).encode()).digest(128 - len(ID_PREFIX))


class HostEngine(LibraryEngine):
    backend = "host"
    capabilities = CAPABILITIES

    def __init__(self, runtime: Runtime, rank: int, size: int, timeout: float) -> None:
        super().__init__(library(), runtime, rank, size, timeout)
        self._c, self._identifier, self._splits = self.library.cdll, b"", 0
        self._shrinks: Counter[tuple[int, ...]] = Counter()
        self._attempts: Counter[bytes] = Counter()  # to join each derived communicator
        self._registered: dict[object, _glue.Buffer] = {}  # kept alive for as long as its window
        self.obstacle = ""  # why this rank could not join, if no other rank is to blame
        self.pyncclHostLabel = address_of("Label")
        self.pyncclHostDependOn = address_of("DependOn") if size > 1 else 0

    def join(
        self,
        identifier: bytes,
        name: str,
        known_as: Sequence[int] = (),
        watch: Callable[[], None] | None = None,
    ) -> Self:
        """Block until all ranks have joined. `watch` is called meanwhile, and may raise.

        For messages, `name` is the user's call, and `known_as` the numbers that the ranks have in
        the communicator on which it was made.
        """
        self._identifier, before = identifier, _glue.swap_watcher(watch)
        try:
            handle = self.address_of_comm()  # written at once, so that `watch` can ask about it
            if code := self._c.pyncclHostCommInit(
                handle, self.size, identifier, self.rank, self.timeout
            ):
                _glue.raise_interruption()
                if (report := self._failure_report()).failure in (Cause.SYSTEM, Cause.REFUSED):
                    self.obstacle = report.cause.decode(errors="replace")
                elif watch is not None:  # another rank's watch may be why that one gave up
                    watch()
                raise self._why_not_joined(code, name, known_as or range(self.size))
        except BaseException:
            self.close(clean=False)
            raise
        finally:
            _glue.swap_watcher(before)
        return self

    def _why_not_joined(self, code: int, name: str, known_as: Sequence[int]) -> Error:
        found, ranks = self.failure(), self._reports()
        error = found.error if found else self.library.error("ncclCommInitRank", code)
        if isinstance(error, PeerLostError) and known_as != range(self.size):
            error = never_joined([known_as[rank] for rank in error.ranks])
        absent = [known_as[i] for i, rank in enumerate(ranks) if rank.presence == Presence.ABSENT]
        missing = f" Missing: {name_ranks(absent)}." if 0 < len(absent) < self.size else ""
        error.args = (f"{name} on rank {known_as[self.rank]}: {error}{missing}",)
        return error

    def share(self, data: bytes) -> bytes:
        """Rank 0's `data`, of which every rank passes the same length. Blocks."""
        buffer = ctypes.create_string_buffer(data, len(data))
        try:
            self.library.ncclBroadcast(buffer, buffer, len(data), Type.UINT8, 0, self.comm, 0)
        except NcclError as error:
            _glue.raise_interruption()
            found = self.failure()
            raise (found.error if found else error) from None
        return buffer.raw

    def raise_error(self, function: str, code: int) -> NoReturn:
        _glue.raise_interruption()  # if a signal handler is why the call ended
        super().raise_error(function, code)

    def _reports(self) -> list[RankReport]:
        reports = [RankReport() for _ in range(self.size)]
        with self.handle_lock:
            for rank, report in enumerate(reports if self.comm else ()):
                self._c.pyncclHostReportRank(self.comm, rank, ctypes.byref(report))
        return reports

    def _failure_report(self) -> FailureReport:
        report = FailureReport()
        with self.handle_lock:
            if self.comm:
                self._c.pyncclHostReportFailure(self.comm, ctypes.byref(report))
        return report

    def failure(self) -> Report | None:
        report = self._failure_report()
        return Report(self._explain(report), report.sequence) if report.failure else None

    def _explain(self, report: FailureReport) -> Error:
        cause, ranks = report.cause.decode(errors="replace"), self._reports()
        if report.failure in (Cause.MISMATCH, Cause.DEADLOCK):
            early = report.failure == Cause.MISMATCH  # found before all have arrived
            calls = [
                "not here yet; last in " * (early and rank.awaited) + self._whereabouts(index, rank)
                for index, rank in enumerate(ranks)
            ]
            advice = SAME_ORDER
            if report.failure == Cause.DEADLOCK:
                advice += (
                    " A send ends only after its recv has begun, so ranks that exchange need "
                    "send_recv or a group."
                )
            return MismatchError(describe_mismatch(calls, self.names, what=cause, advice=advice))
        if report.failure == Cause.TRANSFER:

            def row(found: re.Match[str]) -> str:
                rank = int(found[1])
                site = self.site_of(rank, ranks[rank].sequence)
                return f"  {self.names([rank])}:{found[2]}{site}"

            return MismatchError(re.sub(r"(?m)^  rank (\d+):(.*)", row, cause))
        if report.failure == Cause.LOST:
            gone = (Presence.DEAD, Presence.ABORTED)
            lost = {report.lost} | {i for i, rank in enumerate(ranks) if rank.presence in gone}
            others = f"; {self.names(lost)} are gone" if len(lost) > 1 else ""
            last = ranks[report.lost].call + self.site_of(report.lost, ranks[report.lost].sequence)
            cause = cause.replace(f"rank {report.lost}", self.names([report.lost]), 1)
            return PeerLostError(f"{cause}; its last call was {last}{others}.", lost - {self.rank})
        if report.failure == Cause.TIMEOUT:
            return CommTimeoutError(f"timed out after {self.timeout:g} s without progress.")
        return Error(f"{cause}.")

    def awaited(self) -> str:
        ranks = self._reports()
        late = {i: self._whereabouts(i, rank) for i, rank in enumerate(ranks) if rank.awaited}
        if not late:
            return ""
        return f"Not arrived: {self.names(late)}. Last call:\n{side_by_side(late, self.names)}"

    def _whereabouts(self, index: int, rank: RankReport) -> str:
        gone = {Presence.CLOSED: "closed", Presence.ABORTED: "aborted", Presence.DEAD: "died"}
        end = f", and then {gone[rank.presence]}" if rank.presence in gone else ""
        return rank.call + self.site_of(index, rank.sequence) + end

    def halt(self, is_safe: Callable[[], bool]) -> None:
        with self.handle_lock:
            self.library.ncclCommRevoke(self.comm, 0)

    def close(self, *, clean: bool) -> None:
        handle = self.take_handle()
        if not clean:
            self.library.ncclCommRevoke(handle, 0)
        self.library.ncclCommDestroy(handle)
        self._registered.clear()

    def register(self, buffer: _glue.Buffer, *, symmetric: bool) -> Callable[[], None]:
        """Both kinds of registration make a window here."""
        library, window, token = self.library, ctypes.c_void_p(), object()

        def undo() -> None:
            with self.handle_lock:
                if self.comm:
                    library.ncclCommWindowDeregister(self.comm, window)
            self._registered.pop(token, None)

        with self.handle_lock:
            if self.comm:
                self._registered[token] = buffer
                span = buffer.address, buffer.nbytes
                library.ncclCommWindowRegister(self.comm, *span, ctypes.byref(window), 0)
        return undo

    def _derive(self, name: str, members: Sequence[int], *purpose: object) -> Engine:
        """The members compute the same new id, so no message is needed, even if this one failed."""
        child = HostEngine(self.runtime, members.index(self.rank), len(members), self.timeout)
        identifier = derived_id(self._identifier, name, purpose)
        self._attempts[identifier] += 1
        occasion = int.from_bytes(identifier[-7:]) + self._attempts[identifier]

        def watch() -> None:
            """The child cannot tell a rank that is slow from one that will never come."""
            self.stop_if_cancelled()
            # In this order, because a rank may join the child and then close the parent.
            reports = self._reports()
            for rank in members:
                if reports[rank].excuse_for == occasion:
                    excuse = reports[rank].excuse.decode(errors="replace")
                    raise Error(f"{name} on rank {self.rank}: rank {rank} cannot join: {excuse}.")
            gone = [rank for rank, report in enumerate(reports) if report.gone]
            joined = child._reports() if set(gone) & set(members) else []
            waiting = zip(members, joined, strict=False)
            if lost := [rank for rank, report in waiting if rank in gone and not report.presence]:
                error = never_joined(lost)
                error.args = (f"{name} on rank {self.rank}: {error}",)
                raise error

        try:
            child.join(identifier, name, members, watch)
        finally:
            with self.handle_lock:
                if child.obstacle and self.comm:
                    self._c.pyncclHostExcuse(self.comm, occasion, child.obstacle.encode())
        del self._attempts[identifier]
        return child

    def split(self, color: int | None, members: Sequence[int]) -> Engine | None:
        self._splits += 1
        return None if color is None else self._derive("split", members, self._splits, color)

    def shrink(self, exclude: Sequence[int], *, failed: bool) -> Engine:
        key = tuple(exclude)
        # A survivor that is waiting for this rank in a call would otherwise never get here.
        for rank in () if failed else key:
            self._c.pyncclHostNoteLoss(ctypes.c_void_p(self.comm), rank)
        members = [rank for rank in range(self.size) if rank not in key]
        child = self._derive("shrink", members, key, self._shrinks[key])
        self._shrinks[key] += 1
        return child


def never_joined(ranks: Sequence[int]) -> PeerLostError:
    return PeerLostError(f"{name_ranks(ranks)} left before the new communicator was made.", ranks)
