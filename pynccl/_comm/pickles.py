"""An object as a stream of bytes, which can be read and written a window at a time.

A short stream is just a pickle. A long one is the number of its parts, their lengths, and the
parts: the pickle, and then the memory of each large array, which is not copied into it.
"""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays import recognize, results
from .._plans.dtypes import TYPES, NDArray, Shape

LONG_BYTES = 64 << 10  # from here on an array stays out of the pickle, and a stream is long
_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.int64)
_SIMPLE = frozenset({str, bytes, int, float, bool, type(None)})
_COPYING_LIBRARIES = "torch", "jax", "ml_dtypes"  # they copy their arrays into the pickle


def dump(obj: object) -> bytes | Outgoing:
    """A short stream, which is simply bytes, or a long one."""
    arrays: list[memoryview] = []
    data = pickle.dumps(obj, 5) if type(obj) in _SIMPLE else _pickle(obj, arrays)
    if len(data) < LONG_BYTES and not arrays:
        return data
    lengths = np.array([1 + len(arrays), len(data), *map(len, arrays)], _WORD)
    return Outgoing(lengths.tobytes(), data, *arrays)


def _pickle(obj: object, arrays: list[memoryview]) -> bytes:
    """The memory of its large arrays is appended to `arrays` instead."""

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= LONG_BYTES:
            arrays.append(memory)
        return memory.nbytes < LONG_BYTES

    if sys.modules.keys().isdisjoint(_COPYING_LIBRARIES):
        return pickle.dumps(obj, 5, buffer_callback=stays_inside)
    pickler = pickle.Pickler(file := io.BytesIO(), 5, buffer_callback=stays_inside)
    pickler.dispatch_table = copyreg.dispatch_table | _reducers(len(sys.modules))
    pickler.dump(obj)
    return file.getvalue()


@functools.lru_cache(1)
def _reducers(modules: int) -> dict[type, Any]:
    """Each makes a large array in CPU memory into a plain NumPy array, which pickle leaves out.

    They are looked for again when the number of imported `modules` has changed.
    """
    found: dict[Any, Any] = {np.ndarray: _reduce_numpy}
    if torch := sys.modules.get("torch"):
        found[getattr(torch, "Tensor", None)] = _reduce_tensor
    if jax_arrays := sys.modules.get("jax._src.array"):  # jax.Array is only their abstract base
        found[getattr(jax_arrays, "ArrayImpl", None)] = _reduce_jax
    return found


def _reduce_numpy(x: NDArray) -> Any:
    is_large = x.nbytes >= LONG_BYTES and (x.flags.c_contiguous or x.flags.f_contiguous)
    if not (is_large and x.dtype.isbuiltin == 2 and TYPES.get(x.dtype) is not None):
        return x.__reduce_ex__(5)
    return np.ndarray.view, (x.view(f"u{x.itemsize}"), x.dtype)  # bfloat16 and fp8


def _reduce_tensor(x: Any) -> Any:
    torch = sys.modules["torch"]
    is_plain = x.is_cpu and x.layout is torch.strided and not (x.is_nested or x.is_quantized)
    if not is_plain or x.is_conj() or x.is_neg() or vars(x) or x.nbytes < LONG_BYTES:
        return x.__reduce_ex__(5)
    extent = 1 + sum((length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True))
    flat = x.detach().as_strided((extent,), (1,)).view(torch.uint8)
    memory = recognize.in_cpu_memory(flat, writing=False)
    layout = x.dtype, tuple(x.shape), x.stride(), x.requires_grad
    return _tensor, (torch.from_numpy, memory, *layout)


def _tensor(
    from_numpy: Any, memory: NDArray, dtype: Any, shape: Shape, strides: Shape, requires_grad: bool
) -> Any:
    view = from_numpy(memory).view(dtype).as_strided(shape, strides)
    return view.detach().requires_grad_(requires_grad)


def _reduce_jax(x: Any) -> Any:
    is_plain = [each.platform for each in x.devices()] == ["cpu"] and TYPES.get(x.dtype) is not None
    if not is_plain or x.weak_type or x.nbytes < LONG_BYTES:
        return x.__reduce_ex__(5)
    return _jax_array, (sys.modules["jax"].device_put, np.asarray(x))


def _jax_array(device_put: Any, values: NDArray) -> Any:
    return device_put(values, may_alias=True)


class Outgoing:
    """It refers to the object's arrays, so they must not change until it has been read."""

    def __init__(self, *parts: bytes | memoryview) -> None:
        self._parts: list[Any] = list(reversed(parts))  # what is left to read, last first
        self._length = sum(map(len, parts))

    def __len__(self) -> int:
        return self._length

    def read(self, nbytes: int) -> list[NDArray]:
        """The next bytes, where they lie."""
        found = []
        while nbytes:
            part = np.frombuffer(self._parts.pop(), _BYTE)
            if len(part) > nbytes:
                self._parts.append(part[nbytes:])
            found.append(part[:nbytes])
            nbytes -= len(found[-1])
        return found


class Incoming:
    """Each array gets memory of its own, so that keeping one does not keep all."""

    def __init__(self, nbytes: int) -> None:
        self._parts: list[NDArray] = []
        self._rooms = self._make_room(nbytes)
        self._room = next(self._rooms)  # what is left of the part that is being filled

    def _make_room(self, nbytes: int) -> Iterator[NDArray]:
        lengths = np.array([nbytes], _WORD)
        if nbytes >= LONG_BYTES:
            yield lengths.view(_BYTE)
            lengths = np.empty(lengths[0], _WORD)
            yield lengths.view(_BYTE)
        for length in lengths.tolist():
            self._parts.append(
                (results.aligned if length >= LONG_BYTES else np.empty)((length,), _BYTE)
            )
            yield self._parts[-1]

    def room(self, nbytes: int) -> NDArray | None:
        """Where the next bytes belong, if that is one place. They then count as written."""
        if len(self._room) < nbytes:
            return None
        room, self._room = self._room[:nbytes], self._room[nbytes:]
        return room

    def write(self, data: NDArray) -> None:
        while len(data):
            if not len(self._room):
                self._room = next(self._rooms)
            length = min(len(data), len(self._room))
            self._room[:length] = data[:length]
            self._room, data = self._room[length:], data[length:]

    def load(self) -> Any:
        return pickle.loads(self._parts[0].data, buffers=self._parts[1:])
