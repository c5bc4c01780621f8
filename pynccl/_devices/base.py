"""The interface of a device. Streams, events and memory are plain integers here."""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias

from .. import _glue
from .._errors import Error

MemoryKind: TypeAlias = Literal["device", "pinned", "registrable"]

_FORKED = (
    "this stream or array belongs to the process that this one was forked from; "
    "start workers with multiprocessing's 'spawn' method"
)


class Forked:
    """Takes a library's place in a forked child, where its threads and handles do not exist."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Error(_FORKED)


class Runtime(_glue.Runtime, abc.ABC):
    """One device. Nothing here waits for a stream, except `wait_event`.

    Launches do not go through these methods. A subclass looks up the driver's functions, and
    stores their addresses in the fields that src/glue/core.h names after them.
    """

    name: str  # "cpu" or "cuda:0"
    index: int
    is_gpu: bool
    priority_range: tuple[int, int]  # least and most urgent

    def __init__(self) -> None:
        # Finalizers only queue: they can run under any lock, and on any thread.
        self.garbage: collections.deque[tuple[Callable[[int], None], int]] = collections.deque()
        self.busy = set()
        self.pool: Any = None  # set by the layer that caches memory

    def poll(self) -> bool:
        """Retire the tasks that are over, on all queues. Returns whether none is left."""
        for queue in self.busy.copy():
            queue.poll()
        return not self.busy

    def raise_error(self, function: str, code: int) -> NoReturn:
        """A function that the C has called has failed."""
        raise Error(_FORKED) if self.forked else self.error_for(function, code)

    @abc.abstractmethod
    def error_for(self, function: str, code: int) -> Error: ...

    def collect(self) -> None:
        """Destroy the streams and stamps that were dropped."""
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
    def stamp(self, stream: int) -> int:
        """Queue a reading of the device's clock."""

    @abc.abstractmethod
    def elapsed_ms(self, first: int, second: int) -> float:
        """The time between two stamps that their streams have passed."""

    @abc.abstractmethod
    def destroy_stamp(self, stamp: int) -> None: ...

    def idle(self, stream: int) -> bool:
        """False if the stream has unfinished work that other libraries may have queued."""
        return True

    def graph_wait(self, stream: int, stamp: int) -> None:
        """Make each replay of the graph that the stream captures wait for a stamp outside it."""
        raise NotImplementedError

    @abc.abstractmethod
    def disown(self) -> None:
        """This is a forked child, where the device's threads and handles do not exist."""
