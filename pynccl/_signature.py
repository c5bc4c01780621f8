"""What a call was, for history, for messages and for comparing ranks."""

from __future__ import annotations

import hashlib
import math
from typing import NamedTuple

from ._dtypes import DType, Shape, spelling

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
    internal: bool = False  # a part of the call that follows, with no line of its own in history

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
            parts += [f"shape={self.shape}", f"dtype={self.dtype}"]
        return f"{self.name}({', '.join(parts)})"

    def digest(self, *, with_shape: bool) -> bytes:
        """Eight bytes that are equal on ranks whose calls belong together."""
        shape = None if self.shape is None else self.shape[self.uneven :]
        size = shape if with_shape or shape is None else math.prod(shape)
        shared = (self.name, self.op, self.peer, self.detail) if self.transfer is None else ()
        dtype = None if self.dtype is None else spelling(self.dtype)
        return hashlib.blake2b(repr((size, dtype, shared)).encode(), digest_size=8).digest()

    def label(self, *, with_shape: bool) -> bytes:
        """`struct label` of src/host/engine.h."""
        return self.digest(with_shape=with_shape) + str(self).encode()[:119].ljust(120, b"\0")


class Record(NamedTuple):
    """One line of `Communicator.history()`."""

    sequence: int
    name: str
    shape: Shape | None
    dtype: DType | None
    op: str | None
    state: str  # "pending", "done" or "failed"
