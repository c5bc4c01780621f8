"""The NumPy result of a call inside a group, which exists before its values do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ._dtypes import NDArray
from ._work import Work

# Reading through a ufunc or a NumPy function is caught by their protocols. These go round both.
_READERS = """
    __bool__ __complex__ __contains__ __copy__ __deepcopy__ __dlpack__ __float__ __format__
    __getitem__ __index__ __int__ __iter__ __reduce__ __reduce_ex__ __repr__ __setitem__ __str__
    argmax argmin argpartition argsort astype byteswap choose compress copy cumprod cumsum diagonal
    dot fill flatten item nonzero partition put ravel repeat round searchsorted sort squeeze take
    tobytes tofile tolist trace
"""


class GroupResult(np.ndarray):
    """An ordinary NumPy array, except that using it waits for its group, or says why it cannot."""

    _work: Work | None = None

    def __array_finalize__(self, parent: Any) -> None:
        self._work = getattr(parent, "_work", None)

    def _ready(self) -> NDArray:
        if self._work is not None:
            self._work.wait()
            self._work = None
        return np.asarray(self)

    flat: Any = property(
        lambda self: self._ready().flat, lambda self, values: setattr(self._ready(), "flat", values)
    )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*_ready(inputs), **_ready(options))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        self._ready()
        return super().__array_function__(
            function, (np.ndarray,), _ready(arguments), _ready(options)
        )


def _ready(value: Any) -> Any:
    if type(value) is dict:
        return {name: _ready(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_ready(item) for item in value)
    return value._ready() if isinstance(value, GroupResult) else value


def _forward(name: str) -> Callable[..., Any]:
    def method(self: GroupResult, *arguments: Any, **options: Any) -> Any:
        return getattr(self._ready(), name)(*arguments, **options)

    return method


for _name in _READERS.split():
    setattr(GroupResult, _name, _forward(_name))


def guarded(array: NDArray, work: Work) -> GroupResult:
    result = array.view(GroupResult)
    result._work = work
    return result
