"""What a call was, for history, for messages and for comparing ranks."""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from typing import NamedTuple

from .dtypes import DType, Shape, spelling

_PEER_WORDS = {"send": "to", "recv": "from"}


class Signature(NamedTuple):
    name: str
    shape: Shape | None = None
    dtype: DType | None = None
    op: str | None = None
    peer: int | None = None  # the root, or the other end
    transfer: str | None = None  # "send" or "recv"
    uneven: bool = False  # the ranks may have different numbers of rows
    detail: str = ""  # anything else that they must agree on
    # These two have no number of their own in history.
    internal: bool = False  # a part of the call that follows
    continues: bool = False  # a part of the call before

    def __str__(self) -> str:
        parts = []
        if self.shape is not None:
            parts.append(f"count={math.prod(self.shape)}")
        if self.op is not None:
            parts.append(f"op={self.op}")
        if self.peer is not None:
            parts.append(f"{_PEER_WORDS.get(self.transfer or '', 'root')}={self.peer}")
        if self.detail:
            parts.append(self.detail)
        if self.shape is not None:  # last, because these two can be long enough to be cut off
            parts += [f"shape={self.shape}", f"dtype={_text(self.dtype)}"]
        return f"{self.name}({', '.join(parts)})"

    def digest(self, *, with_shape: bool) -> int:
        """A 64-bit number that is equal on ranks whose calls belong together."""
        shape = (-1,) if self.shape is None else self.shape[self.uneven :]
        shared = (self.name, self.op, self.peer, self.detail) if self.transfer is None else ()
        # Python hashes integers alike in every process, which it does not do for text.
        return hash((_digest(self.dtype, shared), shape if with_shape else math.prod(shape)))

    def label(self, *, with_shape: bool) -> bytes:
        """`struct label` of src/host/engine.h."""
        return struct.pack("q119sx", self.digest(with_shape=with_shape), str(self).encode())


_text = functools.lru_cache(256)(str)  # NumPy takes microseconds to spell a dtype


@functools.lru_cache(1024)
def _digest(dtype: DType | None, shared: object) -> int:
    text = repr((None if dtype is None else spelling(dtype), shared))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


class Record(NamedTuple):
    """One line of `Communicator.history()`."""

    sequence: int
    name: str
    shape: Shape | None
    dtype: DType | None
    op: str | None
    state: str  # "pending", "done" or "failed"


Record.__module__ = "pynccl"
