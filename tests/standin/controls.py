"""Watching and steering the stand-in GPU from inside the process that uses it."""

import ctypes
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from .choice import NEEDS_STANDIN, skip

FOREVER = -1


@dataclass(frozen=True)
class Fault:
    """What happens to a CUDA or NCCL call, named without a suffix such as `_v2`.

    The first `skip` calls pass. Each of the next `repeats` (None: all) stalls for `stall_ms`
    (None: until `Controls.clear_faults`), and then fails with `code`, or goes on if that is 0.

        Fault("ncclGetUniqueId", code=2)
        Fault("ncclCommAbort", stall_ms=None)
    """

    call: str
    code: int = 0
    stall_ms: int | None = 0
    skip: int = 0
    repeats: int | None = 1

    def numbers(self) -> list[int]:
        fields = [self.code, self.stall_ms, self.skip, self.repeats]
        return [FOREVER if field is None else field for field in fields]

    def encode(self) -> str:
        """One word of the variable STANDIN_FAULTS."""
        return ":".join([self.call, *map(str, self.numbers())])


class Usage(NamedTuple):
    """What is alive now, over all devices; and, from `bytes_to_device` on, totals so far."""

    device_bytes: int
    device_allocations: int
    pinned_bytes: int
    pinned_allocations: int
    streams: int
    events: int
    modules: int
    graphs: int
    communicators: int
    registrations: int
    reduction_ops: int
    suspended_communicators: int
    bytes_to_device: int
    bytes_to_host: int
    bytes_within_device: int
    pageable_copies: int


class DriverUsage(Usage):
    """Usage that leaves NCCL out."""

    unknown = property(lambda self: skip(NEEDS_STANDIN))
    communicators = registrations = reduction_ops = suspended_communicators = unknown


class NcclCall(NamedTuple):
    """The arguments of a collective, send or receive. `peer` is also the root; no op is -1."""

    name: str
    sendbuff: int
    recvbuff: int
    count: int  # type: ignore[assignment]
    datatype: int
    op: int
    peer: int
    comm: int
    stream: int


class LoggedCall(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_size_t) for name in ["sendbuff", "recvbuff", "count"]),
        *((name, ctypes.c_int) for name in ["datatype", "op", "peer"]),
        *((name, ctypes.c_size_t) for name in ["comm", "stream"]),
    )


class DriverCalls(Counter[str]):
    """Counts that leave NCCL out, and so cannot say that one of its calls was not made."""

    def __missing__(self, name: str) -> int:
        if name.startswith("nccl"):
            skip(NEEDS_STANDIN)
        return 0


class Controls:
    """The stand-in of this process, which must have been started with `standin.environment()`.

    All instances share one state. Making one also loads the stand-in's libnccl, so that programs
    which prefer an already loaded copy to the wheel's, such as nccl4py, get it.

    NVIDIA's own libnccl cannot be watched or steered. There, what needs that skips the test, and
    `calls` and `usage` show the driver's part only.
    """

    def __init__(self) -> None:
        if "STANDIN_DEVICES" not in os.environ:
            raise RuntimeError("this process was not started with standin.environment()")
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._library = ctypes.CDLL(os.environ["PYNCCL_NCCL_LIBRARY"])
        self.on_wheel = os.getenv("STANDIN_LIBRARY") == "wheel"
        self._cuda.standin_gauge.restype = ctypes.c_longlong
        self._cuda.standin_call_count.restype = ctypes.c_char_p
        if not self.on_wheel:
            self._library.standin_logged_call.restype = ctypes.c_bool
            self._library.standin_last_config.restype = ctypes.c_char_p

    def need_standin_nccl(self) -> None:
        """Skips the test on NVIDIA's own libnccl."""
        if self.on_wheel:
            skip(NEEDS_STANDIN)

    @property
    def _nccl(self) -> ctypes.CDLL:
        self.need_standin_nccl()
        return self._library

    def hold(self, stream: int, *, ms: int | None = None) -> int:
        """Queues work that keeps a stream busy for `ms`, or until released; returns its number.

        `stream` is a raw handle. The default streams 0, 1 and 2 are the current context's.
        """
        number = ctypes.c_longlong()
        duration = FOREVER if ms is None else ms
        code = self._cuda.standin_hold(ctypes.c_void_p(stream), duration, ctypes.byref(number))
        if code:
            raise RuntimeError(f"cannot hold stream {stream:#x}: CUDA error {code}")
        return number.value

    def release(self, hold: int | None = None) -> None:
        """Ends one hold, or all of them."""
        self._cuda.standin_release(ctypes.c_longlong(hold or 0))

    @contextmanager
    def holding(self, stream: int) -> Iterator[None]:
        """Nothing that is queued on the stream inside the block starts before the block ends."""
        hold = self.hold(stream)
        try:
            yield
        finally:
            self.release(hold)

    def calls(self) -> Counter[str]:
        """How often the process has made each CUDA and NCCL call. NCCL's own work adds nothing.

        Calls that the driver stand-in lacks are counted together, as "unsupported".
        """
        counts = self._new_counter()
        count = ctypes.c_longlong()
        while name := self._cuda.standin_call_count(len(counts), ctypes.byref(count)):
            counts[name.decode()] = count.value
        counts += Counter()  # drops the zeros
        return counts

    def _new_counter(self) -> Counter[str]:
        return DriverCalls() if self.on_wheel else Counter()

    @contextmanager
    def counting(self) -> Iterator[Counter[str]]:
        """Gives a counter that, after the block, holds the calls made in it by any thread."""
        before = self.calls()
        made = self._new_counter()
        try:
            yield made
        finally:
            made.update(self.calls() - before)

    def usage(self) -> Usage:
        kind = DriverUsage if self.on_wheel else Usage
        return kind(*map(self._cuda.standin_gauge, range(len(Usage._fields))))

    def nccl_calls(self, count: int) -> list[NcclCall]:
        """The latest `count` (up to 1024) collectives, sends and receives, oldest first."""
        calls: list[NcclCall] = []
        call = LoggedCall()
        while len(calls) < count:
            if not self._nccl.standin_logged_call(ctypes.c_size_t(len(calls)), ctypes.byref(call)):
                break
            numbers = (getattr(call, field) for field in NcclCall._fields[1:])
            calls.append(NcclCall(call.name.decode(), *numbers))
        return calls[::-1]

    def last_nccl_call(self) -> NcclCall:
        return self.nccl_calls(1)[0]

    def last_config(self) -> dict[str, str]:
        """The fields of the latest `ncclConfig_t` that were set and that this version knows."""
        lines = self._nccl.standin_last_config().decode().splitlines()
        return dict(line.split("=", 1) for line in lines)

    def plan(self, fault: Fault) -> None:
        """Replaces the fault planned for that call."""
        if fault.call.startswith("nccl"):
            self.need_standin_nccl()
        self._cuda.standin_plan_fault(fault.call.encode(), *fault.numbers())

    def clear_faults(self) -> None:
        """Forgets every planned fault, and lets stalled calls go on."""
        self._cuda.standin_clear_faults()

    def stalled_threads(self) -> int:
        """How many threads a planned fault is stalling now."""
        return int(self._cuda.standin_stalled_threads())

    def set_async_error(self, code: int = 6, *, comm: int | None = None) -> None:
        """Makes `ncclCommGetAsyncError` give `code`, for one raw handle or all that exist now."""
        if not self._nccl.standin_set_async_error(ctypes.c_void_p(comm), code):
            raise RuntimeError("there is no such communicator")

    def report_remote_errors(self, enabled: bool) -> None:
        """Overrides the `remote_errors` option of `standin.environment`."""
        self._nccl.standin_report_remote_errors(int(enabled))

    def take_violations(self) -> list[str]:
        """The violations since the last call. A correct program has none."""
        lines = ctypes.create_string_buffer(16384)
        self._cuda.standin_take_violations(lines, ctypes.c_size_t(len(lines)))
        return lines.value.decode().splitlines()
