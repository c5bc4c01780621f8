"""The interface of an engine: one rank's end of a communicator."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from .. import _glue
from .._errors import Error, name_ranks
from .._plans.steps import Capabilities

SHARED_FAILURE = "a communicator with which it shares resources (splitShare) has failed."


class Operation(NamedTuple):
    """One of NCCL's calls, as the runner hands it to the mpi engine."""

    engine: Any
    task: _glue.Task
    call: _glue.Call  # this and `scratch` own the memory
    stream: int  # 0 for this thread
    sequence: int
    scratch: object
    packed: bytes  # `struct operation` of src/glue/mpi.h


class Report(NamedTuple):
    """What has gone wrong in the background."""

    error: Error
    sequence: int | None  # the first call that it spoiled, if the engine knows


class Stalled(Exception):
    """A library did not return within the deadline."""


def nowhere(rank: int, sequence: int) -> str:
    return ""


class Engine(_glue.Engine, abc.ABC):
    """It sees addresses, never arrays. Its calls are made by src/glue/run.c."""

    backend: str
    rank: int
    size: int
    timeout: float
    capabilities: Capabilities
    # For messages. The second gives " at file.py:12" for a rank's call, if that is known.
    names: Callable[[Iterable[int]], str] = staticmethod(name_ranks)
    site_of: Callable[[int, int], str] = staticmethod(nowhere)
    cancelled = False  # the user has aborted it, so a split or shrink should stop waiting

    def stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise Error(f"the communicator on rank {self.rank}: it was aborted.")

    def run(self, tasks: tuple[_glue.Task, ...], check: Callable[[], object]) -> None:
        """Run tasks whose kind is not in `connected`.

        If that means waiting, `check` is called now and then, and may raise to give up.
        """
        _glue.run(tasks)

    def forget_connections(self) -> None:
        """Calls of a kind that has run before may have to connect anew."""

    def settle(self) -> None:
        """Wait until a communicator that is not `blocking` has launched the latest round."""

    def exchange(self, operations: list[Operation], begun: object) -> None:
        """Run one round of a launch, or finish one that C has begun. Only MPI is asked to."""
        raise NotImplementedError

    @abc.abstractmethod
    def failure(self) -> Report | None:
        """What has gone wrong in the background, if anything. Cheap, and safe on any thread."""

    def raise_error(self, function: str, code: int) -> NoReturn:
        """A function that the runner has called has failed."""
        raise Error(f"{function} failed with code {code}")

    def awaited(self) -> str:
        """What is known of the ranks that this one is waiting for."""
        return ""

    @abc.abstractmethod
    def halt(self, is_safe: Callable[[], bool]) -> None:
        """End all work, so that streams drain. NCCL's is ended only once `is_safe()`."""

    def is_halted_with(self, other: Engine) -> bool:
        """Whether halting that engine also ends this one's work."""
        return False

    def is_stuck(self) -> bool:
        """Whether a thread is blocked inside the library, so that a halt has to wait for it."""
        return False

    def has_graphs(self) -> bool:
        """Whether CUDA graphs hold calls of it, which may run without pynccl's knowledge."""
        return False

    def results_of_graphs(self) -> list[_glue.Buffer]:
        return []

    @abc.abstractmethod
    def close(self, *, clean: bool) -> None:
        """Free everything, in bounded time. `clean`: all work is over, and succeeded."""

    @abc.abstractmethod
    def split(self, color: int | None, members: Sequence[int]) -> Engine | None:
        """Every rank calls this. `members` are the ranks of this color, in their new order."""

    @abc.abstractmethod
    def shrink(self, exclude: Sequence[int], *, failed: bool) -> Engine:
        """Only the ranks that remain call this."""

    def register(self, buffer: _glue.Buffer, *, symmetric: bool) -> Callable[[], None]:
        """Register memory and keep it alive. Returns the function that undoes both."""
        return lambda: None

    def check_suspendable(self) -> None:
        """Raise ValueError if `suspend` cannot work."""

    def suspend(self) -> None:
        """Give the library's GPU buffers back, until `resume`. Every rank calls both."""

    def resume(self) -> None:
        """Undo `suspend`."""
