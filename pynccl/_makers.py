"""The functions that make an `Array`. `device` defaults to the one that `init` chose."""

from __future__ import annotations

import operator
from typing import Any, cast

import numpy as np

from ._array import Array, from_numpy
from ._device import Device, DeviceLike, default_device, runtime_of
from ._dtypes import Shape, plain
from ._interop import buffers, dlpack
from ._runtime.cuda import LEGACY_STREAM, CudaRuntime
from ._stream import array_line, line_of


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

    With `registrable=True` NCCL allocates it, as `register(x, symmetric=True)` needs.
    """
    element = np.empty(0, plain(dtype))  # NumPy gives "U" a length, and unfolds "(2,)f4"
    lengths = _shape(shape) + element.shape[1:]
    kind = "registrable" if registrable else "device"
    return Array._new(runtime_of(device), lengths, element.dtype, None, kind)


def full(
    shape: Any, fill_value: Any, dtype: Any = None, *, device: DeviceLike | None = None
) -> Array:
    """An array filled with `fill_value`, whose dtype it has by default. Returns at once."""
    array = empty(shape, np.asarray(fill_value).dtype if dtype is None else dtype, device=device)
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
        named["dtype"] = dtype
    return from_numpy(np.arange(*limits, **named), device)


def _like(x: Any, dtype: Any, device: DeviceLike | None) -> tuple[Shape, Any, DeviceLike | None]:
    if not isinstance(x, Array) and buffers.gpu_of(x) is None:
        x = buffers.on_host(x, writing=False)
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


def _adopt_gpu_array(x: Any) -> Array:
    index = buffers.gpu_of(x)
    if index == -1:
        near = default_device()
        probe = cast(CudaRuntime, runtime_of(near if near.kind == "cuda" else 0))
        index = buffers.gpu_of(x, probe)
        index = probe.index if index == -1 else index
    runtime = runtime_of(index)
    line = array_line(runtime, may_wait=True)
    array = cast(Array, buffers.recognize(x, line, writing=True, kind=Array)[0])
    array._block.was_written(line, line.mark())  # the producer's work, which `line` waits for
    array._block.follow(line_of(LEGACY_STREAM, runtime))
    return array


def asarray(x: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Array:
    """`x` as an `Array`.

    An `Array` or another library's GPU array keeps its memory and its device, unless `dtype` or
    `device` asks for a change. Host data is always copied, on the CPU too.
    """
    if not isinstance(x, Array) and buffers.gpu_of(x) is not None:
        x = _adopt_gpu_array(x)
    if isinstance(x, Array):
        device = x.device if device is None else Device(device)
        if device == x.device and (dtype is None or plain(dtype) == x.dtype):
            return x
        x = x.numpy()
    values = buffers.on_host(x, writing=False)
    if dtype is not None:  # from the original, so that NumPy checks Python's integers for range
        values = np.asarray(x if isinstance(x, list | tuple | int) else values, dtype)
    return from_numpy(values, device)


def from_dlpack(x: Any, *, device: DeviceLike | None = None) -> Array:
    """An `Array` over the memory of another library's contiguous array, without a copy.

    It stays on its own device. Naming another `device` makes a copy there.
    """
    if not isinstance(x, Array):
        if not hasattr(x, "__dlpack__") or not hasattr(x, "__dlpack_device__"):
            raise TypeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__; use asarray")
        if buffers.gpu_of(x) is not None:
            x = _adopt_gpu_array(x)
        else:
            if isinstance(x, np.ndarray):
                buffers.on_host(x, writing=False)  # refuses a masked array
            x = dlpack.consume(x, None, writing=True).as_region(runtime_of("cpu"), Array)
            x._block.lent = True
    return asarray(x, device=device)
