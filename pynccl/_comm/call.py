"""`call`: the one way from a call's arguments to its launch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._arrays.trees import unmarked
from .._glue import current_scope, find_and_submit, find_program, submit
from .._plans.calls import Collective, plan_part
from .._plans.dtypes import NDArray
from .._plans.signature import Signature
from .._streams.queue import Queue
from .._streams.stream import current_queue, queue_of
from .group import complete
from .operands import READY, as_given, new_result, new_tree, take_apart
from .program import resolve
from .state import CommState


def call(
    state: CommState,
    collective: Collective,
    arguments: tuple[Any, ...],
    x: Any,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Make a call, or record it in the open group. Returns its result, or None if it has none.

    `arguments` are all the others, in the order of the collective's planning function.
    """
    try:
        # A repeat that needs no new result can go straight from `find_program` to `submit`, in C.
        # False means that one of the steps below is needed after all, and that nothing was done.
        if stream is None and (out is not None or not collective.has_result):
            left = find_and_submit(state, collective, arguments, (x, out))
            if left is None:
                return out
            if left is not False:
                complete(left, current_scope().group)
                return out

        scope, queue = current_scope(), state.queue
        if stream is not None or scope.queues or not state.open:
            queue = queue_for(state, collective.name, stream)

        if type(x) in READY and type(out) in READY:
            structure = leaves = None
            operands = x, out
        else:
            structure, leaves, operands = take_apart(
                state, collective, arguments, x, out, queue, stream
            )

        program = find_program(state, scope, collective, structure, arguments, operands)
        if program.parts is None:
            resolve(program, state, scope, collective, structure, arguments, operands)

        if out is None:
            group = scope.group
            if structure is not None:
                operands, rebuild = new_tree(program, x, structure, leaves, operands, queue, group)
            elif program.results:
                target, result = new_result(program.results[0], x, operands[0], queue, group)
                operands = operands[0], target

        if (left := submit(state, scope, queue, program.parts, operands)) is not None:
            complete(left, scope.group)
    except (TypeError, ValueError) as error:
        blame(error, collective.name, state)
        raise

    if structure is None:
        if not program.returns:
            return None
        if out is not None:
            return out
        return result if leaves is None else as_given(result, x, group, program.results[0])
    result = rebuild() if out is None else unmarked(out)
    return result if program.returns else None


def queue_for(state: CommState, name: str, stream: Any, *, resuming: bool = False) -> Queue:
    """The queue that a call is to run on. Raises if the communicator has stopped."""
    if not state.open and not resuming:
        state.ensure_ready(name)
    if stream is not None:
        return queue_of(stream, state.runtime)
    return current_queue(state.runtime) or state.queue


def blame(error: Exception, name: str, state: CommState) -> None:
    """Make a complaint about an argument say which call and rank it is about."""
    prefix = f"{name} on rank {state.rank}: "
    if type(error) in (TypeError, ValueError) and not str(error).startswith(prefix):
        error.args = (prefix + str(error),)


@contextlib.contextmanager
def blaming(state: CommState, name: str) -> Iterator[None]:
    """The same, for the checks of a call that does more than `call`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        blame(error, name, state)
        raise


@functools.cache
def part_of(name: str) -> Collective:
    """The movements that pynccl makes for itself within the call of that name."""
    return Collective(name, plan_part)


def gather_own(state: CommState, mine: NDArray, shown: Signature) -> Any:
    """An all-gather of a NumPy array that pynccl makes for itself, as a part of `shown`."""
    return call(state, part_of(shown.name), ("all_gather", None, shown), np.asarray(mine))
