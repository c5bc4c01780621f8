"""The two rounds in which ranks agree: first on a backend, then on devices and the unique id.

In each round every rank sends a message, and one rank decides the reply from them all. A rank that
cannot work still sends one, with the reason, so that the others learn it instead of waiting.
"""

from __future__ import annotations

import contextlib
import importlib.util
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import __version__
from .._comm.connect import make_id, preflight
from .._devices.device import Device
from .._errors import (
    Error,
    MismatchError,
    PeerLostError,
    describe_mismatch,
    name_ranks,
    side_by_side,
)
from .._system import machine_id
from . import choice, mpi_world
from .launchers import Job
from .rendezvous.protocol import Decide, Message, Rendezvous
from .settings import Settings

_LONGEST_REASON = 1200
_SHARED = "shared "  # starts the names of a message's entries that must be equal on all ranks


@dataclass(frozen=True)
class Agreement:
    backend: str
    device: Device
    local_rank: int
    unique_id: bytes | None
    mpi_comm: Any


def agree(rendezvous: Rendezvous, job: Job, settings: Settings, mpi_comm: Any) -> Agreement:
    """Return what all ranks agreed on, or raise on all of them."""
    reply = _round(rendezvous, lambda: _backend_message(job, settings), _decide_backend)
    backend, machines = reply["backend"], reply["machines"].split()
    local_rank = machines[: job.rank].count(machines[job.rank])
    if backend == "mpi" and mpi_comm is None:
        # Outside a round: if this fails, the others may be in MPI_Init, where they hear nothing.
        mpi_comm = mpi_world.world(job, settings.options.timeout)
    device = Device("cpu")

    def device_message() -> Message:
        nonlocal device
        # The launcher's count wins, because this communicator may span only part of its job.
        slot = local_rank if job.local_rank is None else job.local_rank
        device = choice.choose_device(backend, settings, slot)
        message = {"host": socket.gethostname()}
        if backend == "nccl" and settings.share_gpu:
            here = machines.count(machines[job.rank])
            choice.share_gpus(ranks_here=here, one_machine=here == job.size, one_process=False)
        elif backend == "nccl":
            message |= {"device": str(device), "uuid": device.uuid}
        for name, value in preflight(backend, device, settings.options).items():
            message[_SHARED + name] = value
        if job.rank == 0 and backend != "mpi":
            message["id"] = make_id(backend).hex()
        return message

    unique_id = bytes.fromhex(_round(rendezvous, device_message, _decide_devices)["id"])
    return Agreement(
        backend, device, local_rank, unique_id or None, mpi_comm if backend == "mpi" else None
    )


def _round(rendezvous: Rendezvous, make_message: Callable[[], Message], decide: Decide) -> Message:
    try:
        message = make_message()
    except Exception as error:
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        message = {"host": socket.gethostname(), "failure": reason[:_LONGEST_REASON]}
        with contextlib.suppress(Error):  # this rank's own exception says more than the reply
            rendezvous.exchange(message, decide)
        raise
    return rendezvous.exchange(message, decide)


def _backend_message(job: Job, settings: Settings) -> Message:
    backend, reason = choice.prefer_backend(settings)
    may_need_mpi = backend in ("mpi", choice.CPU)
    return {
        "host": socket.gethostname(),
        "machine": machine_id(),
        "backend": backend,
        "reason": reason,
        "named": "no" if job.rendezvous is None else "yes",
        "mpi4py": "yes" if may_need_mpi and _has_mpi4py() else "no",
        _SHARED + "the pynccl version": __version__,
        _SHARED + "check": str(settings.options.check),
        _SHARED + "deterministic": str(settings.options.deterministic),
    }


def _has_mpi4py() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def _decide_backend(messages: list[Message]) -> Message:
    _refuse_failures(messages)
    places = [(message.get("host", ""), message.get("machine", "")) for message in messages]
    numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
    on_cpus = "host" if len(numbers) == 1 else "mpi"
    backends = [on_cpus if each["backend"] == choice.CPU else each["backend"] for each in messages]
    if len(set(backends)) > 1:
        reasons = [message["reason"] for message in messages]
        choices = [f"{name} ({reason})" for name, reason in zip(backends, reasons, strict=True)]
        what = "init: the ranks would choose different backends:"
        advice = (
            "Give every rank a GPU, or name one backend for all with backend= or PYNCCL_BACKEND."
        )
        raise MismatchError(describe_mismatch(choices, what=what, advice=advice))
    _refuse_differences(messages)
    if backends[0] == "host" and len(numbers) > 1:
        raise Error(
            "init: the host backend works within one machine, and these ranks are on "
            f"{len(numbers)}:\n{side_by_side([host for host, _ in places])}\n"
            "Use backend='mpi' under an MPI launcher, or 'nccl' on GPUs."
        )
    why = messages[0]["reason"] + ("" if len(numbers) == 1 else ", on several machines")
    if backends[0] == "mpi" and messages[0].get("named") == "yes":
        raise Error(
            f"init: these ranks would need the mpi backend ({why}), but MPI cannot connect ranks "
            "that meet by name. Use backend='host' on one machine, or 'nccl' on GPUs."
        )
    lacking = [rank for rank, message in enumerate(messages) if message["mpi4py"] == "no"]
    if backends[0] == "mpi" and lacking:
        raise Error(
            f"init: this job needs the mpi backend ({why}), but mpi4py is not installed for "
            f"{name_ranks(lacking)}. Install it with `pip install mpi4py`."
        )
    return {"backend": backends[0], "machines": " ".join(str(numbers[each]) for each in places)}


def _decide_devices(messages: list[Message]) -> Message:
    _refuse_failures(messages)
    _refuse_differences(messages)
    gpus = [
        (message["host"], message.get("uuid", f"shared by rank {rank}"), message.get("device", ""))
        for rank, message in enumerate(messages)
    ]
    choice.refuse_shared_gpus("init", gpus)
    return {"id": messages[0].get("id", "")}


def _refuse_failures(messages: list[Message]) -> None:
    failed = [rank for rank, message in enumerate(messages) if "failure" in message]
    if failed:
        first = messages[failed[0]]
        also = f" ({name_ranks(failed[1:])} failed too)" if failed[1:] else ""
        raise PeerLostError(
            f"init failed on rank {failed[0]}, host {first['host']}{also}: {first['failure']}",
            failed,
        )


def _refuse_differences(messages: list[Message]) -> None:
    for name in sorted({name for each in messages for name in each if name.startswith(_SHARED)}):
        values = [message.get(name, "not set") for message in messages]
        if len(set(values)) > 1:
            what = f"init: {name.removeprefix(_SHARED)} must be the same on every rank:"
            raise MismatchError(describe_mismatch(values, what=what))
