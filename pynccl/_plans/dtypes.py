"""Element types: which NumPy dtypes can be moved and reduced, and their codes in C."""

from __future__ import annotations

import enum
import importlib
from typing import Any, TypeAlias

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
        return _named(self.name.lower())

    @property
    def size(self) -> int:
        return _SIZES[self]

    @property
    def carrier(self) -> Type:
        """The type as which it is moved: itself if every NCCL has it, else bytes."""
        return self if self <= Type.BFLOAT16 else Type.UINT8


# These come from ml_dtypes, which is slow to import. So that waits until one of them is used.
_LATE_SIZES = {Type.BFLOAT16: 2, Type.FLOAT8_E4M3FN: 1, Type.FLOAT8_E5M2: 1}
_LATE = {code.name.lower(): code for code in _LATE_SIZES}


def _named(name: str) -> DType:
    found: DType = np.dtype(
        getattr(importlib.import_module("ml_dtypes"), name) if name in _LATE else name
    )
    return found


class _Types:
    """The `Type` of each dtype that can be reduced."""

    def __init__(self) -> None:
        self._known = {code.dtype: code for code in Type if code not in _LATE_SIZES}

    def get(self, dtype: DType) -> Type | None:
        code = self._known.get(dtype)
        if code is None and (late := _LATE.get(dtype.type.__name__)) and dtype == late.dtype:
            code = self._known[dtype] = late
        return code

    def __getitem__(self, dtype: DType) -> Type:
        self.get(dtype)
        return self._known[dtype]


TYPES = _Types()
_SIZES = {code: _LATE_SIZES.get(code) or code.dtype.itemsize for code in Type}

FP8 = frozenset({Type.FLOAT8_E4M3FN, Type.FLOAT8_E5M2})
FLOATS = FP8 | {Type.FLOAT16, Type.BFLOAT16, Type.FLOAT32, Type.FLOAT64}
COMPLEX_PARTS = {Type.COMPLEX64: Type.FLOAT32, Type.COMPLEX128: Type.FLOAT64}
INTEGERS = frozenset(code for code in Type if "INT" in code.name)


def float_limits(dtype: DType) -> Any:
    """`np.finfo`, also for the types that NumPy does not know."""
    library = importlib.import_module("ml_dtypes") if TYPES[dtype] in _LATE_SIZES else np
    return library.finfo(dtype)


def plain(dtype: Any) -> DType:
    """`dtype` in this machine's byte order. Raises TypeError if it holds Python objects."""
    given: DType = _named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    if given.hasobject:
        raise TypeError(
            f"dtype {given} holds Python objects, which cannot be sent as bytes; convert it to a "
            "numeric dtype, or use broadcast_object or all_gather_object"
        )
    return given if is_native(given) else given.newbyteorder("=")


def is_native(dtype: DType) -> bool:
    """Whether it has this machine's byte order. NumPy's `isnative` overlooks subarrays."""
    return dtype == dtype.newbyteorder("=") if dtype.kind == "V" else dtype.isnative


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
    """The type as which `dtype` is moved."""
    code = TYPES.get(dtype)
    return Type.UINT8 if code is None else code.carrier
