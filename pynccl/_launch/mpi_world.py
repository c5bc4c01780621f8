"""Starting MPI through mpi4py, and making sure that it is the launcher's MPI."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from .._errors import Error
from .launchers import Job

# MPI_Init waits for every rank, holds the GIL and cannot be cancelled, so only another process
# can enforce the deadline.
_WATCHDOG = """
import os, select, signal, sys
if not select.select([0], [], [], float(sys.argv[1]))[0]:
    print(sys.argv[2], file=sys.stderr, flush=True)
    os.kill(int(sys.argv[3]), signal.SIGKILL)
"""


def world(job: Job, timeout: float) -> Any:
    """The mpi4py communicator that holds the ranks of `job`. Starts MPI if nobody has."""
    if job.size > 1 and job.launcher in ("pynccl run", "torchrun"):
        raise Error(
            f"the mpi backend needs ranks that an MPI launcher started, and {job.launcher} "
            "started these. Use mpirun or srun; on one machine, backend='host' works too."
        )
    mpi = _start(job, timeout)
    if mpi.Is_finalized() or not mpi.Is_initialized():
        state = "already been finalized" if mpi.Is_finalized() else "not been initialized"
        raise Error(f"MPI has {state}; call pynccl.init() between MPI.Init() and MPI.Finalize()")
    if job.size == 1:
        return mpi.COMM_SELF
    if mpi.COMM_WORLD.size != job.size:
        raise _foreign_mpi(mpi, job)
    if mpi.COMM_WORLD.rank != job.rank:
        raise Error(
            f"this is rank {job.rank} of the job but rank {mpi.COMM_WORLD.rank} of MPI's world; "
            "to number the ranks differently, pass mpi_comm=MPI.COMM_WORLD.Split(key=rank)"
        )
    return mpi.COMM_WORLD


def place_in(mpi_comm: Any, launched: Job) -> tuple[int, int]:
    """Check the user's `mpi_comm`, and return this process's rank in it and its size."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(mpi_comm, mpi.Comm):
        raise TypeError(
            "init: mpi_comm must be an mpi4py communicator such as MPI.COMM_WORLD, "
            f"not {type(mpi_comm).__name__}"
        )
    if mpi.Is_finalized() or not mpi.Is_initialized():
        raise Error("init: MPI is not running; call init() between MPI.Init() and MPI.Finalize()")
    if mpi_comm == mpi.COMM_NULL or mpi_comm.Is_inter():
        kind = "COMM_NULL" if mpi_comm == mpi.COMM_NULL else "an intercommunicator"
        raise ValueError(f"init: mpi_comm is {kind}; pass a group that this process belongs to")
    if mpi.COMM_WORLD.size == 1 < launched.size and mpi_comm != mpi.COMM_SELF:
        raise _foreign_mpi(mpi, launched)
    return mpi_comm.rank, mpi_comm.size


def library_name(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def _foreign_mpi(mpi: Any, job: Job) -> Error:
    remedy = "Start the job with that MPI's own mpirun, or install an mpi4py built for this one."
    if job.launcher == "srun":
        remedy = "Give srun the --mpi= that this MPI needs (`srun --mpi=list`), or use its mpirun."
    return Error(
        f"the job has {job.size} ranks (launcher: {job.launcher or 'none'}), but mpi4py, which "
        f"uses {library_name(mpi)}, sees a world of {mpi.COMM_WORLD.size}. {remedy}"
    )


def _start(job: Job, timeout: float) -> Any:
    waits = job.size > 1 and "mpi4py.MPI" not in sys.modules and timeout < math.inf
    try:
        with _watchdog(job, timeout) if waits else contextlib.nullcontext():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError: mpi4py found no libmpi
        raise Error(
            f"mpi4py cannot be loaded: {error}\n"
            "Install it with `pip install mpi4py`, and put your MPI's libraries on LD_LIBRARY_PATH."
        ) from error
    return MPI


@contextlib.contextmanager
def _watchdog(job: Job, timeout: float) -> Iterator[None]:
    message = (
        f"pynccl: init timed out after {timeout:g} s on rank {job.rank} of {job.size}, inside "
        "MPI_Init: some rank has not called init(), and MPI does not say which. "
        "MPI_Init cannot be interrupted, so this process is ended."
    )
    # Importing takes a while on a busy machine, however short the deadline for other ranks is.
    arguments = [str(min(timeout + 5, 1e8)), message, str(os.getpid())]
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHDOG, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()
