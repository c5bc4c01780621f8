"""`prepare`: check a call once, and launch it on the same buffers again and again."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.claims import operands
from .._arrays.recognize import SCALARS
from .._arrays.trees import flatten, is_tree
from .._glue import repeat, unguard, unwrap
from .._streams.scope import current_scope, deterministic, inherited_scope, set_group
from .group import Group
from .work import Results

PREPARABLE = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "reduce_scatter", "scatter"),
    *("all_to_all", "scan", "send", "recv", "send_recv", "barrier"),
    *("all_gather_v", "gather_v", "all_to_all_v", "scatter_v", "reduce_scatter_v", "redistribute"),
)


def _record(make: Callable[[], Any]) -> tuple[Group, Any]:
    """Make the call in a group that is never launched, which checks it."""
    group = Group(Results())
    try:
        set_group(group)
        return group, make()
    finally:
        group.open = False
        set_group(None)
        group.results.drop()


def prepare(
    method: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[], Any]:
    if current_scope().group is not None:
        raise ValueError("prepare: call it before the group; what it returns can be used in one")
    name, mode = method.__name__, current_scope().deterministic
    group, result = _record(lambda: method(*arguments, **options))
    first = arguments[0] if arguments else options.get("x")
    on_trees = is_tree(first) or is_tree(options.get("out"))
    made = result[0] if isinstance(result, tuple) and not on_trees else result
    # A scalar cannot be written again, so each repeat makes a new result.
    scalars = options.get("out") is None and any(
        isinstance(each, SCALARS) for each in (flatten(first)[1] if on_trees else [first])
    )
    scalars = scalars and (on_trees or not getattr(made, "shape", ()))
    if made is not None and options.get("out") is None and name != "recv" and not scalars:
        # The new result is the `out` of every repeat.
        for each in flatten(made)[1]:
            unguard(each)
        options = {**options, "out": np.asarray(made) if isinstance(made, np.ndarray) else made}
        group, result = _record(lambda: method(*arguments, **options))

    def remake() -> Any:
        """Repeat the prepared call, and return its result."""
        if mode is None:
            return method(*arguments, **options)
        with deterministic(mode):
            return method(*arguments, **options)

    # Lists, counts and other libraries' arrays are converted anew each time, as they may change.
    if not group.entries or scalars or name.endswith("_v"):
        return remake
    member, _, calls = group.entries[0]
    trees = [first] if options.get("out") is first else [first, options.get("out")]
    structure, arrays = flatten(trees) if on_trees else (None, [*arguments, *options.values()])
    given = {id(unwrap(each)) for each in arrays}
    if not all(id(used) in given or call.plan.leaves for call, used, _ in operands(calls)):
        return remake
    stream = options.get("stream")

    def prepared() -> Any:
        """Repeat the prepared call, and return its result."""
        if inherited_scope().deterministic is not None and mode is None:
            return remake()  # the plan may be another one
        repeat(member, name, calls, stream)
        return result

    def prepared_unless_changed() -> Any:
        """Repeat the prepared call, and return its result."""
        its_structure, leaves = flatten(trees)
        same = its_structure == structure and all(map(operator.is_, leaves, arrays))
        return prepared() if same else remake()

    return prepared_unless_changed if on_trees else prepared
