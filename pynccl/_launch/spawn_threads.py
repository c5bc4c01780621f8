"""The ranks of `spawn` as threads of this process."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._comm.communicator import abort_family
from .._comm.connect import connect, make_id
from .._devices.device import Device
from .._errors import Error
from . import choice
from .exits import lost_ranks
from .init import backend_in_one_process, prepare_in_one_process
from .settings import Settings

if TYPE_CHECKING:
    from .._comm.communicator import Communicator

_TICK = 0.05
_GRACE = 0.2  # for ranks to notice the abort, and again for them to notice _Stopped


class _Stopped(BaseException):
    """Raised inside a rank that goes on computing after another has failed."""


def run_in_threads(
    fn: Callable[..., Any], size: int, args: tuple[Any, ...], settings: Settings
) -> list[Any]:
    backend = backend_in_one_process("spawn", settings)
    devices = [choice.choose_device(backend, settings, rank) for rank in range(size)]
    prepare_in_one_process("spawn", backend, devices, settings)
    return _RankThreads(fn, args, backend, devices, settings).run()


class _RankThreads:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        backend: str,
        devices: list[Device],
        settings: Settings,
    ) -> None:
        self._fn, self._args = fn, args
        self._backend, self._devices, self._options = backend, devices, settings.options
        self._size = len(devices)
        self._id = make_id(backend)
        self._results: list[Any] = [None] * self._size
        self._failures: dict[int, BaseException] = {}  # in the order in which they happened
        self._comms: dict[int, Communicator] = {}
        self._threads: list[threading.Thread] = []
        self._stopping = False

    def run(self) -> list[Any]:
        try:
            for rank in range(self._size):
                self._start(rank)
            for thread in self._threads:
                while thread.is_alive() and not self._failures:
                    thread.join(_TICK)
        except BaseException:
            self._stop()
            raise
        if not self._failures:
            return self._results
        # Taken now, because stopping the others makes them fail too.
        failures = list(self._failures.items())
        self._stop()
        rank, error = next((each for each in failures if lost_ranks(each[1]) is None), failures[0])
        if isinstance(error, SystemExit):
            raise Error(f"spawn: rank {rank} called sys.exit({error.code!r})") from error
        error.add_note(f"Raised on rank {rank} of {self._size} in pynccl.spawn.")
        raise error

    def _start(self, rank: int) -> None:
        name = f"pynccl rank {rank}"
        thread = threading.Thread(target=self._run_rank, args=(rank,), name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise Error(f"spawn: cannot start rank {rank} of {self._size}: {error}") from error
        self._threads.append(thread)

    def _run_rank(self, rank: int) -> None:
        with contextlib.suppress(_Stopped):
            try:
                self._work(rank)
            except BaseException as error:
                self._failures.setdefault(rank, error)

    def _work(self, rank: int) -> None:
        with connect(
            self._backend,
            self._devices[rank],
            rank=rank,
            size=self._size,
            local_rank=rank,
            options=self._options,
            unique_id=self._id,
        ) as comm:
            self._comms[rank] = comm
            try:
                if self._stopping:
                    raise _Stopped
                self._results[rank] = self._fn(comm, *self._args)
            except BaseException as error:
                self._failures[rank] = error  # before the abort, which makes the others fail
                raise

    def _stop(self) -> None:
        """A thread inside a long call into C cannot be stopped; it ends when that returns."""
        self._stopping = True
        for comm in list(self._comms.values()):
            abort_family(comm)  # a rank may wait in one that it split off
        self._join(_GRACE)
        for rank, thread in enumerate(self._threads):
            if thread.ident is not None and thread.is_alive() and rank not in self._failures:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident), ctypes.py_object(_Stopped)
                )
        self._join(_GRACE)

    def _join(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(end - time.monotonic(), 0))
