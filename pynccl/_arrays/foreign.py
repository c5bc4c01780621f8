"""What another library tells us about its array, whatever the protocol."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._devices.base import Runtime
from .._glue import Buffer
from .._plans.dtypes import DType, NDArray, Shape
from .._streams.allocation import Allocation


class _Exporter:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def numpy_view(buffer: Buffer) -> NDArray:
    """A NumPy array over a buffer in CPU memory, which keeps it alive."""
    shape, dtype = buffer.shape, buffer.dtype
    return Foreign(buffer, buffer.address, shape, None, dtype, buffer.readonly).as_numpy()


@dataclass(slots=True)
class Foreign:
    owner: object  # keeps the memory alive
    address: int
    shape: Shape
    strides: Shape | None  # in bytes; None for C order
    dtype: DType
    readonly: bool

    def as_numpy(self) -> NDArray:
        """A view of CPU memory, in any layout."""
        if 0 in self.shape or not self.dtype.itemsize:
            nothing = np.empty(self.shape, self.dtype)
            nothing.flags.writeable = not self.readonly
            return nothing
        interface = {
            "version": 3,
            "data": (self.address, self.readonly),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",  # this protocol cannot name every dtype
        }
        return np.asarray(_Exporter(interface, self.owner)).view(self.dtype)

    def as_buffer(self, runtime: Runtime, *, lasting: bool) -> Buffer:
        layout = self.shape, self.strides, self.dtype
        return buffer_at(self.address, layout, self.owner, self.readonly, runtime, lasting)


def buffer_at(
    address: int,
    layout: tuple[Shape, Shape | None, DType],
    owner: object,
    readonly: bool,
    runtime: Runtime,
    lasting: bool,
) -> Buffer:
    """Another library's memory as a buffer. Raises ValueError if it is not aligned.

    A `lasting` one is for more than one call, and so keeps track of the tasks on it. It must be
    contiguous.
    """
    shape, strides, dtype = layout
    nbytes = math.prod(shape) * dtype.itemsize
    strided = strides is not None and nbytes and not _in_c_order(shape, strides, dtype.itemsize)
    if lasting if strided else nbytes and address % dtype.alignment:
        raise ValueError(
            f"the array on {runtime.name} (shape {shape}, strides {strides} bytes) is not "
            "C-contiguous and aligned; copy it first, with x.contiguous() in PyTorch or "
            "ascontiguousarray(x) in CuPy and NumPy"
        )
    allocation = Allocation(address, nbytes) if lasting else None
    buffer = Buffer(runtime, address, nbytes, shape, dtype, owner, allocation, readonly)
    if strided:
        buffer.strides = strides
    return buffer


@functools.lru_cache(256)
def _in_c_order(shape: Shape, strides: Shape, expected: int) -> bool:
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length != 1 and stride != expected:
            return False
        expected *= length
    return True
