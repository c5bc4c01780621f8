"""Handing a new result to the library whose array was passed, without a copy."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

from .._glue import Buffer, bounds, unwrap
from .._plans.dtypes import DType, NDArray, Shape
from . import dlpack, pytorch

_ALIGNMENT = 64  # JAX copies what is less aligned

# These two have arrays that can be written, and no `__array_namespace__`, which names the others.
_WRITABLE = {"torch": "Tensor", "cupy": "ndarray"}
_libraries: dict[type, Any] = {}


def library_of(x: Any) -> Any:
    """The module whose `from_dlpack` makes arrays like x, unless that is NumPy or there is none."""
    if type(x) not in _libraries:
        _libraries[type(x)] = _find_library(x)
    return _libraries[type(x)]


def _find_library(x: Any) -> Any:
    for name, its_array in _WRITABLE.items():
        if isinstance(x, getattr(sys.modules.get(name), its_array, ())):
            return sys.modules[name]
    if not (hasattr(x, "__array_namespace__") and hasattr(x, "__dlpack__")):
        return None
    library = x.__array_namespace__()
    return library if library is not np and hasattr(library, "from_dlpack") else None


def can_be_rewritten(x: Any) -> bool:
    """Whether a result that was handed to x's library may be written again."""
    return (library := library_of(x)) is None or library.__name__ in _WRITABLE


def aligned(shape: Shape, dtype: DType) -> NDArray:
    """A new array in CPU memory that any library takes as it is."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -bounds(memory)[0] % _ALIGNMENT)


class _InCpuMemory:
    """A NumPy array for `from_dlpack`. NumPy itself exports neither bfloat16 nor fp8."""

    def __init__(self, values: NDArray, index: int) -> None:
        self.values, self.index = values, index

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, self.index

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        return dlpack.produce(self.values, versioned=(max_version or (0,))[0] >= 1)


def hand_over(result: Any, x: Any, group: Any) -> Any:
    """A NumPy array or an `Array` as an array of x's library, if x has one.

    The values must be there, or on a GPU be queued, for `from_dlpack` makes a stream wait for
    them. Inside a group they are neither, so only a tensor is made, which can be guarded.
    """
    if (library := library_of(x)) is None:
        return result
    is_tensor, operand = library is sys.modules.get("torch"), unwrap(result)
    on_gpu = type(operand) is Buffer
    if group is None and on_gpu:
        return library.from_dlpack(result)
    if group is None and not is_tensor:  # JAX can divide the CPU into several devices
        index = x.device.local_hardware_id if dlpack.is_jax(x) else 0
        return library.from_dlpack(_InCpuMemory(result, index))
    if not is_tensor:
        return result
    tensor = library.from_dlpack(dlpack.produce(operand, versioned=False))
    if group is not None:
        pytorch.guard(tensor, result, group.wait)
        group.deliveries.append(functools.partial(pytorch.unguard, tensor))
    if on_gpu:  # PyTorch's stream must wait too. Deliveries run last first.
        group.deliveries.append(functools.partial(library.from_dlpack, result))
        operand.allocation.reusable &= group.waits  # else it may be another stream by then
    return tensor
