"""The functions that make an `Array`. `device` defaults to the one that `init` chose."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .._devices.base import MemoryKind
from .._devices.device import DeviceLike, runtime_of
from .._glue import wrap
from .._plans.dtypes import Shape, plain
from .._streams.pool import pool_of
from . import dlpack, recognize
from .array import Array, adopt, asarray, from_numpy
from .foreign import for_device


def _shape(shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    except TypeError:
        raise TypeError(f"the shape is {shape!r}; pass an integer or a tuple of them") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"the shape is {shape!r}; no length may be negative")
    return lengths


def empty(
    shape: Any, dtype: Any = None, *, device: DeviceLike | None = None, registrable: bool = False
) -> Array:
    """An array whose values are not set; float64 by default.

    With `registrable=True` other ranks can map it, as `register(x, symmetric=True)` needs.
    """
    element = np.empty(0, plain(dtype))  # NumPy gives "U" a length, and unfolds "(2,)f4"
    lengths = _shape(shape) + element.shape[1:]
    np.broadcast_to(np.empty((), element.dtype), lengths)  # refuses too many axes or bytes
    if registrable not in (True, False):
        raise TypeError(f"empty: registrable is {registrable!r}; pass True or False")
    kind: MemoryKind = "registrable" if registrable else "device"
    return wrap(Array, pool_of(runtime_of(device)).allocate(lengths, element.dtype, None, kind))


def full(
    shape: Any, fill_value: Any, dtype: Any = None, *, device: DeviceLike | None = None
) -> Array:
    """An array filled with `fill_value`, whose dtype it has by default. Returns at once."""
    if dtype is None:
        dtype = _like(fill_value, None, device)[1]
    array = empty(shape, dtype, device=device)
    array[...] = fill_value
    return array


def zeros(shape: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Array:
    """An array of zeros; float64 by default. Returns at once."""
    array = empty(shape, dtype, device=device)
    array[...] = np.zeros((), array.dtype)
    return array


def ones(shape: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Array:
    """An array of ones; float64 by default. Returns at once."""
    array = empty(shape, dtype, device=device)
    array[...] = np.ones((), array.dtype)
    return array


def arange(
    *limits: Any, dtype: Any = None, device: DeviceLike | None = None, **named: Any
) -> Array:
    """`arange([start,] stop[, step])`, with NumPy's values."""
    if dtype is not None:
        named["dtype"] = plain(dtype)
    return from_numpy(np.arange(*limits, **named), device)


def _like(x: Any, dtype: Any, device: DeviceLike | None) -> tuple[Shape, Any, DeviceLike | None]:
    if not isinstance(x, Array) and recognize.gpu_of(x) is None:
        x = recognize.in_cpu_memory(x, writing=False)
    else:
        x = asarray(x)
        device = x.device if device is None else device
    return x.shape, x.dtype if dtype is None else dtype, device


def empty_like(x: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Array:
    """`empty` with the shape and dtype of `x`, and its device if it is an `Array` or on a GPU."""
    shape, dtype, device = _like(x, dtype, device)
    return empty(shape, dtype, device=device)


def zeros_like(x: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Array:
    """`zeros` with the shape and dtype of `x`, and its device if it is an `Array` or on a GPU."""
    shape, dtype, device = _like(x, dtype, device)
    return zeros(shape, dtype, device=device)


def from_dlpack(x: Any, *, device: DeviceLike | None = None) -> Array:
    """An `Array` over the memory of another library's contiguous array, without a copy.

    It stays on its own device. Naming another `device` makes a copy there.
    """
    if not isinstance(x, Array):
        if not hasattr(x, "__dlpack__") or not hasattr(x, "__dlpack_device__"):
            raise TypeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__; use asarray")
        if recognize.gpu_of(x) is not None:
            x = adopt(x)
        else:
            if isinstance(x, np.ndarray):
                recognize.in_cpu_memory(x, writing=False)  # refuses a masked array
            buffer = dlpack.in_cpu_memory(x, writing=True)
            for_device(buffer, lasting=True).allocation.lent = True
            x = wrap(Array, buffer)
    return asarray(x, device=device)
