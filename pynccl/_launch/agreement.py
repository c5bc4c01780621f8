"""The two rounds in which ranks agree: first on a backend, then on devices and the unique id.

In each round every rank hands in a card, and one rank judges them all. A rank that cannot work
still hands in its card, with the reason, so that the others learn it instead of waiting.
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
from .rendezvous.meeting import Card, Judge, Meeting
from .settings import Settings

_LONGEST_REASON = 1200
_SHARED = "shared "  # starts the names of a card's entries that must be equal on all ranks


@dataclass(frozen=True)
class Agreement:
    backend: str
    device: Device
    local_rank: int
    unique_id: bytes | None
    mpi_comm: Any


def agree(meeting: Meeting, job: Job, settings: Settings, mpi_comm: Any) -> Agreement:
    """Return what all ranks settled on, or raise on all of them."""
    verdict = _round(meeting, lambda: _backend_card(job, settings), _judge_backends)
    backend, machines = verdict["backend"], verdict["machines"].split()
    local_rank = machines[: job.rank].count(machines[job.rank])
    if backend == "mpi" and mpi_comm is None:
        # Outside a round: if this fails, the others may be in MPI_Init, where they hear nothing.
        mpi_comm = mpi_world.world(job, settings.options.timeout)
    device = Device("cpu")

    def device_card() -> Card:
        nonlocal device
        # The launcher's count wins, because this communicator may span only part of its job.
        slot = local_rank if job.local_rank is None else job.local_rank
        device = choice.choose_device(backend, settings, slot)
        card = {"host": socket.gethostname()}
        if backend == "nccl" and settings.share_gpu:
            here = machines.count(machines[job.rank])
            choice.share_gpus(ranks_here=here, one_machine=here == job.size, one_process=False)
        elif backend == "nccl":
            card |= {"device": str(device), "uuid": device.uuid}
        for name, value in preflight(backend, device, settings.options).items():
            card[_SHARED + name] = value
        if job.rank == 0 and backend != "mpi":
            card["id"] = make_id(backend).hex()
        return card

    unique_id = bytes.fromhex(_round(meeting, device_card, _judge_devices)["id"])
    return Agreement(
        backend, device, local_rank, unique_id or None, mpi_comm if backend == "mpi" else None
    )


def _round(meeting: Meeting, write_card: Callable[[], Card], judge: Judge) -> Card:
    try:
        card = write_card()
    except Exception as error:
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        card = {"host": socket.gethostname(), "failure": reason[:_LONGEST_REASON]}
        with contextlib.suppress(Error):  # this rank's own exception says more than the verdict
            meeting.settle(card, judge)
        raise
    return meeting.settle(card, judge)


def _backend_card(job: Job, settings: Settings) -> Card:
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


def _judge_backends(cards: list[Card]) -> Card:
    _refuse_failures(cards)
    places = [(card.get("host", ""), card.get("machine", "")) for card in cards]
    numbers = {place: number for number, place in enumerate(dict.fromkeys(places))}
    on_cpus = "host" if len(numbers) == 1 else "mpi"
    backends = [on_cpus if card["backend"] == choice.CPU else card["backend"] for card in cards]
    if len(set(backends)) > 1:
        choices = [f"{name} ({card['reason']})" for name, card in zip(backends, cards, strict=True)]
        what = "init: the ranks would choose different backends:"
        advice = (
            "Give every rank a GPU, or name one backend for all with backend= or PYNCCL_BACKEND."
        )
        raise MismatchError(describe_mismatch(choices, what=what, advice=advice))
    _refuse_differences(cards)
    if backends[0] == "host" and len(numbers) > 1:
        raise Error(
            "init: the host backend works within one machine, and these ranks are on "
            f"{len(numbers)}:\n{side_by_side([host for host, _ in places])}\n"
            "Use backend='mpi' under an MPI launcher, or 'nccl' on GPUs."
        )
    why = cards[0]["reason"] + ("" if len(numbers) == 1 else ", on several machines")
    if backends[0] == "mpi" and cards[0].get("named") == "yes":
        raise Error(
            f"init: these ranks would need the mpi backend ({why}), but MPI cannot connect ranks "
            "that meet by name. Use backend='host' on one machine, or 'nccl' on GPUs."
        )
    lacking = [rank for rank, card in enumerate(cards) if card["mpi4py"] == "no"]
    if backends[0] == "mpi" and lacking:
        raise Error(
            f"init: this job needs the mpi backend ({why}), but mpi4py is not installed for "
            f"{name_ranks(lacking)}. Install it with `pip install mpi4py`."
        )
    return {"backend": backends[0], "machines": " ".join(str(numbers[each]) for each in places)}


def _judge_devices(cards: list[Card]) -> Card:
    _refuse_failures(cards)
    _refuse_differences(cards)
    gpus = [
        (card["host"], card.get("uuid", f"shared by rank {rank}"), card.get("device", ""))
        for rank, card in enumerate(cards)
    ]
    choice.refuse_shared_gpus("init", gpus)
    return {"id": cards[0].get("id", "")}


def _refuse_failures(cards: list[Card]) -> None:
    failed = [rank for rank, card in enumerate(cards) if "failure" in card]
    if failed:
        first = cards[failed[0]]
        also = f" ({name_ranks(failed[1:])} failed too)" if failed[1:] else ""
        raise PeerLostError(
            f"init failed on rank {failed[0]}, host {first['host']}{also}: {first['failure']}",
            failed,
        )


def _refuse_differences(cards: list[Card]) -> None:
    for name in sorted({name for card in cards for name in card if name.startswith(_SHARED)}):
        values = [card.get(name, "not set") for card in cards]
        if len(set(values)) > 1:
            what = f"init: {name.removeprefix(_SHARED)} must be the same on every rank:"
            raise MismatchError(describe_mismatch(values, what=what))
