"""Making communicators, once the ranks know who they are and share a unique id."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np

from .. import nccl
from .._devices.cpu import CpuRuntime
from .._devices.cuda import CudaRuntime
from .._devices.device import Device, runtime_of, set_default_device
from .._engines import host
from .._engines.base import Engine
from .._engines.mpi import MpiEngine
from .._engines.nccl import NcclEngine
from .._glue import current_scope
from ..nccl._config import make_config
from . import trace, watching
from .communicator import Communicator
from .membership import introduce, own_facts
from .options import Options as Options
from .state import CommState


def make_id(backend: str) -> bytes:
    if backend != "nccl":
        return host.unique_id()
    identifier = nccl.ncclUniqueId()
    nccl.load().ncclGetUniqueId(ctypes.byref(identifier))
    return bytes(identifier)


def id_backend(data: bytes) -> str:
    return "host" if data.startswith(host.ID_PREFIX) else "nccl"


def preflight(backend: str, device: Device, options: Options) -> dict[str, str]:
    """Raise if this rank cannot work. Returns facts that all ranks must share."""
    if current_scope().group is not None:
        raise ValueError("init: it must wait for the other ranks, so it cannot be in a group")
    trace.wanted()
    runtime_of(device)
    if backend != "nccl":
        # Unused here, but a misspelt field should not wait for the cluster to be found.
        make_config(nccl.NCCL_VERSION_CODE, options.config)
        return {}
    library = nccl.load()
    library.config(**options.config)
    return {"NCCL version": nccl.version_text(library.version)}


def connect(
    backend: str,
    device: Device,
    *,
    rank: int,
    size: int,
    local_rank: int | None,
    options: Options,
    unique_id: bytes | None = None,
    mpi_comm: Any = None,
) -> Communicator:
    """Block until all ranks have connected, within the deadline."""
    runtime = runtime_of(device)
    engine: Engine
    if backend == "mpi":
        engine = MpiEngine(cast(CpuRuntime, runtime), mpi_comm, options.timeout, duplicate=True)
    else:
        identifier = unique_id or make_id(backend)
        if isinstance(runtime, CudaRuntime):
            runtime.make_current()
            engine = NcclEngine(runtime, rank, size, options.timeout)
            NcclEngine.join([engine], identifier, options.config)
        else:
            engine = host.HostEngine(runtime, rank, size, options.timeout).join(identifier, "init")
    state = introduce(CommState(engine, runtime, options), None, local_rank)
    set_default_device(device)
    return Communicator(state)


def connect_all(backend: str, devices: Sequence[Device], options: Options) -> list[Communicator]:
    """One rank for each device, all in this process."""
    runtimes, size, identifier = [runtime_of(d) for d in devices], len(devices), make_id(backend)
    engines: Sequence[Engine]
    if backend == "nccl":
        engines = gpus = [
            NcclEngine(cast(CudaRuntime, runtime), rank, size, options.timeout)
            for rank, runtime in enumerate(runtimes)
        ]
        NcclEngine.join(gpus, identifier, options.config)
    else:

        def join(rank: int) -> Engine:
            engine = host.HostEngine(runtimes[rank], rank, size, options.timeout)
            return engine.join(identifier, "init_all")

        with ThreadPoolExecutor(size) as threads:
            engines = list(threads.map(join, range(size)))
    facts = np.stack([own_facts(runtime, options) for runtime in runtimes])
    facts["job"] = facts["job"][0]
    set_default_device(devices[0])
    states = [
        introduce(CommState(engine, runtime, options), facts)
        for engine, runtime in zip(engines, runtimes, strict=True)
    ]
    watching.watch_together(states)
    return list(map(Communicator, states))
