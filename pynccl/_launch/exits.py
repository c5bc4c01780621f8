"""What a rank tells its launcher when it ends badly, so that the job ends too."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import select
import socket
import sys

from .._errors import PeerLostError
from .._process import on_abandon
from . import notices
from .launchers import Job


@functools.cache  # once for each job, however often init is called
def watch(job: Job) -> None:
    atexit.register(_at_exit, job, os.getpid())
    on_abandon(abort_mpi_at_exit)


def abort_mpi_at_exit() -> None:
    """Have mpi4py end with MPI_Abort. MPI_Finalize would wait for ranks that wait for this one."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def _at_exit(job: Job, pid: int) -> None:
    error = _uncaught_exception()
    if error is None or os.getpid() != pid or job.size == 1:
        return
    if "mpi4py.MPI" in sys.modules:
        abort_mpi_at_exit()
    elif job.launcher == "Hydra":
        with contextlib.suppress(OSError, KeyError, ValueError):
            _make_hydra_care(job)
    if job.launcher == "pynccl run" and (lost := lost_ranks(error)) is not None:
        with contextlib.suppress(OSError):
            notices.report_follow_on(job.key, job.rank, lost)


def _make_hydra_care(job: Job) -> None:
    """Hydra ignores a bad exit code, unless the process has said hello and not goodbye in PMI."""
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


def _uncaught_exception() -> BaseException | None:
    """The exception that is ending the interpreter. Unlike a hook, this cannot be replaced."""
    traceback = getattr(sys, "last_traceback", None)
    # Prompts and test runners store exceptions there too, but catch them below the top frame.
    if traceback is None or traceback.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return sys.last_value
