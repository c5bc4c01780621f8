"""What must happen when the process exits or forks."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Protocol

from . import _glue


class Resident(Protocol):
    """An open communicator."""

    def leave(self, *, crashed: bool) -> None:
        """The process is exiting."""

    def disown(self) -> None:
        """This is a forked child, and the communicator is the parent's."""


residents: dict[Resident, None] = {}  # an ordered set

# Buffers of calls that were given up while a library could still write to them.
leaked: list[object] = []

_abandon_hooks: list[Callable[[], None]] = []
_mpi_abandoned = False
_exit_waits: list[Callable[[], None]] = []


def before_exit(wait: Callable[[], None]) -> None:
    """Wait for something that goes on in the background, unless the process ends by an error."""
    _exit_waits.append(wait)


def on_abandon(hook: Callable[[], None]) -> None:
    """Run `hook` at exit if MPI has requests that never finish, so that finalize could hang."""
    _abandon_hooks.append(hook)


def abandon_mpi() -> None:
    global _mpi_abandoned
    _mpi_abandoned = True


@atexit.register
def _close_all() -> None:
    # In an interactive session, the last exception is not what ended it.
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for resident in reversed(list(residents)):
        try:
            resident.leave(crashed=crashed)
        except BaseException:
            traceback.print_exc()
            _glue.fail_at_exit()
            crashed = True
    with contextlib.suppress(KeyboardInterrupt):
        while _exit_waits and not crashed:
            _exit_waits.pop()()
    if _mpi_abandoned:
        for hook in _abandon_hooks:
            hook()


def _disown_all() -> None:
    for resident in list(residents):
        resident.disown()
    leaked.append(list(residents))
    residents.clear()
    _abandon_hooks.clear()
    _exit_waits.clear()


os.register_at_fork(after_in_child=_disown_all)
