"""Whether two buffers share memory."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .. import _glue
from .._glue import Buffer
from .dtypes import NDArray

# What a call reads or writes: contiguous memory on its device, or a NumPy array of any layout.
Operand: TypeAlias = "Buffer | NDArray"

Guarded = _glue.use_numpy(np.ndarray)  # see _arrays/pending.py


def bounds(operand: Operand) -> tuple[int, int]:
    """The range of addresses that it lies within. CPU and GPU addresses never coincide."""
    if isinstance(operand, Buffer):
        return operand.address, operand.address + operand.nbytes
    if operand.flags.c_contiguous:
        start = _glue.address(operand)
        return start, start + operand.nbytes
    return byte_bounds(operand)


def overlap(first: Operand, second: Operand) -> bool:
    """Whether they have a byte in common. Two columns of a matrix have none."""
    (start, stop), (other_start, other_stop) = bounds(first), bounds(second)
    if max(start, other_start) >= min(stop, other_stop):
        return False
    if isinstance(first, Buffer) or isinstance(second, Buffer):
        return True
    return bool(np.shares_memory(first, second))
