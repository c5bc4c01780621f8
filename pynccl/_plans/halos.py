"""The halo exchange: which faces of a block go to which neighbour, and which ghosts they fill.

A *face* here is any side, edge or corner. Each goes straight to its neighbour, all in one round.
There are no tags, and one rank may be the neighbour in several directions. So all that goes to a
rank is one message, in which both ends list the faces by field and then by the direction that they
travel in. Each face is in C order, whatever the layout of its block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from .. import _glue
from .buckets import Outline, TreePlan, digest_of
from .collectives import Plans
from .dtypes import Shape, Type, has_gaps, is_native, plain
from .messages import exchange
from .overlap import Operand, view_key
from .plan import Plan
from .signature import Signature
from .steps import OUT, Place, Steps, X
from .views import Region, View, box, shape_of

Regions: TypeAlias = dict[int, list[Region]]  # for each neighbour
Views: TypeAlias = dict[int, list[View]]
Neighbour: TypeAlias = Callable[[Sequence[int]], int | None]  # of this rank, in a direction

_NO_STEPS = Steps([])


class Field(NamedTuple):
    """A block with its ghosts."""

    u: Operand
    axes: Sequence[int]  # the one that each of the grid's axes cuts
    widths: Sequence[int]


class HaloPlan(Plan):
    """It works in place, and never copies a block whole, whose interior may be updated meanwhile.

    Its steps follow the block's strides. If they cannot, because the block is on another device or
    needs converting, it is `staged`: x then holds these faces back to back, and out these ghosts.
    """

    __slots__ = ("staged",)
    staged: tuple[Sequence[Region], Sequence[Region]] | None


def halo_plan(plans: Plans, shown: Signature, field: Field, neighbour: Neighbour) -> Plan:
    plan, sends, recvs = _field_plan(plans, shown, field, neighbour, X, OUT)
    plan.steps = _steps(plans, sends, recvs, len(field.axes))
    return plan


def halo_tree_plan(
    plans: Plans, shown: Signature, fields: dict[str, Field], outline: Outline, neighbour: Neighbour
) -> TreePlan:
    """One message to each neighbour for all the fields, which are given by their paths."""
    # Wide elements come first, so that in a message all stay aligned without padding.
    order = sorted(fields, key=lambda path: (-math.gcd(fields[path].u.dtype.itemsize, 16), path))
    leaves: dict[str, Plan] = {}
    messages: tuple[Views, Views] = {}, {}
    first_with: dict[object, str] = {}
    for number, path in enumerate(order):
        is_repeat = first_with.setdefault(view_key(fields[path].u), path) != path
        places = X._replace(leaf=number), OUT._replace(leaf=number)
        leaves[path], *sides = _field_plan(
            plans, shown, fields[path], neighbour, *places, is_repeat
        )
        leaves[path].leaf = True
        for message, side in zip(messages, sides, strict=True):
            for peer, views in side.items():
                message.setdefault(peer, []).extend(views)
    ndim = len(fields[order[0]].axes) if fields else 0
    bucket = plans.custom(_steps(plans, *messages, ndim), shown, Type.UINT8.dtype, None, (0,))
    bucket.leaves = len(fields)
    numbers = {path: number for number, path in enumerate(fields)}
    calls = [len(fields), *[numbers[path] for path in order]]
    return TreePlan(
        calls, [bucket], [leaves[path] for path in fields], False, outline, digest_of(outline)
    )


def _steps(plans: Plans, sends: Views, recvs: Views, ndim: int) -> Steps:
    own = list(map(box, recvs.pop(plans.rank, []), sends.pop(plans.rank, [])))
    place = plans.can, plans.rank, plans.size
    return exchange(*place, sends, recvs, own, most_peers=3**ndim - 1, route="halo")


def _field_plan(
    plans: Plans,
    shown: Signature,
    field: Field,
    neighbour: Neighbour,
    x: Place,
    out: Place,
    is_repeat: bool = False,
) -> tuple[Plan, Views, Views]:
    """A plan without steps, and where its faces and its ghosts are.

    A field that is in its tree already is written only once, so a repeat's ghosts stay in scratch.
    """
    u, dtype = field.u, plain(field.u.dtype)
    plan = plans.custom(_NO_STEPS, shown, dtype, u.shape, u.shape, HaloPlan)
    assert isinstance(plan, HaloPlan)
    plan.in_place, plan.staged = 0, None
    faces, ghosts = _regions(u.shape, field, neighbour) if u.nbytes else ({}, {})
    if is_repeat or (isinstance(u, np.ndarray) and (plan.runtime.is_gpu or _needs_converting(u))):
        plan.staged = [*itertools.chain(*faces.values())], [*itertools.chain(*ghosts.values())]
        sends, plan.in_bytes = _back_to_back(x, faces, dtype.itemsize)
        recvs, plan.out_bytes = _back_to_back(out, ghosts, dtype.itemsize)
        return plan, sends, recvs
    whole = View.of(out, u)
    sends, recvs = (
        {peer: [*map(whole.part, side[peer])] for peer in side} for side in (faces, ghosts)
    )
    return plan, sends, recvs


def _needs_converting(u: np.ndarray) -> bool:
    return not is_native(u.dtype) or (has_gaps(u.dtype) and not _glue.owns_padding(u))


def _regions(shape: Shape, field: Field, neighbour: Neighbour) -> tuple[Regions, Regions]:
    """The faces and the ghosts."""
    faces: Regions = {}
    ghosts: Regions = {}
    for direction in itertools.product(*[(-1, 0, 1) if width else (0,) for width in field.widths]):
        if not any(direction):
            continue
        layers = [[((0, length), (0, length))] for length in shape]
        for axis, way, width in zip(field.axes, direction, field.widths, strict=True):
            layers[axis] = _layers(shape[axis], width, way)
        to, origin = neighbour(direction), neighbour([-way for way in direction])
        for pairs in itertools.product(*layers):
            face, ghost = zip(*pairs, strict=True)
            if to is not None:
                faces.setdefault(to, []).append(face)
            if origin is not None:
                ghosts.setdefault(origin, []).append(ghost)
    return faces, ghosts


def _layers(length: int, width: int, way: int) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    """On one axis: the layers that travel down (-1), up (1) or neither way, and where they arrive.

    A halo that is wider than the block inside it takes that block again and again.
    """
    start, stop = width, length - width
    if not way:
        return [((start, stop), (start, stop))]
    pairs = []
    for done in range(0, width, stop - start):
        count = min(stop - start, width - done)
        if way < 0:
            pairs.append(((start, start + count), (stop + done, stop + done + count)))
        else:
            pairs.append(((stop - count, stop), (start - done - count, start - done)))
    return pairs


def _back_to_back(place: Place, side: Regions, itemsize: int) -> tuple[Views, int]:
    """One view for each neighbour, and the number of bytes in all."""
    views, total = {}, 0
    for peer, regions in side.items():
        nbytes = itemsize * sum(math.prod(shape_of(region)) for region in regions)
        views[peer] = [View.whole(place.plus(total), (nbytes,))]
        total += nbytes
    return views, total
