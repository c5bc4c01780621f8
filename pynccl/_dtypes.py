"""Element types: which NumPy dtypes can be moved and reduced, and their codes in C."""

from __future__ import annotations

import enum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = "np.dtype[Any]"
NDArray: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"
Shape: TypeAlias = tuple[int, ...]


class Type(enum.IntEnum):
    """`enum fold_type` of src/fold/job.h. Up to FLOAT8_E5M2 it is NCCL's `ncclDataType_t`."""

    INT8 = 0
    UINT8 = 1
    INT32 = 2
    UINT32 = 3
    INT64 = 4
    UINT64 = 5
    FLOAT16 = 6
    FLOAT32 = 7
    FLOAT64 = 8
    BFLOAT16 = 9
    FLOAT8_E4M3FN = 10
    FLOAT8_E5M2 = 11
    INT16 = 12
    UINT16 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    BOOL = 16

    @property
    def dtype(self) -> DType:
        return _DTYPES[self]

    @property
    def size(self) -> int:
        return _DTYPES[self].itemsize


_DTYPES: dict[Type, DType] = {
    code: np.dtype(getattr(ml_dtypes, code.name.lower(), code.name.lower())) for code in Type
}
TYPES: dict[DType, Type] = {dtype: code for code, dtype in _DTYPES.items()}

FP8 = frozenset({Type.FLOAT8_E4M3FN, Type.FLOAT8_E5M2})
FLOATS = FP8 | {Type.FLOAT16, Type.BFLOAT16, Type.FLOAT32, Type.FLOAT64}
COMPLEX_PARTS = {Type.COMPLEX64: Type.FLOAT32, Type.COMPLEX128: Type.FLOAT64}
INTEGERS = frozenset(code for code in Type if "INT" in code.name)


def plain(dtype: Any) -> DType:
    """`dtype` in this machine's byte order. Raises TypeError if it holds Python objects."""
    given: DType = np.dtype(dtype)
    if given.hasobject:
        raise TypeError(
            f"dtype {given} holds Python objects, which cannot be sent as bytes; convert it to a "
            "numeric dtype, or use broadcast_object or all_gather_object"
        )
    return given if given.isnative else given.newbyteorder("=")


def has_gaps(dtype: DType) -> bool:
    """Whether some bytes of a record lie in no field. In `a[["x", "z"]]` they are field y."""
    dtype = dtype.base
    if dtype.names is None:
        return False
    end = 0
    for field, offset in sorted(_fields(dtype), key=lambda entry: entry[1]):
        if offset > end or has_gaps(field):
            return True
        end = max(end, offset + field.itemsize)
    return end < dtype.itemsize


def spelling(dtype: DType) -> object:
    """The same for dtypes that are equal, which `str` is not for records."""
    if dtype.subdtype is not None:
        return spelling(dtype.base), dtype.shape
    if dtype.names is None:
        return str(dtype)
    return dtype.itemsize, dtype.names, [(spelling(field), at) for field, at in _fields(dtype)]


def _fields(dtype: DType) -> list[tuple[DType, int]]:
    fields: Any = dtype.fields
    return [fields[name][:2] for name in dtype.names or ()]


def carrier(dtype: DType) -> Type:
    """The type as which `dtype` is moved: its own if every NCCL has it, else bytes."""
    code = TYPES.get(dtype, Type.UINT8)
    return code if code <= Type.BFLOAT16 else Type.UINT8
