"""Which ranks an `init` is about: the launcher's job, or the one that the arguments describe."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

from .._errors import Error
from . import mpi_world
from .launchers import UNKNOWN_SIZE, Job
from .rendezvous import parse_address
from .settings import Settings, read_name, whole_number

_ARGUMENTS = "the arguments rank= and size="


def whole_job(launched: Job, settings: Settings) -> Job:
    """All the ranks that the launcher started."""
    if launched.obstacle:
        raise Error(f"init: {launched.obstacle}")
    wants_mpi = settings.backend == "mpi"
    job = mpi_world.complete(launched, settings.options.timeout, wants_mpi=wants_mpi)
    if job.launcher is None and not settings.options.handshake:
        raise TypeError("init: handshake=False needs rank= and size=, as the peers count them")
    return job


def place(launched: Job, rank: object, size: object, mpi_comm: Any) -> Job:
    """The job as `rank=` and `size=`, or `mpi_comm=`, change it."""
    given = None if rank is None and size is None else _rank_and_size(rank, size)
    source = _ARGUMENTS
    if mpi_comm is not None:
        member = mpi_world.place_in(mpi_comm, launched)
        if given not in (None, member):
            raise ValueError(
                f"init: rank={rank} and size={size} contradict mpi_comm, in which this process "
                f"is rank {member[0]} of {member[1]}; leave them out"
            )
        given, source = member, "the argument mpi_comm="
    assert given is not None
    local_rank = _local_rank(launched)
    # A launcher that gave no size is taken to mean this one.
    completes = launched.size == UNKNOWN_SIZE and given[0] == launched.rank and mpi_comm is None
    if given[1] == launched.size or completes:
        return replace(launched, rank=given[0], size=given[1], local_rank=local_rank, source=source)
    # Other ranks than the launcher's: its ways to meet do not apply.
    key = os.environ.get("PYNCCL_JOB", "")
    return Job(rank=given[0], size=given[1], local_rank=local_rank, key=key, source=source)


def name_job(launched: Job, rank: object, size: object, rendezvous: object, job: object) -> Job:
    """Ranks that meet by name. Of the launcher, only its choice of a GPU remains."""
    name, source = read_name("init", "job", job) or "", "init: rendezvous"
    if rendezvous is None:
        rendezvous, source = os.environ.get("PYNCCL_RENDEZVOUS"), "PYNCCL_RENDEZVOUS"
        if not rendezvous:
            raise TypeError("init: job= needs a place to meet; pass rendezvous= as well")
    if not isinstance(rendezvous, str):
        raise TypeError(
            "init: rendezvous must be a string, 'tcp://HOST:PORT' or 'file:///FOLDER', "
            f"not {rendezvous!r}"
        )
    parse_address(rendezvous, source)
    if rank is None and size is None:
        raise TypeError("init: ranks that meet by name must each pass rank= and size=")
    rank, size = _rank_and_size(rank, size)
    return Job(
        rank=rank,
        size=size,
        local_rank=_local_rank(launched),
        key=name,
        source=_ARGUMENTS,
        rendezvous=rendezvous,
    )


def _rank_and_size(rank: object, size: object) -> tuple[int, int]:
    if rank is None or size is None:
        raise TypeError("init: pass both rank= and size=, or neither")
    rank = whole_number("init", "rank", rank, least=0)
    size = whole_number("init", "size", size, least=1)
    if rank >= size:
        raise ValueError(f"init: rank must be from 0 to {size - 1}, not {rank}")
    return rank, size


def _local_rank(launched: Job) -> int | None:
    if launched.size == 1:  # then its local rank, 0, says nothing about other ranks
        return None
    if launched.local_rank is None and launched.one_machine:
        return launched.rank
    return launched.local_rank
