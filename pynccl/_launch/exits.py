"""What a rank does when its program fails, so that the whole job ends, and with its status."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from .. import _ending, _glue, _process
from .._errors import PeerLostError
from . import notices
from .launchers import Job

_THREAD_GRACE = 5.0  # for the other threads of a program that has failed
# Before MPI_Abort, so that ranks that fail together can all finish their output. A rank that only
# lost another waits longer, so that the job gets the status of the cause.
_ABORT_GRACE, _FOLLOW_ON_GRACE = 0.5, 2.0

_job: Job | None = None  # this process's, if it has other ranks; a forked child has none


def watch(launched: Job) -> None:
    """This process is about to join others."""
    global _job
    if _job is None:
        _process.after_closing(_tell_launcher)
    _job = launched
    _ending.notice_system_exit()
    _wrap_thread_shutdown()


def _forget_job() -> None:
    global _job
    _job = None


os.register_at_fork(after_in_child=_forget_job)


@functools.cache
def _wrap_thread_shutdown() -> None:
    """Python waits for the other threads before it runs any exit handler, maybe for ever.

    It has no public hook before that wait, and its private one comes after that of thread pools.
    """
    join_threads = vars(threading)["_shutdown"]
    vars(threading)["_shutdown"] = functools.partial(_main_thread_ended, join_threads)


def _main_thread_ended(join_threads: Callable[[], None]) -> None:
    status = _ending.status()
    if _job is None or not status or all(each.daemon for each in _other_threads()):
        join_threads()
        return
    _process.leave_all(status)
    if _job.size == 1 or isinstance(_ending.uncaught_exception(), KeyboardInterrupt):
        join_threads()  # no launcher waits for this process, or it has had the signal too
        return

    def expire(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGALRM, expire)
    try:
        signal.setitimer(signal.ITIMER_REAL, _THREAD_GRACE)
        join_threads()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except TimeoutError:
        names = ", ".join(each.name for each in _other_threads() if not each.daemon)
        print(
            f"pynccl: rank {_job.rank} has failed, and after {_THREAD_GRACE:g} s it ends without "
            f"waiting for its threads: {names}",
            file=sys.stderr,
        )


def _other_threads() -> list[threading.Thread]:
    return [each for each in threading.enumerate() if each is not threading.main_thread()]


def _tell_launcher(status: int) -> None:
    assert _job is not None
    lost = lost_ranks(_ending.uncaught_exception())
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        if mpi.COMM_WORLD.size > 1:
            _end_mpi(status, follows_on=lost is not None)
    elif status and _job.size > 1 and _job.launcher == "Hydra":
        with contextlib.suppress(OSError, KeyError, ValueError):
            _start_pmi_session(_job)
    if _job.launcher == "pynccl run" and lost is not None:
        with contextlib.suppress(OSError):
            notices.report_follow_on(_job.key, _job.rank, lost)


def _end_mpi(status: int, *, follows_on: bool) -> None:
    """mpi4py ends with MPI_Finalize, which waits for all ranks, however long they take."""
    from mpi4py.run import set_abort_status

    # MPI may write to these buffers until the end, and Python would free them before that.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_process.leaked))
    limit = _process.finalize_limit
    if status or limit == 0:
        set_abort_status(status or 1)
        _glue.pause_at_exit(_FOLLOW_ON_GRACE if follows_on or not status else _ABORT_GRACE)
    elif limit is not None:
        _glue.limit_exit(
            limit,
            f"pynccl: this rank gave up a call, and the other ranks have not ended {limit:g} s "
            "after it. It leaves without MPI_Finalize, which ends the job.",
        )


def _start_pmi_session(job: Job) -> None:
    """Hydra ignores a bad exit code, unless the process has begun PMI and not finalized it."""
    with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as proxy:
        # A wrapper may have closed the descriptor, and its number may now be something else's.
        if job.starter.startswith(f"{notices.peer_of(proxy)[0]}@"):
            proxy.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
            if select.select([proxy], [], [], 1)[0]:
                proxy.recv(1024)


def lost_ranks(error: BaseException | None) -> list[int] | None:
    """The ranks whose loss led to `error`, or None if it has a cause of its own."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, PeerLostError):
            return error.ranks
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
