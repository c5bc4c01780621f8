"""`__cuda_array_interface__`. The producer names its stream, and the consumer does the waiting."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from .._devices.base import Runtime
from .._devices.cuda import LEGACY_STREAM
from .._glue import Buffer
from .._plans.dtypes import DType, is_native
from .foreign import for_device


def consume(array: Any, interface: dict[str, Any], runtime: Runtime, lasting: bool) -> Buffer:
    try:
        version = interface["version"]
        address, readonly = interface["data"]
        shape, strides = tuple(interface["shape"]), interface.get("strides")
        dtype = _named(interface["typestr"])
    except KeyError as error:
        raise ValueError(f"the array's __cuda_array_interface__ lacks {error}") from None
    if dtype is None:
        dtype = _native(_unnamed(array, interface))
    if version > 3:
        raise ValueError(f"the array speaks version {version} of __cuda_array_interface__, not 3")
    for length in shape:
        if length < 0:
            raise ValueError(f"the array's __cuda_array_interface__ has the negative shape {shape}")
    if interface.get("mask") is not None:
        raise TypeError("the array has a mask, which would be lost; send data and mask apart")
    if strides is not None:
        if len(strides := tuple(strides)) != len(shape):
            raise ValueError(f"the array has shape {shape}, but strides {strides}")
    elif type(own := getattr(array, "strides", None)) is tuple and 0 in own:
        # Numba describes a broadcast array as contiguous, though most of it is not there.
        strides = own if len(own) == len(shape) else None
    nbytes = math.prod(shape) * dtype.itemsize
    buffer = Buffer(runtime, address or 0, nbytes, shape, dtype, array, None, bool(readonly))
    if strides is None and not lasting and not (address or 0) % dtype.alignment:
        return buffer  # the usual case, in which `for_device` would only take time
    buffer.strides = strides
    return for_device(buffer, lasting)


def stream_of(interface: dict[str, Any]) -> int:
    """The stream that the producer works on.

    By the protocol, None means that no work is pending, and 0 is forbidden. Numba says both of the
    default stream, while its kernels run there. Before version 3 nobody could say.
    """
    return (interface["version"] == 3 and interface.get("stream")) or LEGACY_STREAM


@functools.lru_cache(64)
def _named(text: str) -> DType | None:
    return None if "V" in text or text[1:] == "f1" else _native(np.dtype(str(text)))


def _native(dtype: DType) -> DType:
    if dtype.hasobject or not is_native(dtype):
        raise TypeError(f"the GPU array has dtype {dtype}; convert it to a plain native dtype")
    return dtype


def _unnamed(array: Any, interface: dict[str, Any]) -> DType:
    text = interface["typestr"]
    # The protocol has no name for bfloat16 or fp8, so see whether the array itself has one.
    own = getattr(array, "dtype", None)
    if isinstance(own, np.dtype) and str(own.itemsize) == text[2:]:
        return own
    fields = interface.get("descr")
    return np.dtype(fields if fields and fields[0][0] else f"V{text[2:]}")


def produce(buffer: Buffer) -> dict[str, Any]:
    """The description of a buffer. The caller has made the legacy stream wait for it."""
    dtype = buffer.dtype
    text = dtype.str if dtype.isbuiltin != 2 else f"|V{dtype.itemsize}"
    return {
        "version": 3,
        "shape": buffer.shape,
        "typestr": text,
        "descr": dtype.descr if dtype.names else [("", text)],
        "data": (buffer.address if buffer.nbytes else 0, buffer.readonly),
        "strides": None,
        "stream": LEGACY_STREAM,
    }
