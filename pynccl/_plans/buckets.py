"""The plans for a tree's leaves. Small ones are packed into buckets, which take one call each."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from . import integers
from .axes import Axes, blocks_of
from .collectives import TRAITS, Plans, Traits
from .dtypes import DType, Shape, Type, plain, spelling
from .plan import Plan
from .signature import Signature, squeezed
from .steps import OUT, Box, Place, Round, Steps, Strided, X, relocated
from .views import reverse

_NO_STEPS = Steps([])
_SMALL = 128  # a leaf is small if this many fit in the engine's scratch

# What ranks must agree on, in the order of the paths: a path, what counts of the item there, and
# how a message would describe it.
Outline: TypeAlias = list[tuple[str, str, str]]


class Leaf(NamedTuple):
    path: str
    shape: Shape
    dtype: DType


class Leaves(NamedTuple):
    """What may count of a call's trees."""

    xs: Sequence[Leaf] | None
    outs: Sequence[Leaf] | None
    others: Mapping[str, str]  # for the path of each None and empty container, which it is
    arrays: Sequence[Any]  # of the xs; only where a rank finds its own bytes may depend on these


class TreePlan(NamedTuple):
    """The calls of a tree. Each bucket's is followed by those that stand for its leaves."""

    order: list[int]  # a leaf's number, or one counted on from those for a bucket
    buckets: list[Plan]
    leaves: list[Plan]  # in the order that they were given
    returns: bool  # whether this rank gets a result
    outline: Outline
    digest: str  # of that; its calls' signatures end in it


def plan_tree(
    plans: Plans,
    name: str,
    op: Any,
    peer: Any,
    flag: Any,
    deterministic: bool,
    leaves: Sequence[Leaf],
    others: Mapping[str, str],
    /,
    **shown_as: Any,
) -> TreePlan:
    """What is sent follows from paths, shapes and dtypes, and not from the order of `leaves`.

    The first arguments are those of `Plans.fixed`. `shown_as` are fields of its signatures.
    """

    def alone(shape: Shape, dtype: DType, shown: Signature | None = None) -> Plan:
        return plans.fixed(name, op, peer, flag, shape, dtype, deterministic, shown)

    def flat(count: int, dtype: DType, shown: Signature | None = None) -> Plan:
        return plans.fixed(name, op, peer, True, (count,), dtype, deterministic, shown)

    row = TRAITS[name]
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

    texts = {plan: _describe(plan.signature) for plan in stand_ins.values()}
    outline = [(leaf.path, *texts[plan]) for leaf, plan in zip(leaves, each, strict=True)]
    outline = sorted(outline + [(path, what, what) for path, what in others.items()])
    digest = digest_of(outline)
    detail = "deterministic, " * (deterministic and row.reduces)
    detail += f"tree of {len(leaves)} arrays #{digest}"

    # An empty tree still makes one call, so that the ranks' trees are compared.
    like = each[by_path[0]] if leaves else _nothing(flat)
    # Floats tell ops apart that are one op to integers: "fmax" is "max" to those.
    names = [plan.signature.op for plan in (like, *stand_ins.values())]
    op_name = max(names, key=lambda name: len(name or ""))
    shown = like.signature._replace(shape=None, dtype=None, op=op_name, detail=detail, **shown_as)
    returns = row.writers == "all" or (row.writers == "root" and peer == plans.rank)
    made = TreePlan([], [], each.copy(), returns, outline, digest)
    singles = [n for n in by_path if each[n].dtype is integers.PAIR or integers.is_single(each[n])]
    if singles:
        packed = [each[number] for number in singles]
        bucket = flat(integers.bucket_words(plans, len(packed)), integers.INT64, shown)
        bucket.steps, bucket.repeats = integers.bucket_steps(plans, op, packed), 1
        bucket.reads, bucket.writes, bucket.leaves = False, True, len(packed)
        made.buckets.append(bucket)
        made.order.extend([len(leaves), *singles])
        shown, taken = shown._replace(continues=True), set(singles)
        by_path = [number for number in by_path if number not in taken]
    for dtype, numbers in _groups(plans, row, each, by_path) if leaves else [(like.dtype, [])]:
        if len(numbers) == 1:
            made.leaves[numbers[0]] = alone(each[numbers[0]].shape, each[numbers[0]].dtype, shown)
        else:
            packed = [each[number] for number in numbers]
            bucket = flat(sum(plan.in_bytes for plan in packed) // dtype.itemsize, dtype, shown)
            made.order.append(len(leaves) + len(made.buckets))
            made.buckets.append(_fill(bucket, packed, row, flag, plans.size))
        made.order.extend(numbers)
        shown = shown._replace(continues=not shown.internal)
    return made


def digest_of(outline: Outline) -> str:
    agreed = repr([item[:2] for item in outline]).encode()
    return hashlib.blake2b(agreed, digest_size=6).hexdigest()


def _describe(leaf: Signature) -> tuple[str, str]:
    assert leaf.shape is not None and leaf.dtype is not None
    axis = leaf.detail.removesuffix("deterministic").removesuffix(", ")
    text = f"an array of shape {leaf.shape} and dtype {leaf.dtype}" + f", {axis}" * bool(axis)
    return repr((squeezed(leaf.shape), spelling(leaf.dtype), axis)), text


def _nothing(flat: Any) -> Plan:
    """A call on no elements, of some dtype that the operation takes."""
    try:
        plan: Plan = flat(0, Type.FLOAT32.dtype)
    except TypeError:
        plan = flat(0, Type.INT32.dtype)
    return plan


def _block_bytes(plan: Plan) -> int:
    """What one rank gives to another."""
    return min(plan.in_bytes, plan.out_bytes)


def _groups(
    plans: Plans, row: Traits, leaves: Sequence[Plan], by_path: Sequence[int]
) -> list[tuple[DType, list[int]]]:
    """The leaves that go together. The smallest are packed, for as long as there is room."""
    room, small = plans.can.scratch_bytes, set()
    blocks = plans.size + 1 if row.cuts or row.joins else 1  # that a bucket holds of each leaf
    sizes = list(map(_block_bytes, leaves))
    for number in sorted(by_path, key=sizes.__getitem__):
        room -= blocks * sizes[number]
        if room < 0 or sizes[number] > plans.can.scratch_bytes // _SMALL:
            break
        small.add(number)
    buckets: dict[DType, list[int]] = {}
    # Wide elements come first, so that in a bucket of bytes all stay aligned without padding.
    for number in sorted(by_path, key=lambda number: -math.gcd(leaves[number].dtype.itemsize, 16)):
        if number in small:
            dtype = plain(leaves[number].dtype) if row.reduces else Type.UINT8.dtype
            buckets.setdefault(dtype, []).append(number)
    large = [(leaves[number].dtype, [number]) for number in by_path if number not in small]
    return [*buckets.items(), *large]


def _fill(bucket: Plan, leaves: Sequence[Plan], row: Traits, flag: Any, size: int) -> Plan:
    """Put packing and unpacking round a plain call, which works in scratch (staging.bucket).

    Where it has a block for each rank, that block holds the rank's block of every leaf.
    """
    how = flag if type(flag) is Axes else Axes(flag, 0, 0)
    source = OUT if bucket.shape == bucket.out_shape else X
    packs, unpacks, offset = [], [], 0
    for number, leaf in enumerate(leaves):
        if not (nbytes := _block_bytes(leaf)):
            continue
        pack = Box(source.plus(offset), Place("x", 0, number), nbytes)
        unpack = Box(OUT.plus(offset), Place("out", 0, number), nbytes)
        if size > 1 and (row.cuts or row.joins):
            blocks = blocks_of(how, leaf.shape, size, cuts=row.cuts, joins=row.joins)
            # The larger array is `rows` rows, each of which has one run for every rank.
            rows = math.prod(blocks.shape[: blocks.split or blocks.concat or 0])
            run = nbytes // rows
            axes = ((rows, run, size * run),) * (rows > 1) + ((size, _block_bytes(bucket), run),)
            pack = pack._replace(run=run, axes=axes) if row.cuts else pack
            unpack = unpack._replace(run=run, axes=axes) if row.joins else unpack
        packs.append(pack)
        unpacks.append(reverse(unpack))
        offset += nbytes
    rounds: list[Round] = relocated(bucket.steps.rounds, x=source)
    rounds[0].before[:0] = [Strided(tuple(packs))] if packs and bucket.reads else []
    rounds[-1].after += [Strided(tuple(unpacks))] if unpacks and bucket.writes else []
    bucket.steps = Steps(rounds, bucket.steps.scratch_bytes, bucket.steps.route)
    bucket.reads, bucket.writes, bucket.leaves = False, True, len(leaves)
    return bucket
