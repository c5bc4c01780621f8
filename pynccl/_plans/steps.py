"""Steps: what a call becomes, as plain data. src/glue/run.c issues them."""

from __future__ import annotations

import enum
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .. import _glue
from .dtypes import Type
from .ops import Op

# In the order of `enum step_kind` in src/glue/core.h.
FUNCTIONS = {
    "all_reduce": "ncclAllReduce",
    "reduce": "ncclReduce",
    "reduce_scatter": "ncclReduceScatter",
    "broadcast": "ncclBroadcast",
    "all_gather": "ncclAllGather",
    "gather": "ncclGather",
    "scatter": "ncclScatter",
    "all_to_all": "ncclAlltoAll",
    "send": "ncclSend",
    "recv": "ncclRecv",
}
TRANSFERS = FUNCTIONS["send"], FUNCTIONS["recv"]
_LOCAL_KINDS = "copy", "memset", "fold", "elementwise", "boxes"
_KINDS = {name: code for code, name in enumerate([*FUNCTIONS.values(), *_LOCAL_KINDS])}
_BUFFERS = {"x": 1, "out": 2, "scratch": 3, "pinned": 4}
_FIRST_LEAF = 5
_BOXES_A_LAUNCH, _AXES_A_LAUNCH = 96, 40  # src/strided/job.h
_STEP = struct.Struct("13q8s3qd")  # struct step


@dataclass(frozen=True)
class Capabilities:
    """What a communicator's engine can do, on all its ranks."""

    reductions: frozenset[tuple[Type, Op]]
    premultiplies: bool = False  # it has NCCL's pre-multiplied sum, and its average is one
    takes_keys: bool = False  # its device can turn floats into integers that sort alike
    in_rank_order: bool = False  # its own reductions are the ordered fold already
    compares_calls: bool = False  # it finds mismatches between collectives by itself
    signs_messages: bool = False  # each has its call's signature, which the receiver checks
    reduce_scatters: bool = True
    personal_collectives: bool = True  # it has all-to-all, gather and scatter
    largest_count: int = 1 << 62  # of a collective that has a block for each rank
    short_block_bytes: int = -1  # up to this, one padded collective beats a message for each pair
    folds_apart: bool = False  # two rows of a fold may lie in different buffers
    scratch_bytes: int = 32 << 20


class Place(NamedTuple):
    buffer: Literal["x", "out", "scratch", "pinned"]
    offset: int = 0
    leaf: int | None = None  # the buffer is that of this leaf of a tree, and not the call's own

    def plus(self, nbytes: int) -> Place:
        return Place(self.buffer, self.offset + nbytes, self.leaf)


X, OUT, SCRATCH, PINNED = Place("x"), Place("out"), Place("scratch"), Place("pinned")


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


class Copy(NamedTuple):
    target: Place
    source: Place
    nbytes: int


class Fill(NamedTuple):
    target: Place
    pattern: bytes
    repeats: int
    alignment: int = 4  # the target's address is a multiple of this, or of the pattern's length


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


class Operator(enum.IntEnum):
    """`enum elementwise_op` of src/elementwise/job.h."""

    CAST = 0
    ADD = 1
    SUBTRACT = 2
    MULTIPLY = 3
    DIVIDE = 4


class Elementwise(NamedTuple):
    """`struct elementwise_job` of the same file."""

    target: Place
    source: Place | None  # None: the scalar
    elements: int
    type: Type
    source_type: Type
    operator: Operator
    scalar: bytes = b""


class Box(NamedTuple):
    """A run of bytes that is repeated along axes. See src/strided/job.h."""

    target: Place
    source: Place
    run: int
    axes: tuple[tuple[int, int, int], ...] = ()  # length and the two strides, innermost first


class Strided(NamedTuple):
    """Copies boxes, of which none is empty, in no particular order."""

    boxes: tuple[Box, ...]

    @property
    def nbytes(self) -> int:
        return sum(box.run * math.prod(axis[0] for axis in box.axes) for box in self.boxes)

    @property
    def launches(self) -> int:
        """About how many the runner makes of it."""
        axes = sum(len(box.axes) for box in self.boxes)
        return 1 + len(self.boxes) // _BOXES_A_LAUNCH + axes // _AXES_A_LAUNCH


Local: TypeAlias = Copy | Fill | Fold | Elementwise | Strided


@dataclass(slots=True)
class Round:
    """Local steps, then calls that are launched as one NCCL group, then more local steps."""

    before: list[Local] = field(default_factory=list)
    natives: list[Native] = field(default_factory=list)
    after: list[Local] = field(default_factory=list)

    def phases(self) -> tuple[Sequence[Local | Native], ...]:
        return self.before, self.natives, self.after


def relocated(rounds: Sequence[Round], **places: Place) -> list[Round]:
    """The same steps, with the buffers that are named moved to other places."""

    def moved(step: Any) -> Any:
        named = [type(each) is Place and each.buffer in places for each in step]
        pairs = zip(step, named, strict=True)
        return type(step)(
            *[places[at.buffer].plus(at.offset) if move else at for at, move in pairs]
        )

    return [Round(*[list(map(moved, steps)) for steps in each.phases()]) for each in rounds]


class Steps(_glue.Steps):
    """The rounds of one call, and the same as one flat list for the runner."""

    __slots__ = ("rounds", "route")

    def __init__(self, rounds: list[Round], scratch_bytes: int = 0, route: str = "local") -> None:
        self.rounds, self.round_count, self.scratch_bytes = rounds, len(rounds), scratch_bytes
        # "native", "substituted", "ordered", "transfers", "packed", "strided", "halo" or "local"
        self.route = route
        self.fusable = len(rounds) == 1 and route in ("native", "substituted")
        self.among_neighbours = route == "halo"
        natives = (native for each in rounds for native in each.natives)
        self.transfer_count = sum(native.function in TRANSFERS for native in natives)
        staged = [
            (3 * number + phase, simple)
            for number, each in enumerate(rounds)
            for phase, steps in enumerate(each.phases())
            for step in steps
            for simple in (_memsets(step) if isinstance(step, Fill) else (step,))
        ]
        self.flat = [step for _, step in staged]
        # The boxes of strided steps follow the last step.
        packed, tails, end, extra = [], [], len(staged) * _STEP.size, 0
        for stage, step in staged:
            packed.append(_pack(stage, step, end))
            if type(step) is Strided:
                tails.append(_pack_boxes(step))
                end, extra = end + len(tails[-1]), extra + step.launches - 1
        self.packed = b"".join(packed + tails)
        # The calls of a round are one launch together, and each local step is one by itself.
        grouped = sum(max(0, len(each.natives) - 1) for each in rounds)
        self.cost = max(1, len(staged) + extra - grouped) * _glue.LAUNCH_COST + grouped


def memset_width(pattern: bytes, alignment: int) -> int:
    """The width of the one memset that repeats the pattern; 0 if there is none."""
    for width in (1, 2, 4):
        if alignment % width == 0 and pattern == pattern[:width] * (len(pattern) // width):
            return width
    return 0


def doublings(target: Place, done: int, total: int) -> Iterator[Copy]:
    """Copies that repeat the first `done` bytes until there are `total`."""
    while done < total:
        yield Copy(target.plus(done), target, min(done, total - done))
        done *= 2


def _memsets(fill: Fill) -> Iterator[Fill | Copy]:
    """A fill with no help from CPU memory. A device can repeat only 1, 2 or 4 bytes."""
    target, pattern, total = fill.target, fill.pattern, len(fill.pattern) * fill.repeats
    if width := memset_width(pattern, fill.alignment):
        yield Fill(target, pattern[:width], total // width)
        return
    width = 4 if fill.alignment % 4 == len(pattern) % 4 == 0 else 1
    for offset in range(0, len(pattern), width):
        yield Fill(target.plus(offset), pattern[offset : offset + width], 1)
    yield from doublings(target, len(pattern), total)


def _at(place: Place | None) -> tuple[int, int]:
    if place is None:
        return 0, 0
    if place.leaf is None:
        return _BUFFERS[place.buffer], place.offset
    return _FIRST_LEAF + 2 * place.leaf + (place.buffer == "out"), place.offset


def _pack_boxes(step: Strided) -> bytes:
    """`struct planned_box` of src/glue/strided.c, for each."""
    words: list[int] = []
    for target, source, run, axes in step.boxes:
        words += *_at(target), *_at(source), run, len(axes), *itertools.chain(*axes)
    return struct.pack(f"{len(words)}q", *words)


def _pack(stage: int, step: Native | Local, boxes_at: int) -> bytes:
    if isinstance(step, Strided):
        return _STEP.pack(_KINDS["boxes"], stage, *[0] * 11, b"", len(step.boxes), boxes_at, 0, 1.0)
    source, second, value, fold = None, None, b"", (0, 0, 0, 1.0)
    if isinstance(step, Native):
        kind, source = step.function, step.source
        numbers = step.elements, int(step.type), step.op or 0, step.peer or 0
        if step.scale is not None:
            value = np.array(step.scale).astype(step.type.dtype).tobytes()
    elif isinstance(step, Copy):
        kind, source, numbers = "copy", step.source, (step.nbytes, 0, 0, 0)
    elif isinstance(step, Fill):
        kind, value, numbers = "memset", step.pattern, (step.repeats, 0, 0, 0)
    elif isinstance(step, Elementwise):
        kind, source, value = "elementwise", step.source, step.scalar
        numbers = step.elements, step.type, step.operator, step.source_type
    else:
        kind, source, second = "fold", step.source, step.second
        numbers = step.elements, step.type, step.op, 0
        fold = step.rows, step.stride, step.prefixes, step.scale
    places = *_at(step.target), *_at(source), *_at(second)
    return _STEP.pack(_KINDS[kind], stage, *places, *numbers, len(value), value, *fold)
