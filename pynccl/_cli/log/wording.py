"""Small pieces of English, and the guard between a log's text and the terminal."""

from __future__ import annotations

from collections.abc import Collection

from ..._errors import name_ranks

spell_ranks = name_ranks


def printable(text: str) -> str:
    """The text with every control or invisible character written as its escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{'es' if noun[-1] == 's' else 's'}"


def spell_numbers(noun: str, numbers: Collection[int]) -> str:
    """Like "channel 3" or "channels 0-2, 5"."""
    return spell_ranks(numbers).replace("rank", noun)


def spell_gaps(seen: Collection[int], size: int) -> str:
    """The ranks below `size` that are not among those seen, like "ranks 3, 5-9", or ""."""
    ordered = sorted(rank for rank in seen if rank < size)
    edges = zip([-1, *ordered], [*ordered, size], strict=True)
    gaps = [(low + 1, high - 1) for low, high in edges if high - low > 1]
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in gaps)
    return text and f"rank{'s' * (size - len(ordered) > 1)} {text}"


def spell_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count} B"
