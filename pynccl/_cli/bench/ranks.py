"""How ranks are laid out: several in a process (-t and -g), and in groups (NCCL_TESTS_SPLIT).

Every rank has a thread, on which it makes its buffers and checks its results. The -g GPUs that
nccl-tests gives to one thread form a *team* here, and while they are timed, the first rank's
thread makes the calls of them all.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ... import Communicator, Device, Error, device_count, init, spawn, unique_id
from .settings import Settings
from .variables import group_of

Part = TypeVar("Part")
Result = TypeVar("Result")

_WEEK = 7 * 24 * 3600  # threads wait for each other this long; the timed ranks have the deadline
_SECONDS_TO_FINISH = 10  # for rank 0 to write its JSON, once the run has been stopped


class Team:
    """One rank's view of the ranks that share a calling thread. By default it is alone."""

    def __init__(self, threads: Communicator | None = None, shared: dict[Any, Any] | None = None):
        self._threads = threads  # only for its barrier
        self._shared = {} if shared is None else shared

    def lead(self, action: Callable[[list[Part]], Result], part: Part) -> Result:
        """Call `action` once, with every member's part, and return its result to all members."""
        threads, shared = self._threads, self._shared
        if threads is None:
            return action([part])
        shared[threads.rank] = part
        threads.barrier()
        if threads.rank == 0:
            shared["result"] = action([shared.pop(member) for member in range(threads.size)])
        threads.barrier()
        result: Result = shared["result"]
        return result


@dataclass(frozen=True)
class Rank:
    job: Communicator  # all ranks, for barriers and for combining results
    comm: Communicator  # this rank's group, whose calls are timed; `job` if there is one group
    groups: list[int]  # the group of each rank of the job
    team: Team


@contextlib.contextmanager
def in_group(job: Communicator, settings: Settings, team: Team) -> Iterator[Rank]:
    # nccl-tests splits processes, so the ranks of one process stay together.
    processes = [rank // settings.ranks_per_process for rank in range(job.size)]
    groups = [group_of(process, settings.split) for process in processes]
    if len(set(groups)) == 1:
        yield Rank(job, job, groups, team)
        return
    comm = job.split(groups.index(groups[job.rank]))
    assert comm is not None
    with comm:
        yield Rank(job, comm, groups, team)


def gpus_of(local_rank: int, settings: Settings) -> list[int]:
    """The GPUs of the process that has this number on its machine."""
    count, visible = settings.ranks_per_process, device_count()
    if settings.first_gpu is None:
        # Modulo, as in `init`, because a launcher may show each process only its own GPUs.
        return [(local_rank * count + index) % visible for index in range(count)]
    if settings.first_gpu + count > visible:
        raise Error(
            f"NCCL_TESTS_DEVICE={settings.first_gpu} and {count} GPUs for each process need "
            f"{settings.first_gpu + count} GPUs, and {visible} are visible"
        )
    return list(range(settings.first_gpu, settings.first_gpu + count))


def run_all(
    processes: Communicator, settings: Settings, run: Callable[[Communicator, Settings, Team], int]
) -> int:
    """Call `run` on each of this process's ranks, and return the first one's result.

    `processes` has one rank for each process of the job.
    """
    count, backend = settings.ranks_per_process, processes.backend
    if count == 1:
        return run(processes, settings, Team())
    if backend == "mpi":
        raise Error("on the mpi backend a process is one rank; start more, and leave out -g and -t")
    on_gpus = backend == "nccl"
    devices = _distinct_gpus(processes, settings) if on_gpus else ["cpu"] * count
    identity = processes.broadcast_object(unique_id(backend) if processes.rank == 0 else None)
    team_size = settings.ngpus if on_gpus else 1  # a CPU rank does its work on its own thread
    shared: list[dict[Any, Any]] = [{} for _ in range(count)]
    finished = threading.Event()

    def be_rank(threads: Communicator) -> int:
        index = threads.rank
        try:
            with contextlib.ExitStack() as stack:
                team = Team()
                if team_size > 1:
                    members = threads.split(index // team_size)
                    assert members is not None
                    team = Team(stack.enter_context(members), shared[index // team_size])
                job = init(
                    rank=processes.rank * count + index,
                    size=processes.size * count,
                    unique_id=identity,
                    device=devices[index],
                    timeout=settings.timeout,
                )
                return run(stack.enter_context(job), settings, team)
        finally:
            if index == 0:
                finished.set()

    try:
        # `spawn` stops the other threads when one fails, or at Ctrl-C.
        return spawn(be_rank, count, threads=True, backend="host", timeout=_WEEK)[0]
    finally:
        finished.wait(_SECONDS_TO_FINISH if settings.json else 0)


def _distinct_gpus(processes: Communicator, settings: Settings) -> list[str]:
    mine = [Device(index) for index in gpus_of(processes.local_rank, settings)]
    host = socket.gethostname()
    everybody = processes.all_gather_object([(host, gpu.uuid) for gpu in mine])
    if os.environ.get("PYNCCL_SHARE_GPU", "0") in ("", "0"):
        taken = [gpu for gpus in everybody for gpu in gpus]
        for machine in dict.fromkeys(name for name, _ in taken):
            there = [uuid for name, uuid in taken if name == machine]
            if len(set(there)) < len(there):
                raise Error(
                    f"-g {settings.ngpus} and -t {settings.nthreads} put {len(there)} ranks on "
                    f"{machine}, where they see {len(set(there))} GPU(s); each needs its own, so "
                    "lower these flags or start fewer processes"
                )
    return [str(gpu) for gpu in mine]
