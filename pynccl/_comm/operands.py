"""What a user passes, as the buffers of a call; and new results, of the kind that was passed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import pytorch, recognize, results
from .._arrays.array import Array
from .._arrays.pending import Guarded
from .._arrays.rebuilding import builder
from .._arrays.trees import (
    LEAF_TYPES,
    Structure,
    Tree,
    flatten,
    is_tree,
    leaf_paths,
    leaves_like,
    unmarked,
)
from .._errors import Error
from .._glue import Buffer, Program, current_scope, unwrap, wrap
from .._plans import integers
from .._plans.calls import Collective
from .._plans.overlap import Operand
from .._plans.plan import Plan
from .._streams.pool import pool_of
from .._streams.queue import Queue
from .._streams.task import Failure
from . import graphs, python_ints
from .state import CommState
from .work import Work, guarded_result, pending_on

READY = frozenset({np.ndarray, Array, Buffer, type(None)})  # C takes these as they are

_NEVER_LAUNCHED = Failure(Error("the group that was to write this array has not been launched"))
_NUMBERS = frozenset({bool, float, np.bool_, np.int32, np.int64, np.float32, np.float64})
_ON_GPUS: set[type] = set()  # other libraries' types of array that have been met
_PYTHON_NUMBERS = (bool, int, float, complex)


def convert(value: Any, queue: Queue, stream: Any, writing: bool) -> Operand:
    """Any one array, as a buffer or a NumPy array."""
    kind = type(value)
    if kind in READY:
        return unwrap(value)  # type: ignore[no-any-return]
    if kind in _NUMBERS and not writing:
        return np.asarray(value)
    if kind in pytorch.TENSORS:
        if value.is_cpu and (views := pytorch.cpu_views((value,))):
            return views[0]
    elif kind in pytorch.GUARDED:
        value = pytorch.own_array(value) if _defers() and not writing else pytorch.ready(value)
        return convert(value, queue, stream, writing)
    elif kind not in LEAF_TYPES and is_tree(value):
        raise TypeError(
            f"a {type(unmarked(value)).__name__} is a tree, where an array is needed; a "
            "call that takes trees takes them as both x and out, and all_to_all, scan, "
            "redistribute and the _v calls take none"
            + "; np.array(x) makes one array of it"
            * isinstance(value, tuple)
        )
    if kind in _ON_GPUS or not issubclass(kind, recognize.PLAIN):
        buffer = recognize.borrow(value, queue, writing)
        if buffer is not None:
            _ON_GPUS.add(kind)
            # Whoever names a stream orders the array's other uses after it themselves.
            buffer.blocks = stream is None and not queue.capturing()
            return buffer
        pytorch.notice(value)
    elif issubclass(kind, Guarded) and _defers() and pending_on(np.asarray(value), writes=False):
        return np.asarray(value)
    elif isinstance(value, int) and not writing:
        return python_ints.as_array(value)
    return recognize.in_cpu_memory(value, writing=writing)


def _defers() -> bool:
    """Whether the open group does not wait, and so may be given the result of an earlier one."""
    group = current_scope().group
    return group is not None and not group.waits


def take_apart(
    state: CommState,
    collective: Collective,
    arguments: tuple[Any, ...],
    x: Any,
    out: Any,
    queue: Queue,
    stream: Any,
) -> tuple[Structure, Any, tuple[Any, ...]]:
    """If x is a tree its structure, in a tuple; its leaves; and each x and then each out."""
    first = out if x is None else x
    if type(first) in LEAF_TYPES or not (collective.takes_trees and is_tree(first)):
        if isinstance(x, int) and type(x) is not bool and x is not out:
            source: Operand = python_ints.as_operand(x, state, collective.name, arguments, out)
        else:
            source = convert(x, queue, stream, x is out)
        target = None if out is None else source if out is x else convert(out, queue, stream, True)
        return None, x, (source, target)

    structure, leaves = flatten(first)
    if x is None:
        targets = _convert_leaves("out", structure, leaves, queue, stream, True)
        return (structure,), leaves, (*[None] * len(leaves), *targets)
    if out is x or (Tree in (type(x), type(out)) and unmarked(out) is unmarked(x)):
        sources = targets = _convert_leaves("x", structure, leaves, queue, stream, True)
    else:
        for_ints = state, collective.name, arguments, out
        sources = _convert_leaves("x", structure, leaves, queue, stream, False, for_ints)
        if out is None:
            targets = [None] * len(leaves)
        else:
            outs = leaves_like(structure, out)
            targets = _convert_leaves("out", structure, outs, queue, stream, True)
    return (structure,), leaves, (*sources, *targets)


def _convert_leaves(
    word: str,
    structure: Structure,
    leaves: list[Any],
    queue: Queue,
    stream: Any,
    writing: bool,
    for_ints: tuple[CommState, str, tuple[Any, ...], Any] | None = None,
) -> list[Any]:
    """Each leaf as an operand. An error gives the leaf's path.

    `for_ints` has what `python_ints.as_operand` must know of the call, if the leaves are only read.
    """
    if READY.issuperset(map(type, leaves)):
        return leaves
    if pytorch.TENSORS.issuperset(map(type, leaves)) and (views := pytorch.cpu_views(leaves)):
        return views
    found: list[Any] = []
    try:
        for leaf in leaves:
            if for_ints and isinstance(leaf, int) and type(leaf) is not bool:
                found.append(python_ints.as_operand(leaf, *for_ints, leaf=True))
            else:
                found.append(convert(leaf, queue, stream, writing))
    except (TypeError, ValueError, OverflowError) as error:
        if type(error) in (TypeError, ValueError, OverflowError):
            error.args = (f"{word}{leaf_paths(structure)[len(found)]}: {error}",)
        raise
    return found


def new_result(
    plan: Plan, x: Any, source: Any, queue: Queue, group: Work | None
) -> tuple[Any, Any]:
    """Where the result goes on this rank, and what to return. It is of the input's kind."""
    if not plan.writes:
        return None, None
    if queue.capturing():
        graphs.cannot_capture("it would allocate its result; pass out=")
    if type(source) is not np.ndarray:
        target = pool_of(queue.runtime).allocate(plan.out_shape, plan.dtype, queue)
        if group is not None:  # until it is launched, if it ever is
            target.allocation.spoil(target, _NEVER_LAUNCHED)
        return target, wrap(Array, target)
    if group is None:
        is_plain = x is source or type(x) in pytorch.TENSORS or isinstance(x, recognize.PLAIN)
        make = np.ndarray if is_plain or not results.library_of(x) else results.aligned
        values = make(plan.out_shape, source.dtype)  # np.empty would turn S0 into S1
        return values, values
    scalar = isinstance(x, recognize.SCALARS)
    result = guarded_result(group, plan.out_shape, source.dtype, scalar=scalar)
    return np.asarray(result), result


def new_tree(
    program: Program,
    x: Any,
    structure: Structure,
    leaves: Any,
    operands: tuple[Any, ...],
    queue: Queue,
    group: Work | None,
) -> tuple[tuple[Any, ...], Callable[[], Any]]:
    """The operands with a new out for each leaf, and a function that then makes the result."""
    plans = program.results
    if not program.returns and (not plans or plans[0].transfer):
        # It only sends, so its tree need not be one that can be rebuilt.
        return operands, lambda: None
    build, sources = builder(x, structure[0]), operands[: len(leaves)]
    places = itertools.repeat(queue), itertools.repeat(group)
    made = list(map(new_result, plans, leaves, sources, *places))

    def rebuild() -> Any:
        return build(
            result if type(leaf) in READY else as_given(result, leaf, group, plan)
            for (_, result), leaf, plan in zip(made, leaves, plans, strict=True)
        )

    return (*sources, *[target for target, _ in made]), rebuild


def as_given(result: Any, x: Any, group: Work | None, plan: Plan) -> Any:
    """A new result as an array of x's library, or without axes as the same kind of scalar."""
    if type(plan) is integers.ExactPlan:
        return python_ints.result_of(plan, result, group)
    if result is not None and not isinstance(x, recognize.PLAIN):
        return results.hand_over(result, x, group)
    if result is None or group is not None or result.shape:
        return result
    if type(x) in _PYTHON_NUMBERS:
        return result.item()
    if isinstance(x, np.generic):
        return result[()]
    if isinstance(x, str | bytes):  # NumPy drops zeros at the end, which a key or an id may have
        text = result[()]
        return type(text)(text.ljust(len(x), "\0" if isinstance(x, str) else b"\0"))
    return result.item() if isinstance(x, _PYTHON_NUMBERS) else result
