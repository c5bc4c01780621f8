"""Only for the pickles of release 0.2.0, which name this module."""

from __future__ import annotations

from ._arrays.array import Array, from_numpy
from ._plans.dtypes import NDArray


def _unpickle(values: NDArray, on_gpu: bool) -> Array:
    return from_numpy(values, None if on_gpu else "cpu")
