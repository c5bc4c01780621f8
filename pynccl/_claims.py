"""Which memory a set of calls reads and writes, to find those that would race."""

from __future__ import annotations

import bisect
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds

from . import _glue
from ._dtypes import NDArray
from ._region import Region

Buffer: TypeAlias = "Region | NDArray"


def bounds(buffer: Buffer) -> tuple[int, int]:
    """The range of addresses that a buffer lies within. Host and GPU addresses never coincide."""
    if isinstance(buffer, Region):
        return buffer._address, buffer._address + buffer._nbytes
    if buffer.flags.c_contiguous:
        start = _glue.address(buffer)
        return start, start + buffer.nbytes
    return byte_bounds(buffer)


def overlap(first: Buffer, second: Buffer) -> bool:
    """Whether two buffers have a byte in common. Two columns of a matrix have none."""
    (start, stop), (other_start, other_stop) = bounds(first), bounds(second)
    if max(start, other_start) >= min(stop, other_stop):
        return False
    if isinstance(first, Region) or isinstance(second, Region):
        return True
    return bool(np.shares_memory(first, second))


class Claim(NamedTuple):
    start: int
    buffer: Buffer
    writes: bool
    call: str


class Claims:
    def __init__(self) -> None:
        self._claims: list[Claim] = []  # by start address
        self._longest = 0

    def add(self, buffer: Buffer, call: str, *, writes: bool) -> None:
        start, stop = bounds(buffer)
        self._longest = max(self._longest, stop - start)
        bisect.insort(self._claims, Claim(start, buffer, writes, call), key=_start)

    def conflict(self, buffer: Buffer, *, writes: bool) -> Claim | None:
        """A claim that a read of `buffer`, or a write to it, would race with."""
        start, stop = bounds(buffer)
        first = bisect.bisect_right(self._claims, start - self._longest, key=_start)
        for claim in self._claims[first : bisect.bisect_left(self._claims, stop, key=_start)]:
            if (writes or claim.writes) and overlap(claim.buffer, buffer):
                return claim
        return None

    def refuse_conflict(self, buffer: Buffer, *, writes: bool) -> None:
        """Raise ValueError if an open group has not yet done something that must come first."""
        claim = self.conflict(buffer, writes=writes)
        if claim is not None:
            raise ValueError(
                f"this array is {'written' if claim.writes else 'read'} by {claim.call} in the "
                "same group, and nothing in a group runs before the group is left; use it after "
                "the `with` block"
            )


def _start(claim: Claim) -> int:
    return claim.start
