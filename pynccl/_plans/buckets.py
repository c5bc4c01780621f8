"""The plans for a tree's leaves. Small ones are packed into buckets, which take one call each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import integers
from .collectives import TRAITS, Plans
from .dtypes import DType, Shape, Type, plain
from .plan import Plan
from .signature import Signature
from .steps import OUT, Box, Place, Round, Steps, Strided, relocated

_NO_STEPS = Steps([])
_SMALL = 128  # a leaf is small if this many fit in the engine's scratch


class Leaf(NamedTuple):
    path: str
    shape: Shape
    dtype: DType


class TreePlan(NamedTuple):
    """The calls of a tree. Each bucket's is followed by those that stand for its leaves."""

    order: list[int]  # a leaf's number, or one counted on from those for a bucket
    buckets: list[Plan]
    leaves: list[Plan]  # in the order that they were given
    returns: bool  # whether this rank gets a result


def plan_tree(
    plans: Plans,
    name: str,
    op: Any,
    peer: Any,
    deterministic: bool,
    leaves: Sequence[Leaf],
    detail: str,
) -> TreePlan:
    """What is sent follows from paths, shapes and dtypes, and not from the order of `leaves`."""

    def alone(shape: Shape, dtype: DType, shown: Signature | None = None) -> Plan:
        return plans.fixed(name, op, peer, False, shape, dtype, deterministic, shown)

    stand_ins: dict[object, Plan] = {}
    for path, shape, dtype in leaves:
        if (shape, dtype) not in stand_ins:
            try:
                if dtype is integers.PAIR:
                    plan: Plan = integers.exact_plan(plans, alone((), integers.INT64), op)
                else:
                    plan = alone(shape, dtype)
            except (TypeError, ValueError) as error:
                error.args = (f"x{path}: {error}",)
                raise
            stand_ins[shape, dtype] = plan
            plan.steps, plan.leaf, plan.to_self = _NO_STEPS, True, False
    each = [stand_ins[leaf.shape, leaf.dtype] for leaf in leaves]
    by_path = sorted(range(len(leaves)), key=lambda number: leaves[number].path)

    # An empty tree still makes one call, so that the ranks' trees are compared.
    like = each[by_path[0]] if leaves else _nothing(alone)
    detail += ", deterministic" * (deterministic and TRAITS[name].reduces)
    # Floats tell ops apart that are one op to integers: "fmax" is "max" to those.
    names = [plan.signature.op for plan in (like, *stand_ins.values())]
    op_name = max(names, key=lambda name: len(name or ""))
    shown = like.signature._replace(shape=None, dtype=None, op=op_name, detail=detail)
    returns = name != "send" and (name != "reduce" or peer == plans.rank)
    made = TreePlan([], [], each.copy(), returns)
    singles = [n for n in by_path if each[n].dtype is integers.PAIR or integers.is_single(each[n])]
    if singles:
        packed = [each[number] for number in singles]
        bucket = alone((integers.bucket_words(plans, len(packed)),), integers.INT64, shown)
        bucket.steps, bucket.repeats = integers.bucket_steps(plans, op, packed), 1
        bucket.reads, bucket.writes, bucket.leaves = False, True, len(packed)
        made.buckets.append(bucket)
        made.order.extend([len(leaves), *singles])
        shown, taken = shown._replace(continues=True), set(singles)
        by_path = [number for number in by_path if number not in taken]
    for dtype, numbers in _groups(plans, name, each, by_path) if leaves else [(like.dtype, [])]:
        if len(numbers) == 1:
            made.leaves[numbers[0]] = alone(each[numbers[0]].shape, each[numbers[0]].dtype, shown)
        else:
            packed = [each[number] for number in numbers]
            count = sum(plan.in_bytes for plan in packed) // dtype.itemsize
            made.order.append(len(leaves) + len(made.buckets))
            made.buckets.append(_bucket(alone((count,), dtype, shown), packed))
        made.order.extend(numbers)
        shown = shown._replace(continues=True)
    return made


def _nothing(alone: Any) -> Plan:
    """A call on no elements, of some dtype that the operation takes."""
    try:
        plan: Plan = alone((0,), Type.FLOAT32.dtype)
    except TypeError:
        plan = alone((0,), Type.INT32.dtype)
    return plan


def _groups(
    plans: Plans, name: str, leaves: Sequence[Plan], by_path: Sequence[int]
) -> list[tuple[DType, list[int]]]:
    """The leaves that go together. The smallest are packed, for as long as there is room."""
    room, small = plans.can.scratch_bytes, set()
    for number in sorted(by_path, key=lambda number: leaves[number].in_bytes):
        room -= leaves[number].in_bytes
        if room < 0 or leaves[number].in_bytes > plans.can.scratch_bytes // _SMALL:
            break
        small.add(number)
    buckets: dict[DType, list[int]] = {}
    # Wide elements come first, so that in a bucket of bytes all stay aligned without padding.
    for number in sorted(by_path, key=lambda number: -math.gcd(leaves[number].dtype.itemsize, 16)):
        if number in small:
            dtype = plain(leaves[number].dtype) if TRAITS[name].reduces else Type.UINT8.dtype
            buckets.setdefault(dtype, []).append(number)
    large = [(leaves[number].dtype, [number]) for number in by_path if number not in small]
    return [*buckets.items(), *large]


def _bucket(plan: Plan, leaves: Sequence[Plan]) -> Plan:
    """Make a plain call work in place in its `out`, between packing and unpacking."""
    packs, unpacks, place = [], [], OUT
    for number, leaf in enumerate(leaves):
        if leaf.in_bytes and plan.reads:
            packs.append(Box(place, Place("x", 0, number), leaf.in_bytes))
        if leaf.in_bytes and plan.writes:
            unpacks.append(Box(Place("out", 0, number), place, leaf.in_bytes))
        place = place.plus(leaf.in_bytes)
    rounds: list[Round] = relocated(plan.steps.rounds, x=OUT)
    rounds[0].before[:0] = [Strided(tuple(packs))] if packs else []
    rounds[-1].after += [Strided(tuple(unpacks))] if unpacks else []
    plan.steps = Steps(rounds, plan.steps.scratch_bytes, plan.steps.route)
    plan.reads, plan.writes, plan.leaves = False, True, len(leaves)
    return plan
