"""`Array`: contiguous memory on a device, which orders the work on itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, Self, cast

import numpy as np

from .._devices.cuda import LEGACY_STREAM, CudaRuntime
from .._devices.device import Device, DeviceLike, default_device, runtime_of
from .._glue import Buffer, Handle, numpy_view, wrap
from .._plans.dtypes import DType, NDArray, Shape, plain
from .._plans.overlap import overlap
from .._streams.launch import touch
from .._streams.pool import pool_of
from .._streams.signatures import await_signatures
from .._streams.stream import queue_for_arrays, queue_of
from . import arithmetic, copies, cuda_array, dlpack, recognize
from .claims import refuse_early_use
from .indexing import locate, outline
from .numpy_protocols import NumpyProtocols


class Array(Handle, NumpyProtocols):
    """A C-contiguous array on a GPU or the CPU. `asarray`, `zeros` and their kin make one.

    Collectives, fills, copies, `astype`, `+=`, `-=`, `*=` and `/=` on it return at once. Later
    work on any stream waits for them, and so does reading it. Other operators and NumPy's functions
    read it on the host.
    """

    __module__ = "pynccl"
    __slots__ = ("__weakref__",)

    def __new__(cls, *arguments: object, **options: object) -> Array:
        raise TypeError("Array is not made directly; use pynccl.asarray, empty, zeros or full")

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._buffer.shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its elements."""
        dtype: DType = self._buffer.dtype
        return dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._buffer.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._buffer.shape)

    @property
    def nbytes(self) -> int:
        """The size of its elements together, in bytes."""
        return self._buffer.nbytes

    @property
    def device(self) -> Device:
        """Where it lives."""
        return Device(self._buffer.runtime.name)

    def _guard(self, *, writes: bool) -> None:
        if writes and self._buffer.readonly:
            raise ValueError("the array is read-only; write to a copy() of it")
        refuse_early_use(self._buffer, writes=writes)

    # Reading

    def wait(self) -> Array:
        """Block until all work on the array is over, and return it. Raises if that work failed."""
        self._guard(writes=False)
        buffer = self._buffer
        buffer.allocation.wait(writing=True)
        buffer.allocation.refuse_garbage(buffer)
        pool_of(buffer.runtime).sweep()
        return self

    def done(self) -> bool:
        """Whether all work on the array is over. Raises if that work failed."""
        self._guard(writes=False)
        done: bool = self._buffer.allocation.done()
        self._buffer.allocation.refuse_garbage(self._buffer)
        return done

    def numpy(self) -> NDArray:
        """A NumPy copy of the values, on every device. Waits for them."""
        self._guard(writes=False)
        return copies.read(self._buffer)

    def item(self, *index: Any) -> Any:
        """One element as a Python scalar, as `numpy.ndarray.item` gives it. Waits for it."""
        return self.numpy().item(*index)

    def tolist(self) -> Any:
        """The values as nested lists. Waits for them."""
        return self.numpy().tolist()

    def __repr__(self) -> str:
        text = np.array2string(self.numpy(), separator=", ", prefix="Array(")
        shape = f", shape={self.shape}" if not self.size and self.shape != (0,) else ""
        return f"Array({text}{shape}, dtype={self.dtype}, device='{self.device}')"

    def __reduce__(self) -> tuple[Any, ...]:
        on_gpu = self._buffer.runtime.is_gpu  # the reader has its own GPU, or none
        return functools.partial(asarray, device=None if on_gpu else "cpu"), (self.numpy(),)

    # Writing

    def copy(self) -> Array:
        """A copy on the same device. Returns at once."""
        self._guard(writes=False)
        buffer = self._buffer
        queue = queue_for_arrays(buffer.runtime, buffer)
        return wrap(Array, copies.duplicate(buffer, queue))

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy()

    def fill(self, value: Any) -> None:
        """Set every element to `value`. Returns at once."""
        if np.ndim(value) and not (self._buffer.dtype.names and isinstance(value, tuple)):
            raise ValueError(f"fill: the value has shape {np.shape(value)}; use x[...] = value")
        self._assign(value)

    def _assign(self, value: Any) -> None:
        self._guard(writes=True)
        buffer = self._buffer
        if not isinstance(value, Array) and recognize.gpu_of(value) is not None:
            value = adopt(value)
        if isinstance(value, Array):
            source = value._buffer
            alike = source.runtime is buffer.runtime and source.shape == buffer.shape
            if alike and source.dtype == buffer.dtype:
                if source.address != buffer.address:
                    value._guard(writes=False)
                    source = value.copy()._buffer if overlap(source, buffer) else source
                    copies.copy(buffer, source, queue_for_arrays(buffer.runtime, buffer, source))
                return
            value = value.numpy()
        elif isinstance(value, list | tuple):
            recognize.look_inside(value)
        elif not isinstance(value, recognize.SCALARS):
            value = recognize.in_cpu_memory(value, writing=False)
        record = buffer.dtype.names and isinstance(value, tuple)
        values = value
        if type(value) is not np.ndarray or not value.ndim or value.shape != buffer.shape:
            values = np.empty(() if record or not np.ndim(value) else buffer.shape, buffer.dtype)
            values[...] = value  # NumPy's rules for casting and broadcasting
        queue = queue_for_arrays(buffer.runtime, buffer)
        if values.ndim:
            copies.upload(buffer, values, queue)
        else:
            copies.fill(buffer, values, queue)

    # Arithmetic

    def astype(self, dtype: Any) -> Array:
        """A copy on the same device as another dtype, with NumPy's values. Returns at once.

        Both dtypes must be bool, integers or real floats.
        """
        if (new := plain(dtype)) == self._buffer.dtype:
            return self.copy()
        self._guard(writes=False)
        return wrap(Array, arithmetic.cast(self._buffer, new))

    def _update(self, ufunc: np.ufunc, other: Any) -> Self:
        self._guard(writes=True)
        if isinstance(other, Array):
            other._guard(writes=False)
            if arithmetic.update_by_array(ufunc, self._buffer, other._buffer):
                return self
            other = other.numpy()  # which may be a scalar, and then only that leaves its device
        if not arithmetic.update_by_scalar(ufunc, self._buffer, other):
            ufunc(self, other, out=(self,))
        return self

    def __iadd__(self, other: Any) -> Self:
        return self._update(np.add, other)

    def __isub__(self, other: Any) -> Self:
        return self._update(np.subtract, other)

    def __imul__(self, other: Any) -> Self:
        return self._update(np.multiply, other)

    def __itruediv__(self, other: Any) -> Self:
        return self._update(np.divide, other)

    # Views

    def _view(self, shape: Shape, dtype: DType, offset: int = 0) -> Array:
        return wrap(Array, copies.view(self._buffer, shape, dtype, offset))

    def reshape(self, *shape: Any) -> Array:
        """A view with another shape. One length may be -1."""
        return self._view(outline(self._buffer.shape).reshape(*shape).shape, self._buffer.dtype)

    def ravel(self) -> Array:
        """A one-dimensional view."""
        return self._view((self.size,), self._buffer.dtype)

    def view(self, dtype: Any = None) -> Array:
        """A view of the same bytes as another dtype. The last axis changes length to fit."""
        if dtype is None:
            return self._view(self._buffer.shape, self._buffer.dtype)
        new, shape = plain(dtype), self._buffer.shape
        if new != np.dtype(dtype) or new.shape or not new.itemsize:
            raise TypeError(f"view: dtype is {np.dtype(dtype)}; pass a plain native dtype")
        if new.itemsize != self._buffer.dtype.itemsize:
            if not shape or shape[-1] * self._buffer.dtype.itemsize % new.itemsize:
                raise ValueError(
                    f"view: the last axis of shape {shape} and dtype {self.dtype} does not hold "
                    f"a whole number of {new}; reshape it first"
                )
            shape = (*shape[:-1], shape[-1] * self._buffer.dtype.itemsize // new.itemsize)
        if self._buffer.address % new.alignment:
            raise ValueError(f"view: this slice is not aligned for {new}; copy() it first")
        return self._view(shape, new)

    def __getitem__(self, key: Any) -> Array:
        """A view, by integers and slices that pick a contiguous stretch."""
        shape, start = locate(self._buffer.shape, key)
        return self._view(shape, self._buffer.dtype, start * self._buffer.dtype.itemsize)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Assign to a contiguous stretch. Returns at once."""
        self[key]._assign(value)

    def __len__(self) -> int:
        if not self._buffer.shape:
            raise TypeError("len() of a 0-d array")
        return self._buffer.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    # Other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        """The values as a NumPy array: a copy, unless `copy=False` on the CPU."""
        if copy is not False:
            return np.asarray(self.numpy(), dtype)
        if self._buffer.runtime.is_gpu:
            raise ValueError(f"the array is on {self.device}, so NumPy can only have a copy")
        self._lend()
        return np.asarray(numpy_view(self._buffer), dtype, copy=False)

    def _lend(self) -> None:
        """Hand a CPU array to a library that may use it at any moment from now on."""
        self.wait()._buffer.allocation.lent = True

    def _share(self, stream: int) -> None:
        """Hand the array to a library that will use it on this CUDA stream."""
        self._guard(writes=False)
        runtime, allocation = self._buffer.runtime, self._buffer.allocation
        for task in allocation.writers:
            await_signatures(task)
        allocation.refuse_garbage(self._buffer)
        allocation.follow(queue_of(LEGACY_STREAM, runtime))
        if stream == dlpack.NO_SYNC:
            allocation.reusable = False
            return
        queue = queue_of(stream, runtime)
        if not queue.capturing() and not allocation.free_for(queue):
            queue.mark(*allocation.uses)
        if queue.owned:  # someone else's stream may be destroyed at any time
            queue.exposed = True
            queue.await_deferred()
            allocation.follow(queue)
        if queue.stream != LEGACY_STREAM:
            allocation.reusable = False

    def __dlpack_device__(self) -> tuple[int, int]:
        """The DLPack device type and number."""
        return dlpack.device_pair(self._buffer)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule. On a GPU `stream` waits for the array; on the CPU the caller does."""
        array = self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError(
                    f"the array is on {self.device}, not on DLPack device {dl_device}"
                )
            array, stream = from_numpy(self.numpy(), "cpu"), None
        elif copy:
            array = self.copy()
        if array._buffer.runtime.is_gpu:
            if stream == 0:
                raise ValueError("__dlpack__: stream 0 is ambiguous; pass 1 for the default stream")
            array._share(LEGACY_STREAM if stream is None else stream)
        elif stream not in (None, dlpack.NO_SYNC):
            raise ValueError(f"__dlpack__: stream is {stream!r}, but the array is on the CPU")
        else:
            array._lend()
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.produce(array._buffer, versioned=versioned, copied=array is not self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the protocol, on a GPU only. The default stream waits for the array."""
        if not self._buffer.runtime.is_gpu:
            raise AttributeError("an Array on the CPU has no __cuda_array_interface__")
        self._share(LEGACY_STREAM)
        return cuda_array.produce(self._buffer)


def adopt(x: Any) -> Array:
    """Another library's GPU array as an `Array` over the same memory."""
    index = recognize.gpu_of(x)
    if index == -1:
        near = default_device()
        probe = cast(CudaRuntime, runtime_of(near if near.kind == "cuda" else 0))
        index = recognize.gpu_of(x, probe)
        index = probe.index if index == -1 else index
    runtime = runtime_of(index)
    queue = queue_for_arrays(runtime, may_wait=True)
    buffer = cast(Buffer, recognize.borrow(x, queue, writing=True, lasting=True))
    touch(buffer, queue)  # stands for the producer's work, which the queue waits for
    buffer.producer = None
    buffer.allocation.follow(queue_of(LEGACY_STREAM, runtime))
    return wrap(Array, buffer)


def from_numpy(values: NDArray, device: DeviceLike | None) -> Array:
    """A new array with a copy of the values."""
    runtime = runtime_of(device)
    queue = queue_for_arrays(runtime) if runtime.is_gpu else None
    buffer = pool_of(runtime).allocate(values.shape, plain(values.dtype), queue)
    if queue is None:
        copies.store(buffer, values)
    else:
        copies.upload(buffer, values, queue)
    return wrap(Array, buffer)


def asarray(x: Any, dtype: Any = None, *, device: DeviceLike | None = None) -> Array:
    """`x` as an `Array`.

    An `Array` or another library's GPU array keeps its memory and its device, unless `dtype` or
    `device` asks for a change. Host data is always copied, on the CPU too.
    """
    if not isinstance(x, Array) and recognize.gpu_of(x) is not None:
        x = adopt(x)
    if isinstance(x, Array):
        device = x.device if device is None else Device(device)
        if device == x.device and (dtype is None or plain(dtype) == x.dtype):
            return x
        x = x.numpy()
    values = recognize.in_cpu_memory(x, writing=False)
    if dtype is not None:  # from the original, so that NumPy checks Python's integers for range
        values = np.asarray(x if isinstance(x, list | tuple | int) else values, plain(dtype))
    return from_numpy(values, device)


asarray.__module__ = "pynccl"  # pickles name it
