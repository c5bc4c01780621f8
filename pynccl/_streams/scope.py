"""What the open `with` blocks have chosen: current streams, a group, deterministic mode.

Each belongs to the thread that entered its block. A stream or group that was entered in an asyncio
task belongs to that task alone; the mode also passes to the tasks that it starts.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from threading import get_ident
from typing import Any, Protocol

from .. import _glue
from .._plans.overlap import Operand


class OpenGroup(Protocol):
    """A group, as the layers below it see one."""

    open: bool

    def refuse_conflict(self, operand: Operand, *, writes: bool) -> None:
        """Raise if using it now would come before a recorded call that has to come first."""

    def has_calls_for(self, queue: _glue.Queue) -> bool: ...


class Scope(_glue.Scope):
    """It never changes. Entering or leaving a block makes a new one."""

    __slots__ = ("task",)

    def __init__(self, queues: tuple[Any, ...], deterministic: bool | None, group: Any) -> None:
        self.queues = queues  # of the current streams, innermost last
        self.deterministic = deterministic  # None: as the communicator says
        self.group = group  # an OpenGroup, or None
        self.thread = get_ident()
        # The asyncio task that it belongs to. `outside` is then what the thread had before.
        self.task: object = None

    def queue_on(self, runtime: _glue.Runtime) -> Any:
        """The queue of that device's current stream, or None."""
        for queue in reversed(self.queues):
            if queue.runtime is runtime:
                return queue
        return None


PLAIN = Scope((), None, None)
PLAIN.thread = 0
_scope = ContextVar("pynccl", default=PLAIN)
inherited_scope = _scope.get  # if this is PLAIN, so is `current_scope()`, which takes longer


def _running_task() -> object:
    asyncio = sys.modules.get("asyncio")
    try:
        loop = asyncio and asyncio._get_running_loop()  # None, where `current_task` would raise
        return asyncio and loop and asyncio.current_task(loop)
    except AttributeError:  # it is still being imported
        return None


def current_scope() -> Scope:
    scope = _scope.get()
    if scope is PLAIN:
        return scope
    # Python copies a context into the tasks that it starts, and into some threads.
    if scope.thread != get_ident():
        return PLAIN
    if scope.outside is not None and scope.task is not _running_task():
        scope = Scope(scope.outside.queues, scope.deterministic, scope.outside.group)
    if scope.group is not None and not scope.group.open:
        scope = _changed(scope, scope.queues, scope.deterministic, None)
    return scope


def _changed(old: Scope, queues: tuple[Any, ...], deterministic: bool | None, group: Any) -> Scope:
    if not queues and deterministic is None and group is None:
        return PLAIN
    new = Scope(queues, deterministic, group)
    new.task = _running_task()
    if new.task is not None:
        new.outside = old.outside or old
    return new


def enter_queue(queue: _glue.Queue) -> None:
    old = current_scope()
    _scope.set(_changed(old, (*old.queues, queue), old.deterministic, old.group))


def leave_queue() -> None:
    old = current_scope()
    _scope.set(_changed(old, old.queues[:-1], old.deterministic, old.group))


def set_group(group: OpenGroup | None) -> None:
    old = current_scope()
    _scope.set(_changed(old, old.queues, old.deterministic, group))


def _set_mode(mode: bool | None) -> None:
    old = current_scope()
    _scope.set(_changed(old, old.queues, mode, old.group))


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
    _scope.set(_changed(PLAIN, (), old.deterministic, old.group))


os.register_at_fork(after_in_child=_forget_parents_streams)
