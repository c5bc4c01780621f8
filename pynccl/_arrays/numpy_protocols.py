"""Operators and NumPy's functions for `Array`: read it on the host, and let NumPy do the work."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from .._glue import unwrap
from .._plans.dtypes import NDArray
from .._plans.overlap import overlap

_SHAPE_ONLY: dict[object, str] = {np.shape: "shape", np.ndim: "ndim", np.size: "size"}


class NumpyProtocols(NDArrayOperatorsMixin):
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def numpy(self) -> NDArray:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        changed = [*options.get("out", ()), *(inputs[:1] if method == "at" else ())]
        return _call_on_copies(getattr(ufunc, method), inputs, options, changed)

    def __array_function__(
        self, function: Callable[..., Any], types: object, arguments: Any, options: dict[str, Any]
    ) -> Any:
        if function in _SHAPE_ONLY and len(arguments) == 1 and not options:
            return getattr(self, _SHAPE_ONLY[function])
        if function in (np.shares_memory, np.may_share_memory):  # copies would never share any
            first, second = (
                unwrap(x if isinstance(x, NumpyProtocols) else np.asarray(x)) for x in arguments[:2]
            )
            return overlap(first, second)
        return _call_on_copies(function, arguments, options, None)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy())

    def __complex__(self) -> complex:
        return complex(self.numpy())

    def __index__(self) -> int:
        return operator.index(self.numpy())

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def __str__(self) -> str:
        return str(self.numpy())

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec)


def _call_on_copies(
    function: Callable[..., Any], arguments: Any, options: dict[str, Any], changed: list[Any] | None
) -> Any:
    """Call NumPy with a copy of each array, and write back those that it changed.

    Where `changed` is None, which arguments those are is found by comparing.
    """
    copies: dict[int, tuple[NumpyProtocols, NDArray, bytes | None]] = {}

    def convert(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(convert(item) for item in value)
        if not isinstance(value, NumpyProtocols):
            return value
        if id(value) not in copies:
            copy = value.numpy()
            copies[id(value)] = (value, copy, copy.tobytes() if changed is None else None)
        return copies[id(value)][1]

    converted = convert(tuple(arguments)), {name: convert(item) for name, item in options.items()}
    if not copies:  # NumPy found the array in a container that we do not look into
        raise TypeError("pass Arrays to NumPy in a list or a tuple, or call numpy() on them")
    result = function(*converted[0], **converted[1])

    outputs = [options.get("out")] if changed is None else changed
    originals = {}
    for array, copy, before in copies.values():
        if any(array is output for output in outputs) or (before and before != copy.tobytes()):
            array[...] = copy
            originals[id(copy)] = array
    # As with `np.ravel(x)`: whoever wrote to it would mean the Array, and change only its copy.
    for item in result if type(result) in (list, tuple) else [result]:
        if isinstance(item, np.ndarray) and id(item) not in originals:
            views = any(np.may_share_memory(item, each[1]) for each in copies.values())
            item.flags.writeable = item.flags.writeable and not views
    if type(result) is tuple:
        return tuple(originals.get(id(item), item) for item in result)
    return originals.get(id(result), result)
