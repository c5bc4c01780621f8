"""What another library tells us about its array, whatever the protocol."""

from __future__ import annotations

from typing import NamedTuple

from .._block import Block
from .._dtypes import DType, NDArray, Shape
from .._memory import pool_of
from .._region import Region, host_view
from .._runtime.base import Runtime


class Foreign(NamedTuple):
    owner: object  # keeps the memory alive
    address: int
    shape: Shape
    strides: Shape | None  # in bytes; None for C order
    dtype: DType
    readonly: bool

    def as_numpy(self) -> NDArray:
        """A view of host memory, in any layout."""
        owner, address, shape, strides, dtype, readonly = self
        return host_view(address, shape, dtype, owner, strides=strides, readonly=readonly)

    def as_region(self, runtime: Runtime, kind: type[Region] = Region) -> Region:
        """The same memory as a region. Raises ValueError unless it is contiguous and aligned."""
        owner, address, shape, strides, dtype, readonly = self
        nbytes, contiguous = dtype.itemsize, True
        for axis in range(len(shape) - 1, -1, -1):
            if strides is not None and shape[axis] != 1 and strides[axis] != nbytes:
                contiguous = False
            nbytes *= shape[axis]
        if nbytes and (not contiguous or address % dtype.alignment):
            raise ValueError(
                f"the array on {runtime.name} (shape {shape}, strides {strides} bytes) is not "
                "C-contiguous and aligned; copy it first, with x.contiguous() in PyTorch or "
                "ascontiguousarray(x) in CuPy and NumPy"
            )
        block = Block(runtime.pool or pool_of(runtime), address, nbytes, owner=owner)
        return kind._over(block, address, nbytes, shape, dtype, readonly)


def other_device(theirs: str, runtime: Runtime) -> ValueError:
    return ValueError(
        f"the array is on {theirs}, but the work is on {runtime.name}; "
        f"copy it with pynccl.asarray(x, device={runtime.name!r}), or make it there"
    )
