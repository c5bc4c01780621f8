"""The memory of the timed calls. As in nccl-tests, all rows share it and its registration."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import socket
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import Communicator, empty
from .settings import Settings

Buffers = tuple[Any, Any]  # bytes for one call's input, and bytes for its output

_ALIGNMENT = 4096  # which NCCL's windows need
_MOST_RESERVED = 5 << 30  # of a device's memory, for NCCL and everything else
_COPY_IN_PLACE = ("all_to_all", "send_recv")


def allocate(comm: Communicator, nbytes: int, *, arrays: bool, registrable: bool = False) -> Any:
    if arrays:
        return empty(nbytes, np.uint8, device=comm.device, registrable=registrable)
    if registrable:
        return np.from_dlpack(empty(nbytes, np.uint8, device="cpu", registrable=True))
    return np.empty(nbytes, np.uint8)


@contextlib.contextmanager
def for_sweep(comm: Communicator, settings: Settings, *, arrays: bool) -> Iterator[list[Buffers]]:
    """Gives buffers for each of the -m calls in a group, which may not overwrite each other's."""
    stride = max(1, -(-settings.largest_size // _ALIGNMENT)) * _ALIGNMENT
    nbytes, registered = stride * settings.agg_iters, settings.local_register > 0
    x, out = (allocate(comm, nbytes, arrays=arrays, registrable=registered) for _ in range(2))
    with contextlib.ExitStack() as stack:
        for each in (x, out) if registered else ():
            stack.enter_context(comm.register(each, symmetric=settings.local_register == 2))
        yield [(x[at : at + stride], out[at : at + stride]) for at in range(0, nbytes, stride)]


def within_memory(job: Communicator, settings: Settings) -> Settings:
    """The settings, with -e lowered if some rank's device could not hold its buffers."""
    devices = job.all_gather_object((socket.gethostname(), job.device.uuid, job.device.memory))
    room = min(
        (memory - min(memory // 8, _MOST_RESERVED)) // ranks
        for (_, _, memory), ranks in collections.Counter(devices).items()
    )
    buffers = (3 if settings.collective in _COPY_IN_PLACE else 2) * settings.agg_iters
    if settings.pair is not None:
        buffers += 2 if settings.pair_size is not None else 4
    most = room // buffers
    if settings.largest_size <= most:
        return settings
    return dataclasses.replace(settings, minbytes=min(settings.minbytes, most), maxbytes=most)
