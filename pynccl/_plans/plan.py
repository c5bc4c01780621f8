"""A plan: a checked call without buffers. It says what is wrong with buffers that do not fit."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from .. import _glue
from .._glue import Buffer, bounds
from .dtypes import DType, Shape, plain
from .overlap import Operand, is_strided, layout, overlap
from .signature import Signature
from .steps import Steps

NEVER = 1 << 62  # an in-place offset that no two buffers have

serials = itertools.count(1)  # of plans, and of whatever else other ranks are shown by number
_LOCAL = Signature("a copy or fill")


class Plan(_glue.Plan):
    """collectives.py fills in its fields. Those that C needs are in src/glue/core.h."""

    __slots__ = (
        *("signature", "runtime", "dtype", "shape", "out_shape"),
        *("in_bytes", "out_bytes", "in_place"),
    )
    runtime: Any
    dtype: DType
    shape: Shape
    out_shape: Shape
    in_bytes: int
    out_bytes: int
    in_place: int  # the one value of out's address less x's at which they may overlap

    def __init__(self, steps: Steps, repeats: int = 1, signature: Signature = _LOCAL) -> None:
        """The count of every step is multiplied by `repeats`; -1 stands for the target's bytes."""
        self.steps, self.repeats, self.signature = steps, repeats, signature
        self.serial, self.in_place = next(serials), NEVER
        self.reads = self.writes = True

    def check_buffers(self, x: Operand | None, out: Operand | None) -> bool:
        """Raise unless they fit, even if this rank does not use them.

        Returns whether x must be copied first, because the call overwrites it.
        """
        for operand in (x, out):
            if type(operand) is Buffer and operand.runtime is not self.runtime:
                raise other_device(operand.runtime.name, self.runtime.name)
        if out is None:
            return False
        if type(out) is not Buffer or out.readonly or out.strides:
            refuse_unwritable(out)
        if out.shape != self.out_shape:
            raise ValueError(
                f"out has shape {out.shape}, but the result has shape {self.out_shape}; "
                "pass an out of that shape, or leave it out"
            )
        if out.dtype is not self.dtype and plain(out.dtype) != self.dtype:
            raise TypeError(
                f"out has dtype {plain(out.dtype)}, but the result has the input's dtype, "
                f"{self.dtype}; convert one of them"
            )
        if x is None or (x is out and not self.in_place):
            return False
        if not (self.reads and self.writes and overlap(x, out)):
            return False
        if self.steps.route in ("strided", "packed"):  # they go piece by piece, in any order
            return True
        # NCCL has no all-to-all in place, so that one reads a copy.
        snapshot = self.signature.name == "all_to_all"
        _refuse_unless_in_place(0 if snapshot else self.in_place, x, out)
        return snapshot


def other_device(theirs: str, ours: str) -> ValueError:
    return ValueError(
        f"the array is on {theirs}, but the work is on {ours}; "
        f"copy it with pynccl.asarray(x, device={ours!r}), or make it there"
    )


def refuse_unwritable(out: Operand) -> None:
    out = layout(out) if type(out) is Buffer and out.strides else out
    if out.readonly if isinstance(out, Buffer) else not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or leave it out")
    if isinstance(out, Buffer) or out.flags.c_contiguous:
        return
    extent = out.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(out.strides, out.shape, strict=True)):
        if length > 1 and stride < extent:
            raise ValueError(
                f"out has strides {out.strides}, with which its elements overlap one another; "
                "pass an ordinary array"
            )
        extent += stride * (length - 1)


def _refuse_unless_in_place(offset: int, x: Operand, out: Operand) -> None:
    """NCCL's in-place forms are the only overlaps with a meaning."""
    if offset == NEVER:
        raise ValueError("x and out overlap, and this call has no in-place form; pass a copy of x")
    if x is not out and (is_strided(x) or is_strided(out)):
        x, out = layout(x), layout(out)
    if x is out:
        if not offset:
            return
    elif all(isinstance(each, Buffer) or each.flags.c_contiguous for each in (x, out)):
        if bounds(out)[0] - bounds(x)[0] == offset:
            return
    elif isinstance(x, np.ndarray) and isinstance(out, np.ndarray):
        part, whole = (x, out) if (x.size, x.ndim) <= (out.size, out.ndim) else (out, x)
        if part.shape != whole.shape:  # this rank's rows
            rows = len(part) if part.ndim == whole.ndim else 1
            first = abs(offset) // (part.nbytes // rows)
            whole = whole[first : first + rows]
        if bounds(part) == bounds(whole) and part.squeeze().strides == whole.squeeze().strides:
            return
    raise ValueError(
        "x and out overlap without being in place, where they are the same array or one is this "
        "rank's block of the other; pass a copy of x"
    )
