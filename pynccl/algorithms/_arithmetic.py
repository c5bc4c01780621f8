"""What each `op` means, in NumPy's terms. The meanings are those of `Communicator.all_reduce`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pynccl

KINDS = {
    "bool": "bool",
    "integer": "int8 int16 int32 int64 uint8 uint16 uint32 uint64",
    "float": "float8_e4m3fn float8_e5m2 float16 bfloat16 float32 float64",
    "complex": "complex64 complex128",
}
NAMED = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
NCCLS_OWN = {"max": np.fmax, "min": np.fmin}  # these skip NaN
HALF_RANKS = 8  # on more, float16 and bfloat16 accumulate in float32, as fp8 always does
SHRINKING = 2.0**32
TAKES: dict[np.ufunc, tuple[str, ...]] = {
    **dict.fromkeys([np.add, np.multiply], ("bool", "integer", "float", "complex")),
    **dict.fromkeys([np.fmax, np.fmin, np.maximum, np.minimum], ("bool", "integer", "float")),
    **dict.fromkeys([np.bitwise_and, np.bitwise_or, np.bitwise_xor], ("bool", "integer")),
    **dict.fromkeys([np.logical_and, np.logical_or, np.logical_xor], ("bool",)),
}


@dataclass(frozen=True)
class Arithmetic:
    """A reduction in three parts: `before` on each input, `combine` at each hop, then `after`."""

    dtype: np.dtype[Any]
    combine: np.ufunc
    scale: float | None = None
    divisor: int | None = None
    widens: bool = False  # it accumulates in float32

    def before(self, x: NDArray[Any]) -> NDArray[Any]:
        if self.dtype == np.bool_:
            return np.asarray(x.view(np.uint8) != 0)  # any byte but 0 is true
        if self.scale is not None:
            x = (_reals(x) * self._rounded(self.scale)).view(x.dtype)
        if self.widens:
            x = x.astype(np.float32)
        if self.divisor is not None:
            # A sum can overflow where the average does not. So a shrunk sum travels beside it.
            x = np.stack([x, (_reals(x) / SHRINKING).view(x.dtype)], axis=1)
        return x

    def after(self, x: NDArray[Any]) -> NDArray[Any]:
        if self.divisor is not None:
            total, shrunk = (_reals(column.copy()) for column in x.T)
            rescued = shrunk / self.divisor * SHRINKING
            x = np.where(np.isfinite(total), total / self.divisor, rescued).view(x.dtype)
        return x.astype(self.dtype, copy=False)

    def _rounded(self, scale: float) -> NDArray[Any]:
        rounded = np.array(scale).astype(np.empty(0, self.dtype).real.dtype)
        if scale and np.isfinite(scale) and not 0 < abs(float(rounded)) < np.inf:
            raise ValueError(
                f"run: the scale {scale} is {rounded} as {self.dtype}; widen the dtype"
            )
        return rounded


def _reals(x: NDArray[Any]) -> NDArray[Any]:
    """Complex numbers as twice as many reals, so that an infinite part leaves the other alone."""
    return x.view(x.real.dtype)


def arithmetic(op: Any, dtype: np.dtype[Any], size: int) -> Arithmetic:
    """How `size` ranks reduce `dtype` with `op`. Raises if they cannot."""
    kind = next((kind for kind, names in KINDS.items() if dtype.name in names.split()), None)
    if kind is None:
        raise TypeError(f"run: dtype {dtype} can be moved but not reduced; convert x to numbers")
    takes: tuple[str, ...]
    narrow = kind == "float" and dtype.itemsize < 4
    widens = narrow and (dtype.itemsize == 1 or size > HALF_RANKS)
    named = NAMED
    if native := isinstance(op, type(pynccl.native("sum"))):
        op, named, widens = op.op, NAMED | NCCLS_OWN, False
    if isinstance(op, str) and op == "avg":
        takes = "float", "complex"
        found = Arithmetic(dtype, np.add, divisor=size, widens=narrow)
        found = Arithmetic(dtype, np.add, scale=1 / size) if native else found
    elif isinstance(op, type(pynccl.premul_sum(1.0))):
        found, takes = Arithmetic(dtype, np.add, scale=op.scale, widens=widens), ("float",)
    else:
        combine = named.get(op) if isinstance(op, str) else op
        if not isinstance(combine, np.ufunc) or combine not in TAKES:
            raise (ValueError if isinstance(op, str) else TypeError)(
                f"run: no op {op!r}; use {', '.join(NAMED)}, avg, a NumPy function "
                "such as np.fmax, pynccl.premul_sum(scale) or pynccl.native(op)"
            )
        found, takes = Arithmetic(dtype, combine, widens=widens), TAKES[combine]
    if kind not in takes:
        raise TypeError(
            f"run: op {op!r} cannot reduce {dtype}; convert x to a {' or '.join(takes)} dtype"
        )
    return found
