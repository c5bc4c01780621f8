"""Collectives that cut or join along any axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .arguments import axis_argument, flag_argument
from .dtypes import Shape, Type
from .messages import exchange, piece_bytes
from .planner import Planner, refuse_too_many_pieces
from .signature import squeezed
from .steps import OUT, SCRATCH, Capabilities, Place, Steps, X, relocated
from .views import View, box, packing, reverse


class Axes(NamedTuple):
    """Takes the place of a call's `tiled` when an axis is given. Nothing in it has been checked."""

    tiled: Any
    split: Any  # the axis of x that is cut; None if it is not
    concat: Any  # the axis of the result along which blocks are joined; the same


class Blocks(NamedTuple):
    """How the ranks' blocks lie in x and in the result.

    A stacked array is treated as a tiled one whose blocks have length 1 on that axis.
    """

    shape: Shape  # of a block
    split: int | None
    concat: int | None
    out_shape: Shape

    @property
    def plain(self) -> bool:
        """Whether they lie back to back, as they do along axis 0."""
        before = self.shape[: max(self.split or 0, self.concat or 0)]
        return math.prod(before) == 1 or 0 in self.shape

    def describe(self) -> str:
        """What ranks must agree on. Up to the axes that they name, a length of 1 counts too."""
        named = max(self.split or 0, self.concat or 0) + 1
        shape = self.shape[:named] + squeezed(self.shape[named:])
        if self.split is None or self.concat is None:
            return f"axis={self.split or self.concat}, blocks of {shape}"
        return f"split_axis={self.split}, concat_axis={self.concat}, blocks of {shape}"

    def views(self, place: Place, axis: int | None, size: int, itemsize: int) -> list[View]:
        """Each rank's block of x or of the result."""
        if axis is None:
            return [View.whole(place, (*self.shape, itemsize))] * size
        length = self.shape[axis]
        whole = View.whole(place, (*_with(self.shape, axis, size * length), itemsize))
        before = tuple((0, each) for each in self.shape[:axis])
        return [whole.part((*before, (r * length, (r + 1) * length))) for r in range(size)]


def _with(shape: Shape, axis: int, *length: int) -> Shape:
    return (*shape[:axis], *length, *shape[axis + 1 :])


def blocks_of(axes: Axes, shape: Shape, size: int, *, cuts: bool, joins: bool) -> Blocks:
    """Check the axes against the shape of x."""
    tiled, split, concat = flag_argument("tiled", axes.tiled), None, None
    names = ("split_axis", "concat_axis") if cuts and joins else ("axis", "axis")
    block = out_shape = shape
    if cuts:
        split = axis_argument(names[0], axes.split, len(shape), f"x has shape {shape}")
        if shape[split] % size:
            raise ValueError(
                f"x has shape {shape}, and the {shape[split]} of axis {split} do not divide among "
                f"{size} ranks; pad it, or use redistribute"
            )
        if not tiled and shape[split] != size:
            raise ValueError(
                f"x has shape {shape}, but axis {split} needs one index for each of the {size} "
                "ranks; pass tiled=True to give each rank several"
            )
        block = _with(shape, split, shape[split] // size)
        out_shape = block if tiled else _with(shape, split)
    if joins:
        why = f"x has shape {shape}" + ", and stacking adds an axis" * (not tiled)
        concat = axis_argument(names[1], axes.concat, len(shape) + (not tiled), why)
        block = block if tiled else (*shape[:concat], 1, *shape[concat:])
        out_shape = _with(block, concat, size * block[concat])
    return Blocks(block, split, concat, out_shape)


def by_messages(
    can: Capabilities, rank: int, size: int, blocks: Blocks, itemsize: int, root: int | None
) -> Steps:
    """gather, scatter and all_to_all, which NCCL too makes of sends and recvs."""
    sources = blocks.views(X, blocks.split, size, itemsize)
    targets = blocks.views(OUT, blocks.concat, size, itemsize)
    others = [peer for peer in range(size) if peer != rank]
    to, origins = others, others
    if root is not None:
        spread, single = (others, []) if rank == root else ([], [root])
        to, origins = (single, spread) if blocks.split is None else (spread, single)
    own = [box(targets[rank], sources[rank])] if root in (None, rank) else []
    sends = {peer: [sources[peer]] for peer in to}
    return exchange(can, rank, size, sends, {peer: [targets[peer]] for peer in origins}, own)


def by_chunks(
    can: Capabilities,
    rank: int,
    size: int,
    blocks: Blocks,
    itemsize: int,
    lower: Callable[[int], Steps],
) -> Steps:
    """all_gather and reduce_scatter: the engine's own, on a chunk of every block at a time.

    `lower` gives the steps for plain blocks of so many elements.
    """
    cuts, count = blocks.split is not None, math.prod(blocks.shape)
    refuse_too_many_pieces(count * itemsize)
    axis = blocks.split if cuts else blocks.concat
    first, second = blocks.views(X if cuts else OUT, axis, size, itemsize)[:2]
    apart = second.place.offset - first.place.offset
    planner, chunk = Planner(can, rank, size, Type.UINT8), piece_bytes(can, size) // itemsize or 1
    area = -(-size * min(chunk, count) * itemsize // 256) * 256
    planner.route = "packed"
    for done in range(0, count, chunk):
        length = min(chunk, count - done)
        start, nbytes = done * itemsize, length * itemsize
        # The copies for the first block, with one more axis to repeat them for the others.
        copies = [
            each._replace(axes=(*each.axes, (size, nbytes, apart)))
            for each in packing(SCRATCH, list(first.window(start, start + nbytes)))
        ]
        x, out = (SCRATCH, OUT.plus(start)) if cuts else (X.plus(start), SCRATCH)
        steps = lower(length)
        planner.scratch_bytes = max(planner.scratch_bytes, area + steps.scratch_bytes)
        planner.copy(copies if cuts else [])
        planner.follow(relocated(steps.rounds, x=x, out=out, scratch=SCRATCH.plus(area)))
        planner.copy([] if cuts else [reverse(each) for each in copies])
    return planner.steps()
