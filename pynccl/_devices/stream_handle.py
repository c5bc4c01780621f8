"""The handle of another library's CUDA stream, by its protocols alone."""

from __future__ import annotations

import numbers
from typing import Any

from . import cuda_driver
from .cuda import LEGACY_STREAM

_BARE_HANDLES = ("CUstream", "cudaStream_t")  # cuda-python's


def handle_of(stream: Any) -> int:
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        version, handle = protocol() if callable(protocol) else protocol
        if version != 0:
            raise ValueError(f"the stream speaks version {version} of __cuda_stream__, not 0")
    elif type(stream).__name__ in _BARE_HANDLES:
        handle = cuda_driver.handle_reader()(stream)
    else:  # PyTorch's attribute, CuPy's, or the handle itself
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int:
        if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
            raise TypeError(
                f"stream is {stream!r}; pass a pynccl.Stream, an object with __cuda_stream__, "
                "a CuPy or PyTorch stream, or a handle"
            )
        handle = int(handle)
    if not 0 <= handle < 1 << 64:
        raise ValueError(f"stream is {handle}, which is no CUDA stream handle")
    return handle or LEGACY_STREAM


def is_bare(stream: Any) -> bool:
    """Whether holding this object does nothing to keep its stream alive."""
    return isinstance(stream, numbers.Integral) or type(stream).__name__ in _BARE_HANDLES


def still_names(stream: Any, handle: int) -> bool:
    """Whether the object has not been closed since it gave this handle."""
    try:
        return handle_of(stream) == handle
    except Exception:  # each library has its own way to say so
        return False
