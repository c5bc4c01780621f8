"""Reductions of floats against exact arithmetic, with the error bounds of docs/types.md."""

import functools
import math
import threading
from fractions import Fraction

import ml_dtypes
import numpy as np
from conformance import oracle

import pynccl

COLUMNS = 64
OPS = ["sum", "avg", "prod", "premul_sum", *oracle.COMPARISONS]
SCALE = 0.75
COMPUTING = threading.Lock()  # else every rank that is a thread works out the same intervals


@functools.cache
@np.errstate(all="ignore")
def inputs(dtype, op, n):
    """A row for each rank. Each stretch of columns is hard in another way."""
    random, limits = np.random.default_rng([oracle.FLOATS.index(dtype), n]), ml_dtypes.finfo(dtype)
    largest, tiny, eps = map(float, (limits.max, limits.smallest_subnormal, limits.eps))
    signs = random.choice([-1.0, 1.0], (n, 8))
    if op == "prod":  # no partial product leaves the normal range
        table = np.tile(signs, 8) * 2 ** random.uniform(-0.5, 0.5, (n, COLUMNS))
    else:
        table = np.hstack(
            [
                np.ones((n, 1)) * [1, -1, 0.0, -0.0, largest, -largest, tiny, 0.3],
                largest * (1 - eps * random.integers(0, 3, (n, 8))) * signs[:1],
                largest * random.random((n, 8)) * signs,
                tiny * random.integers(0, 9, (n, 8)) * signs,
                0.0 * signs,
                random.random((n, 8)),
                random.normal(size=(n, 16)) * 2.0 ** random.integers(-4, 3, (n, 16)),
            ]
        )
    for column, specials in enumerate(
        [[np.nan], [-np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.nan, np.inf]], COLUMNS - 6
    ):
        table[random.integers(n, size=len(specials)), column] = specials
    table[:, -7] = np.nan
    table[-1, 9:11] = np.inf, -np.inf  # behind terms whose sum may have overflowed
    return table.astype(dtype)


def interval(terms, op, dtype, *, rounds_once):
    """The least and the greatest finite result allowed, and which others are."""
    n, limits = len(terms), ml_dtypes.finfo(dtype)
    inner = np.finfo("float32") if rounds_once and dtype in oracle.NARROW else limits
    eps, inner_eps, tiny, largest, inner_largest = (
        Fraction(float(each))
        for each in (limits.eps, inner.eps, limits.smallest_subnormal, limits.max, inner.max)
    )
    finite = [Fraction(term) for term in terms if math.isfinite(term)]
    exact = math.prod(finite) if op == "prod" else sum(finite)
    size = abs(exact) if op == "prod" else sum(map(abs, finite))
    exact, size = (Fraction(each, n if op == "avg" else 1) for each in (exact, size))
    error = n * inner_eps * size + (eps / 2 * abs(exact) + tiny if rounds_once else n * tiny)
    overflows = op != "avg" and (size + error > inner_largest or abs(exact) + error > largest)
    others = {"nan", "inf", "-inf"} if overflows else set()
    if len(finite) < n:
        special = (
            math.prod(terms) if op == "prod" else sum(t for t in terms if not math.isfinite(t))
        )
        return math.inf, -math.inf, {str(special)} | (others & {"nan"})
    low, high = (
        float(min(max(each, -largest), largest)) for each in (exact - error, exact + error)
    )
    return low, high, others


@functools.cache
@np.errstate(all="ignore")
def intervals(dtype, op, n, rows, rounds_once):
    table = inputs(dtype, op, n)[:rows]
    if op == "premul_sum":  # each product is rounded to the dtype
        table = (table.astype(float) * SCALE).astype(dtype)
    return [
        interval(each, op, dtype, rounds_once=rounds_once)
        for each in table.T.astype(float).tolist()
    ]


@np.errstate(all="ignore")
def check(result, dtype, op, n, *, rounds_once, rows=None):
    """`result` is that of the first `rows` of `n` ranks."""
    result, table = np.asarray(result), inputs(dtype, op, n)[: rows or n]
    if op in oracle.COMPARISONS:
        expected = oracle.UFUNCS[op].reduce(table.astype(float)).astype(dtype)
        oracle.assert_same(result, expected, compare="values")
        return
    assert result.dtype == dtype
    with COMPUTING:
        allowed = intervals(dtype, op, n, rows or n, rounds_once)
    for got, (low, high, others), terms in zip(
        result.astype(float).tolist(), allowed, table.T, strict=True
    ):
        assert low <= got <= high or str(got) in others, (
            f"{op} of {dtype} {terms}: {got} is not within [{low}, {high}] or among {others}"
        )


def cases(comm):
    """Each dtype and op: this rank's input, the op as a user passes it, and a check of results."""
    for dtype in oracle.FLOATS:
        narrow = dtype in oracle.NARROW
        once = comm.backend == "host" or (narrow and (comm.backend == "mpi" or comm.size > 8))
        for op in OPS:
            verify = functools.partial(
                check, dtype=dtype, op=op, n=comm.size, rounds_once=once or "float8" in dtype
            )
            yield inputs(dtype, op, comm.size)[comm.rank], oracle.spell(op, SCALE), verify


def all_reduces(comm):
    for x, op, verify in cases(comm):
        verify(comm.all_reduce(x, op))


def other_calls(comm):
    n, last = comm.size, comm.size - 1
    for x, op, verify in cases(comm):
        verify(comm.reduce_scatter(np.tile(x, (n, 1)), op))
        verify(comm.reduce_scatter(np.tile(x, (n, 1)).T.copy(), op, axis=1))
        verify(comm.reduce_scatter_v(np.tile(x, n), [COLUMNS] * n, op), rounds_once=True)
        verify(comm.scan(x, op), rows=comm.rank + 1, rounds_once=True)
        verify(comm.all_reduce({"a": x, "b": x[:5]}, op)["a"])
        in_place = pynccl.asarray(x.copy())
        verify(comm.prepare("all_reduce", in_place, op, out=in_place)())
        with pynccl.deterministic():
            verify(comm.all_reduce(x, op), rounds_once=True)
        on_root = comm.reduce(x, op, root=last)
        if comm.rank == last:
            verify(on_root)
