"""Letting the program's own MPI requests move while pynccl waits.

MPI moves them only while it is called, and a peer may need one to end before it makes the call
that this rank is waiting in.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from typing import Any

from .._process import is_own_thread

_PROBES, _SECONDS = 500, 0.002  # at most, for each look that a long wait takes
_RARE_TAG = 32767  # a probe that finds a message moves nothing

_probing = threading.RLock()  # re-entrant, since a signal handler may finalize MPI
_is_stopped = False  # MPI is being finalized, or belongs to the parent of this forked process


def let_mpi_move() -> None:
    mpi: Any = sys.modules.get("mpi4py.MPI")
    with _probing:
        if _is_stopped or not _may_call(mpi):
            return
        _stop_at_finalize(mpi)
    until = time.monotonic() + _SECONDS
    for _ in range(_PROBES):
        with _probing:
            if _is_stopped or time.monotonic() > until:
                return
            mpi.COMM_WORLD.Iprobe(tag=_RARE_TAG)


def _may_call(mpi: Any) -> bool:
    if is_own_thread(threading.current_thread().name):  # those run on while the process exits
        return False
    if not hasattr(mpi, "Is_finalized"):  # it is not imported, or only half
        return False
    if not mpi.Is_initialized() or mpi.Is_finalized():
        return False
    level = mpi.Query_thread()
    is_free = level < mpi.THREAD_SERIALIZED or threading.active_count() == 1
    return bool(level == mpi.THREAD_MULTIPLE or (is_free and mpi.Is_thread_main()))


@functools.cache
def _stop_at_finalize(mpi: Any) -> None:
    """A probe during or after another thread's MPI_Finalize would abort the job.

    The first thing that MPI_Finalize does is to delete the attributes of COMM_SELF.
    """

    def stop(*_: object) -> None:
        global _is_stopped
        _is_stopped = True
        with _probing:  # wait for the probe in progress
            pass

    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=stop), None)


def _stop_in_child() -> None:
    global _is_stopped, _probing
    _is_stopped, _probing = "mpi4py.MPI" in sys.modules, threading.RLock()


os.register_at_fork(after_in_child=_stop_in_child)
