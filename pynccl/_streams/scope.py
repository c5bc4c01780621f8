"""Changing what the open `with` blocks have chosen. src/glue/scope.c says whom that concerns."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from .._glue import Queue, change_scope, current_scope


def running_task() -> object:
    asyncio = sys.modules.get("asyncio")
    try:
        loop = asyncio and asyncio._get_running_loop()  # None, where `current_task` would raise
        return asyncio and loop and asyncio.current_task(loop)
    except AttributeError:  # it is still being imported
        return None


def enter_queue(queue: Queue) -> None:
    old = current_scope()
    change_scope(old, (*old.queues, queue), old.deterministic)


def leave_queue() -> None:
    old = current_scope()
    change_scope(old, old.queues[:-1], old.deterministic)


def _set_mode(mode: bool | None) -> None:
    old = current_scope()
    change_scope(old, old.queues, mode)


@contextlib.contextmanager
def deterministic(enabled: bool = True) -> Iterator[None]:
    """Switch deterministic mode on or off for this thread's calls inside the `with` block.

    In this mode a reduction gives the bits of `((x0 + x1) + x2) + ...` in rank order, whatever
    the backend, message size or grouping. All ranks must agree on it.
    """
    if enabled not in (True, False):
        raise TypeError(f"deterministic: enabled is {enabled!r}; pass True or False")
    before = current_scope().deterministic
    try:
        _set_mode(bool(enabled))
        yield
    finally:
        _set_mode(before)


def _forget_parents_streams() -> None:
    old = current_scope()
    change_scope(old, (), old.deterministic)


os.register_at_fork(after_in_child=_forget_parents_streams)
