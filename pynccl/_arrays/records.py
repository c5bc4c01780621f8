"""Copying NumPy arrays that may hold records, which NumPy itself copies field by field, slowly.

A record's padding is copied along where it is only padding. In a view such as `a[["x", "z"]]` it is
field y, and there only the runs of bytes between the gaps are written.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from .. import _glue
from .._plans.dtypes import DType, NDArray

_FEW_BYTES = 4096  # up to this, NumPy has copied them before it has checked a view
_MOST_RUNS = 8  # each takes a pass over the array; with more, field by field is as good
_LONGEST_RECORD = 4096  # and so it is for a longer record, whose fields are few for its bytes


@functools.lru_cache(64)
def _runs(dtype: DType) -> DType:
    """A record of the same size, with one field of raw bytes for each run of adjacent fields."""
    marks = np.zeros(dtype.itemsize + 2, np.int8)
    for field in _fields(marks[1:-1].view(dtype)):
        if field.itemsize:
            field[..., None].view(np.int8)[...] = 1
    starts, stops = np.flatnonzero(np.diff(marks)).reshape(-1, 2).T.tolist()
    formats = [f"V{stop - start}" for start, stop in zip(starts, stops, strict=True)]
    names = [str(start) for start in starts]
    return np.dtype(
        {"names": names, "formats": formats, "offsets": starts, "itemsize": dtype.itemsize}
    )


def _fields(array: NDArray) -> Iterator[NDArray]:
    """A view of each field that is not itself a record."""
    if array.dtype.names is None:
        yield array
    for name in array.dtype.names or ():
        yield from _fields(array[name])


def assign(out: NDArray, values: NDArray, *, new: bool = False) -> None:
    """`out[...] = values`, for arrays that do not overlap. `new`: all of out's bytes are free."""
    dtype = out.dtype
    if not dtype.names:
        out[...] = values
        return
    is_long = out.nbytes > _FEW_BYTES and dtype == values.dtype
    if new or _glue.owns_padding(out):
        if is_long:
            raw = np.dtype((np.void, dtype.itemsize))
            out, values = out.view(raw), values.view(raw)
        out[...] = values
        return
    if is_long and dtype.itemsize <= _LONGEST_RECORD:
        runs = _runs(dtype)
        if len(runs.names or ()) <= _MOST_RUNS:
            out, values = out.view(runs), values.view(runs)
    # From version 2.5 on, NumPy's own assignment may write the gaps too.
    for field, source in zip(_fields(out), _fields(values), strict=True):
        field[...] = source
