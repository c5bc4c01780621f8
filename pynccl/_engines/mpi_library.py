"""Hands MPI's C functions and handles to src/glue/mpi_library.c. mpi4py has loaded them."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from .. import _glue
from .._devices import cpu
from .._errors import Error
from .._plans.dtypes import COMPLEX_PARTS, INTEGERS, Type
from .._plans.ops import Op

COLLECTIVE_PIECE_BYTES = 16 << 20  # MPI allocates as much again
TRANSFER_PIECE_BYTES = 1 << 30  # MPI before 4.0 counts in a C int

_TYPES = {code: f"{code.name}_T" for code in INTEGERS}
_TYPES |= {Type.FLOAT32: "FLOAT", Type.FLOAT64: "DOUBLE"}
_TYPES |= {Type.COMPLEX64: "C_FLOAT_COMPLEX", Type.COMPLEX128: "C_DOUBLE_COMPLEX"}
_OPS = {Op.SUM: "SUM", Op.PROD: "PROD", Op.MAX: "MAX", Op.MIN: "MIN"}
_OPS |= {Op.AND: "BAND", Op.OR: "BOR", Op.XOR: "BXOR"}

_FLOATS = Type.FLOAT32, Type.FLOAT64
_COMPARISONS = Op.MAX, Op.MIN, Op.MAXIMUM, Op.MINIMUM

# Averages and narrow floats are not here, because they are rounded once, after all terms are in.
REDUCTIONS = frozenset(
    {(code, op) for code in INTEGERS for op in _OPS}
    | {(code, op) for code in _FLOATS for op in (Op.SUM, Op.PROD, *_COMPARISONS)}
    | {(code, Op.PROD) for code in COMPLEX_PARTS}
)


def _means_the_same(code: Type, op: Op) -> bool:
    """Whether MPI's own op will do. For the rest, MPI is given the fold.

    Open MPI's 8- and 16-bit sums saturate at some lengths, MPIs differ on the maximum of NaN, and
    some releases compare wide unsigned integers as if they were signed.
    """
    if op in _COMPARISONS:
        return code in (Type.INT32, Type.INT64)
    return op not in (Op.SUM, Op.PROD) or (code.size >= 4 and code not in COMPLEX_PARTS)


def bind(mpi: Any, collective_piece: int, transfer_piece: int) -> None:
    library = ctypes.CDLL(mpi.__file__)

    def address_of(name: str) -> int:
        return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0

    threaded = mpi.Query_thread() == mpi.THREAD_MULTIPLE
    in_place = ctypes.c_ssize_t(mpi.buffer(mpi.IN_PLACE).address).value
    fold = cpu.address_of("Fold")
    _glue.use_mpi(address_of, fold, in_place, threaded, collective_piece, transfer_piece)


def handle_of(thing: Any) -> int:
    return ctypes.c_ssize_t(thing.handle).value


@functools.cache
def load() -> Any:
    """mpi4py's module. MPI must be running."""
    from mpi4py import MPI

    bind(MPI, COLLECTIVE_PIECE_BYTES, TRANSFER_PIECE_BYTES)
    for code in Type:
        name = _TYPES.get(code) or f"UINT{8 * code.size}_T"
        _glue.use_mpi_type(code, handle_of(getattr(MPI, name)), code.size)
    for code, op in REDUCTIONS:
        own = handle_of(getattr(MPI, _OPS[op])) if _means_the_same(code, op) else 0
        if error := _glue.use_mpi_op(code, op, own):
            raise Error(f"MPI_Op_create failed: {MPI.Get_error_string(error)}")
    return MPI
