"""What must happen when the process exits or forks."""

from __future__ import annotations

import atexit
import contextlib
import os
import traceback
from collections.abc import Callable
from typing import Protocol

from . import _ending, _glue


class OpenComm(Protocol):
    """An open communicator."""

    def leave(self, *, crashed: bool) -> None:
        """The process is exiting."""

    def disown(self) -> None:
        """This is a forked child, and the communicator is the parent's."""


open_comms: dict[OpenComm, None] = {}  # an ordered set

# Buffers of calls that were given up while a library could still write to them.
leaked: list[object] = []

# How long MPI_Finalize may take, if MPI has requests that will never finish.
finalize_limit: float | None = None

_exit_waits: list[Callable[[], None]] = []
_last_hooks: list[Callable[[int], None]] = []


def before_exit(wait: Callable[[], None]) -> None:
    """Wait for something that goes on in the background, unless the process ends by an error."""
    _exit_waits.append(wait)


def after_closing(hook: Callable[[int], None]) -> None:
    """Call `hook` with the exit status, once the exit has closed the communicators."""
    _last_hooks.append(hook)


def abandon_mpi(patience: float = 0) -> None:
    """MPI has a request that will never finish, perhaps because another rank hangs.

    At exit, the other ranks get `patience` seconds to end too. With 0, MPI is not finalized at all.
    """
    global finalize_limit
    finalize_limit = patience if finalize_limit is None else min(finalize_limit, patience)


def is_own_thread(name: str) -> bool:
    """Whether it is a worker or a watcher. Those run none of the user's code."""
    return name.startswith("pynccl-w")


def leave_all(status: int) -> int:
    """Close the communicators, or abort them after a failure. Returns the exit status then."""
    for comm in reversed(list(open_comms)):
        try:
            comm.leave(crashed=status != 0)
        except BaseException:
            traceback.print_exc()
            if not status:
                _glue.fail_at_exit()
                status = 1
    return status


@atexit.register
def _at_exit() -> None:
    status = leave_all(_ending.status())
    with contextlib.suppress(KeyboardInterrupt):
        while _exit_waits and not status:
            _exit_waits.pop()()
    while _last_hooks:
        _last_hooks.pop()(status)


def _disown_all() -> None:
    for comm in list(open_comms):
        comm.disown()
    leaked.append(list(open_comms))
    open_comms.clear()
    _last_hooks.clear()
    _exit_waits.clear()


os.register_at_fork(after_in_child=_disown_all)
