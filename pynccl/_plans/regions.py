"""Who sends which region to whom in a redistribution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .arguments import integer_argument
from .dtypes import Shape
from .messages import exchange
from .steps import OUT, Capabilities, Steps, X
from .views import Region, View, box, shape_of


def region_argument(name: str, value: Any, shape: Shape) -> Region | None:
    """Slices, as `np.s_` makes them, clipped to the shape as NumPy clips them."""
    if value is None:
        return None
    parts = list(value) if isinstance(value, tuple) else [value]
    gaps = [axis for axis, part in enumerate(parts) if part is ...]
    if len(gaps) > 1 or not all(part is ... or type(part) is slice for part in parts):
        raise TypeError(f"{name} is {value!r}; pass slices, such as np.s_[2:4, :], or None")
    if len(parts) - len(gaps) > len(shape):
        raise ValueError(f"{name} is {value!r}, but shape {shape} has {len(shape)} axes")
    gap = gaps[0] if gaps else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (len(shape) - len(parts) + len(gaps))
    region = []
    for axis, (part, length) in enumerate(zip(parts, shape, strict=True)):
        for end in (part.start, part.stop):
            if end is not None:
                integer_argument(f"an end of {name}", end)
        if part.step not in (None, 1):
            raise ValueError(f"{name} has step {part.step!r} on axis {axis}; pass slices of step 1")
        start, stop, _ = part.indices(length)
        region.append((start, max(start, stop)))
    return tuple(region)


def spell(region: Region) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in region)}]"


def _common(first: Region | None, second: Region | None) -> Region | None:
    if first is None or second is None:
        return None
    both = tuple([(max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True)])
    return both if all(start < stop for start, stop in both) else None


def _less(region: Region, hole: Region) -> Iterator[Region]:
    """What is left of a region, as at most two regions for each axis."""
    inside = _common(region, hole)
    if inside is None:
        yield region
        return
    for axis, ((start, stop), (first, last)) in enumerate(zip(region, inside, strict=True)):
        for ends in ((start, first), (last, stop)):
            if ends[0] < ends[1]:
                yield (*inside[:axis], ends, *region[axis + 1 :])


def _without(region: Region | None, holes: Sequence[Region]) -> list[Region]:
    left = [] if region is None else [region]
    for hole in holes:
        left = [part for each in left for part in _less(each, hole)]
    return left


class _Regions:
    """One region or None for each rank, which can be searched without a loop in Python."""

    def __init__(self, regions: Sequence[Region | None], ndim: int) -> None:
        self.regions, self._given = regions, np.array([each is not None for each in regions])
        ends = [((0, 0),) * ndim if each is None else each for each in regions]
        self._ends = np.array(ends, np.int64).reshape(len(regions), ndim, 2)

    def meeting(self, region: Region | None) -> dict[int, Region]:
        """The part of `region` that each rank's covers, in rank order, if it is not empty."""
        if region is None:
            return {}
        ends = np.array(region, np.int64).reshape(-1, 2)
        starts = np.maximum(self._ends[..., 0], ends[:, 0])
        stops = np.minimum(self._ends[..., 1], ends[:, 1])
        return {
            rank: tuple(zip(starts[rank].tolist(), stops[rank].tolist(), strict=True))
            for rank in np.flatnonzero(self._given & (starts < stops).all(1)).tolist()
        }


class Redistribution:
    """The regions that all ranks have and want."""

    def __init__(
        self, shape: Shape, haves: Sequence[Region | None], wants: Sequence[Region | None]
    ) -> None:
        self.haves, self.wants = _Regions(haves, len(shape)), _Regions(wants, len(shape))
        whole = tuple((0, length) for length in shape)
        for hole in _without(whole, list(self.haves.meeting(whole).values())):
            for rank, part in self.wants.meeting(hole).items():
                raise ValueError(
                    f"rank {rank} wants {spell(part)} of shape {shape}, which no rank has; "
                    "widen some rank's have, or narrow that want"
                )

    def _lower_than(self, sender: int) -> list[Region]:
        """The parts of its region that a lower rank supplies."""
        shared = self.haves.meeting(self.haves.regions[sender])
        return [part for rank, part in shared.items() if rank < sender]

    def steps(self, can: Capabilities, rank: int, size: int, itemsize: int) -> Steps:
        have, want, lower = self.haves.regions[rank], self.wants.regions[rank], self._lower_than

        def views(array: View, origin: Region | None, parts: list[Region]) -> list[View]:
            corner = [start for start, _ in origin or ()]
            return [
                array.part(tuple((a - at, b - at) for (a, b), at in zip(part, corner, strict=True)))
                for part in parts
            ]

        x = View.whole(X, (*shape_of(have or ()), itemsize))
        out = View.whole(OUT, (*shape_of(want or ()), itemsize))
        not_mine = lower(rank)
        sends = {
            peer: views(x, have, _without(part, not_mine))
            for peer, part in self.wants.meeting(have).items()
        }
        recvs = {
            peer: views(out, want, _without(part, lower(peer)))
            for peer, part in self.haves.meeting(want).items()
        }
        own = list(map(box, recvs.pop(rank, []), sends.pop(rank, [])))
        return exchange(can, rank, size, sends, recvs, own if itemsize else [])
