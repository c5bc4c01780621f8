"""The interface of a device. Streams, events and memory are plain integers here."""

from __future__ import annotations

import abc
import collections
import ctypes
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias

from .._errors import Error

MemoryKind: TypeAlias = Literal["device", "pinned", "registrable"]


class FoldJob(ctypes.Structure):
    """`struct fold_job` of src/fold/job.h."""

    _fields_ = (
        ("out", ctypes.c_void_p),
        ("rows", ctypes.c_void_p),
        ("count", ctypes.c_ulonglong),
        ("stride", ctypes.c_ulonglong),
        ("scale", ctypes.c_double),
        ("n", ctypes.c_int),
        ("type", ctypes.c_int),
        ("op", ctypes.c_int),
        ("prefixes", ctypes.c_int),
    )


class Forked:
    """Takes a library's place in a forked child, where its threads and handles do not exist."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Error(
            "this stream or array belongs to the process that this one was forked from; "
            "start workers with multiprocessing's 'spawn' method"
        )


class Runtime(abc.ABC):
    """One device. Nothing here waits for a stream, except `wait_event`."""

    name: str  # "cpu" or "cuda:0"
    index: int
    is_gpu: bool
    priority_range: tuple[int, int]  # least and most urgent

    def __init__(self) -> None:
        # Finalizers only queue: they can run under any lock, and on any thread.
        self.garbage: collections.deque[tuple[Callable[[int], None], int]] = collections.deque()
        self.forked = False
        self.pool: Any = None  # set by the layer that caches memory

    def collect(self) -> None:
        """Destroy the streams and events that were dropped."""
        while self.garbage:
            try:
                destroy, handle = self.garbage.popleft()
            except IndexError:  # another thread was faster
                return
            destroy(handle)

    @abc.abstractmethod
    def create_stream(self, priority: int) -> int: ...

    @abc.abstractmethod
    def destroy_stream(self, stream: int) -> None: ...

    @abc.abstractmethod
    def stream_wait(self, stream: int, event: int) -> None: ...

    @abc.abstractmethod
    def create_event(self) -> int: ...

    @abc.abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abc.abstractmethod
    def record(self, event: int, stream: int) -> None: ...

    @abc.abstractmethod
    def wait_event(self, event: int, seconds: float) -> bool:
        """Whether the event fires within `seconds`, which may be 0."""

    @abc.abstractmethod
    def stamp(self, stream: int) -> int:
        """Queue a reading of the device's clock."""

    @abc.abstractmethod
    def elapsed_ms(self, first: int, second: int) -> float:
        """The time between two stamps that their streams have passed."""

    @abc.abstractmethod
    def destroy_stamp(self, stamp: int) -> None: ...

    @abc.abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None: ...

    @abc.abstractmethod
    def memset(self, target: int, pattern: bytes, count: int, stream: int) -> None:
        """Repeat a pattern of 1, 2 or 4 bytes."""

    @abc.abstractmethod
    def fold(self, job: FoldJob, stream: int) -> None: ...

    @abc.abstractmethod
    def entry_points(self) -> dict[str, int]:
        """The addresses that the C hot path needs, by their names in its `struct port`."""

    def capturing(self, stream: int) -> bool:
        """Whether the stream is being captured into a CUDA graph."""
        return False

    def idle(self, stream: int) -> bool:
        """False if the stream has unfinished work that other libraries may have queued."""
        return True

    def graph_wait(self, stream: int, stamp: int) -> None:
        """Make each replay of the graph that the stream captures wait for a stamp outside it."""
        raise NotImplementedError

    @abc.abstractmethod
    def disown(self) -> None:
        """This is a forked child, where the device's threads and handles do not exist."""
