"""`init` and `init_all`: from options and a launcher to communicators."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from .._comm.connect import connect, connect_all, id_backend, preflight
from .._devices.device import Device
from .._errors import CommTimeoutError
from . import choice, exits, launchers
from .agreement import agree
from .identity import UniqueId, unique_id
from .launchers import MOST_LOCAL_RANKS, Job
from .placement import name_job, place, whole_job
from .rendezvous import open_rendezvous
from .settings import Settings, read_flag, read_settings, whole_number

if TYPE_CHECKING:
    from .._comm.communicator import Communicator

__all__ = ["UniqueId", "init", "init_all", "unique_id"]


def init(
    *,
    backend: Literal["nccl", "host", "mpi"] | None = None,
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
    rendezvous: str | None = None,
    job: str | None = None,
    handshake: bool = True,
) -> Communicator:
    """Join the other ranks of this job and return the communicator. Blocks until all have come.

    Rank and size come from the launcher (`pynccl run`, mpirun, srun, torchrun and others).
    With no launcher the size is 1. If any rank cannot start, every rank raises with the reason.

    Args:
        backend: "nccl", "host" or "mpi". Default: PYNCCL_BACKEND, else "nccl" where a GPU is
            visible, else "host" on one machine and "mpi" on several.
        device: Default: the GPU that goes with the local rank, or the CPU. A GPU becomes this
            thread's current one, also for other libraries.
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
        rendezvous, job: With `rank` and `size`: meet at this "tcp://HOST:PORT" or "file:///FOLDER"
            under this name, whoever started each rank. The name can be used again.
        handshake: False, with an "nccl" `unique_id`, joins peers that are not pynccl. Each call is
            then the one NCCL call of its name, and a call that needs more is a ValueError.

    All ranks must agree on `backend`, `check` and `deterministic`. Unless they meet by name or by
    id, they must make their calls of `init` in the same order.
    """
    identity = None if unique_id is None else bytes(UniqueId(unique_id))
    named = backend if identity is None else _backend_of_id(identity, backend, mpi_comm)
    settings = read_settings(
        "init",
        {
            "backend": named,
            "device": device,
            "timeout": timeout,
            "check": check,
            "deterministic": deterministic,
            "high_priority": high_priority,
            "config": config,
            "name": name,
        },
    )
    if not read_flag("init", "handshake", True if handshake is None else handshake):
        settings = _without_handshake(settings, identity, check)
    launched = launchers.detect()
    if rendezvous is not None or job is not None:
        if identity is not None or mpi_comm is not None:
            other = "mpi_comm=" if identity is None else "unique_id="
            raise ValueError(
                f"init: {other} needs no rendezvous= or job=; pass only one way to meet"
            )
        placed = name_job(launched, rank, size, rendezvous, job)
    elif rank is None and size is None and mpi_comm is None:
        placed = launched = whole_job(launched, settings)
    else:
        placed = place(launched, rank, size, mpi_comm)
    if placed.size > 1 or launched.size != 1:
        exits.watch(launched)
    try:
        if identity is not None:
            return _connect_by_id(placed, settings, identity)
        return _meet_and_connect(placed, settings, mpi_comm)
    except CommTimeoutError as error:
        error.args = (f"{error}\n{placed.describe()}",)
        raise


def _meet_and_connect(job: Job, settings: Settings, mpi_comm: Any) -> Communicator:
    with contextlib.closing(open_rendezvous(job, mpi_comm, settings.options.timeout)) as rendezvous:
        agreed = agree(rendezvous, job, settings, mpi_comm)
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


def _without_handshake(settings: Settings, identity: bytes | None, check: object) -> Settings:
    if identity is None or id_backend(identity) != "nccl":
        raise ValueError(
            "init: handshake=False joins other programs through NCCL, so it needs the unique_id= "
            "that they use, from ncclGetUniqueId or from pynccl.unique_id('nccl')"
        )
    if check:
        raise ValueError(
            "init: check=True sends messages that only pynccl understands; leave it out when "
            "handshake=False"
        )
    # PYNCCL_CHECK is meant for the process's other communicators.
    return replace(settings, options=replace(settings.options, handshake=False, check=False))


def _connect_by_id(job: Job, settings: Settings, identity: bytes) -> Communicator:
    backend = id_backend(identity)
    if backend == "host":
        whole_number("init", "the host backend's size", job.size, least=1, most=MOST_LOCAL_RANKS)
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
        # After a handshake it is known, and else only the launcher can tell.
        local_rank=None if settings.options.handshake else job.local_rank,
        options=settings.options,
        unique_id=identity,
    )
