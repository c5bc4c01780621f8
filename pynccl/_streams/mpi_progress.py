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
from .._stopwatch import poll_until

_PROBES, _SECONDS = 500, 0.002  # at most, for each look that a long wait takes
_RARE_TAG = 32767  # a probe that finds a message moves nothing
_FINALIZE_WAIT = 5.0  # at most, since a slow signal handler may hold up a thread that is probing

# The threads that are probing. A lock would not do: a wait that it blocked would miss its deadline.
_probing: list[int] = []
_is_stopped = False  # MPI is being finalized, or belongs to the parent of this forked process


def let_mpi_move() -> None:
    _probing.append(thread := threading.get_ident())
    try:
        if (mpi := guarded_mpi()) is None:
            return
        until = time.monotonic() + _SECONDS
        for _ in range(_PROBES):
            if _is_stopped:  # Python runs no signal handler between this test and the probe
                return
            mpi.COMM_WORLD.Iprobe(tag=_RARE_TAG)
            if time.monotonic() > until:
                return
    finally:
        _probing.remove(thread)


def guarded_mpi() -> Any:
    """mpi4py's module if this thread may call MPI, or None. Also sets up `_stop_at_finalize`."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if _is_stopped or not hasattr(mpi, "Is_finalized"):  # it may be half imported
        return None
    if is_own_thread(threading.current_thread().name):  # those run on while the process exits
        return None
    if not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    level = mpi.Query_thread()
    is_free = level < mpi.THREAD_SERIALIZED or threading.active_count() == 1
    if level != mpi.THREAD_MULTIPLE and not (is_free and mpi.Is_thread_main()):
        return None
    _stop_at_finalize(mpi)
    return mpi


@functools.cache
def _stop_at_finalize(mpi: Any) -> None:
    """A probe during or after another thread's MPI_Finalize would abort the job.

    The first thing that MPI_Finalize does is to delete the attributes of COMM_SELF.
    """

    def stop(*_: object) -> None:
        global _is_stopped
        _is_stopped = True
        own = _probing.count(threading.get_ident())  # a signal handler may finalize in mid-probe
        poll_until(lambda: len(_probing) == own, _FINALIZE_WAIT)

    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=stop), None)


def _stop_in_child() -> None:
    global _is_stopped
    _is_stopped = "mpi4py.MPI" in sys.modules


os.register_at_fork(after_in_child=_stop_in_child)
