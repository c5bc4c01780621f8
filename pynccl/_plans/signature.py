"""What a call was, for history, for messages and for comparing ranks."""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from typing import NamedTuple

from .dtypes import DType, Shape, spelling

_LABEL = struct.Struct("q119sx")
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
    open_rows: bool = False  # the call itself compares the dtype and the shape of a row

    def __str__(self) -> str:
        return self._spell()[1]

    def digest(self) -> int:
        """A 64-bit number that is equal on ranks whose calls belong together."""
        return self._spell()[0]

    def label(self) -> bytes:
        """What the other ranks see of it: the digest, and then the text."""
        digest, text = self._spell()
        return _LABEL.pack(digest, text.encode())

    def _spell(self) -> tuple[int, str]:
        name, shape, dtype, op, peer, transfer, uneven, detail, _, _, open_rows = self
        rest, before, between, after = _form(name, dtype, op, peer, transfer, detail, shape is None)
        if shape is None:
            return rest, before + between + after
        text = f"{before}{math.prod(shape)}{between}{shape}{after}"
        if open_rows:
            return _form(name, None, op, peer, transfer, detail, True)[0], text
        if uneven or 1 in shape:
            shape = squeezed(shape[uneven:])
        # Python hashes integers alike in every process, which it does not do for text.
        return hash((rest, shape)), text


def squeezed(shape: Shape) -> Shape:
    """What ranks must agree on. Axes of length 1 do not change where an element lies."""
    return tuple([length for length in shape if length != 1])


@functools.lru_cache(1024)
def _form(
    name: str,
    dtype: DType | None,
    op: str | None,
    peer: int | None,
    transfer: str | None,
    detail: str,
    shapeless: bool,
) -> tuple[int, str, str, str]:
    """A digest of all but the shape, and the text around the count and the shape.

    The shape and the dtype come last, because they can be long enough to be cut off.
    """
    shared = None if dtype is None else spelling(dtype), detail, not transfer and (name, op, peer)
    digest = int.from_bytes(hashlib.blake2b(repr(shared).encode(), digest_size=7).digest())
    parts = [] if op is None else [f"op={op}"]
    if peer is not None:
        parts.append(f"{_PEER_WORDS.get(transfer or '', 'root')}={peer}")
    if detail:
        parts.append(detail)
    if shapeless:
        return digest, f"{name}(", ", ".join(parts), ")"
    return digest, f"{name}(count=", ", ".join(["", *parts, "shape="]), f", dtype={dtype})"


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
