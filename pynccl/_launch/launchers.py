"""Which launcher started this process, and what it says about the job."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from .._errors import Error

Environment = Mapping[str, str]

# Slurm numbers its batch, extern and interactive steps from the top of the 32-bit range.
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Job:
    """This process's place in a job. The defaults describe a process that runs alone."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int | None = None
    one_machine: bool = False  # true only where the launcher says so
    speaks_mpi: bool = False
    key: str = ""  # the same on every rank, and as unlike other jobs' as the launcher allows
    starter: str = ""  # tells jobs on one machine apart where `key` cannot
    master: tuple[str, int] | None = None  # rank 0's host, and the first port it may listen on


def detect(environment: Environment | None = None) -> Job:
    """Read the job from the variables of the innermost launcher."""
    environment = os.environ if environment is None else environment
    found = [each for each in _LAUNCHERS if all(environment.get(name) for name in each.required)]
    found = [each for each in found if each is not _SLURM or _in_slurm_step(environment)]
    if _BY_HAND in found:
        # Scripts copy their launcher's numbers there for PyTorch, but the launcher knows more.
        sizes = [environment[each.required[1]] for each in found if each is not _BY_HAND]
        if environment["WORLD_SIZE"] in sizes:
            found.remove(_BY_HAND)
    if not found:
        return Job(key=environment.get("PYNCCL_JOB", ""))
    launcher = found[0]
    if len(found) > 1:  # min() keeps the first of equals, so the table's order breaks ties
        launcher = min(found, key=lambda each: _origin(each, environment)[0])
    job = launcher.read(environment)
    if job.rank >= job.size:
        rank, size = launcher.required[:2]
        raise Error(
            f"{rank}={job.rank} does not fit {size}={job.size}: ranks count from 0 to size - 1. "
            "Unset both if they were not meant for this process."
        )
    return job


def _number(environment: Environment, name: str) -> int:
    text = environment[name]
    if not re.fullmatch(r"[0-9]{1,10}", text.strip()):
        raise Error(
            f"{name}={text!r} must be a whole number, as a launcher sets it. "
            "Unset it if it was not meant for this process."
        )
    return int(text)


def _optional_number(environment: Environment, name: str) -> int | None:
    return _number(environment, name) if environment.get(name) else None


def _job(
    environment: Environment, launcher: str, names: tuple[str, str, str, str], *key: str
) -> Job:
    """The part that all launchers share. `names`: rank, size, local rank and local size."""
    rank, size = _number(environment, names[0]), _number(environment, names[1])
    return Job(
        launcher=launcher,
        rank=rank,
        size=size,
        local_rank=_optional_number(environment, names[2]),
        one_machine=size == 1 or _optional_number(environment, names[3]) == size,
        key="\n".join([launcher, *(environment.get(name, "") for name in ("PYNCCL_JOB", *key))]),
        master=_master(environment),
    )


def _master(environment: Environment) -> tuple[str, int] | None:
    host, port = environment.get("MASTER_ADDR"), _optional_number(environment, "MASTER_PORT")
    if not host or port is None:
        return None
    if not 0 < port < 65535:
        raise Error(f"MASTER_PORT={port} must be a port from 1 to 65534")
    return host.strip("[]"), port + 1  # MASTER_PORT itself belongs to PyTorch's store


def _read_pynccl(environment: Environment) -> Job:
    job = _job(environment, "pynccl run", ("PYNCCL_RANK", "PYNCCL_SIZE", "", ""))
    return replace(job, one_machine=True, key=environment["PYNCCL_JOB"], master=None)


def _read_torchrun(environment: Environment) -> Job:
    has_agent = bool(environment.get("TORCHELASTIC_RUN_ID"))
    job = _job(
        environment,
        "torchrun" if has_agent else "RANK and WORLD_SIZE",
        ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"),
    )
    if environment.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        job = replace(job, one_machine=True)
    # The run id is often "none" and the port the default, but each job has its own agent.
    return replace(job, starter=_origin(_TORCHRUN, environment)[1]) if has_agent else job


def _read_open_mpi(environment: Environment) -> Job:
    prefix = "OMPI_COMM_WORLD_"
    job = _job(
        environment,
        "Open MPI",
        (prefix + "RANK", prefix + "SIZE", prefix + "LOCAL_RANK", prefix + "LOCAL_SIZE"),
        *("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
    )
    return replace(job, speaks_mpi=True)


def _read_pmi(environment: Environment) -> Job:
    name = "Hydra" if "MPI_LOCALRANKID" in environment else "PMI"
    names = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    job = _job(environment, name, names, "PMI_JOBID")
    # Hydra gives no job id, but it starts one proxy per job on each machine.
    return replace(job, speaks_mpi=True, starter=_origin(_PMI, environment)[1])


def _read_slurm(environment: Environment) -> Job:
    job = _job(
        environment,
        "srun",
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
        *("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    )
    master = job.master
    if master is None and (nodes := environment.get("SLURM_STEP_NODELIST")):
        job_id = _optional_number(environment, "SLURM_JOB_ID") or 0
        step = _optional_number(environment, "SLURM_STEP_ID") or 0
        # Below the kernel's ephemeral ports, and different for steps that run side by side.
        master = first_slurm_host(nodes), 20000 + (job_id * 101 + step * 8) % 9000
    one_machine = job.size == 1 or environment.get("SLURM_STEP_NUM_NODES") == "1"
    return replace(job, one_machine=one_machine, master=master)


def _in_slurm_step(environment: Environment) -> bool:
    """A batch script or salloc's shell has a task count too, though only one process runs."""
    step = environment.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_SLURM_STEP


def first_slurm_host(nodes: str) -> str:
    """The first host of a Slurm host list: "gpu[07-09,12],login" gives "gpu07"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


@dataclass(frozen=True)
class _Launcher:
    required: tuple[str, ...]  # rank, size, and whatever else marks this launcher
    read: Callable[[Environment], Job]
    identity: tuple[str, ...] = ()  # optional variables that differ between its jobs


_BY_HAND = _Launcher(("RANK", "WORLD_SIZE"), _read_torchrun)
_TORCHRUN = _Launcher(
    (*_BY_HAND.required, "TORCHELASTIC_RUN_ID"), _read_torchrun, ("TORCHELASTIC_ERROR_FILE",)
)
_SLURM = _Launcher(
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), _read_slurm, ("SLURM_JOB_ID", "SLURM_STEP_ID")
)
_PMI = _Launcher(("PMI_RANK", "PMI_SIZE"), _read_pmi, ("PMI_FD", "PMI_PORT"))

# In the order in which they usually nest, innermost first. srun can set PMI's variables too.
_LAUNCHERS = (
    _Launcher(("PYNCCL_RANK", "PYNCCL_SIZE", "PYNCCL_JOB"), _read_pynccl),
    _TORCHRUN,
    _BY_HAND,
    _Launcher(
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), _read_open_mpi, ("PMIX_NAMESPACE",)
    ),
    _Launcher((*_PMI.required, "MPI_LOCALRANKID"), _read_pmi, _PMI.identity),
    _SLURM,
    _PMI,
)


def _origin(launcher: _Launcher, environment: Environment) -> tuple[int, str]:
    """How many generations up the launcher's variables were set, and by which process.

    Variables are inherited, so the environment alone cannot say which of two launchers is the
    inner one. The launcher is the nearest ancestor that did not itself start with these values.
    """
    names = launcher.required + launcher.identity
    ours = {os.fsencode(f"{name}={environment[name]}") for name in names if name in environment}
    generation = 0
    for generation, (process, variables) in enumerate(_ancestors()):
        if not ours <= variables:
            return generation, process
    return generation + 1, ""


def _ancestors() -> Iterator[tuple[str, set[bytes]]]:
    """From the parent up: a name that is never reused, and the variables it started with."""
    pid = os.getppid()
    while pid > 0:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            return
        try:
            with open(f"/proc/{pid}/environ", "rb") as file:
                variables = set(file.read().split(b"\0"))
        except OSError:  # another user's process, such as slurmstepd
            variables = set()
        parent, start_time = int(fields[1]), int(fields[19])
        yield f"{pid}@{start_time}", variables
        pid = parent
