"""What one rank would choose by itself: a backend, and a device."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

from .. import nccl
from .._devices.device import Device, device_count
from .._errors import Error, name_ranks
from .settings import Settings

CPU = "cpu"  # stands for "host" or "mpi" until it is known on how many machines the job runs
_FIRST_NCCL_THAT_SHARES = 23003

SHARING_REMEDY = (
    "NCCL needs a GPU for each rank: start fewer ranks on this machine, give each its own "
    "device=, or use backend='host'. To let ranks share a GPU for a trial, use "
    "`pynccl run --share-gpu` or set PYNCCL_SHARE_GPU=1."
)


def prefer_backend(settings: Settings) -> tuple[str, str]:
    """This rank's backend, or CPU, and the reason. Raises if a GPU is present but unusable."""
    if settings.device_failure is not None:
        raise settings.device_failure
    if settings.backend is not None:
        return settings.backend, settings.backend_source
    if settings.device is not None:
        return "nccl" if settings.device.kind == "cuda" else CPU, f"device='{settings.device}'"
    count = device_count()
    if count == 0:
        return CPU, "no GPU is visible"
    return "nccl", "1 GPU is visible" if count == 1 else f"{count} GPUs are visible"


def choose_device(backend: str, settings: Settings, local_rank: int) -> Device:
    if settings.device_failure is not None:
        raise settings.device_failure
    if backend != "nccl":
        return Device("cpu")
    if settings.device is not None:
        return settings.device
    # A launcher may show each rank only its own GPU. Real clashes are found later, by UUID.
    return Device(local_rank % require_gpus())


def require_gpus() -> int:
    count = device_count()
    if count == 0:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible!r})"
        raise Error(
            f"the nccl backend needs a GPU, and none is visible{hint}. "
            "Run `pynccl doctor` to see why, or use backend='host' to work on the CPU."
        )
    return count


def share_gpus(*, ranks_here: int, one_machine: bool, one_process: bool) -> None:
    """Set the variables that let NCCL put several ranks on a GPU. It reads them only once."""
    version = nccl.load().version
    if version >= _FIRST_NCCL_THAT_SHARES:
        os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
        if ranks_here > 2 * require_gpus():  # NCCL hangs if their kernels cannot all run at once
            os.environ.setdefault("NCCL_MAX_CTAS", "2")
    elif one_process:
        raise Error(
            f"ranks in one process can share a GPU only from NCCL 2.30.3, and this is "
            f"{nccl.version_text(version)}. Upgrade NCCL, or run each rank as a process."
        )
    else:
        # An older NCCL accepts it if each rank seems to be a machine of its own.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"
        if one_machine:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")


def refuse_shared_gpus(call: str, gpus: Sequence[tuple[str, str, str]]) -> None:
    """Raise if two ranks picked one GPU. `gpus` holds each rank's host, UUID and device name."""
    users: dict[tuple[str, str], list[int]] = {}
    for rank, (host, uuid, _) in enumerate(gpus):
        users.setdefault((host, uuid), []).append(rank)
    for (host, uuid), ranks in users.items():
        if len(ranks) > 1:
            raise Error(
                f"{call}: {name_ranks(ranks)} picked the same GPU, {gpus[ranks[0]][2]} ({uuid}) "
                f"on host {host}. {SHARING_REMEDY}"
            )
