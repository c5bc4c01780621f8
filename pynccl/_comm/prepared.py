"""`prepare`: check a call, and then make it on the same buffers again and again."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import pytorch, results
from .._arrays.rebuilding import Builder, builder
from .._arrays.recognize import SCALARS
from .._arrays.trees import flatten, is_tree
from .._glue import Call, current_scope, submit, unguard
from .._streams.scope import deterministic
from .call import blame, queue_for
from .group import complete, group
from .operands import READY

PREPARABLE = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "reduce_scatter", "scatter"),
    *("all_to_all", "scan", "send", "recv", "send_recv", "barrier"),
    *("all_gather_v", "gather_v", "all_to_all_v", "scatter_v", "reduce_scatter_v", "redistribute"),
)


class _Checked(Exception):
    """Ends a group, so that it launches nothing."""


def _record(make: Callable[[], Any]) -> tuple[Any, tuple[Call, ...]]:
    """Check a call. Returns its result, and its bound calls."""
    with contextlib.suppress(_Checked), group() as work:
        made = make(), tuple(work.calls)
        raise _Checked
    return made


def _handing_over(
    remake: Callable[[], Any], outs: list[Any], xs: list[Any], build: Builder, has_rows: bool
) -> Callable[[], Any]:
    """Makes `remake` return its `outs` as arrays of the libraries of `xs`."""
    kept: list[Any] = []
    on_gpu = not all(isinstance(each, np.ndarray) for each in outs)

    def repeat() -> Any:
        result, group = remake(), current_scope().group
        if group is not None or on_gpu or not kept:  # on a GPU, this makes their stream wait
            theirs = build(map(results.hand_over, outs, xs, itertools.repeat(group)))
        if group is None:
            kept[:] = kept or [theirs]
            theirs = kept[0]
        return (theirs, result[1]) if has_rows and isinstance(result, tuple) else theirs

    return repeat


def prepare(
    method: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[], Any]:
    if current_scope().group is not None:
        raise ValueError("prepare: call it before the group; what it returns can be used in one")
    name, mode = method.__name__, current_scope().deterministic
    remake: Callable[[], Any] = functools.partial(method, *arguments, **options)
    result, calls = _record(remake)

    first = arguments[0] if arguments else options.get("x", options.get("u", options.get("out")))
    on_trees = is_tree(first) or is_tree(options.get("out"))
    made = result[0] if isinstance(result, tuple) and not on_trees else result
    # A scalar or a JAX array cannot be written again, so each repeat makes a new result.
    leaves = flatten(first)[1] if on_trees else [first]
    scalars = any(isinstance(each, SCALARS) for each in leaves)
    scalars = scalars and (on_trees or not getattr(made, "shape", ()))
    has_library = False
    is_new = made is not None and options.get("out") is None and name != "recv"
    if is_new and not scalars and all(map(results.can_be_rewritten, leaves)):
        # The new result is the `out` of every repeat.
        made_structure, outs = flatten(made)
        outs = list(map(pytorch.own_array, outs))
        for each in outs:
            unguard(each)
        outs = [np.asarray(each) if isinstance(each, np.ndarray) else each for each in outs]
        build = builder(made, made_structure)
        options = {**options, "out": build(iter(outs))}
        remake = functools.partial(method, *arguments, **options)
        result, calls = _record(remake)
        has_library = any(map(results.library_of, leaves))

    repeat = remake if mode is None else deterministic(mode)(remake)
    if calls and not name.endswith("_v"):  # whose counts may change
        given = [first] if options.get("out", first) is first else [first, options["out"]]
        repeat = _resubmitting(repeat, calls, result, given, on_trees, name, options.get("stream"))
    return (
        _handing_over(repeat, outs, leaves, build, name.endswith("_v")) if has_library else repeat
    )


def _resubmitting(
    remake: Callable[[], Any],
    calls: tuple[Call, ...],
    result: Any,
    given: list[Any],
    on_trees: bool,
    name: str,
    stream: Any,
) -> Callable[[], Any]:
    """A faster `remake`, which submits its bound calls for as long as the arrays `given` stay."""
    structure, arrays = flatten(given) if on_trees else (None, given)
    tensors = tuple([each for each in arrays if type(each) not in READY])
    # Lists, and other libraries' arrays that cannot be watched, are converted anew each time.
    if not all(type(each) in pytorch.TENSORS and each.is_cpu for each in tensors):
        return remake
    layouts = pytorch.layouts(tensors) if tensors else 0
    if layouts is None:
        return remake
    state, mode = calls[0].comm, current_scope().deterministic

    def prepared() -> Any:
        """Repeat the prepared call, and return its result."""
        scope, queue = current_scope(), state.queue
        if mode is None and scope.deterministic is not None:  # the plan may be another one
            return remake()
        if on_trees:
            its_structure, its_arrays = flatten(given)
            if its_structure != structure or not all(map(operator.is_, its_arrays, arrays)):
                return remake()
        if tensors and pytorch.layouts(tensors) != layouts:
            return remake()
        try:
            if stream is not None or scope.queues or not state.open:
                queue = queue_for(state, name, stream)
            if (left := submit(state, scope, queue, calls, None)) is not None:
                complete(left, scope.group)
        except (TypeError, ValueError) as error:
            blame(error, name, state)
            raise
        return result

    return prepared
