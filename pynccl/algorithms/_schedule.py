"""The data that a schedule is made of."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TypeGuard

import numpy as np

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce")
CHUNK_PER_RANK = ("reduce_scatter", "all_gather")


@dataclass(frozen=True, slots=True)
class Send:
    """`rank` sends `chunk`, as it held it when the step began, to `peer`."""

    rank: int
    peer: int
    chunk: int


@dataclass(frozen=True, slots=True)
class Recv:
    """`rank` receives `chunk` from `peer`.

    What arrives replaces the rank's own copy, or with `reduce=True` is combined with it.
    """

    rank: int
    peer: int
    chunk: int
    _: KW_ONLY
    reduce: bool = False


Step = list[Send | Recv]


@dataclass
class Schedule:
    """Who sends which chunk to whom, to carry out `collective` on `size` ranks.

    Every rank cuts its buffer into `chunks` pieces. In reduce_scatter and all_gather there is one
    per rank, and chunk `r` belongs to rank `r`. `root` matters to broadcast and reduce only.

    `steps` is a list of steps, each a list of `Send` and `Recv`. A rank starts its own actions of
    a step together, as one group, and goes on when all have ended. A send ends only once its
    receive has begun. There are no tags: between two ranks, the first send meets the first
    receive, the second the second, and so on.
    """

    collective: str
    size: int
    chunks: int
    steps: list[Step]
    _: KW_ONLY
    root: int = 0


def is_whole(value: object) -> TypeGuard[int]:
    """Whether `value` is an integer, Python's or NumPy's, and not a bool."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def rank_count(call: str, name: str, value: object) -> int:
    """`value` as a number of ranks, or an error that names the call and its argument."""
    if not is_whole(value):
        raise TypeError(f"{call}: {name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{call}: {name} must be at least 1, not {value}")
    return int(value)
