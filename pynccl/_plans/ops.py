"""Reduction operations: what each spelling means for each dtype, on every backend."""

from __future__ import annotations

import enum
import math
import numbers
from dataclasses import dataclass
from typing import Literal, NamedTuple, SupportsFloat, TypeAlias, get_args

import numpy as np

from .dtypes import COMPLEX_PARTS, FLOATS, INTEGERS, TYPES, DType, Type


class Op(enum.IntEnum):
    """`enum fold_op` of src/fold/job.h. Up to AVG it is NCCL's `ncclRedOp_t`."""

    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    AVG = 4
    MAXIMUM = 5
    MINIMUM = 6
    AND = 7
    OR = 8
    XOR = 9
    SCALE = 10
    DOUBLE = 11
    MAX_KEY = 12
    MIN_KEY = 13
    FROM_KEY = 14


@dataclass(frozen=True)
class PremulSum:
    """The operation that `premul_sum` returns."""

    scale: float

    def __eq__(self, other: object) -> bool:
        # As text, because 0.0 and -0.0 are equal numbers and give different results.
        return isinstance(other, PremulSum) and self.scale.hex() == other.scale.hex()

    def __reduce__(self) -> tuple[object, ...]:
        return premul_sum, (self.scale,)

    def __repr__(self) -> str:
        return f"premul_sum({self.scale!r})"


def premul_sum(scale: SupportsFloat) -> PremulSum:
    """An `op` for floats: the sum of each rank's `scale * x`.

    Ranks may use different scales. The scale is first rounded to the array's dtype.
    """
    is_numpy_float = isinstance(scale, np.generic) and TYPES.get(scale.dtype) in FLOATS
    if not (is_numpy_float or isinstance(scale, numbers.Real)):
        raise TypeError(f"premul_sum: the scale is {scale!r}; pass a real number")
    return PremulSum(float(scale))


premul_sum.__module__ = "pynccl"

NativeName: TypeAlias = Literal["sum", "prod", "max", "min", "avg"]


@dataclass(frozen=True)
class NativeOp:
    """The operation that `native` returns."""

    op: NativeName | PremulSum

    def __reduce__(self) -> tuple[object, ...]:
        return native, (self.op,)

    def __repr__(self) -> str:
        return f"native({self.op!r})"


def native(op: NativeName | PremulSum | NativeOp) -> NativeOp:
    """An `op`: NCCL's own "sum", "prod", "max", "min", "avg" or `premul_sum(scale)`, as one call.

    It can be faster than the plain name, and is less safe: "max" and "min" skip NaN, narrow floats
    may round at every hop, fp8 saturates, and "avg" can overflow. On CPUs, and in deterministic
    mode, the only difference is that "max" and "min" skip NaN.

        comm.all_reduce(gradients, pynccl.native("sum"), out=gradients)
    """
    if isinstance(op, NativeOp):
        return op
    if isinstance(op, PremulSum) or (isinstance(op, str) and op in get_args(NativeName)):
        return NativeOp(op)
    raise (ValueError if isinstance(op, str) else TypeError)(
        f"native: NCCL has no op {op!r}; pass 'sum', 'prod', 'max', 'min', 'avg' or "
        "premul_sum(scale)"
    )


native.__module__ = "pynccl"

OpName: TypeAlias = NativeName | Literal["and", "or", "xor"]
OpLike: TypeAlias = OpName | np.ufunc | PremulSum | NativeOp


class Reduction(NamedTuple):
    """An operation on a dtype, as the engines and the fold see it."""

    name: str  # one spelling per meaning, for comparing ranks
    type: Type
    op: Op
    scale: float | None = None  # every rank multiplies its input by this first
    truth: bool = False  # the bytes are bools: the result must be made 0 or 1
    native: bool = False  # the engine's own rounding and overflow will do


_NAMES: dict[object, str] = {
    **{name: name for name in ("sum", "prod", "max", "min", "avg", "and", "or", "xor")},
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.fmax: "fmax",
    np.fmin: "fmin",
    np.bitwise_and: "and",
    np.bitwise_or: "or",
    np.bitwise_xor: "xor",
}
_LOGICAL: dict[object, str] = {np.logical_and: "and", np.logical_or: "or", np.logical_xor: "xor"}

# Bool travels as uint8, where a sum of 256 trues would wrap to false. Max and min cannot.
_BOOL_SUBSTITUTES = {
    **dict.fromkeys(("sum", "max", "or"), Op.MAX),
    **dict.fromkeys(("prod", "min", "and"), Op.MIN),
}

_EXACT = ("sum", "prod", "max", "min", "and", "or", "xor")
_FLOATING = ("sum", "prod", "max", "min", "avg", "fmax", "fmin", "premul_sum")
_SHOWN = {"fmax": "np.fmax", "fmin": "np.fmin", "premul_sum": "premul_sum(scale)"}
_FLOAT_COMPARISONS = {"max": Op.MAXIMUM, "min": Op.MINIMUM, "fmax": Op.MAX, "fmin": Op.MIN}

# What people who come from elsewhere pass: "mean", the built-in max, np.sum, MPI.SUM, ReduceOp.SUM.
_SYNONYMS = {"mean": "avg", "average": "avg", "add": "sum", "product": "prod", "multiply": "prod"}
_SYNONYMS |= {"maximum": "max", "minimum": "min", "amax": "max", "amin": "min"}
_SYNONYMS |= {prefix + name: name for prefix in "bl" for name in ("and", "or", "xor")}


def _allowed(code: Type) -> tuple[str, ...]:
    if code in COMPLEX_PARTS:
        return ("sum", "prod", "avg")
    return _FLOATING if code in FLOATS else _EXACT


def _name(op: object, code: Type) -> str | None:
    if isinstance(op, PremulSum):
        return "premul_sum"
    if not isinstance(op, str | np.ufunc):
        return None
    name = _NAMES.get(op) or (_LOGICAL.get(op) if code is Type.BOOL else None)
    if name in ("fmax", "fmin") and code not in FLOATS:  # there is no NaN to skip
        return name[1:]
    return name


def _hint(op: object, code: Type) -> str:
    """The spelling that was probably meant."""
    if type(op) is int or hasattr(op, "shape"):
        return "; pass a root as root=, and an array for the result as out="
    word = op if isinstance(op, str) else getattr(op, "__name__", None) or getattr(op, "name", "")
    if getattr(op, "is_predefined", None) is True:  # mpi4py's ops are pickled as their names
        word = op.__reduce__()
    word = str(word).lower()
    meant = _SYNONYMS.get(word, word)
    known = meant in _NAMES and meant in _allowed(code)
    return f"; pass op={meant!r}" if known else ""


def resolve(op: object, dtype: DType, *, only_plain: bool = False) -> Reduction:
    """What `op` means for `dtype`. Raises TypeError if nothing, and ValueError for a bad name.

    `only_plain`: the peers call NCCL themselves, so names stand for NCCL's own operations.
    """
    if not (only_plain or isinstance(op, NativeOp)):
        return _resolve(op, dtype)
    asked = op.op if isinstance(op, NativeOp) else op
    found = _resolve(asked, dtype)
    if isinstance(asked, str) and found.op in (Op.MAXIMUM, Op.MINIMUM):
        found = found._replace(op=Op[found.name.upper()])
    if asked is not op and found.type in FLOATS:  # nothing else is reduced in two ways
        found = found._replace(name=f"native({found.name})")
    return found._replace(native=True)


def _resolve(op: object, dtype: DType) -> Reduction:
    code = TYPES.get(dtype)
    if code is None:
        raise TypeError(
            f"dtype {dtype} can be moved but not reduced; convert it to one of "
            + ", ".join(sorted(known.name.lower() for known in Type))
        )
    name = _name(op, code)
    if name is None or name not in _allowed(code):
        takes = ", ".join(_SHOWN.get(known, repr(known)) for known in _allowed(code))
        remedy = _hint(op, code)
        if name is None and isinstance(op, str):
            raise ValueError(f"there is no op {op!r}; {dtype} takes {takes}{remedy}")
        shown = f"np.{op.__name__}" if isinstance(op, np.ufunc) else repr(op)
        if name in ("avg", "premul_sum") and code not in COMPLEX_PARTS:
            remedy = "; convert to a float dtype such as float64 first"
        raise TypeError(f"op {shown} has no meaning for {dtype}, which takes {takes}{remedy}")

    if isinstance(op, PremulSum):
        return Reduction(name, code, Op.SUM, scale=_round_scale(op.scale, dtype))
    if code is Type.BOOL and name != "xor":
        return Reduction(name, Type.UINT8, _BOOL_SUBSTITUTES[name], truth=True)
    if code in FLOATS and name in _FLOAT_COMPARISONS:
        return Reduction(name, code, _FLOAT_COMPARISONS[name])
    if code in COMPLEX_PARTS and name != "prod":
        code = COMPLEX_PARTS[code]  # pairs of reals
    return Reduction(name, code, Op[name.upper()])


def _round_scale(scale: float, dtype: DType) -> float:
    with np.errstate(all="ignore"):
        rounded = float(np.array(scale).astype(dtype))
    if math.isfinite(scale) and (not math.isfinite(rounded) or (scale and not rounded)):
        raise ValueError(f"the scale {scale!r} is {rounded} as a {dtype}; use a wider dtype")
    return rounded


def identity(reduction: Reduction, dtype: DType) -> bytes:
    """The bytes of the `dtype` value that the operation leaves every other unchanged by."""
    code, op = TYPES[dtype], reduction.op
    value: float
    if op is Op.AVG:
        raise ValueError("an exclusive scan gives rank 0 the average of nothing; use 'sum'")
    if code is Type.BOOL:
        value = op is Op.MIN
    elif op in (Op.SUM, Op.OR, Op.XOR, Op.PROD):
        value = op is Op.PROD
    elif op is Op.AND:
        return b"\xff" * dtype.itemsize
    elif code in INTEGERS:
        value = np.iinfo(dtype).min if op is Op.MAX else np.iinfo(dtype).max
    else:
        value = 448.0 if code is Type.FLOAT8_E4M3FN else math.inf  # it has no infinity
        value = -value if op in (Op.MAX, Op.MAXIMUM) else value
    return np.array(value, dtype).tobytes()
