"""Python's ints on their way into a call, and out of it. _plans/integers.py has the way between."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from .._errors import name_ranks
from .._plans import ops
from .._plans.dtypes import NDArray
from .._plans.integers import CALLS, INT64, PAIR, ExactPlan
from .state import CommState
from .work import Work, guarded_result

LEAST, MOST = -(1 << 63), (1 << 63) - 1
_TOO_LARGE = np.array((MOST, LEAST), PAIR)
_REMEDY = "use floats, or send it with all_gather_object"


def as_array(x: int) -> NDArray:
    """An int64 or a uint64, as NumPy chooses."""
    if not LEAST <= x < 1 << 64:
        raise OverflowError(f"an int of {x.bit_length()} bits does not fit in 64; {_REMEDY}")
    return np.asarray(x)


def as_operand(
    x: int, state: CommState, name: str, arguments: tuple[Any, ...], out: Any, leaf: bool = False
) -> NDArray:
    """What the call `name` reads in place of `x`, which may be a `leaf` of a tree."""
    if name not in CALLS:
        return as_array(x)
    native = type(op := arguments[0]) is ops.NativeOp
    if type(word := op.op if native else op) is str and word == "avg":
        return np.asarray(float(x))
    if out is not None:
        return as_array(x)
    if leaf or not (native or state.plans.only_plain):
        return np.array((x, x), PAIR) if LEAST <= x <= MOST else _TOO_LARGE
    # NCCL's own reduction would wrap, so each rank keeps to its share of the range.
    kind, size = ops.resolve(op, INT64).op, state.size
    worst = x * size if kind is ops.Op.SUM else abs(x) ** size if kind is ops.Op.PROD else x
    if not LEAST <= worst <= MOST:
        raise OverflowError(
            f"{name} on rank {state.rank}: with this int, NCCL's own reduction of {size} could "
            "wrap; pass np.int64(x) if it may"
        )
    return np.asarray(x, INT64)


def result_of(plan: ExactPlan, table: NDArray, group: Work | None) -> Any:
    """The exact result, from all ranks' pairs. In a group, an int64 that is filled in later."""
    if group is None:
        terms = _terms(plan, table)[: plan.terms]
        return functools.reduce(plan.combine, terms, plan.identity) if plan.has_result else None
    result = guarded_result(group, (), INT64, scalar=True)
    group.deliveries.append(functools.partial(_fill, np.asarray(result), plan, np.asarray(table)))
    return result if plan.has_result else None


def _terms(plan: ExactPlan, table: NDArray) -> list[int]:
    pairs = table.tolist()
    terms = [term for term, again in pairs if term == again]
    if len(terms) < len(pairs):
        ranks = [rank for rank, (term, again) in enumerate(pairs) if term != again]
        raise _overflow(plan, f"the int of {name_ranks(ranks)} does not fit in an int64; {_REMEDY}")
    return terms


def _fill(result: NDArray, plan: ExactPlan, table: NDArray) -> None:
    """Every rank looks at every rank's result, so that all raise or none does."""
    terms, signature = _terms(plan, table), plan.signature
    if signature.detail == "exclusive":
        del terms[-1]
    for count, total in enumerate(itertools.accumulate(terms, plan.combine, initial=plan.identity)):
        if not LEAST <= total <= MOST and (signature.name == "scan" or count == len(terms)):
            raise _overflow(
                plan, "in a group the result is an int64, and it does not fit; call it by itself"
            )
        if count == plan.terms:
            result[()] = total


def _overflow(plan: ExactPlan, text: str) -> OverflowError:
    return OverflowError(f"{plan.signature.name} on rank {plan.rank}: {text}")
