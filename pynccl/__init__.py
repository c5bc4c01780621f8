"""NVIDIA's NCCL from Python, with a NumPy-like API and no deep-learning framework."""

from __future__ import annotations

import importlib

__version__ = "0.2.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import algorithms, nccl
    from ._array import Array
    from ._communicator import Communicator
    from ._device import Device, device_count
    from ._errors import (
        CommTimeoutError,
        CudaError,
        Error,
        MismatchError,
        NcclError,
        PeerLostError,
    )
    from ._group import group
    from ._launch.init import UniqueId, init, init_all, unique_id
    from ._launch.spawn import spawn
    from ._makers import (
        arange,
        asarray,
        empty,
        empty_like,
        from_dlpack,
        full,
        ones,
        zeros,
        zeros_like,
    )
    from ._ops import premul_sum
    from ._stream import Event, Stream
    from ._thread import deterministic
    from ._work import Work

__all__ = [
    "Array",
    "CommTimeoutError",
    "Communicator",
    "CudaError",
    "Device",
    "Error",
    "Event",
    "MismatchError",
    "NcclError",
    "PeerLostError",
    "Stream",
    "UniqueId",
    "Work",
    "algorithms",
    "arange",
    "asarray",
    "deterministic",
    "device_count",
    "empty",
    "empty_like",
    "from_dlpack",
    "full",
    "group",
    "init",
    "init_all",
    "nccl",
    "ones",
    "premul_sum",
    "spawn",
    "unique_id",
    "zeros",
    "zeros_like",
]

# Names load on first use, so that `pynccl run` starts its ranks without importing NumPy first.
_MODULES = {
    "_array": "Array",
    "_communicator": "Communicator",
    "_device": "Device device_count",
    "_errors": "CommTimeoutError CudaError Error MismatchError NcclError PeerLostError",
    "_group": "group",
    "_launch.init": "UniqueId init init_all unique_id",
    "_launch.spawn": "spawn",
    "_makers": "arange asarray empty empty_like from_dlpack full ones zeros zeros_like",
    "_ops": "premul_sum",
    "_stream": "Event Stream",
    "_thread": "deterministic",
    "_work": "Work",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("algorithms", "nccl"):
            return importlib.import_module(f".{name}", __name__)
        for module, names in _MODULES.items():
            if name in names.split():
                value = getattr(importlib.import_module(f".{module}", __name__), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'pynccl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
