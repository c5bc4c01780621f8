"""`prepare`: check a call, and then make it on the same buffers again and again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.recognize import SCALARS
from .._arrays.trees import flatten, is_tree
from .._glue import current_scope, unguard
from .._streams.scope import deterministic
from .group import group

PREPARABLE = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "reduce_scatter", "scatter"),
    *("all_to_all", "scan", "send", "recv", "send_recv", "barrier"),
    *("all_gather_v", "gather_v", "all_to_all_v", "scatter_v", "reduce_scatter_v", "redistribute"),
)


class _Checked(Exception):
    """Ends a group, so that it launches nothing."""


def prepare(
    method: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Callable[[], Any]:
    if current_scope().group is not None:
        raise ValueError("prepare: call it before the group; what it returns can be used in one")
    with contextlib.suppress(_Checked), group():
        made = method(*arguments, **options)
        raise _Checked

    first = arguments[0] if arguments else options.get("x")
    on_trees = is_tree(first)
    made = made[0] if isinstance(made, tuple) and not on_trees else made
    # A scalar cannot be written again, so each repeat makes a new result.
    scalars = any(
        isinstance(each, SCALARS) for each in (flatten(first)[1] if on_trees else [first])
    )
    scalars = scalars and (on_trees or not getattr(made, "shape", ()))
    if not (made is None or scalars) and options.get("out") is None and method.__name__ != "recv":
        for each in flatten(made)[1]:  # the new result is the `out` of every repeat
            unguard(each)
        options = {**options, "out": np.asarray(made) if isinstance(made, np.ndarray) else made}

    repeat = functools.partial(method, *arguments, **options)
    mode = current_scope().deterministic
    return repeat if mode is None else deterministic(mode)(repeat)
