"""What PyTorch needs beyond DLPack. Nothing here imports it."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .. import _glue
from .._plans.dtypes import NDArray
from . import dlpack
from .pending import map_arguments

TENSORS: set[type] = set()  # Tensor and Parameter, once a tensor has been met
GUARDED: set[type] = set()  # the class of `guard`, once it has been made

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def notice(value: object) -> None:
    """If this is a tensor, later ones can take the short way."""
    torch: Any = sys.modules.get("torch")
    if isinstance(value, getattr(torch, "Tensor", ())):
        TENSORS.update((torch.Tensor, torch.nn.Parameter))


def _table_for(tensors: Sequence[Any]) -> object:
    """DLPack's table of C functions, unless there is none or autograd is following a tensor."""
    torch = sys.modules["torch"]
    if torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, tensors)):
        return None
    return getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)


def cpu_views(tensors: Sequence[Any]) -> list[NDArray] | None:
    """NumPy arrays over the memory of some `TENSORS`. None if one needs a closer look."""
    kind = sys.modules["torch"].Tensor
    if any(map(kind.is_neg, tensors)) or any(map(kind.is_conj, tensors)):
        return None
    return _glue.cpu_views(_table_for(tensors), tuple(tensors), dlpack.DTYPES)


def layouts(tensors: tuple[Any, ...]) -> int | None:
    """While it stays the same, and is not None, views of those `TENSORS` stay good."""
    return _glue.hash_layouts(_table_for(tensors), tensors)


# The result of a call inside a group exists before its values do. Until then it is of a subclass
# of Tensor, for which PyTorch calls `__torch_function__` before every operation.


@functools.cache
def _guarded_class() -> type:
    tensor = sys.modules["torch"].Tensor
    made = type("Guarded", (tensor,), {"__torch_function__": classmethod(_intercept)})
    GUARDED.add(made)
    return made


@functools.cache
def _harmless() -> set[object]:
    """The functions that read no values."""
    tensor = sys.modules["torch"].Tensor
    attributes = "shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cpu", "is_cuda"
    methods = tensor.size, tensor.dim, tensor.numel, tensor.__len__
    return {*methods, *(getattr(tensor, name).__get__ for name in attributes)}


def _intercept(
    cls: type, function: Any, types: Any, arguments: Any = (), options: Any = None
) -> Any:
    torch, options = sys.modules["torch"], options or {}
    # While torch.compile traces on this thread, it looks at all of a tensor but its values.
    if function in _harmless() or torch._guards.CompileContext.try_get() is not None:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **options)
    arguments, options = map_arguments(ready, cls, (arguments, options))
    return function(*arguments, **options)


def guard(tensor: Any, own: Any, wait: Callable[[], None]) -> None:
    """`own` is pynccl's array over the same memory. `wait` returns once its values are there."""
    tensor._pynccl = own, wait
    tensor.__class__ = _guarded_class()


def unguard(tensor: Any) -> None:
    tensor.__class__ = sys.modules["torch"].Tensor
    vars(tensor).pop("_pynccl", None)


def ready(tensor: Any) -> Any:
    """Wait for a guarded tensor's values, and make it a plain one."""
    if (state := vars(tensor).get("_pynccl")) is not None:
        state[1]()
    unguard(tensor)
    return tensor


def own_array(result: Any) -> Any:
    """pynccl's array behind a guarded tensor. Anything else is returned as it is."""
    return vars(result).get("_pynccl", [result])[0] if type(result) in GUARDED else result
