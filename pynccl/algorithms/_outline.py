"""The compact form in which the built-in algorithms are written.

A ring of 1,024 ranks has four million `Send` and `Recv` objects. An outline holds each step as a
few arrays instead, and makes it only when it is asked for, so it can be timed without them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._schedule import Recv, Send, Step

Numbers = NDArray[np.int_]


class Ranks(NamedTuple):
    """`size` ranks that fill `nodes` machines in order."""

    size: int
    nodes: int = 1
    root: int = 0

    @property
    def per_node(self) -> int:
        return self.size // self.nodes


class Move(NamedTuple):
    """Transfers that happen together: `source[i]` sends `chunk[i]` to `dest[i]`."""

    source: Numbers
    dest: Numbers
    chunk: Numbers
    reduce: bool


Steps = Iterator[list[Move]]


class Outline(NamedTuple):
    """An algorithm's number of chunks, and its steps, which can be gone through once."""

    chunks: int
    steps: Steps


def move(source: ArrayLike, dest: ArrayLike, chunk: ArrayLike, *, reduce: bool = False) -> Move:
    """One transfer for each element of the arguments, which are broadcast as in NumPy."""
    sources, dests, chunks = (each.ravel() for each in np.broadcast_arrays(source, dest, chunk))
    return Move(sources, dests, chunks, reduce)


def spell_out(moves: list[Move]) -> Step:
    """Both ends of every transfer."""
    step: Step = []
    for sources, dests, chunks, reduce in moves:
        for source, dest, chunk in np.column_stack([sources, dests, chunks]).tolist():
            step += Send(source, dest, chunk), Recv(dest, source, chunk, reduce=reduce)
    return step
