"""Starting MPI through mpi4py, and making sure that it is the launcher's MPI."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .._errors import Error
from .._stopwatch import LONGEST_GAP
from .launchers import UNKNOWN_SIZE, Job

# MPI_Init waits for every rank, holds the GIL and cannot be cancelled, so only another process
# can enforce the deadline. It counts short sleeps, so that a suspension counts as only one.
_WATCHDOG = f"""
import os, select, signal, sys
for _ in range(int(float(sys.argv[1]) / {LONGEST_GAP})):
    if select.select([0], [], [], {LONGEST_GAP})[0]:
        sys.exit()
print(sys.argv[2], file=sys.stderr, flush=True)
os.kill(int(sys.argv[3]), signal.SIGKILL)
"""

_NOT_FOR_MPI = ("pynccl run", "torchrun")
_SAY_SIZE = "pass rank= and size= to init, or set RANK and WORLD_SIZE"


def complete(job: Job, timeout: float, *, wants_mpi: bool) -> Job:
    """The job with what only MPI knows: its size, or that it is not alone after all."""
    if job.size == UNKNOWN_SIZE:
        members = _ask_for_size(job, timeout)
        source = f"{job.source} and MPI's world"
    else:
        if job.size > 1 or job.launcher in (*_NOT_FOR_MPI, "RANK and WORLD_SIZE"):
            return job
        mpi = _start(job, timeout) if wants_mpi else sys.modules.get("mpi4py.MPI")
        if mpi is None or not _is_running(mpi) or mpi.COMM_WORLD.size == 1:
            return job
        job = Job(launcher="MPI", speaks_mpi=True, key=os.environ.get("PYNCCL_JOB", ""))
        members, source = mpi.COMM_WORLD, "MPI's world"
    return replace(job, rank=members.rank, size=members.size, one_machine=False, source=source)


def _ask_for_size(job: Job, timeout: float) -> Any:
    problem = f"init: {job.source} says that this is rank {job.rank}, but not of how many"
    try:
        mpi = _start(job, timeout)
    except Error as error:
        raise Error(f"{problem}. Either {_SAY_SIZE}, or let MPI tell: {error}") from error
    _require_running(mpi)
    members = mpi.COMM_WORLD
    # An MPI that does not understand the launcher gives every process a world of one.
    if members.size == 1 or members.rank != job.rank:
        raise Error(
            f"{problem}. mpi4py, which uses {library_name(mpi)}, makes it rank {members.rank} of "
            f"{members.size}, as it would if it were built for another launcher. Install an mpi4py "
            f"for this one; or, also to run alone, {_SAY_SIZE}."
        )
    return members


def _is_running(mpi: Any) -> bool:
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def _require_running(mpi: Any) -> None:
    if not _is_running(mpi):
        state = "already been finalized" if mpi.Is_finalized() else "not been initialized"
        raise Error(f"MPI has {state}; call pynccl.init() between MPI.Init() and MPI.Finalize()")


def world(job: Job, timeout: float) -> Any:
    """The mpi4py communicator that holds the ranks of `job`. Starts MPI if nobody has."""
    if job.size > 1 and job.launcher in _NOT_FOR_MPI:
        raise Error(
            f"the mpi backend needs ranks that an MPI launcher started, and {job.launcher} "
            "started these. Use mpirun or srun; on one machine, backend='host' works too."
        )
    mpi = _start(job, timeout)
    _require_running(mpi)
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
    if not _is_running(mpi):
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
    waits = job.size != 1 and "mpi4py.MPI" not in sys.modules and timeout < math.inf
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
        f"pynccl: init timed out after {timeout:g} s inside MPI_Init: some rank has not called "
        "init(), and MPI does not say which. MPI_Init cannot be interrupted, so this process is "
        f"ended. {job.describe()}"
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
