"""NVIDIA's NCCL from Python, with a NumPy-like API and no deep-learning framework."""

from __future__ import annotations

import importlib
import sys

from . import _old_pickles

__version__ = "0.3.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import algorithms, nccl
    from ._arrays.array import Array, asarray
    from ._arrays.creation import (
        arange,
        empty,
        empty_like,
        from_dlpack,
        full,
        ones,
        zeros,
        zeros_like,
    )
    from ._arrays.trees import tree
    from ._comm.communicator import Communicator, Grid
    from ._comm.group import group
    from ._comm.work import Work
    from ._devices.device import Device, device_count
    from ._errors import (
        CommTimeoutError,
        CudaError,
        Error,
        MismatchError,
        NcclError,
        PeerLostError,
    )
    from ._launch.init import UniqueId, init, init_all, unique_id
    from ._launch.spawn import spawn
    from ._plans.ops import native, premul_sum
    from ._plans.signature import Record
    from ._streams.cache import empty_cache
    from ._streams.scope import deterministic
    from ._streams.stream import Event, Stream

__all__ = [
    "Array",
    "CommTimeoutError",
    "Communicator",
    "CudaError",
    "Device",
    "Error",
    "Event",
    "Grid",
    "MismatchError",
    "NcclError",
    "PeerLostError",
    "Record",
    "Stream",
    "UniqueId",
    "Work",
    "algorithms",
    "arange",
    "asarray",
    "deterministic",
    "device_count",
    "empty",
    "empty_cache",
    "empty_like",
    "from_dlpack",
    "full",
    "group",
    "init",
    "init_all",
    "native",
    "nccl",
    "ones",
    "premul_sum",
    "spawn",
    "tree",
    "unique_id",
    "zeros",
    "zeros_like",
]

sys.modules.update(dict.fromkeys(_old_pickles.MODULE_NAMES, _old_pickles))

# Names load on first use, so that `pynccl run` starts its ranks without importing NumPy first.
_MODULES = {
    "_arrays.array": "Array asarray",
    "_arrays.trees": "tree",
    "_comm.communicator": "Communicator Grid",
    "_devices.device": "Device device_count",
    "_errors": "CommTimeoutError CudaError Error MismatchError NcclError PeerLostError",
    "_comm.group": "group",
    "_launch.init": "UniqueId init init_all unique_id",
    "_launch.spawn": "spawn",
    "_arrays.creation": "arange empty empty_like from_dlpack full ones zeros zeros_like",
    "_plans.ops": "native premul_sum",
    "_plans.signature": "Record",
    "_streams.stream": "Event Stream",
    "_streams.cache": "empty_cache",
    "_streams.scope": "deterministic",
    "_comm.work": "Work",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("algorithms", "nccl"):
            return importlib.import_module(f".{name}", __name__)
        for module, names in _MODULES.items():
            if name in names.split():
                if module.startswith(("_arrays", "_streams", "_comm")):
                    importlib.import_module("._comm.communicator", __name__)  # it sets C's hooks
                value = getattr(importlib.import_module(f".{module}", __name__), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'pynccl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
