"""Recognizing what a user passed as an array, by its protocols alone."""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np

from .._claims import Buffer
from .._dtypes import NDArray
from .._region import Region
from .._runtime.cuda import LEGACY_STREAM, PER_THREAD_STREAM, CudaRuntime
from .._stream import line_of
from .._thread import current
from .._timeline import Timeline
from . import cuda_array, dlpack
from .foreign import Foreign, other_device

SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_CAPTURING = "the array's library is capturing a CUDA graph; pass its stream as stream="


def _refuse_masks(value: Any) -> None:
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked is None:
        return
    if isinstance(value, masked):
        raise TypeError(
            "a masked array's mask would be lost; pass x.filled(value), or x.data and x.mask apart"
        )
    nested = (list, tuple, masked)
    if isinstance(value, list | tuple) and any(
        issubclass(t, nested) for t in set(map(type, value))
    ):
        for item in value:
            _refuse_masks(item)


def gpu_of(value: Any, probe: CudaRuntime | None = None) -> int | None:
    """The number of the GPU that a foreign array is on; None if it is on the host.

    Without `probe`, or for memory that every GPU can use, an unknown number is -1.
    """
    if hasattr(value, "__dlpack_device__"):
        kind, index = dlpack.device_of(value)
        return {dlpack.CUDA: index, dlpack.MANAGED: -1}.get(kind)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    found = probe.device_of(interface["data"][0]) if probe and interface["data"][0] else None
    return -1 if found is None else found


def on_host(value: Any, *, writing: bool) -> NDArray:
    """A host array of any kind as a NumPy array: the same memory, if it is to be written."""
    if isinstance(value, (np.ndarray, list, tuple, *SCALARS)):
        _refuse_masks(value)
        if isinstance(value, np.ndarray) or not writing:
            return np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        return dlpack.consume(value, None, writing=writing).as_numpy()
    elif not writing or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    else:
        try:
            return np.asarray(memoryview(value))
        except TypeError:
            pass
    raise TypeError(
        f"out is a {type(value).__name__}, which cannot be written in place; pass a NumPy array or "
        "a pynccl.Array"
    )


def recognize(
    value: Any,
    line: Timeline,
    *,
    writing: bool,
    capturing: bool = False,
    kind: type[Region] = Region,
) -> tuple[Buffer, Timeline | None]:
    """Anything but an `Array`, as a NumPy array or as a region that `line` may use.

    Also returns the stream, if any, that must wait for the work on `line` afterwards.
    """
    found = None if isinstance(value, np.ndarray) else on_gpu(value, line, writing, capturing)
    if found is None:
        return on_host(value, writing=writing), None
    foreign, stream = found
    region = foreign.as_region(line.runtime, kind)
    if stream is None or capturing:
        return region, None
    producer = line_of(stream, line.runtime)
    if producer.capturing():
        raise ValueError(_CAPTURING)
    line.after(producer, producer.mark())
    return region, producer


def on_gpu(
    value: Any, line: Timeline, writing: bool, capturing: bool
) -> tuple[Foreign, int | None] | None:
    """Borrow another library's GPU array for `line`; None if it is no such thing.

    Also returns the producer's stream, if `line` has yet to be ordered after that.
    """
    runtime = line.runtime
    if hasattr(value, "__dlpack_device__"):
        device, index = dlpack.device_of(value)
        if device == dlpack.CPU or device == dlpack.PINNED:
            return None
        if not runtime.is_gpu or (index != runtime.index and device == dlpack.CUDA):
            raise other_device(f"cuda:{index}", runtime)
        handle, chosen = dlpack.NO_SYNC if capturing else line.handle, current.device
        if handle == PER_THREAD_STREAM:  # PyTorch refuses it; it waits for the legacy stream anyway
            handle = LEGACY_STREAM
        if chosen is not None and chosen._text == runtime.name:
            foreign = dlpack.consume(value, handle, writing=writing)
        else:  # PyTorch and CuPy look for their current stream on the thread's current device
            with cast(CudaRuntime, runtime):
                foreign = dlpack.consume(value, handle, writing=writing)
        if line.implicit and not capturing and runtime.capturing(line.handle):
            line.exposed = True  # the producer has drawn it into its capture
            raise ValueError(_CAPTURING)
        return foreign, None

    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if not isinstance(runtime, CudaRuntime):
        raise other_device("a GPU (cuda)", runtime)
    foreign, stream = cuda_array.consume(value, interface)
    owner = None if 0 in foreign.shape else runtime.device_of(foreign.address)
    if owner is not None and owner != runtime.index:
        raise other_device(f"cuda:{owner}", runtime)
    return foreign, None if stream == line.handle else stream
