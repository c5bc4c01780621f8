"""The CUDA graphs that hold a communicator's calls, for as long as they exist.

NCCL cannot free a communicator before they are gone, and their arrays must not be freed either.
CUDA says when that is through a user object, which a graph shares with its executable copies.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from .. import _glue
from .._devices import cuda_driver
from .._devices.cuda import CudaRuntime

_NO_DESTRUCTOR_SYNC = 1
_MOVE_REFERENCE = 1

_numbers = itertools.count(1)
_on_end: dict[int, Callable[[], None]] = {}  # by the number that CUDA hands to the destructor


class Operand(NamedTuple):
    """The key under which a captured call's buffer is held."""

    address: int
    nbytes: int
    written: bool


class Captures:
    """`on_end` gets what was held for each graph that is destroyed, before the next launch."""

    def __init__(self, runtime: CudaRuntime, on_end: Callable[[object], None]) -> None:
        self._runtime, self._on_end = runtime, on_end
        self._held: dict[int, dict[object, object]] = {}  # by CUDA's number for the capture

    def held_by(self, stream: int) -> dict[object, object]:
        """What is put in here lives as long as the graph that the stream is capturing."""
        status, capture, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
        with self._runtime:
            answers = map(ctypes.byref, (status, capture, graph))
            _call("cuStreamGetCaptureInfo", ctypes.c_void_p(stream), *answers, None, None)
            if capture.value not in self._held:
                number, watcher = next(_numbers), ctypes.c_void_p()
                destructor = ctypes.c_void_p(number), ctypes.c_void_p(_glue.graph_destructor())
                _call(
                    "cuUserObjectCreate", ctypes.byref(watcher), *destructor, 1, _NO_DESTRUCTOR_SYNC
                )
                _call("cuGraphRetainUserObject", graph, watcher, 1, _MOVE_REFERENCE)
                _on_end[number] = functools.partial(self._end, capture.value)
        return self._held.setdefault(capture.value, {})

    def _end(self, capture: int) -> None:
        self._on_end(self._held.get(capture))
        self._held.pop(capture, None)

    def results(self) -> list[_glue.Buffer]:
        """The buffers that replays write to."""
        held = [item for graph in list(self._held.values()) for item in graph.copy().items()]
        return [cast(_glue.Buffer, b) for key, b in held if type(key) is Operand and key.written]

    def alive(self) -> bool:
        notice_ends()
        return bool(self._held)


def notice_ends() -> None:
    """Let go of what was held for the graphs that have been destroyed since the last call."""
    while number := _glue.take_ended_graph():
        _on_end.pop(number, lambda: None)()


@functools.cache
def _function(name: str) -> Any:
    """As CUDA 12.0 has it. cuda-python's cuStreamGetCaptureInfo changes with its version."""
    address, _ = cuda_driver.call("cuGetProcAddress", name.encode(), 12000, 0)
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def _call(name: str, *arguments: object) -> None:
    if code := _function(name)(*arguments):
        raise cuda_driver.error_for(name, code)
