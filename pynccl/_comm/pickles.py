"""An object as a stream of bytes, which can be read and written a window at a time.

A short stream is just a pickle. A long one is the number of its parts, their lengths, and the
parts: the pickle, and then the memory of each large array, which is not copied into it.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._plans.dtypes import NDArray

LONG_BYTES = 64 << 10  # from here on an array stays out of the pickle, and a stream is long
_BYTE, _WORD = np.dtype(np.uint8), np.dtype(np.int64)


def dump(obj: object) -> bytes | Outgoing:
    """A short stream, which is simply bytes, or a long one."""
    arrays: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= LONG_BYTES:
            arrays.append(memory)
        return memory.nbytes < LONG_BYTES

    data = pickle.dumps(obj, 5, buffer_callback=stays_inside)
    if len(data) < LONG_BYTES and not arrays:
        return data
    lengths = np.array([1 + len(arrays), len(data), *map(len, arrays)], _WORD)
    return Outgoing(lengths.tobytes(), data, *arrays)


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
            self._parts.append(np.empty(length, _BYTE))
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
