"""What another library tells us about its array, whatever the protocol."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .._block import Block
from .._dtypes import DType, NDArray, Shape
from .._memory import pool_of
from .._region import Region, host_view
from .._runtime.base import Runtime


@dataclass(slots=True)
class Foreign:
    owner: object  # keeps the memory alive
    address: int
    shape: Shape
    strides: Shape | None  # in bytes; None for C order
    dtype: DType
    readonly: bool

    def as_numpy(self) -> NDArray:
        """A view of host memory, in any layout."""
        layout = self.address, self.shape, self.dtype
        return host_view(*layout, self.owner, strides=self.strides, readonly=self.readonly)

    def contiguous(self) -> bool:
        if self.strides is None:
            return True
        expected = self.dtype.itemsize
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True

    def as_region(self, runtime: Runtime, kind: type[Region] = Region) -> Region:
        """The same memory as a region. Raises ValueError unless it is contiguous and aligned."""
        address, shape, dtype = self.address, self.shape, self.dtype
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes and (not self.contiguous() or address % dtype.alignment):
            raise ValueError(
                f"the array on {runtime.name} (shape {shape}, strides {self.strides} bytes) is not "
                "C-contiguous and aligned; copy it first, with x.contiguous() in PyTorch or "
                "ascontiguousarray(x) in CuPy and NumPy"
            )
        block = Block(pool_of(runtime), address, nbytes, owner=self.owner)
        return kind._over(block, address, nbytes, shape, dtype, self.readonly)


def other_device(theirs: str, runtime: Runtime) -> ValueError:
    return ValueError(
        f"the array is on {theirs}, but the work is on {runtime.name}; "
        f"copy it with pynccl.asarray(x, device={runtime.name!r}), or make it there"
    )
