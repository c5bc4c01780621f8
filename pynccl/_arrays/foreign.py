"""Another library's memory as a buffer, whatever protocol has described it."""

from __future__ import annotations

import functools

from .._glue import Buffer
from .._plans.dtypes import Shape
from .._streams.allocation import Allocation


def for_device(buffer: Buffer, lasting: bool) -> Buffer:
    """Complete it for work on its device. Raises ValueError if it is not aligned.

    A `lasting` one is for more than one call, and so keeps track of the tasks on it. It must be
    contiguous.
    """
    shape, strides, dtype, nbytes = buffer.shape, buffer.strides, buffer.dtype, buffer.nbytes
    strided = strides is not None and nbytes and not _in_c_order(shape, strides, dtype.itemsize)
    if lasting if strided else nbytes and buffer.address % dtype.alignment:
        raise ValueError(
            f"the array on {buffer.runtime.name} (shape {shape}, strides {strides} bytes) is not "
            "C-contiguous and aligned; copy it first, with x.contiguous() in PyTorch or "
            "ascontiguousarray(x) in CuPy and NumPy"
        )
    buffer.strides = strides if strided else None
    if lasting:
        buffer.allocation = Allocation(buffer.address, nbytes)
    return buffer


@functools.lru_cache(256)
def _in_c_order(shape: Shape, strides: Shape, expected: int) -> bool:
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True
