"""The NumPy result of a call inside a group, which exists before its values do.

Until then it is a `Guarded`: using it waits for its group, or says why it cannot. Then it turns
into a plain array. NumPy has ways round the guard, such as `np.array(result)`, so meanwhile it
holds NaN, or zeros if its dtype has no NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._glue import unguard
from .._plans.dtypes import COMPLEX_PARTS, FLOATS, TYPES, DType, NDArray, Shape
from .._plans.overlap import Guarded as Guarded

# Reading through a ufunc or a NumPy function is caught by their protocols. These go round both.
_READERS = """
    __bool__ __complex__ __contains__ __copy__ __deepcopy__ __dlpack__ __float__ __format__
    __getitem__ __index__ __int__ __iter__ __reduce__ __reduce_ex__ __repr__ __setitem__ __str__
    argmax argmin argpartition argsort astype byteswap choose compress copy cumprod cumsum diagonal
    dot fill flatten item nonzero partition put ravel repeat round searchsorted sort squeeze take
    tobytes tofile tolist trace
"""


class _Memory(np.ndarray):
    """The base of a guarded array and of all its views."""

    __slots__ = ("wait",)
    wait: Callable[[], None]


class _Scalar(Guarded):  # type: ignore[misc,valid-type]
    """A NumPy scalar cannot be filled in later. This 0-d array adds what one can do."""

    __slots__ = ()

    def __round__(self, *digits: int) -> Any:
        return round(self[()], *digits)

    def __trunc__(self) -> int:
        return int(self.item())

    def __hash__(self) -> int:
        return hash(self[()])

    def is_integer(self) -> bool:
        return bool(self[()].is_integer())


def guarded(shape: Shape, dtype: DType, wait: Callable[[], None], *, scalar: bool) -> NDArray:
    """A new result. `wait` returns once its values are there."""
    memory = _Memory(math.prod(shape) * dtype.itemsize, np.uint8)
    memory.wait, code = wait, TYPES.get(dtype)
    has_nan = dtype.kind in "fc" or code in FLOATS or code in COMPLEX_PARTS
    memory.fill(0xFF if has_nan else 0)  # all bits set is NaN in every float type
    result: NDArray = (_Scalar if scalar and not shape else Guarded)(shape, dtype, memory)
    return result


def ready(array: NDArray) -> NDArray:
    """Wait for a guarded array's values, and return it as a plain one."""
    base = array.base
    while isinstance(base, np.ndarray) and type(base) is not _Memory:
        base = base.base
    if type(base) is _Memory:
        base.wait()
    unguard(array)
    return np.asarray(array)


def map_arguments(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """A call's arguments, with the function applied to those of that kind, in containers too."""
    if type(value) is dict:
        return {name: map_arguments(function, kind, item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_arguments(function, kind, item) for item in value)
    return function(value) if isinstance(value, kind) else value


_all_ready = functools.partial(map_arguments, ready, Guarded)


def _ufunc(self: NDArray, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    return getattr(ufunc, method)(*_all_ready(inputs), **_all_ready(options))


def _function(self: NDArray, function: Any, types: Any, arguments: Any, options: Any) -> Any:
    plain = ready(self)
    return plain.__array_function__(
        function, (np.ndarray,), _all_ready(arguments), _all_ready(options)
    )


def _forward(name: str) -> Callable[..., Any]:
    def method(self: NDArray, *arguments: Any, **options: Any) -> Any:
        return getattr(ready(self), name)(*arguments, **options)

    return method


# The class is made in C, which alone can turn its instances into plain arrays.
for _name in _READERS.split():
    setattr(Guarded, _name, _forward(_name))
Guarded.__array_ufunc__, Guarded.__array_function__ = _ufunc, _function
Guarded.flat = property(
    lambda self: ready(self).flat, lambda self, v: setattr(ready(self), "flat", v)
)
