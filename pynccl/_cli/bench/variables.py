"""The environment variables of nccl-tests. A value that cannot be read is a ValueError."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")

_OPERATIONS = {
    "AND": operator.and_,
    "OR": operator.or_,
    "MOD": operator.mod,
    "DIV": operator.floordiv,
}
_SYMBOLS = {"&": "AND", "|": "OR", "%": "MOD", "/": "DIV"}


def read() -> dict[str, Any]:
    """The fields of `Settings` that come from the environment."""
    mask = _variable("NCCL_TESTS_SPLIT_MASK", _mask, "a hexadecimal number, such as 0x7")
    rule = "AND, OR, MOD or DIV and a number, such as 'MOD 8'"
    return {
        "split": mask or _variable("NCCL_TESTS_SPLIT", _split, rule),
        "first_gpu": _variable("NCCL_TESTS_DEVICE", _gpu, "a GPU's number"),
        "min_bandwidth": _variable("NCCL_TESTS_MIN_BW", float, "a number of GB/s"),
    }


def group_of(process: int, split: tuple[str, int] | None) -> int:
    """The group that this process's ranks belong to."""
    return 0 if split is None else int(_OPERATIONS[split[0]](process, split[1]))


def c_integer(text: str) -> int:
    """A whole number as C reads it, where 0x starts a hexadecimal one and 0 an octal one."""
    return int(text, 8) if re.fullmatch(r"0[0-7]+", text) else int(text, 0)


def _variable(name: str, parse: Callable[[str], Value], expected: str) -> Value | None:
    text = os.environ.get(name, "").strip()
    try:
        return parse(text) if text else None
    except ValueError:
        raise ValueError(f"{name} is {text!r}; set it to {expected}") from None


def _mask(text: str) -> tuple[str, int]:
    return "AND", int(text, 16)  # hexadecimal even without 0x


def _split(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(AND|OR|MOD|DIV|[&|%/])\s*(\w+)", text.upper())
    if match is None:
        raise ValueError
    operation, number = _SYMBOLS.get(match[1], match[1]), c_integer(match[2])
    if number == 0 and operation in ("MOD", "DIV"):
        raise ValueError
    return operation, number


def _gpu(text: str) -> int | None:
    if int(text) < -1:
        raise ValueError
    return None if int(text) == -1 else int(text)
