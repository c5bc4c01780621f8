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
    "max": np.fmax,  # like NCCL's, these two skip NaN
    "min": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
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

    def before(self, x: NDArray[Any]) -> NDArray[Any]:
        if self.dtype == np.bool_:
            return np.asarray(x.view(np.uint8) != 0)  # any byte but 0 is true
        if self.scale is not None:
            return np.asarray(x * self._rounded(self.scale))
        if self.divisor is not None and self.dtype.itemsize < 4:
            return x.astype(np.float32)  # a narrow sum can overflow where the average does not
        return x

    def after(self, x: NDArray[Any]) -> NDArray[Any]:
        return x if self.divisor is None else (x / self.divisor).astype(self.dtype)

    def _rounded(self, scale: float) -> NDArray[Any]:
        rounded = np.array(scale).astype(self.dtype)
        if scale and np.isfinite(scale) and not 0 < abs(float(rounded)) < np.inf:
            raise ValueError(
                f"run: the scale {scale} is {rounded} as {self.dtype}; widen the dtype"
            )
        return rounded


def arithmetic(op: object, dtype: np.dtype[Any], size: int) -> Arithmetic:
    """How `size` ranks reduce `dtype` with `op`. Raises if they cannot."""
    kind = next((kind for kind, names in KINDS.items() if dtype.name in names.split()), None)
    if kind is None:
        raise TypeError(f"run: dtype {dtype} can be moved but not reduced; convert x to numbers")
    takes: tuple[str, ...]
    if isinstance(op, str) and op == "avg":
        found, takes = Arithmetic(dtype, np.add, divisor=size), ("float", "complex")
    elif isinstance(op, type(pynccl.premul_sum(1.0))):
        found, takes = Arithmetic(dtype, np.add, scale=op.scale), ("float",)
    else:
        combine = NAMED.get(op) if isinstance(op, str) else op
        if not isinstance(combine, np.ufunc) or combine not in TAKES:
            raise (ValueError if isinstance(op, str) else TypeError)(
                f"run: no op {op!r}; use {', '.join(NAMED)}, avg, a NumPy function "
                "such as np.maximum, or pynccl.premul_sum(scale)"
            )
        found, takes = Arithmetic(dtype, combine), TAKES[combine]
    if kind not in takes:
        raise TypeError(
            f"run: op {op!r} cannot reduce {dtype}; convert x to a {' or '.join(takes)} dtype"
        )
    return found
