"""Which stretch of a C-contiguous array an index picks."""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

import numpy as np

from .._plans.dtypes import NDArray, Shape

_NO_BYTES = np.dtype([])


def outline(shape: Shape) -> NDArray:
    """A NumPy array whose elements take no memory, for NumPy's rules and messages on shapes."""
    return np.empty(shape, _NO_BYTES)


def locate(shape: Shape, key: Any) -> tuple[Shape, int]:
    """The shape that `key` picks, and the number of its first element."""
    parts = [_basic(part) for part in (key if isinstance(key, tuple) else (key,))]
    if ... not in parts:
        parts.append(...)  # so that NumPy gives an array even for one element
    picked = outline(shape)[tuple(parts)].shape
    if 0 in picked:
        return picked, 0
    parts = [part for part in parts if part is not None]
    gap = parts.index(...)
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + 1)

    start, inner = 0, 1  # `inner`: how many elements are picked along the later axes
    for axis in reversed(range(len(shape))):
        stride, chosen = math.prod(shape[axis + 1 :]), range(shape[axis])[parts[axis]]
        if isinstance(chosen, int):
            chosen = range(chosen, chosen + 1)
        if len(chosen) > 1 and chosen.step * stride != inner:
            raise IndexError(
                f"index {key!r} picks elements that are not contiguous, so it cannot be a view; "
                "index x.numpy() instead"
            )
        start, inner = start + chosen[0] * stride, inner * len(chosen)
    return picked, start


def _basic(part: Any) -> Any:
    if part is None or part is ... or isinstance(part, slice):
        return part
    if not isinstance(part, bool) and not getattr(part, "ndim", 0):
        with contextlib.suppress(TypeError):
            return operator.index(part)
    raise IndexError(
        f"an Array takes integers and slices as indices, not a {type(part).__name__}; "
        "index x.numpy() instead"
    )
