"""Checks of the arguments that are not arrays."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np


def rank_argument(name: str, value: Any, size: int) -> int:
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral)
    ):
        raise TypeError(f"{name} is {value!r}; pass a rank from 0 to {size - 1}")
    if not 0 <= int(value) < size:
        raise ValueError(f"{name} is {value}; pass a rank from 0 to {size - 1}")
    return int(value)


def flag_argument(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise TypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def counts_argument(name: str, value: Any, size: int) -> list[int]:
    """A number of rows for each rank."""
    is_plain = type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind == "i"
    counts: list[int] = value.tolist() if is_plain else _integers(name, value)
    if len(counts) != size or min(counts) < 0:
        raise ValueError(f"{name} is {counts}; pass {size} numbers of rows, none of them negative")
    return counts


def _integers(name: str, value: Any) -> list[int]:
    try:
        if type(value) is list:
            items = value
        elif isinstance(value, Mapping | Set):
            raise TypeError
        else:
            items = value.tolist() if hasattr(value, "tolist") else list(value)
        if bool in map(type, items):
            raise TypeError
        return list(map(operator.index, items))
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass a number of rows for each rank") from None


def integer_argument(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; pass an integer")
    return int(value)


def axis_argument(name: str, value: Any, ndim: int, why: str) -> int:
    """An axis, counted from the front. `why` says how there come to be `ndim` of them."""
    if not -ndim <= integer_argument(name, value) < ndim:
        remedy = f"pass one from {-ndim} to {ndim - 1}" if ndim else "it has no axes"
        raise ValueError(f"{name} is {value}, but {why}; {remedy}")
    return int(value) % ndim


def shape_argument(name: str, value: Any, least: int = 0) -> tuple[int, ...]:
    several = isinstance(value, Sequence) or getattr(value, "ndim", None)
    lengths = value if several else [value]
    shape = tuple([integer_argument(f"a length in {name}", each) for each in lengths])
    if len(shape) > 64 or not all(least <= length < 1 << 62 for length in shape):
        raise ValueError(f"{name} is {shape}; pass at most 64 lengths, from {least} to 2**62")
    return shape
