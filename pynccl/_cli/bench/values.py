"""Inputs whose reduction is exact in every order, so that results are compared with no tolerance.

Each rank's input repeats a short period. Where a type is too narrow for all ranks to take part
in an element, a few do and the rest hold the identity. Which few changes from element to element.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..._plans.dtypes import DType, NDArray, Type, float_limits

PERIOD = 1021  # a prime, so that data which lands a chunk or a block away looks wrong

# By the name in the table, which is nccl-tests' own where it has one.
TYPES: dict[str, Type] = {
    "int8": Type.INT8,
    "uint8": Type.UINT8,
    "int32": Type.INT32,
    "uint32": Type.UINT32,
    "int64": Type.INT64,
    "uint64": Type.UINT64,
    "half": Type.FLOAT16,
    "float": Type.FLOAT32,
    "double": Type.FLOAT64,
    "bfloat16": Type.BFLOAT16,
    "f8e4m3": Type.FLOAT8_E4M3FN,
    "f8e5m2": Type.FLOAT8_E5M2,
    "int16": Type.INT16,
    "uint16": Type.UINT16,
    "bool": Type.BOOL,
    "complex64": Type.COMPLEX64,
    "complex128": Type.COMPLEX128,
}
OPS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "avg": np.add,
    "mulsum": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def ops_for(dtype: DType) -> tuple[str, ...]:
    if dtype.kind in "biu":
        return ("sum", "prod", "max", "min", "and", "or", "xor")
    if dtype.kind == "c":
        return ("sum", "prod", "avg")
    return ("sum", "prod", "max", "min", "avg", "mulsum")


def scale_of(rank: int) -> int:
    """What `mulsum` multiplies that rank's input by."""
    return 2 - rank % 2


@functools.lru_cache(maxsize=8)
def inputs(dtype: DType, op: str | None, ranks: int, seed: int) -> NDArray:
    """One period of every rank's input, a row each. With no `op` they are only moved."""
    random = np.random.default_rng(seed)
    shape = (ranks, PERIOD)
    table: NDArray
    if dtype.kind == "b":
        table = random.random(shape) < 0.5
        if op not in (None, "xor"):
            table = _few(table, 1, op in ("prod", "min", "and"), seed)
    elif op is None or dtype.kind in "iu":
        table = np.frombuffer(random.bytes(ranks * PERIOD * dtype.itemsize), dtype).reshape(shape)
        if op == "prod":
            table = table | 1  # even factors would soon wrap to 0
        elif op not in (None, "sum", "xor"):
            limits = np.iinfo(dtype)
            identity = {"max": limits.min, "min": limits.max, "or": 0, "and": ~dtype.type(0)}[op]
            table = _few(table, 2, dtype.type(identity), seed)
    else:
        table = _floats(dtype, op, ranks, random, seed)
        if dtype.kind == "c" and op == "prod":
            table = table * random.choice([1, 1j], shape)
        elif dtype.kind == "c":
            table = table + 1j * _floats(dtype, op, ranks, random, seed + 1)
    return table.astype(dtype)


def _floats(dtype: DType, op: str, ranks: int, random: np.random.Generator, seed: int) -> NDArray:
    shape, limits = (ranks, PERIOD), float_limits(dtype)
    exact = 2 ** (int(limits.nmant) + 1)  # every whole number up to here
    signs: NDArray = random.choice([-1.0, 1.0], shape)
    if op == "prod":
        return np.asarray(signs * _few(random.choice([0.5, 2.0], shape), 3, 1.0, seed))
    if op in ("max", "min"):
        numbers = signs * random.integers(1, exact, shape)
        return _few(numbers, 2, -exact if op == "max" else exact, seed)
    normal = 1 / ranks >= float(limits.smallest_normal)
    if op == "avg" and (ranks.bit_count() > 1 or not normal):
        # NCCL multiplies by 1/n, rounded. Only for a power of two is that the same as dividing.
        return _few(signs * 2.0 ** random.integers(0, 4 if normal else 1, shape), 1, 0.0, seed)
    taking_part = min(ranks, exact // 4)
    most = exact // taking_part // (2 if op == "mulsum" else 1)
    return _few(signs * random.integers(1, most, shape, endpoint=True), taking_part, 0.0, seed)


def _few(table: NDArray, how_many: int, identity: Any, seed: int) -> NDArray:
    """Keep `how_many` ranks' values in each column."""
    ranks = len(table)
    turn = (np.arange(ranks)[:, None] + np.arange(PERIOD) + seed) % ranks
    return np.where(turn < how_many, table, identity)


def reduced(table: NDArray, op: str) -> NDArray:
    """The reduction of the rows."""
    dtype = table.dtype
    if dtype.kind in "biu":
        result: NDArray = OPS[op].reduce(table, dtype=dtype)
        return result
    wide = table.astype(np.complex128 if dtype.kind == "c" else np.float64)
    if op == "mulsum":
        wide *= np.array([[scale_of(rank)] for rank in range(len(table))])
    result = OPS[op].reduce(wide)
    if op == "avg":
        result.view(np.float64)[:] /= len(table)
    return np.asarray(result, dtype)
