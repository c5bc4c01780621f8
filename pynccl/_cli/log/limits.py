"""Caps on everything that a log could make grow. They keep memory flat, whatever its length."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

CAPS = {
    "processes": 32_768,
    "communicators": 1_000,
    "details of communicators": 300_000,  # members, links of rings and trees, table cells
    "distinct warnings": 200,
    "quoted warnings": 200,
    "problems in reports": 100,
    "calls that timed out": 65_536,
    "transports": 32,
    "pairs of connected ranks": 50_000,
    "kinds of calls and algorithms": 200,
    "settings and versions": 500,
}


class Limits:
    """Counts what is kept against `CAPS`, and remembers which caps were reached."""

    def __init__(self) -> None:
        self._room = dict(CAPS)
        self.reached: set[str] = set()

    def take(self, what: str, count: int = 1) -> bool:
        """Whether there is room for more of `what`. If so, it is taken."""
        if self._room[what] < count:
            self.reached.add(what)
            return False
        self._room[what] -= count
        return True

    def entry(
        self, what: str, table: dict[Key, Value], key: Key, make: Callable[[], Value]
    ) -> Value | None:
        """`table[key]`, made if it is missing, or None if there is no room for it."""
        if key not in table and self.take(what):
            table[key] = make()
        return table.get(key)

    def add(self, what: str, values: set[Key], value: Key) -> None:
        """Put a value in a set if there is room."""
        if value not in values and self.take(what):
            values.add(value)
