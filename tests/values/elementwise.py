"""Inputs for casts and in-place operators, and what NumPy makes of them."""

import operator

import ml_dtypes
import numpy as np
from conformance import oracle

REALS = [np.dtype(name) for name in ["bool", *oracle.INTEGERS, *oracle.FLOATS]]
OPERATORS = {
    "add": operator.iadd,
    "subtract": operator.isub,
    "multiply": operator.imul,
    "divide": operator.itruediv,
}


def wild(random, count, dtype):
    values = oracle.wild(random, (count,), dtype)
    return values.view(np.uint8) != 0 if dtype.kind == "b" else values


def near_ties(random, old, new):
    """Values on a tie of the new float and just beside it, where to round twice goes wrong."""
    bits = ml_dtypes.finfo(new).nmant + 1
    ties = 2 * random.integers(1 << bits - 1, 1 << bits, 60) + 1
    if old.kind in "iu":
        shifts = random.integers(0, max(1, 8 * old.itemsize - bits), 60)
        ties = (ties << shifts) * random.choice([-1, 1], 60)
        return np.concatenate([ties - 1, ties, ties + 1]).astype(old)
    ties = (np.ldexp(ties, random.integers(-bits - 26, 8, 60)) * random.choice([-1, 1], 60)).astype(
        old
    )
    raw = ties.view(f"u{old.itemsize}")
    return np.concatenate([raw - 1, raw, raw + 1]).view(old)


@np.errstate(all="ignore")
def cast_case(random, count, old, new):
    """Values for which NumPy defines the cast, and its result."""
    values = wild(random, count, old)
    if new.name in oracle.FLOATS and old.kind != "b":
        values = np.concatenate([values, near_ties(random, old, new)])
    elif new.kind in "iu" and old.name in oracle.FLOATS:
        low, high = np.iinfo(new).min, np.iinfo(new).max
        inside = random.uniform(low, high, count) / 2.0 ** random.integers(0, 9, count)
        values = np.concatenate([values, np.append(inside, [low, high, high // 2 + 1]).astype(old)])
        whole = np.trunc(values.astype(float))
        values = values[(whole >= low) & (whole < float(high + 1))]
    return values, values.astype(new)


@np.errstate(all="ignore")
def updated(name, x, y):
    return OPERATORS[name](x.copy(), y)
