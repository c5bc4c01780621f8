"""The doctor's self-test: a few collectives on the backend that a script would get."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

import numpy as np

from ..._devices.device import device_count
from ..._errors import Error
from ..._launch.init import init
from ..._launch.launchers import Job
from ..._launch.spawn import spawn
from .findings import Finding

if TYPE_CHECKING:
    from ..._comm.communicator import Communicator

_TIMEOUT = 60.0
_REMEDIES = {
    "nccl": "run again with NCCL_DEBUG=INFO, and give the output to `pynccl log`",
    "host": "look the message up in docs/troubleshooting.md; if it is not there, please report it",
    "mpi": "see that `mpiexec -n 2 python -m mpi4py.bench helloworld` works",
}
_OUR_FAULT = "this is a fault in pynccl, not in your setup; please report it with this output"


def self_test(job: Job, backend: Finding) -> Finding:
    finding = Finding("Self-test", "", facts={"backend": None, "ranks": 0, "seconds": None})
    name = backend.facts["name"]
    # In a job this rank takes part even if it cannot work, so that the others hear why.
    if backend.status == "problem" and job.size == 1:
        finding.summary = "skipped"
        return finding
    timeout = None if os.environ.get("PYNCCL_TIMEOUT") else _TIMEOUT
    began = time.monotonic()
    try:
        if job.size > 1 or name == "mpi":
            with init(timeout=timeout) as comm:
                name, size = exercise(comm)
        else:
            ranks = device_count() if name == "nccl" else 2
            name, size = spawn(exercise, ranks, timeout=timeout)[0]
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        return finding.flag("problem", why, _remedy(error, name))
    seconds = round(time.monotonic() - began, 2)
    finding.summary = f"passed on {size} {name} rank{'s' * (size > 1)} in {seconds} s"
    finding.facts = {"backend": name, "ranks": size, "seconds": seconds}
    return finding


def _remedy(error: Exception, backend: str | None) -> str:
    if backend is None:
        return "solve the problem above"
    is_expected = isinstance(error, Error | OSError | MemoryError | ValueError)
    return _REMEDIES[backend] if is_expected else _OUR_FAULT


def exercise(comm: Communicator) -> tuple[str, int]:
    """Between them, these use the backend's own reduction, our fold, and send and recv."""
    ranks = np.arange(comm.size)
    values = np.arange(1 << 16) % 251
    checks = {
        "all_reduce": (comm.all_reduce(values + comm.rank), values * comm.size + ranks.sum()),
        "all_reduce with xor": (
            comm.all_reduce(values[:64] + comm.rank, "xor"),
            np.bitwise_xor.reduce(values[:64] + ranks[:, None]),
        ),
        "all_gather": (comm.all_gather(comm.rank), ranks),
        "all_to_all": (
            comm.all_to_all(ranks * comm.size + comm.rank),
            ranks + comm.rank * comm.size,
        ),
    }
    for name, (result, expected) in checks.items():
        if not np.array_equal(result, expected):
            raise Error(f"{name} gave a wrong result on rank {comm.rank}")
    return comm.backend, comm.size
