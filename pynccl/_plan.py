"""A plan: a call as plain data, in rounds of local steps and engine calls."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from ._dtypes import Type
from ._ops import Op


@dataclass(frozen=True)
class Capabilities:
    """What a communicator's engine can do, on all its ranks."""

    reductions: frozenset[tuple[Type, Op]]
    premultiplies: bool = False
    in_rank_order: bool = False  # its own reductions are the ordered fold already
    compares_calls: bool = False  # it finds mismatches between collectives by itself
    personal_collectives: bool = True  # it has all-to-all, gather and scatter
    largest_count: int = 1 << 62  # of a collective that has a block for each rank
    slow_from_bytes: int = 1 << 62  # its own reductions then lose to the ordered one
    folds_apart: bool = False  # two rows of a fold may lie in different buffers
    scratch_bytes: int = 32 << 20


class Place(NamedTuple):
    buffer: Literal["x", "out", "scratch"]
    offset: int = 0

    def plus(self, nbytes: int) -> Place:
        return Place(self.buffer, self.offset + nbytes)


X, OUT, SCRATCH = Place("x"), Place("out"), Place("scratch")


class Native(NamedTuple):
    """One call of the engine, in NCCL's terms."""

    function: str
    source: Place | None
    target: Place | None
    elements: int
    type: Type
    op: Op | None = None
    peer: int | None = None  # the root, or the other end
    scale: float | None = None
    internal: bool = False  # a send or recv that is part of a collective


class Copy(NamedTuple):
    target: Place
    source: Place
    nbytes: int


class Fill(NamedTuple):
    target: Place
    pattern: bytes
    repeats: int


class Fold(NamedTuple):
    """`struct fold_job` of src/fold/job.h."""

    target: Place
    source: Place
    rows: int
    stride: int
    elements: int
    type: Type
    op: Op
    scale: float = 1.0
    prefixes: bool = False
    second: Place | None = None  # where the second of two rows is, in place of a stride


Local: TypeAlias = Copy | Fill | Fold


@dataclass(slots=True)
class Round:
    """Local steps, then calls that are launched as one NCCL group, then more local steps."""

    before: list[Local] = field(default_factory=list)
    natives: list[Native] = field(default_factory=list)
    after: list[Local] = field(default_factory=list)


class Plan(NamedTuple):
    rounds: list[Round]
    scratch_bytes: int
    route: str  # "native", "substituted", "ordered" or "transfers"

    @property
    def fusable(self) -> bool:
        """Whether it is one collective, which may share a launch with others in any order."""
        return len(self.rounds) == 1 and self.route in ("native", "substituted")
