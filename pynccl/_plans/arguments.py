"""Checks of the arguments that are not arrays."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Set
from typing import Any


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
    try:
        if type(value) is not list and not hasattr(value, "tolist"):
            if isinstance(value, Mapping | Set):
                raise TypeError
            value = list(value)
        items = value if type(value) is list else value.tolist()
        if bool in map(type, items):
            raise TypeError
        counts = list(map(operator.index, items))
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass a number of rows for each rank") from None
    if len(counts) != size or min(counts) < 0:
        raise ValueError(f"{name} is {counts}; pass {size} numbers of rows, none of them negative")
    return counts
