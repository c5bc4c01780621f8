"""Which launcher started this process, and what it says about the job."""

from __future__ import annotations

import os
import re
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._errors import Error
from . import ancestry, slurm

Environment = Mapping[str, str]

UNKNOWN_SIZE = 0
MOST_RANKS = 1 << 19  # the ranks meet in messages of a few MiB, which list them all
MOST_LOCAL_RANKS = 4096  # the host backend's memory grows with their square, to some GB
LOOPBACK = ("localhost", "127.0.0.1", "::1")

# Slurm numbers its batch, extern and interactive steps from the top of the 32-bit range.
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0
_NOT_MEANT = "Unset it if it was not meant for this process."


class Master(NamedTuple):
    """Where the ranks meet over TCP."""

    host: str
    port: int  # the first that the server may listen on
    # Given where `host` is a Slurm node: whether this process is the server. Else rank 0 is.
    is_first_task: bool | None = None


@dataclass(frozen=True)
class Job:
    """This process's place in a job. The defaults describe a process that runs alone."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1  # UNKNOWN_SIZE if only MPI can tell
    local_rank: int | None = None
    one_machine: bool = False  # true only where the launcher says so
    speaks_mpi: bool = False
    key: str = ""  # the same on every rank, and as unlike other jobs' as the launcher allows
    starter: str = ""  # tells jobs on one machine apart where `key` cannot
    master: Master | None = None
    source: str = "no launcher's variables"  # of the rank and size, for messages
    obstacle: str = ""  # why its other ranks will never come, if that is known
    # For ranks that meet by name, whoever started them. `key` is then the name.
    rendezvous: str | None = None

    def describe(self) -> str:
        size = "" if self.size == UNKNOWN_SIZE else f" of {self.size}"
        return f"This is rank {self.rank}{size}, according to {self.source}."


def detect(environment: Environment | None = None) -> Job:
    """Read the job from the variables of the innermost launcher."""
    environment = os.environ if environment is None else environment
    found = _candidates(environment)
    if not found:
        return _alone(environment)
    launcher = found[0]
    if len(found) > 1:  # min() keeps the first of equals, so the table's order breaks ties
        launcher = min(found, key=lambda each: each.origin(environment).generation)
    job = launcher.read(environment)
    if job.rank >= job.size != UNKNOWN_SIZE:
        raise Error(
            f"{launcher.rank}={job.rank} does not fit {launcher.size}={job.size}: ranks count from "
            "0 to size - 1. Unset both if they were not meant for this process."
        )
    return job


def _candidates(environment: Environment) -> list[_Launcher]:
    found = [each for each in _LAUNCHERS if all(environment.get(name) for name in each.required)]
    if _BY_LOCAL_RANK in found and (_BY_HAND in found or environment["WORLD_SIZE"] == "1"):
        found.remove(_BY_LOCAL_RANK)
    sized = [each for each in found if each.size]
    if not sized:
        return found
    if _SLURM in sized and len(sized) > 1 and not _in_slurm_step(environment):
        sized.remove(_SLURM)
    for by_hand in {_BY_HAND, _BY_LOCAL_RANK}.intersection(sized):
        # Scripts copy their launcher's numbers there for PyTorch, but the launcher knows more.
        sizes = [environment[each.size] for each in sized if each is not by_hand]
        if environment["WORLD_SIZE"] in sizes:
            sized.remove(by_hand)
    # A rank alone may have been copied too. One that comes with a job's id is a launcher's.
    return sized + [each for each in found if not each.size and environment.get(each.identity[0])]


def _alone(environment: Environment) -> Job:
    """No launcher gives this process a rank. It must not run alone if one says there are more."""
    job = Job(key=environment.get("PYNCCL_JOB", ""))
    for launcher in (_BY_HAND, _PMI, *_LAUNCHERS):  # the plainest first, of those that share a name
        size = environment.get(launcher.size, "").strip()
        missing = [name for name in launcher.required if not environment.get(name)]
        if missing and size not in ("", "0", "1"):
            if launcher is _SLURM and not _in_slurm_step(environment):
                continue
            obstacle = (
                f"{launcher.size}={reprlib.repr(size)} says that this job has several ranks, but "
                f"{missing[0]} is not set. Set it, or pass rank= and size=, or unset "
                f"{launcher.size} to run alone."
            )
            return replace(job, obstacle=obstacle)
    return job


def _number(environment: Environment, name: str) -> int:
    text = environment[name]
    if not re.fullmatch(r"[0-9]{1,10}", text.strip()):
        raise Error(
            f"{name}={reprlib.repr(text)} must be a whole number of at most 10 digits, as a "
            f"launcher sets it. {_NOT_MEANT}"
        )
    return int(text)


def _optional_number(environment: Environment, name: str) -> int | None:
    return _number(environment, name) if environment.get(name) else None


def _master(environment: Environment) -> Master | None:
    host, port = environment.get("MASTER_ADDR"), _optional_number(environment, "MASTER_PORT")
    if not host or port is None:
        return None
    if not 0 < port < 65535:
        raise Error(f"MASTER_PORT={port} must be a port from 1 to 65534")
    return Master(host.strip("[]"), port + 1)  # MASTER_PORT itself belongs to PyTorch's store


@dataclass(frozen=True)
class _Launcher:
    """The names of a launcher's variables. An empty name stands for one that it lacks."""

    name: str
    rank: str
    size: str
    local_rank: str = ""
    local_size: str = ""
    machines: str = ""  # how many there are
    marks: tuple[str, ...] = ()  # others that must be set for it to be this launcher
    key: tuple[str, ...] = ()  # the same on all ranks of a job, and different for other jobs
    identity: tuple[str, ...] = ()  # different for a job of its kind that is nested in this one
    speaks_mpi: bool = True
    one_starter: bool = False  # on each machine, one process starts all ranks of one job
    adjust: Callable[[Job, Environment], Job] | None = None

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.rank, self.size, *self.marks)))

    def origin(self, environment: Environment) -> ancestry.Origin:
        names = self.required + self.identity
        return ancestry.origin({name: environment[name] for name in names if name in environment})

    def read(self, environment: Environment) -> Job:
        size = _number(environment, self.size) if self.size else UNKNOWN_SIZE
        if self.size and not size:
            raise Error(f"{self.size}=0 leaves room for no rank. {_NOT_MEANT}")
        if size > MOST_RANKS:
            raise Error(f"{self.size}={size} is over the limit of {MOST_RANKS} ranks. {_NOT_MEANT}")
        here = _optional_number(environment, self.local_size)
        variables = " and ".join(filter(None, (self.rank, self.size)))
        job = Job(
            launcher=self.name,
            rank=_number(environment, self.rank),
            size=size,
            local_rank=_optional_number(environment, self.local_rank),
            one_machine=size in (1, here) or environment.get(self.machines) == "1",
            speaks_mpi=self.speaks_mpi,
            key="\n".join(
                [self.name, *(environment.get(n, "") for n in ("PYNCCL_JOB", *self.key))]
            ),
            starter=self.origin(environment).process if self.one_starter else "",
            master=_master(environment),
            source=variables if variables == self.name else f"{variables} ({self.name})",
        )
        return job if self.adjust is None else self.adjust(job, environment)


def _adjust_pynccl(job: Job, environment: Environment) -> Job:
    return replace(job, one_machine=True, key=environment["PYNCCL_JOB"], master=None)


def _adjust_torchrun(job: Job, environment: Environment) -> Job:
    if job.one_machine:
        return job
    # Node 0 may call itself localhost while the others use its name, as PyTorch allows. So that
    # word means one machine only if nothing says that other agents have ranks too. Kubeflow's
    # older operator gives it to its first pod, and says nothing else of the others.
    signs = "LOCAL_WORLD_SIZE", "KUBERNETES_SERVICE_HOST"
    several_agents = job.master is not None and any(map(environment.get, signs))
    job, host = replace(job, starter=""), environment.get("MASTER_ADDR")
    if host not in LOOPBACK or several_agents:
        return job
    source = f"{job.source}; MASTER_ADDR={host} says that all ranks are on this machine"
    return replace(job, one_machine=True, source=source)


def _adjust_local_rank(job: Job, environment: Environment) -> Job:
    """Lightning sets no RANK. It numbers the ranks machine by machine, with as many on each."""
    name = "GROUP_RANK" if environment.get("GROUP_RANK") else "NODE_RANK"
    node = _optional_number(environment, name)
    if not node:
        job = replace(job, one_machine=job.one_machine or not environment.get("MASTER_ADDR"))
    elif each := _optional_number(environment, "LOCAL_WORLD_SIZE"):
        rank = node * each + job.rank
        job = replace(job, rank=rank, source=f"{name}, LOCAL_WORLD_SIZE, {job.source}")
        if rank >= job.size:
            raise Error(f"{job.source} make this rank {rank} of {job.size}. {_NOT_MEANT}")
    else:
        obstacle = (
            f"{name}={node} and LOCAL_RANK={job.rank} do not say which of the {job.size} ranks "
            "this is. Set RANK, or set LOCAL_WORLD_SIZE to the number of ranks on each machine, "
            "or pass rank= and size=."
        )
        job = replace(job, obstacle=obstacle)
    return _adjust_torchrun(job, environment)


def _adjust_slurm(job: Job, environment: Environment) -> Job:
    if not _in_slurm_step(environment):
        return _alone(environment)
    if job.size > 1 and environment.get("SLURM_PTY_PORT") and _was_typed(environment):
        job = replace(
            job,
            obstacle=(
                f"this program was started at the prompt of `srun -n {job.size} --pty`, where it "
                f"runs once, but SLURM_STEP_NUM_TASKS makes it rank {job.rank} of {job.size}. "
                f"Start the ranks with `srun --overlap -n {job.size}` or `pynccl run`, "
                "or unset that variable to run alone."
            ),
        )
    first = slurm.first_node(environment.get("SLURM_STEP_NODELIST", ""))
    if not first or (job.master is not None and job.master.host not in (first, *LOOPBACK)):
        return job
    job_id = _optional_number(environment, "SLURM_JOB_ID") or 0
    step = _optional_number(environment, "SLURM_STEP_ID") or 0
    # Below the kernel's ephemeral ports, and different for steps that run side by side.
    port = 20000 + (job_id * 101 + step * 8) % 9000 if job.master is None else job.master.port
    # No variable says where rank 0 is: `-m arbitrary` and `srun ... : ...` can put it anywhere.
    # Nor does SLURM_NODEID always count along the list.
    here = environment.get("SLURMD_NODENAME")
    is_first_task = None
    if here and job.local_rank is not None:
        is_first_task = here == first and job.local_rank == 0
    return replace(job, master=Master(first, port, is_first_task))


def _in_slurm_step(environment: Environment) -> bool:
    """A batch script or salloc's shell has a task count too, though only one process runs."""
    is_numbered = environment.get("SLURM_STEP_ID", "").isdecimal()
    return is_numbered and _number(environment, "SLURM_STEP_ID") < _FIRST_SPECIAL_SLURM_STEP


def _was_typed(environment: Environment) -> bool:
    """Only task 0 gets the terminal of `srun --pty`. The other tasks' prompts end at once."""
    below_slurm = _SLURM.origin(environment).generation
    return hasattr(sys, "ps1") or ancestry.has_interactive_shell(below_slurm)


def _places(prefix: str) -> tuple[str, str, str, str]:
    return prefix + "RANK", prefix + "SIZE", prefix + "LOCAL_RANK", prefix + "LOCAL_SIZE"


_BY_HAND = _Launcher(
    "RANK and WORLD_SIZE",
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    key=("MASTER_PORT",),
    speaks_mpi=False,
    adjust=_adjust_torchrun,
)
_BY_LOCAL_RANK = replace(
    _BY_HAND, name="LOCAL_RANK and WORLD_SIZE", rank="LOCAL_RANK", adjust=_adjust_local_rank
)
# The run id is often "none" and the port the default, but each job has its own agent. The count
# of restarts is no part of the key: an agent counts only those that its own workers caused.
_TORCHRUN = replace(
    _BY_HAND,
    name="torchrun",
    marks=("TORCHELASTIC_RUN_ID",),
    key=("TORCHELASTIC_RUN_ID", "MASTER_PORT"),
    identity=("TORCHELASTIC_ERROR_FILE",),
    one_starter=True,
)
_SLURM = _Launcher(
    "srun",
    *("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    machines="SLURM_STEP_NUM_NODES",
    key=("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    identity=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    speaks_mpi=False,
    adjust=_adjust_slurm,
)
_PMI = _Launcher(
    "PMI", *_places("PMI_"), key=("PMI_JOBID",), identity=("PMI_FD", "PMI_PORT"), one_starter=True
)
_HYDRA = replace(
    _PMI,
    name="Hydra",
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    marks=("MPI_LOCALRANKID",),
)
_PALS = _Launcher(
    "Cray PALS",
    *("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    key=("PALS_APID",),
    identity=("PALS_APID",),
)
_PMIX = _Launcher("PMIx", "PMIX_RANK", "", key=("PMIX_NAMESPACE",), identity=("PMIX_NAMESPACE",))

# In the order in which they usually nest, innermost first. One that sets another's variables
# too comes before it: jsrun sets Open MPI's, and Flux and srun can set those of PALS and PMI.
_LAUNCHERS = (
    _Launcher(
        "pynccl run",
        *("PYNCCL_RANK", "PYNCCL_SIZE"),
        marks=("PYNCCL_JOB",),
        speaks_mpi=False,
        adjust=_adjust_pynccl,
    ),
    _TORCHRUN,
    _BY_HAND,
    _BY_LOCAL_RANK,
    _Launcher(
        "jsrun",
        *_places("JSM_NAMESPACE_"),
        key=("LSB_JOBID", "PMIX_NAMESPACE"),
        identity=("LSB_JOBID",),
        one_starter=True,
    ),
    _Launcher(
        "Open MPI",
        *_places("OMPI_COMM_WORLD_"),
        key=("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
        identity=("PMIX_NAMESPACE",),
    ),
    _HYDRA,
    *(
        _Launcher("MVAPICH", *_places(prefix), key=("MPIRUN_ID",), one_starter=True)
        for prefix in ("MV2_COMM_WORLD_", "MVP_COMM_WORLD_")
    ),
    _Launcher(
        "Flux",
        *("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"),
        machines="FLUX_JOB_NNODES",
        key=("FLUX_JOB_ID",),  # which is unique only within one instance of Flux
        identity=("FLUX_JOB_ID",),
        one_starter=True,
    ),
    _SLURM,
    _PALS,
    _PMI,
    # These give a rank and no size.
    replace(_PALS, size=""),
    _PMIX,
    replace(_HYDRA, rank="PMI_ID", size="", identity=("PMI_PORT",)),  # mpiexec -pmi-port
    replace(_PMI, size=""),
)
