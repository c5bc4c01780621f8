"""What each thread has to itself: its current streams, open group, device and mode."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._claims import Claims
    from ._runtime.base import Runtime
    from ._timeline import Timeline


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.streams: dict[Runtime, Timeline] = {}  # the current stream of each device
        self.outer_streams: list[Timeline | None] = []  # what the open `with` blocks replaced
        self.own_streams: dict[tuple[Runtime, str], Timeline] = {}
        self.device: Any = None  # the Device that `init` chose here
        self.calls: list[Any] | None = None  # those recorded by the open group
        self.work: Any = None  # the open group's Work
        self.claims: Claims | None = None  # the memory that the recorded calls use
        self.deterministic: bool | None = None  # None: as the communicator says
        self.plain = True  # no group, current stream or mode: one look-up for the hot path

    def changed(self) -> None:
        self.plain = self.calls is None and self.deterministic is None and not self.streams


current = ThreadState()


@contextlib.contextmanager
def deterministic(enabled: bool = True) -> Iterator[None]:
    """Switch deterministic mode on or off for this thread's calls inside the `with` block.

    In this mode a reduction gives the bits of `((x0 + x1) + x2) + ...` in rank order, whatever
    the backend, message size or grouping. All ranks must agree on it.
    """
    if enabled not in (True, False):
        raise TypeError(f"deterministic: enabled is {enabled!r}; pass True or False")
    before = current.deterministic
    current.deterministic = bool(enabled)
    current.changed()
    try:
        yield
    finally:
        current.deterministic = before
        current.changed()


def _forget_parents_streams() -> None:
    current.streams.clear()
    current.own_streams.clear()
    current.changed()


os.register_at_fork(after_in_child=_forget_parents_streams)
