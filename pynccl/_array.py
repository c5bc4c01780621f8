"""`Array`: contiguous memory on a device, which orders the work on itself."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from . import _region
from ._array_numpy import NumpyProtocols
from ._claims import overlap
from ._device import Device, default_device, runtime_of
from ._dtypes import DType, NDArray, Shape, plain
from ._indexing import locate, outline
from ._interop import buffers, cuda_array, dlpack
from ._memory import pool_of
from ._region import Region, host_view
from ._runtime.cuda import LEGACY_STREAM, CudaRuntime
from ._stream import array_line, line_of
from ._thread import current
from ._timeline import own_line


class Array(Region, NumpyProtocols):
    """A C-contiguous array on a GPU or the CPU. `asarray`, `zeros` and their kin make one.

    Collectives, fills and copies on it return at once. Later work on any stream waits for them,
    and so does reading it. Operators and NumPy's functions read it on the host.
    """

    __module__ = "pynccl"
    __slots__ = ("__weakref__",)

    def __new__(cls, *arguments: object, **options: object) -> Array:
        raise TypeError("Array is not made directly; use pynccl.asarray, empty, zeros or full")

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        return self._shape

    @property
    def dtype(self) -> DType:
        """The NumPy dtype of its elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The size of its elements together, in bytes."""
        return self._nbytes

    @property
    def device(self) -> Device:
        """Where it lives."""
        return Device(self._block.runtime.name)

    def _guard(self, *, writes: bool) -> None:
        if writes and self._readonly:
            raise ValueError("the array is read-only; write to a copy() of it")
        if current.claims is not None:
            current.claims.refuse_conflict(self, writes=writes)

    def _await(self, *, writing: bool) -> None:
        self._guard(writes=False)
        self._block.wait(writing=writing)
        self._block.vouch(self._address, self._address + self._nbytes)

    # Reading

    def wait(self) -> Array:
        """Block until all work on the array is over, and return it. Raises if that work failed."""
        self._await(writing=True)
        pool_of(self._block.runtime).sweep()
        return self

    def done(self) -> bool:
        """Whether all work on the array is over. Raises if that work failed."""
        self._guard(writes=False)
        if self._block.done():
            self._block.vouch(self._address, self._address + self._nbytes)
            return True
        for source in list(self._block.sources):
            source.poll()
        self._block.provenance(self._address, self._address + self._nbytes)
        return False

    def numpy(self) -> NDArray:
        """A NumPy copy of the values, on every device. Waits for them."""
        self._await(writing=False)
        runtime = self._block.runtime
        if not runtime.is_gpu:
            return host_view(self._address, self._shape, self._dtype, self).copy()
        line, out = own_line(runtime, "free"), np.empty(self._shape, self._dtype)
        ticket, deliver = _region.download(self, line)
        line.wait(ticket)
        deliver(out)
        return out

    def item(self, *index: Any) -> Any:
        """One element as a Python scalar, as `numpy.ndarray.item` gives it. Waits for it."""
        return self.numpy().item(*index)

    def tolist(self) -> Any:
        """The values as nested lists. Waits for them."""
        return self.numpy().tolist()

    def __repr__(self) -> str:
        text = np.array2string(self.numpy(), separator=", ", prefix="Array(")
        shape = f", shape={self._shape}" if not self.size and self._shape != (0,) else ""
        return f"Array({text}{shape}, dtype={self._dtype}, device='{self._block.runtime.name}')"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.numpy(), self._block.runtime.is_gpu)

    # Writing

    def copy(self) -> Array:
        """A copy on the same device. Returns at once."""
        self._guard(writes=False)
        line = array_line(self._block.runtime, self._block)
        result = Array._new(line.runtime, self._shape, self._dtype, line)
        _region.copy(result, self, line)
        return result

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy()

    def fill(self, value: Any) -> None:
        """Set every element to `value`. Returns at once."""
        if np.ndim(value) and not (self._dtype.names and isinstance(value, tuple)):
            raise ValueError(f"fill: the value has shape {np.shape(value)}; use x[...] = value")
        self._assign(value)

    def _assign(self, value: Any) -> None:
        self._guard(writes=True)
        block = self._block
        if not isinstance(value, Array) and buffers.gpu_of(value) is not None:
            value = adopt(value)
        alike = isinstance(value, Array) and value._block.runtime is block.runtime
        if alike and value._shape == self._shape and value._dtype == self._dtype:
            if value._address != self._address:
                value._guard(writes=False)
                source = value.copy() if overlap(value, self) else value
                line = array_line(block.runtime, block, source._block)
                _region.copy(self, source, line)
            return
        if isinstance(value, Array):
            value = value.numpy()
        elif not isinstance(value, (list, tuple, *buffers.SCALARS)):
            value = buffers.on_host(value, writing=False)
        record = self._dtype.names and isinstance(value, tuple)
        values = value
        if type(value) is not np.ndarray or not value.ndim or value.shape != self._shape:
            values = np.empty(() if record or not np.ndim(value) else self._shape, self._dtype)
            values[...] = value  # NumPy's rules for casting and broadcasting
        line = array_line(block.runtime, block)
        if values.ndim:
            _region.upload(self, values, line)
        else:
            _region.fill(self, values, line)

    # Views

    def _view(self, shape: Shape, dtype: DType, offset: int = 0) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        return Array._over(
            self._block, self._address + offset, nbytes, shape, dtype, self._readonly
        )

    def reshape(self, *shape: Any) -> Array:
        """A view with another shape. One length may be -1."""
        return self._view(outline(self._shape).reshape(*shape).shape, self._dtype)

    def ravel(self) -> Array:
        """A one-dimensional view."""
        return self._view((self.size,), self._dtype)

    def view(self, dtype: Any = None) -> Array:
        """A view of the same bytes as another dtype. The last axis changes length to fit."""
        if dtype is None:
            return self._view(self._shape, self._dtype)
        new, shape = plain(dtype), self._shape
        if new != np.dtype(dtype) or new.shape or not new.itemsize:
            raise TypeError(f"view: dtype is {np.dtype(dtype)}; pass a plain native dtype")
        if new.itemsize != self._dtype.itemsize:
            if not shape or shape[-1] * self._dtype.itemsize % new.itemsize:
                raise ValueError(
                    f"view: the last axis of shape {shape} and dtype {self._dtype} does not hold "
                    f"a whole number of {new}; reshape it first"
                )
            shape = (*shape[:-1], shape[-1] * self._dtype.itemsize // new.itemsize)
        if self._address % new.alignment:
            raise ValueError(f"view: this slice is not aligned for {new}; copy() it first")
        return self._view(shape, new)

    def __getitem__(self, key: Any) -> Array:
        """A view, by integers and slices that pick a contiguous stretch."""
        shape, start = locate(self._shape, key)
        return self._view(shape, self._dtype, start * self._dtype.itemsize)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Assign to a contiguous stretch. Returns at once."""
        self[key]._assign(value)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("len() of a 0-d array")
        return self._shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    # Other libraries

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        """The values as a NumPy array: a copy, unless `copy=False` on the CPU."""
        if copy is not False:
            return np.asarray(self.numpy(), dtype)
        if self._block.runtime.is_gpu:
            raise ValueError(f"the array is on {self.device}, so NumPy can only have a copy")
        self._lend()
        view = host_view(self._address, self._shape, self._dtype, self, readonly=self._readonly)
        return np.asarray(view, dtype, copy=False)

    def _lend(self) -> None:
        """Hand a CPU array to a library that may use it at any moment from now on."""
        self._await(writing=True)
        self._block.lent = True
        self._block.readable = self._block.writable = None

    def _share(self, stream: int) -> None:
        """Hand the array to a library that will use it on this CUDA stream."""
        self._guard(writes=False)
        block = self._block
        block.provenance(self._address, self._address + self._nbytes)
        block.follow(line_of(LEGACY_STREAM, block.runtime))
        if stream == dlpack.NO_SYNC:
            block.reusable = False
            return
        line = line_of(stream, block.runtime)
        if not line.capturing():
            block.order(line, writing=True)
        if line.owned:  # someone else's stream may be destroyed at any time
            line.exposed = True
            block.follow(line)
        if line.handle != LEGACY_STREAM:
            block.reusable = False

    def __dlpack_device__(self) -> tuple[int, int]:
        """The DLPack device type and number."""
        return dlpack.device_pair(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A DLPack capsule. On a GPU `stream` waits for the array; on the CPU the caller does."""
        array = self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if tuple(dl_device) != (dlpack.CPU, 0) or copy is False:
                raise BufferError(
                    f"the array is on {self.device}, not on DLPack device {dl_device}"
                )
            array, stream = _unpickle(self.numpy(), False), None
        elif copy:
            array = self.copy()
        if array._block.runtime.is_gpu:
            if stream == 0:
                raise ValueError("__dlpack__: stream 0 is ambiguous; pass 1 for the default stream")
            array._share(LEGACY_STREAM if stream is None else stream)
        elif stream not in (None, dlpack.NO_SYNC):
            raise ValueError(f"__dlpack__: stream is {stream!r}, but the array is on the CPU")
        else:
            array._lend()
        versioned = max_version is not None and max_version[0] >= 1
        return dlpack.produce(array, versioned=versioned, copied=array is not self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Version 3 of the protocol, on a GPU only. The default stream waits for the array."""
        if not self._block.runtime.is_gpu:
            raise AttributeError("an Array on the CPU has no __cuda_array_interface__")
        self._share(LEGACY_STREAM)
        return cuda_array.produce(self)


def adopt(x: Any) -> Array:
    """Another library's GPU array as an `Array` over the same memory."""
    index = buffers.gpu_of(x)
    if index == -1:
        near = default_device()
        probe = cast(CudaRuntime, runtime_of(near if near.kind == "cuda" else 0))
        index = buffers.gpu_of(x, probe)
        index = probe.index if index == -1 else index
    runtime = runtime_of(index)
    line = array_line(runtime, may_wait=True)
    array = cast(Array, buffers.recognize(x, line, writing=True, kind=Array)[0])
    array._block.was_written(line, line.mark())  # the producer's work, which `line` waits for
    array._block.follow(line_of(LEGACY_STREAM, runtime))
    return array


def from_numpy(values: NDArray, device: Any) -> Array:
    """A new array with a copy of the values."""
    runtime = runtime_of(device)
    dtype = plain(values.dtype)
    if not runtime.is_gpu:
        array = Array._new(runtime, values.shape, dtype, None)
        host_view(array._address, values.shape, dtype, array)[...] = values
        return array
    line = array_line(runtime)
    array = Array._new(runtime, values.shape, dtype, line)
    _region.upload(array, values, line)
    return array


def _unpickle(values: NDArray, on_gpu: bool) -> Array:
    return from_numpy(values, None if on_gpu else "cpu")  # the receiver has its own GPU, or none
