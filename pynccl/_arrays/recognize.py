"""Recognizing what a user passed as an array, by its protocols alone."""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np

from .._devices.cuda import LEGACY_STREAM, PER_THREAD_STREAM, CudaRuntime
from .._devices.device import chosen_here
from .._glue import Buffer
from .._plans.dtypes import NDArray
from .._plans.plan import other_device
from .._streams.queue import Queue
from .._streams.scope import current_scope
from .._streams.stream import queue_of
from . import cuda_array, dlpack
from .pending import Guarded, ready

SCALARS = (bool, int, float, complex, str, bytes, np.generic)
PLAIN = (np.ndarray, list, tuple, *SCALARS)  # NumPy reads these, and they are never on a GPU
_MOST_AXES = 64  # NumPy's limit
_CAPTURING = "the array's library is capturing a CUDA graph; pass its stream as stream="


def look_inside(value: Any, depth: int = 0) -> None:
    """Refuse what NumPy would convert without a word, but wrongly."""
    if isinstance(value, np.ndarray):
        masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
        if isinstance(value, masked):
            raise TypeError(
                "a masked array's mask would be lost; pass x.filled(value), or x.data and x.mask "
                "apart"
            )
        if isinstance(value, Guarded):
            ready(value)
        if (group := current_scope().group) is not None:
            group.refuse_conflict(value, writes=False)
    elif isinstance(value, list | tuple):
        if depth == _MOST_AXES:
            raise ValueError(
                f"the lists are nested more than {_MOST_AXES} deep, or hold themselves; an array "
                "cannot have that many axes"
            )
        if any(issubclass(kind, (list, tuple, np.ndarray)) for kind in set(map(type, value))):
            for item in value:
                look_inside(item, depth + 1)


def gpu_of(value: Any, probe: CudaRuntime | None = None) -> int | None:
    """The number of the GPU that a foreign array is on; None if it is in CPU memory.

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


def in_cpu_memory(value: Any, *, writing: bool) -> NDArray:
    """Any array in CPU memory as a NumPy array: the same memory, if it is to be written."""
    if isinstance(value, PLAIN):
        if not isinstance(value, SCALARS):
            look_inside(value)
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


def borrow(value: Any, queue: Queue, *, writing: bool, lasting: bool = False) -> Buffer | None:
    """Another library's GPU array as a buffer for work on `queue`; None if it is no such thing."""
    runtime = queue.runtime
    if hasattr(value, "__dlpack_device__"):
        device, index = dlpack.device_of(value)
        if device == dlpack.CPU or device == dlpack.PINNED:
            return None
        if not runtime.is_gpu or (index != runtime.index and device == dlpack.CUDA):
            raise other_device(f"cuda:{index}", runtime.name)
        capturing = queue.capturing()
        stream = dlpack.NO_SYNC if capturing else queue.stream
        if stream == PER_THREAD_STREAM:  # PyTorch refuses it; it waits for the legacy stream anyway
            stream = LEGACY_STREAM
        if chosen_here.runtime is runtime:
            foreign = dlpack.consume(value, stream, writing=writing)
        else:  # PyTorch and CuPy look for their current stream on the thread's current device
            with cast(CudaRuntime, runtime):
                foreign = dlpack.consume(value, stream, writing=writing)
        if queue.implicit and not capturing:
            # The producer may have drawn the stream into a capture of its own.
            exposed, queue.exposed = queue.exposed, True
            if queue.capturing():
                raise ValueError(_CAPTURING)
            queue.exposed = exposed
        return foreign.as_buffer(runtime, lasting=lasting)

    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if not isinstance(runtime, CudaRuntime):
        raise other_device("a GPU (cuda)", runtime.name)
    foreign, theirs = cuda_array.consume(value, interface)
    owner = None if 0 in foreign.shape else runtime.device_of(foreign.address)
    if owner is not None and owner != runtime.index:
        raise other_device(f"cuda:{owner}", runtime.name)
    buffer = foreign.as_buffer(runtime, lasting=lasting)
    if theirs is not None and theirs != queue.stream and not queue.capturing():
        buffer.producer = queue_of(theirs, runtime)
        if buffer.producer.capturing():
            raise ValueError(_CAPTURING)
    return buffer
