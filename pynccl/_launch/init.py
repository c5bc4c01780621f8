"""`init` and `init_all`: from options and a launcher to communicators."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._comm.connect import connect, connect_all, id_backend, preflight
from .._devices.device import Device
from . import choice, exits, launchers, mpi_world, rendezvous
from .agreement import agree
from .identity import UniqueId, unique_id
from .launchers import Job
from .settings import Settings, read_settings, whole_number

if TYPE_CHECKING:
    from .._comm.communicator import Communicator

__all__ = ["UniqueId", "init", "init_all", "unique_id"]


def init(
    *,
    backend: str | None = None,
    device: Device | str | int | None = None,
    timeout: float | None = None,
    check: bool | None = None,
    deterministic: bool | None = None,
    high_priority: bool = False,
    config: Mapping[str, object] | None = None,
    name: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    unique_id: UniqueId | bytes | None = None,
    mpi_comm: Any = None,
) -> Communicator:
    """Join the other ranks of this job and return the communicator. Blocks until all have come.

    Rank and size come from the launcher (`pynccl run`, mpirun, srun or torchrun). With no
    launcher the size is 1. If any rank cannot start, every rank raises with the reason.

    Args:
        backend: "nccl", "host" or "mpi". Default: PYNCCL_BACKEND, else "nccl" where a GPU is
            visible, else "host" on one machine and "mpi" on several.
        device: Default: the GPU that goes with the local rank, or the CPU.
        timeout: Seconds without progress after which any wait fails, this one too. `math.inf`
            sets no deadline. Default: PYNCCL_TIMEOUT, else 600.
        check: Compare each call across ranks before it runs. Default: PYNCCL_CHECK, else False.
        deterministic: Reduce in rank order. Default: PYNCCL_DETERMINISTIC, else False.
        high_priority: Make `comm.stream` a high-priority stream.
        config: Fields of `ncclConfig_t`, by name.
        name: What errors, traces and `repr` call this communicator.
        rank, size: Given together, they replace the launcher's.
        unique_id: From `pynccl.unique_id()`. With it, the ranks need no other way to meet.
        mpi_comm: An mpi4py communicator whose members are the ranks.

    All ranks must agree on `backend`, `check` and `deterministic`, and must make their calls
    of `init` in the same order.
    """
    identity = None if unique_id is None else bytes(UniqueId(unique_id))
    if identity is not None:
        backend = _backend_of_id(identity, backend, mpi_comm)
    settings = read_settings(
        "init",
        {
            "backend": backend,
            "device": device,
            "timeout": timeout,
            "check": check,
            "deterministic": deterministic,
            "high_priority": high_priority,
            "config": config,
            "name": name,
        },
    )
    launched = launchers.detect()
    job = _place(launched, rank, size, mpi_comm)
    exits.watch(launched)
    if identity is not None:
        return _connect_by_id(job, settings, identity)
    timeout = settings.options.timeout
    with contextlib.closing(rendezvous.open_meeting(job, mpi_comm, timeout)) as meeting:
        agreed = agree(meeting, job, settings, mpi_comm)
    return connect(
        agreed.backend,
        agreed.device,
        rank=job.rank,
        size=job.size,
        local_rank=agreed.local_rank,
        options=settings.options,
        unique_id=agreed.unique_id,
        mpi_comm=agreed.mpi_comm,
    )


def init_all(devices: Iterable[Device | str | int], **options: Any) -> list[Communicator]:
    """Return one communicator per device, all in this process; rank i is on `devices[i]`.

    Drive them inside a `pynccl.group()`, or each from a thread of its own. `["cpu"] * n` gives
    n ranks on the host backend. `options` are those of `init`, without the ones that place a rank.
    """
    if "device" in options:
        raise TypeError("init_all() has no option 'device'; list the devices in its first argument")
    if isinstance(devices, str | bytes) or not isinstance(devices, Iterable):
        raise TypeError(
            f"init_all: devices must be a list such as ['cuda:0', 'cuda:1'], not {devices!r}"
        )
    chosen = [Device(each) for each in devices]
    if len({each.kind for each in chosen}) != 1:
        raise ValueError(
            "init_all: devices must list at least one device, and either all GPUs or all 'cpu', "
            f"not {[str(each) for each in chosen]}"
        )
    settings = read_settings("init_all", {**options, "device": chosen[0]})
    backend = backend_in_one_process("init_all", settings)
    prepare_in_one_process("init_all", backend, chosen, settings)
    return connect_all(backend, chosen, settings.options)


def refuse_mpi(call: str, settings: Settings) -> None:
    if settings.backend == "mpi":
        raise ValueError(
            f"{call}: {settings.backend_source} needs ranks that an MPI launcher started; "
            "use backend='host' here, or call init() under mpirun"
        )


def backend_in_one_process(call: str, settings: Settings) -> str:
    refuse_mpi(call, settings)
    return "nccl" if choice.prefer_backend(settings)[0] == "nccl" else "host"


def prepare_in_one_process(
    call: str, backend: str, devices: Sequence[Device], settings: Settings
) -> None:
    """Make the checks that ranks in separate processes make when they meet."""
    distinct = {str(device): device for device in devices}
    if backend == "nccl" and len(distinct) < len(devices):
        if settings.share_gpu:
            choice.share_gpus(ranks_here=len(devices), one_machine=True, one_process=True)
        else:
            host = socket.gethostname()
            choice.refuse_shared_gpus(call, [(host, gpu.uuid, str(gpu)) for gpu in devices])
    for device in distinct.values():
        preflight(backend, device, settings.options)


def _backend_of_id(identity: bytes, backend: object, mpi_comm: Any) -> str:
    if mpi_comm is not None:
        raise ValueError("init: unique_id= and mpi_comm= are two ways to meet; pass only one")
    made_for = id_backend(identity)
    if backend is not None and backend != made_for:
        raise ValueError(
            f"init: this unique_id was made for the {made_for} backend, not for "
            f"backend={backend!r}; pass the same backend to unique_id() and init()"
        )
    return made_for


def _place(launched: Job, rank: object, size: object, mpi_comm: Any) -> Job:
    """The job as the arguments change it."""
    if (rank is None) != (size is None):
        raise TypeError("init: pass both rank= and size=, or neither")
    given = None
    if rank is not None:
        given = (
            whole_number("init", "rank", rank, least=0),
            whole_number("init", "size", size, least=1),
        )
        if given[0] >= given[1]:
            raise ValueError(f"init: rank must be from 0 to {given[1] - 1}, not {given[0]}")
    if mpi_comm is not None:
        member = mpi_world.place_in(mpi_comm, launched)
        if given not in (None, member):
            raise ValueError(
                f"init: rank={rank} and size={size} contradict mpi_comm, in which this process "
                f"is rank {member[0]} of {member[1]}; leave them out"
            )
        given = member
    if given is None:
        return launched
    local_rank = launched.local_rank
    if launched.size == 1:  # then its local rank, 0, says nothing about these ranks
        local_rank = None
    elif local_rank is None and launched.one_machine:
        local_rank = launched.rank
    if given[1] == launched.size:
        return replace(launched, rank=given[0], local_rank=local_rank)
    # Other ranks than the launcher's: its ways to meet do not apply.
    key = os.environ.get("PYNCCL_JOB", "")
    return Job(rank=given[0], size=given[1], local_rank=local_rank, key=key)


def _connect_by_id(job: Job, settings: Settings, identity: bytes) -> Communicator:
    backend = id_backend(identity)
    # With no launcher to say otherwise, assume that ranks are numbered machine by machine.
    slot = job.rank if job.local_rank is None else job.local_rank
    device = choice.choose_device(backend, settings, slot)
    if backend == "nccl" and settings.share_gpu:
        choice.share_gpus(ranks_here=job.size, one_machine=job.one_machine, one_process=False)
    preflight(backend, device, settings.options)
    return connect(
        backend,
        device,
        rank=job.rank,
        size=job.size,
        local_rank=None,  # known once the ranks are connected
        options=settings.options,
        unique_id=identity,
    )
