"""Wording that the checker and the explanations share."""

from __future__ import annotations

from collections.abc import Iterable

from .._errors import name_ranks

__all__ = ["count", "name_chunks", "name_ranks", "name_seconds", "name_size", "printable"]


def count(number: int, noun: str) -> str:
    """As in "1 rank" and "2 ranks"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def name_chunks(chunks: Iterable[int]) -> str:
    """As in "chunk 3" and "chunks 0-2, 5"."""
    return name_ranks(set(chunks)).replace("rank", "chunk")


def name_size(size: int) -> str:
    """A power of two, as in "64 KiB"."""
    thousands = min((size.bit_length() - 1) // 10, 3)
    return f"{size >> 10 * thousands} {('B', 'KiB', 'MiB', 'GiB')[thousands]}"


def name_seconds(seconds: float) -> str:
    """A time to three digits, as in "84.2 us" and "1.5 ms"."""
    rounded = float(f"{seconds:.3g}")
    unit, name = (1, "s") if rounded >= 1 else (1e-3, "ms") if rounded >= 1e-3 else (1e-6, "us")
    return f"{rounded / unit:g} {name}"


def printable(text: str) -> str:
    """`text` with any control character in it made harmless."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
