"""Recognizing what a user passed as an array, by its protocols alone."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence, ValuesView
from typing import Any, cast

import numpy as np

from .._devices.base import Runtime
from .._devices.cuda import LEGACY_STREAM, PER_THREAD_STREAM, CudaRuntime
from .._devices.device import default_device, runtime_of
from .._glue import Buffer, is_current, numpy_view, plain_buffer
from .._plans.dtypes import NDArray
from .._plans.plan import other_device
from .._streams.queue import Queue, by_handle
from .._streams.stream import queue_of, spare_queue
from .._streams.task import wait
from . import cuda_array, dlpack
from .claims import refuse_early_use
from .foreign import for_device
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
        elif type(value) is not np.ndarray:
            _await_kernels(value)
        refuse_early_use(value, writes=False)
    elif isinstance(value, list | tuple):
        if depth == _MOST_AXES:
            raise ValueError(
                f"the lists are nested more than {_MOST_AXES} deep, or hold themselves; an array "
                "cannot have that many axes"
            )
        if any(issubclass(kind, (list, tuple, np.ndarray)) for kind in set(map(type, value))):
            for item in value:
                look_inside(item, depth + 1)


def _await_kernels(value: NDArray) -> None:
    """Numba's managed and mapped arrays are NumPy arrays on which its kernels may be running."""
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        near = default_device()
        runtime = runtime_of(near if near.kind == "cuda" else 0)
        wait(queue_of(cuda_array.stream_of(interface), runtime).mark())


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
        if isinstance(value, list | tuple) and not writing:
            return _stacked(value)
        if isinstance(value, np.ndarray) or not writing:
            return np.asarray(value)
    elif hasattr(value, "__dlpack__"):
        return numpy_view(dlpack.in_cpu_memory(value, writing=writing))
    elif isinstance(value, Iterator | ValuesView):
        raise TypeError(f"a {type(value).__name__} is no array; pass pynccl.tree(list(x))")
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


def _stacked(items: Sequence[Any]) -> NDArray:
    remedy = "to pass its items as separate arrays, mark it with pynccl.tree(x)"
    try:
        return np.asarray(items)
    except (TypeError, ValueError) as error:
        why = "its items differ in shape" if "inhomogeneous" in str(error) else error
        if type(error) in (TypeError, ValueError):
            error.args = (f"the {type(items).__name__} cannot become one array: {why}; {remedy}",)
        raise


def borrow(value: Any, queue: Queue, writing: bool, lasting: bool = False) -> Buffer | None:
    """Another library's GPU array as a buffer for work on `queue`; None if it is no such thing."""
    runtime = queue.runtime
    if hasattr(value, "__dlpack_device__"):
        capsule, producer = _capsule_for(value, queue)
        if capsule is None:
            return None
        buffer = None if lasting else plain_buffer(capsule, runtime, dlpack.DTYPES)
        if buffer is None:
            buffer = dlpack.consume(value, capsule, runtime, writing=writing)
            for_device(buffer, lasting)
        buffer.producer = producer
        return buffer

    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        return None
    if not runtime.is_gpu:
        raise other_device("a GPU (cuda)", runtime.name)
    buffer = cuda_array.consume(value, interface, runtime, lasting)
    if buffer.nbytes and runtime.gpu_of(buffer.address) != runtime.index:
        owner = cast(CudaRuntime, runtime).device_of(buffer.address)
        if owner is not None:
            raise other_device(f"cuda:{owner}", runtime.name)
    theirs = cuda_array.stream_of(interface)
    if theirs != queue.stream and not queue.capturing():
        is_default = theirs == LEGACY_STREAM
        producer = _default_queue(runtime) if is_default else _queue_at(theirs, runtime)
        if not is_default and producer.capturing():
            raise ValueError(_CAPTURING)
        buffer.producer, buffer.producer_waits = producer, True
    return buffer


@functools.cache
def _default_queue(runtime: Runtime) -> Queue:
    return queue_of(LEGACY_STREAM, runtime)


def _queue_at(handle: int, runtime: Runtime) -> Queue:
    """As `queue_of`, for a stream that a producer names with every array."""
    if handle == LEGACY_STREAM:
        return _default_queue(runtime)
    return by_handle.get((runtime, handle)) or queue_of(handle, runtime)


def _capsule_for(value: Any, queue: Queue) -> tuple[object, Queue | None]:
    """The capsule, or None for CPU memory; and the producer's queue, if a call must wait for it."""
    runtime = queue.runtime
    # Most producers have no such table, and this spares them a function call.
    exchanged = dlpack.exchange(value) if hasattr(value, "__dlpack_c_exchange_api__") else None
    device, index = dlpack.device_of(value) if exchanged is None else exchanged[1:3]
    if device in dlpack.IN_CPU_MEMORY:
        return None, None
    if not runtime.is_gpu or (index != runtime.index and device == dlpack.CUDA):
        raise other_device(f"cuda:{index}", runtime.name)
    if exchanged is not None:
        capsule, handle = exchanged[0], exchanged[3] or LEGACY_STREAM
        if handle == queue.stream or queue.capturing():
            return capsule, None
        if not (theirs := _queue_at(handle, runtime)).capturing():
            return capsule, theirs
        if queue.implicit:
            raise ValueError(_CAPTURING)
        # Else `__dlpack__` draws the stream that the user named into the producer's capture.
    if is_current(runtime):
        return _ask_producer(value, queue), None
    with cast(CudaRuntime, runtime):  # PyTorch and CuPy look for their stream on the current GPU
        return _ask_producer(value, queue), None


def _ask_producer(value: Any, queue: Queue) -> object:
    if queue.capturing():
        if not dlpack.is_jax(value):
            return dlpack.request(value, dlpack.NO_SYNC)
        # jaxlib takes -1 for a handle. A graph cannot wait for its work either, so the CPU does.
        aside = spare_queue(queue.runtime, (), may_wait=True)
        capsule = dlpack.request(value, aside.stream)
        wait(aside.mark())
        return capsule
    # PyTorch refuses the per-thread stream, which waits for the legacy one anyway.
    stream = queue.stream
    capsule = dlpack.request(value, LEGACY_STREAM if stream == PER_THREAD_STREAM else stream)
    # The producer may have drawn the stream into a capture of its own.
    queue.asked = True
    if queue.implicit:
        if queue.capturing():
            raise ValueError(_CAPTURING)
        queue.asked = False
    return capsule
