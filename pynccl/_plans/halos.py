"""The halo exchange: which faces of a block go to which neighbour, and which ghosts they fill.

A *face* here is any side, edge or corner. Each goes straight to its neighbour, all in one round.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from .collectives import Plans
from .dtypes import DType, Shape
from .messages import exchange
from .plan import Plan
from .signature import Signature
from .steps import OUT, Place, Steps, X
from .views import Region, View, box, shape_of

Regions: TypeAlias = dict[int, list[Region]]  # for each neighbour


class HaloPlan(Plan):
    """It works in place, on a block that the engine can use as it is.

    Any other block is never copied whole, since its interior may be updated meanwhile. Its `faces`
    are packed back to back for the plan that `packed` gives, which sends the same messages, and
    whose result holds the `ghosts` back to back.
    """

    __slots__ = ("faces", "ghosts", "packed")
    faces: tuple[Region, ...]
    ghosts: tuple[Region, ...]
    packed: Callable[[], Plan]


def halo_plan(
    plans: Plans,
    shown: Signature,
    shape: Shape,
    dtype: DType,
    widths: Sequence[int],
    neighbour: Callable[[Sequence[int]], int | None],
) -> Plan:
    u = View.whole(OUT, (*shape, dtype.itemsize))
    sides = _regions(shape, widths, neighbour) if u.nbytes else ({}, {})

    def steps(sends: dict[int, list[View]], recvs: dict[int, list[View]]) -> Steps:
        own = list(map(box, recvs.pop(plans.rank, []), sends.pop(plans.rank, [])))
        place, most = (plans.can, plans.rank, plans.size), 3 ** len(widths) - 1
        return exchange(*place, sends, recvs, own, most_peers=most, route="halo")

    def packed() -> Plan:
        sends, sent = _back_to_back(X, sides[0], dtype.itemsize)
        recvs, received = _back_to_back(OUT, sides[1], dtype.itemsize)
        return plans.custom(steps(sends, recvs), shown, dtype, (sent,), (received,))

    views = ({peer: list(map(u.part, its)) for peer, its in side.items()} for side in sides)
    plan = plans.custom(steps(*views), shown, dtype, shape, shape, HaloPlan)
    assert isinstance(plan, HaloPlan)
    plan.faces, plan.ghosts = (tuple(itertools.chain(*side.values())) for side in sides)
    plan.in_place, plan.packed = 0, packed
    return plan


def _regions(
    shape: Shape, widths: Sequence[int], neighbour: Callable[[Sequence[int]], int | None]
) -> tuple[Regions, Regions]:
    """The faces and the ghosts.

    There are no tags, and one rank may be the neighbour in several directions. So all that goes to
    a rank is one message, in which both ends list the parts by the direction that they travel in.
    """
    faces: Regions = {}
    ghosts: Regions = {}
    whole = [(0, length) for length in shape[len(widths) :]]
    for direction in itertools.product(*[(-1, 0, 1) if width else (0,) for width in widths]):
        if not any(direction):
            continue
        face, ghost = [], []
        for way, w, n in zip(direction, widths, shape, strict=False):
            face.append({-1: (w, 2 * w), 0: (w, n - w), 1: (n - 2 * w, n - w)}[way])
            ghost.append({-1: (n - w, n), 0: (w, n - w), 1: (0, w)}[way])
        if (to := neighbour(direction)) is not None:
            faces.setdefault(to, []).append((*face, *whole))
        if (origin := neighbour([-way for way in direction])) is not None:
            ghosts.setdefault(origin, []).append((*ghost, *whole))
    return faces, ghosts


def _back_to_back(place: Place, side: Regions, itemsize: int) -> tuple[dict[int, list[View]], int]:
    """One view for each neighbour, and the number of elements in all."""
    views, total = {}, 0
    for peer, regions in side.items():
        count = sum(math.prod(shape_of(region)) for region in regions)
        views[peer] = [View.whole(place.plus(total * itemsize), (count, itemsize))]
        total += count
    return views, total
