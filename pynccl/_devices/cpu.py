"""The CPU as a device. Its streams are threads of the host library; stream 0 means "now"."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from .. import _glue, nccl
from .._errors import Error
from .base import Forked, Runtime

_Callback = ctypes.CFUNCTYPE(None, c_size_t)

# What the host library exports beside NCCL's calls, less the prefix: result, then arguments.
_EXTENSIONS: dict[str, tuple[Any, ...]] = {
    "StreamCreate": (c_void_p,),
    "StreamDestroy": (None, c_void_p),
    "Stamp": (c_int, c_void_p, c_void_p),
    "Callback": (c_int, _Callback, c_size_t, c_void_p),
    "VectorCode": (c_char_p,),
    "OnWait": (None, c_void_p),
    "CommInit": (c_int, c_void_p, c_int, c_char_p, c_int, c_double),
    "Excuse": (None, c_void_p, c_uint64, c_char_p),
    "ReportFailure": (None, c_void_p, c_void_p),
    "ReportRank": (None, c_void_p, c_int, c_void_p),
}

# The functions that it has in CUDA's own form, less the prefix.
_LIKE_CUDA = """
    StreamWaitEvent EventCreate EventRecord EventQuery MemcpyAsync
    MemsetD8Async MemsetD16Async MemsetD32Async
"""


@functools.cache
def library() -> nccl.Library:
    """The host library, behind the same binding as NCCL."""
    loaded = nccl.load_host()
    for name, (result, *arguments) in _EXTENSIONS.items():
        function = getattr(loaded.cdll, f"pyncclHost{name}")
        function.restype, function.argtypes = result, arguments
    loaded.cdll.pyncclHostOnWait(_glue.SIGNAL_HOOK)
    return loaded


def address_of(name: str) -> int:
    """Of one of the host library's own functions."""
    return ctypes.cast(getattr(library().cdll, f"pyncclHost{name}"), c_void_p).value or 0


class CpuRuntime(Runtime):
    name = "cpu"
    index = 0
    is_gpu = False
    priority_range = (0, 0)  # every stream has a thread to itself, and the kernel shares the cores

    def __init__(self) -> None:
        super().__init__()
        self._c: Any = library().cdll
        self._stamps: dict[int, c_double] = {}
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._numbers = itertools.count()
        self._trampoline = _Callback(lambda number: self._callbacks.pop(number)())
        for name in ("Fold", "StridedCopy", "Elementwise", "EventWait"):
            setattr(self, f"pyncclHost{name}", address_of(name))
        for name in _LIKE_CUDA.split():
            setattr(self, f"cu{name}", address_of(name))

    def error_for(self, function: str, code: int) -> Error:
        return Error("could not queue work on a CPU stream: out of memory or threads")

    def disown(self) -> None:
        self._c, self.forked = Forked(), True

    @property
    def vector_code(self) -> str:
        return str(self._c.pyncclHostVectorCode().decode())

    def create_stream(self, priority: int) -> int:
        stream: int | None = self._c.pyncclHostStreamCreate()
        if not stream:
            raise MemoryError("could not make a CPU stream")
        return stream

    def destroy_stream(self, stream: int) -> None:
        self._c.pyncclHostStreamDestroy(stream)

    def stamp(self, stream: int) -> int:
        cell = c_double(-1.0)
        address = ctypes.addressof(cell)
        self._stamps[address] = cell
        if code := self._c.pyncclHostStamp(address, stream):
            self.raise_error("pyncclHostStamp", code)
        return address

    def elapsed_ms(self, first: int, second: int) -> float:
        return 1e3 * (self._stamps[second].value - self._stamps[first].value)

    def destroy_stamp(self, stamp: int) -> None:
        del self._stamps[stamp]

    def call_back(self, function: Callable[[], None], stream: int) -> None:
        """Run a Python function on the stream's thread. It must not raise."""
        number = next(self._numbers)
        self._callbacks[number] = function
        if code := self._c.pyncclHostCallback(self._trampoline, number, stream):
            self.raise_error("pyncclHostCallback", code)
