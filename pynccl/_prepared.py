"""`prepare`: check a call once, and repeat it on the same buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from . import _glue, _group
from ._array import Array
from ._call import Call
from ._interop.buffers import SCALARS
from ._thread import current, deterministic
from ._work import unfinished

PREPARABLE = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "gather", "reduce_scatter", "scatter"),
    *("all_to_all", "scan", "send", "recv", "send_recv", "barrier"),
    *("all_gather_v", "gather_v", "all_to_all_v", "scatter_v", "reduce_scatter_v"),
)


def prepare(method: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if current.calls is not None:
        raise ValueError("prepare: call it before the group; what it returns can be used in one")
    with _group.recording() as calls:  # recorded, which checks it, and never launched
        result = method(*arguments, **options)
    target = calls[-1].target if calls else None
    made_result = target is not None and options.get("out") is None and method.__name__ != "recv"
    if made_result and result is not None:
        options = {**options, "out": target}
    mode = current.deterministic
    first = arguments[0] if arguments else options.get("x")
    scalar = isinstance(first, SCALARS) and made_result and not calls[-1].recipe.out_shape

    def general() -> Any:
        """Repeat the prepared call, and return its result."""
        if mode is None or mode == current.deterministic:
            returned = method(*arguments, **options)
        else:
            with deterministic(mode):
                returned = method(*arguments, **options)
        return (
            returned[()] if scalar and returned is not None and current.calls is None else returned
        )

    if len(calls) != 1 or scalar or method.__name__.endswith("_v"):
        return general
    given = [*arguments, *options.values()]
    buffers = [each for each in (calls[0].source, target) if each is not None]
    if not all(any(buffer is each for each in given) for buffer in buffers):
        return general  # it is converted on every call: a list, or another library's array
    if result is not None and target is None:
        return general  # a send_recv with no source, which returns an `out` that it does not use
    returns = None if result is None else target
    if all(isinstance(buffer, Array) for buffer in buffers):
        return _on_stream(calls[0], general, returns, options.get("stream") is not None)
    plain = all(isinstance(buffer, np.ndarray) and buffer.dtype.isnative for buffer in buffers)
    if plain and calls[0].line is calls[0].session.home and not calls[0].line.runtime.is_gpu:
        buffers_and_result = calls[0].source, target, returns
        return _glue.make_prepared(
            calls[0].recipe, current, unfinished, *buffers_and_result, general
        )
    return general


def _on_stream(
    call: Call, general: Callable[[], Any], result: Any, named_stream: bool
) -> Callable[[], Any]:
    repeat, recipe = call.session.repeat_on, call.recipe
    x: Any = call.source
    out: Any = call.target
    line = call.line if named_stream else call.session.home

    def prepared() -> Any:
        """Repeat the prepared call, and return its result."""
        if (
            current.plain
            and recipe.repeat
            and not (line.exposed and line.runtime.capturing(line.handle))
            and repeat(recipe, x, out, line)
        ):
            return result
        return general()

    return prepared
