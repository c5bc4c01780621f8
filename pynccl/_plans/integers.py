"""Reductions of a single int64, which on any rank may be a Python int, and must then not wrap.

A plan cannot depend on who has a Python int. So all ranks gather the terms, and each reduces them
by itself: with Python's arithmetic if it passed a Python int, and with the fold if not.

Each term travels twice, as a *pair*. A pair that differs stands for an int that needs more than 64
bits, so that all ranks learn of it and raise together.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import ops
from .collectives import Plans
from .dtypes import Type
from .ops import Op
from .plan import Plan
from .steps import OUT, SCRATCH, Box, Fill, Fold, Local, Native, Place, Round, Steps, Strided, X

INT64 = Type.INT64.dtype
PAIR = np.dtype([("term", INT64), ("term again", INT64)])
CALLS = frozenset({"all_reduce", "reduce", "scan"})

_COMBINE: dict[Op, Callable[[int, int], int]] = {
    Op.SUM: operator.add,
    Op.PROD: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}


class ExactPlan(Plan):
    """The plan of a rank that passed a Python int. Its x is a pair, and its result all ranks'."""

    __slots__ = ("combine", "has_result", "identity", "rank", "terms")
    combine: Callable[[int, int], int]
    has_result: bool
    identity: int
    rank: int
    terms: int  # how many of the ranks' terms make this rank's result


def is_single(plan: Plan) -> bool:
    return plan.in_bytes == 8 and plan.dtype == INT64 and plan.signature.name in CALLS


def gathered(plans: Plans, plan: Plan, op: Any, *, exact: bool) -> Plan:
    """What takes the place of the plain `plan` of a single int64."""
    if plans.only_plain:
        return plan
    if isinstance(op, ops.NativeOp):  # ranks that disagree on that must not meet
        plan.signature = plan.signature._replace(op=repr(op))
        plan.label = plan.signature.label()
        return plan
    if exact:
        return exact_plan(plans, plan, op)
    reduction, table, terms = ops.resolve(op, INT64), SCRATCH.plus(16), _terms(plans, plan)
    last: Local = Fold(OUT, table, terms, 16, 1, Type.INT64, reduction.op)
    if not terms:
        last = Fill(OUT, ops.identity(reduction, INT64), 1)
    steps = Round(
        [Strided((_twice(SCRATCH, X),))], _gather(SCRATCH, table, 1), [last] * plan.writes
    )
    plan.steps = Steps([steps], 16 * (plans.size + 1), "gathered")
    return plan


def exact_plan(plans: Plans, plain: Plan, op: Any) -> ExactPlan:
    plan = ExactPlan(Steps([Round([], _gather(X, OUT, 1))], 0, "gathered"), 1, plain.signature)
    plan.runtime, plan.label, plan.dtype = plain.runtime, plain.label, PAIR
    plan.shape, plan.out_shape, plan.in_bytes, plan.out_bytes = (
        (),
        (plans.size,),
        16,
        16 * plans.size,
    )
    reduction = ops.resolve(op, INT64)
    plan.combine, plan.terms = _COMBINE[reduction.op], _terms(plans, plain)
    plan.identity = np.frombuffer(ops.identity(reduction, INT64), INT64).item()
    plan.has_result, plan.rank = plain.writes, plans.rank
    return plan


def bucket_words(plans: Plans, leaves: int) -> int:
    """A bucket has rows of pairs: this rank's, the result, and then each rank's."""
    return 2 * leaves * (2 + plans.size)


def bucket_steps(plans: Plans, op: Any, leaves: Sequence[Plan]) -> Steps:
    """The same for those leaves of a tree that are a single int64, in a bucket at `out`."""
    row = 16 * len(leaves)
    folded, table = OUT.plus(row), OUT.plus(2 * row)
    packs, unpacks = [], []
    for number, leaf in enumerate(leaves):
        x, out, at = Place("x", 0, number), Place("out", 0, number), 16 * number
        if isinstance(leaf, ExactPlan):
            packs.append(Box(OUT.plus(at), x, 16))
            unpacks.append(Box(out, table.plus(at), 16, ((plans.size, 16, row),)))
        else:
            packs.append(_twice(OUT.plus(at), x))
            unpacks += [Box(out, folded.plus(at), 8)] * leaf.writes
    fold = Fold(folded, table, plans.size, row, row // 8, Type.INT64, ops.resolve(op, INT64).op)
    after: list[Local] = [fold, Strided(tuple(unpacks))] if unpacks else []
    steps = Round([Strided(tuple(packs))], _gather(OUT, table, len(leaves)), after)
    return Steps([steps], 0, "gathered")


def _terms(plans: Plans, plan: Plan) -> int:
    if plan.signature.name != "scan":
        return plans.size
    return plans.rank + (plan.signature.detail != "exclusive")


def _twice(pair: Place, term: Place) -> Box:
    return Box(pair, term, 8, ((2, 8, 0),))


def _gather(own: Place, table: Place, pairs: int) -> list[Native]:
    return [Native("ncclAllGather", own, table, 2 * pairs, Type.INT64)]
