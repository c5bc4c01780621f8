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
        before, between, after = _wording(self.name, *self[2:6], self.detail, self.shape is None)
        if self.shape is None:
            return before + between + after
        return f"{before}{math.prod(self.shape)}{between}{self.shape}{after}"

    def digest(self, *, with_shape: bool) -> int:
        """A 64-bit number that is equal on ranks whose calls belong together."""
        shape = (-1,) if self.shape is None else self.shape[self.uneven :]
        shared = (self.name, self.op, self.peer) * (self.transfer is None), self.detail
        # Python hashes integers alike in every process, which it does not do for text.
        return hash((_digest(self.dtype, shared), shape if with_shape else math.prod(shape)))

    def label(self, *, with_shape: bool) -> bytes:
        """What the other ranks see of it: the digest, and then the text."""
        return struct.pack("q119sx", self.digest(with_shape=with_shape), str(self).encode())


@functools.lru_cache(1024)
def _wording(
    name: str,
    dtype: DType | None,
    op: str | None,
    peer: int | None,
    transfer: str | None,
    detail: str,
    shapeless: bool,
) -> tuple[str, str, str]:
    """The text around the count and the shape. The shape and dtype may be cut off, so come last."""
    parts = [] if op is None else [f"op={op}"]
    if peer is not None:
        parts.append(f"{_PEER_WORDS.get(transfer or '', 'root')}={peer}")
    if detail:
        parts.append(detail)
    if shapeless:
        return f"{name}(", ", ".join(parts), ")"
    return f"{name}(count=", ", ".join(["", *parts, "shape="]), f", dtype={dtype})"


@functools.lru_cache(1024)
def _digest(dtype: DType | None, shared: object) -> int:
    text = repr((None if dtype is None else spelling(dtype), shared))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


class _Fields(NamedTuple):
    sequence: int
    name: str
    shape: Shape | None
    dtype: DType | None
    op: str | None
    state: str  # "pending", "done" or "failed"


class Record(_Fields):
    """One line of `Communicator.history()`. Beside its six fields it has `site`: "file.py:12"."""

    __module__ = "pynccl"
    site: str | None = None
