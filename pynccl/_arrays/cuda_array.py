"""`__cuda_array_interface__`. The producer names its stream, and the consumer does the waiting."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._devices.cuda import LEGACY_STREAM
from .._glue import Buffer
from .._plans.dtypes import DType
from .foreign import Foreign


def consume(array: Any, interface: dict[str, Any]) -> tuple[Foreign, int | None]:
    """Borrow an array. Also returns the stream that its producer works on, if there is one."""
    try:
        version = interface["version"]
        address, readonly = interface["data"]
        shape, strides = tuple(interface["shape"]), interface.get("strides")
        dtype = _dtype(array, interface)
    except KeyError as error:
        raise ValueError(f"the array's __cuda_array_interface__ lacks {error}") from None
    if version > 3:
        raise ValueError(f"the array speaks version {version} of __cuda_array_interface__, not 3")
    if shape and min(shape) < 0:
        raise ValueError(f"the array's __cuda_array_interface__ has the negative shape {shape}")
    if interface.get("mask") is not None:
        raise TypeError("the array has a mask, which would be lost; send data and mask apart")
    if dtype.hasobject or not dtype.isnative:
        raise TypeError(f"the GPU array has dtype {dtype}; convert it to a plain native dtype")
    # Before version 3 a producer could not say, and those that still cannot use the default stream.
    stream = interface.get("stream") if version == 3 else LEGACY_STREAM
    if stream == 0:
        raise ValueError("the array's __cuda_array_interface__ names stream 0, which is forbidden")
    strides = None if strides is None else tuple(strides)
    return Foreign(array, address or 0, shape, strides, dtype, bool(readonly)), stream


def _dtype(array: Any, interface: dict[str, Any]) -> DType:
    text = interface["typestr"]
    if "V" not in text and text[1:] != "f1":
        return np.dtype(str(text))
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
