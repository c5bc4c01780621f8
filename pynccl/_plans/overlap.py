"""Whether two buffers share memory."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from .. import _glue
from .._glue import Buffer, bounds
from .dtypes import NDArray

# What a call reads or writes: memory on its device, or a NumPy array of any layout.
Operand: TypeAlias = "Buffer | NDArray"

Guarded = _glue.use_numpy(np.ndarray, _ARRAY_API)  # see _arrays/pending.py


class _Layout(np.ndarray):
    """Lets NumPy reason about where a buffer's elements lie. They must never be read."""

    __repr__ = __str__ = object.__repr__


def is_strided(operand: object) -> bool:
    """Whether it is another library's GPU array that is not contiguous."""
    return type(operand) is Buffer and operand.strides is not None


def layout(operand: Operand) -> NDArray:
    return _glue.numpy_view(operand).view(_Layout) if isinstance(operand, Buffer) else operand


def overlap(first: Operand, second: Operand) -> bool:
    """Whether they have a byte in common. Two columns of a matrix have none.

    CPU and GPU addresses never coincide.
    """
    (start, stop), (other_start, other_stop) = bounds(first), bounds(second)
    if max(start, other_start) >= min(stop, other_stop):
        return False
    if is_strided(first) or is_strided(second):
        first, second = layout(first), layout(second)
    if isinstance(first, Buffer) or isinstance(second, Buffer):
        return True
    return bool(np.shares_memory(first, second))


def view_key(array: Operand) -> object:
    """Equal for arrays that have the same elements in the same order."""
    is_plain = isinstance(array, np.ndarray) and array.flags.c_contiguous
    return bounds(array), array.shape, None if is_plain else array.strides, array.dtype
