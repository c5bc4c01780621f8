"""The data that a schedule is made of.

Stored pickles name this module, so `Send`, `Recv` and `Schedule` must stay importable from it.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeGuard

import numpy as np

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "broadcast", "reduce", "all_to_all")
REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce")
BLOCK_PER_RANK = ("reduce_scatter", "all_gather")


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

    Every rank cuts its buffer into `chunks` pieces. In reduce_scatter and all_gather, chunk `r`
    belongs to rank `r`. In all_to_all, chunk `s * size + d` is what rank `s` has for rank `d`. With
    `k` times as many chunks, each of those is cut into `k` that are numbered one after another.

    `steps` is a list of steps, each a list of `Send` and `Recv`. A rank starts its own actions of
    a step together, as one group, and goes on when all have ended. A send ends only once its
    receive has begun. There are no tags: between two ranks, the first send meets the first
    receive, the second the second, and so on.

    `root` matters to broadcast and reduce only. `nodes` is the number of machines that the
    schedule was made for, which its picture shows. In a notebook, a schedule is that picture.
    """

    collective: str
    size: int
    chunks: int
    steps: list[Step]
    _: KW_ONLY
    root: int = 0
    nodes: int = 1

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"nodes": 1} | state)  # older pickles have no `nodes`


def block_count(collective: str, size: int) -> int:
    """How many parts the collective itself cuts the data into. No chunk may span two of them."""
    if collective == "all_to_all":
        return int(size) ** 2
    return int(size) if collective in BLOCK_PER_RANK else 1


def chunks_per_buffer(collective: str, size: int, chunks: int) -> int:
    """How many chunks make one rank's buffer. Only all_to_all numbers those of all ranks apart."""
    return int(chunks // size if collective == "all_to_all" else chunks)


def is_whole(value: object) -> TypeGuard[int]:
    """Whether `value` is an integer, Python's or NumPy's, and not a bool."""
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def positive(call: str, name: str, value: object) -> int:
    """`value` as an integer from 1 up, or an error that names the call and its argument."""
    if not is_whole(value):
        raise TypeError(f"{call}: {name} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{call}: {name} must be at least 1, not {value}")
    return int(value)


def node_count(call: str, nodes: object, size: int) -> int:
    """`nodes` as a number of machines that hold equally many of `size` ranks, or an error."""
    count = positive(call, "nodes", nodes)
    if size % count:
        raise ValueError(f"{call}: nodes must divide the {size} ranks evenly; {count} does not")
    return count


def require_schedule(call: str, schedule: object) -> None:
    """Raise unless `schedule` is a `Schedule`."""
    if not isinstance(schedule, Schedule):
        raise TypeError(
            f"{call}: schedule must be a Schedule, not {type(schedule).__name__}; make one with "
            "schedule(collective, algorithm, size) or Schedule(collective, size, chunks, steps)"
        )
