"""The interface of an engine: one rank's end of a communicator."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from .._errors import Error
from .._glue import Launch
from .._plan import Capabilities, Native


class Operation(NamedTuple):
    """A planned call, with its buffers."""

    native: Native
    source: int
    target: int
    label: bytes  # `struct label` of src/host/engine.h
    sequence: int


class Batch(NamedTuple):
    """What one communicator launches together."""

    engine: Engine
    stream: int  # on the CPU, 0 means "now, on this thread"
    operations: list[Operation]
    buffers: object  # must stay alive for as long as a library might touch them


class Failure(NamedTuple):
    error: Error
    sequence: int | None  # the first call that it spoiled, if the engine knows


class Stalled(Exception):
    """A library did not return within the deadline."""


class Engine(abc.ABC):
    backend: str
    rank: int
    size: int
    timeout: float
    capabilities: Capabilities
    cancelled = False  # the user has aborted it, so a split or shrink should stop waiting

    def stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise Error(f"the communicator on rank {self.rank}: it was aborted.")

    @abc.abstractmethod
    def launch(self, batches: Sequence[Batch], check: Callable[[], None]) -> None:
        """Launch the batches of this backend's communicators as one group.

        If that means waiting, `check` is called now and then, and may raise to give up.
        """

    def repeater(self, native: Native, label: bytes, *layout: int) -> Launch | None:
        """A shortcut for a call that has been launched before.

        `layout` is the bytes read and written, their alignment, and the in-place offset.
        """
        return None

    @abc.abstractmethod
    def failure(self) -> Failure | None:
        """What has gone wrong in the background, if anything. Cheap, and safe on any thread."""

    def error_for(self, function: str, code: int) -> Error:
        """The exception for a result that a shortcut returned."""
        return Error(f"{function} failed with code {code}")

    def awaited(self) -> str:
        """What is known of the ranks that this one is waiting for."""
        return ""

    @abc.abstractmethod
    def halt(self, gate: AbstractContextManager[object]) -> None:
        """End all work, so that its streams drain. Nobody is launching once `gate` opens."""

    @abc.abstractmethod
    def close(self, *, clean: bool) -> None:
        """Free everything, in bounded time. `clean`: all work is over, and succeeded."""

    @abc.abstractmethod
    def split(self, color: int | None, members: Sequence[int]) -> Engine | None:
        """Every rank calls this. `members` are the ranks of this color, in their new order."""

    @abc.abstractmethod
    def shrink(self, exclude: Sequence[int], *, failed: bool) -> Engine:
        """Only the ranks that remain call this."""

    def register(self, address: int, nbytes: int, *, symmetric: bool) -> Callable[[], None]:
        """Register memory, and return the function that undoes it."""
        return lambda: None
