"""The `_v` collectives whose receivers may have to be told the counts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._arrays import records, results
from .._errors import describe_mismatch
from .._glue import Buffer, current_scope
from .._plans.arguments import counts_argument, rank_argument
from .._plans.calls import ALL_TO_ALL_V, GATHER_V, Collective, counts_to_send, rows_of
from .._plans.dtypes import DType, NDArray, plain
from .._plans.integers import INT64
from .._plans.overlap import Operand, overlap
from .._plans.plan import other_device, refuse_unwritable
from .._plans.signature import Signature, squeezed
from . import graphs, objects
from .call import blame, call, queue_for
from .descriptions import describe, described, gather_texts
from .group import refuse_in_group
from .operands import convert
from .program import remember
from .sizes import SizeExchange
from .state import CommState
from .work import await_pending


def gather_rows(
    state: CommState,
    collective: Collective,
    root: Any,
    x: Any,
    counts: Any,
    recv_counts: Any,
    out: Any,
    stream: Any,
) -> tuple[Any, Any]:
    """all_gather_v, gather_v and all_to_all_v."""
    name = collective.name
    try:
        if collective is GATHER_V:
            root = rank_argument("root", root, state.size)
            out = out if root == state.rank else None  # so it need not fit the root's rows
        if x is None:
            raise TypeError("x is None; pass an array, which may have no rows")
        blank = type(x) in (list, tuple) and not x  # it has no dtype, and no shape for a row
        if blank and out is not None:
            like = convert(out, queue_for(state, name, stream, resuming=True), stream, True)
            x, blank = np.ndarray((0, *like.shape[1:]), like.dtype), False
        if recv_counts is None:
            result, told = _ask(state, collective, root, x, counts, out, stream, blank)
        else:
            if type(recv_counts) not in (list, np.ndarray):
                recv_counts = counts_argument("recv_counts", recv_counts, state.size)
            result = call(state, collective, (root, counts, recv_counts, None), x, out, stream)
            told = recv_counts
    except (TypeError, ValueError) as error:
        blame(error, name, state)
        raise
    if root is not None and root != state.rank:
        return None, None
    return result if out is None else out, np.array(told, INT64)


def _ask(
    state: CommState,
    collective: Collective,
    root: int | None,
    x: Any,
    counts: Any,
    out: Any,
    stream: Any,
    blank: bool,
) -> tuple[Any, list[int]]:
    """Exchange the counts, and the data with them or after them. `blank`: x is an empty list."""
    name, resumed, scope, queue = collective.name, state.half_done, current_scope(), state.queue
    if stream is not None or scope.queues or not state.open:
        queue = queue_for(state, name, stream, resuming=resumed is not None)
    source = x if type(x) is np.ndarray else convert(x, queue, stream, x is out)
    target = None if out is None else source if x is out else convert(out, queue, stream, True)
    if collective is ALL_TO_ALL_V:
        sent = counts_to_send(source, counts, state.size)
    else:
        sent = [rows_of("x", source)]
    if scope.group is not None:
        refuse_in_group("without recv_counts= it must ask the other ranks before it can return")
    if queue.capturing():
        graphs.cannot_capture("it must ask the other ranks for their counts; pass recv_counts=")
    on_device = type(source) is Buffer or type(target) is Buffer
    for each in (source, target) if on_device else ():
        if type(each) is Buffer and each.runtime is not state.runtime:
            raise other_device(each.runtime.name, state.runtime.name)
    shape, dtype = source.shape, source.dtype
    key = name, root, shape, dtype, blank
    if (known := state.programs.get(key)) is None:
        remember(state, key, known := _size_exchange(state, name, root, source, blank))
    sizes, row_bytes, native = known
    room = -1 if target is None else _room(source, target)
    # Only NumPy's arrays can be packed and unpacked without waiting for a stream.
    data = None
    if not on_device:
        await_pending(source, writes=False)
        data = np.ascontiguousarray(source, native)

    inbox, told, enclosed, alike = sizes.exchange(state, stream, sent, row_bytes, data, room)
    if not alike:
        with objects.final(state):
            like = _common_rows(state, sizes) if resumed is None else resumed.source
        if blank:
            source = data = like
            shape, dtype, row_bytes = like.shape, like.dtype, _row_bytes(like)
    issued = state.issued
    is_foreign = source is not x and out is None and results.library_of(x)
    try:
        if not enclosed:
            shown = Signature(name, shape, plain(dtype), None, root, uneven=True, continues=True)
            given = x if is_foreign else source
            return call(state, collective, (root, sent, told, shown), given, target, stream), told
        if root is not None and root != state.rank:
            return None, told
        assert data is not None and not isinstance(target, Buffer)
        make = results.aligned if is_foreign else np.ndarray
        result = make((sum(told), *shape[1:]), data.dtype)
        sizes.open(inbox, row_bytes, result)
        if target is not None:
            await_pending(target, writes=True)
            records.assign(target, result)
        if is_foreign:
            return results.hand_over(result, x, None), told
        return result if dtype == data.dtype else result.astype(dtype), told
    except BaseException as error:
        sizes.break_off(state, error, sent, inbox, issued, source if blank else None)
        raise


def _row_bytes(x: Operand) -> int:
    row_bytes: int = math.prod(x.shape[1:]) * x.dtype.itemsize
    return row_bytes


def _size_exchange(
    state: CommState, name: str, root: int | None, x: Operand, blank: bool
) -> tuple[SizeExchange, int, DType]:
    shown = Signature(name, x.shape, plain(x.dtype), None, root, None, True, "exchanging counts")
    rows, shown = 0 if blank else shown.digest() | 1, shown._replace(open_rows=True)
    collective = "all_to_all" if name == "all_to_all_v" else "all_gather"
    return SizeExchange(state, collective, None, shown, rows), _row_bytes(x), plain(x.dtype)


def _common_rows(state: CommState, sizes: SizeExchange) -> NDArray:
    """An array without rows, like those of the ranks that have more than an empty list."""
    shown = sizes.shown
    assert shown.dtype is not None and shown.shape is not None
    mine = describe(shown.dtype, shown.shape) if sizes.rows else ""
    texts = gather_texts(state, mine, Signature(shown.name, continues=True))
    found = {rank: described(text) for rank, text in enumerate(texts) if text}
    if len({(dtype, squeezed(shape[1:])) for dtype, shape in found.values()}) > 1:
        calls = {
            rank: str(shown._replace(dtype=dtype, shape=shape))
            for rank, (dtype, shape) in found.items()
        }
        state.raise_mismatch(describe_mismatch(calls, state.names), str(shown))
    dtype, shape = found[min(found)]
    return np.ndarray((0, *shape[1:]), dtype)


def _room(source: Operand, target: Operand) -> int:
    """The rows of `out`, once everything else about it is known to be right."""
    refuse_unwritable(target)
    if plain(target.dtype) != plain(source.dtype):
        raise TypeError(f"out has dtype {plain(target.dtype)}, but x has {plain(source.dtype)}")
    if target.shape[1:] != source.shape[1:]:
        raise ValueError(f"out has shape {target.shape}, but x has rows of {source.shape[1:]}")
    if overlap(source, target):
        raise ValueError(
            "x and out overlap, and a call that exchanges counts has no in-place form; pass a copy "
            "of x, or give a gather its recv_counts="
        )
    return rows_of("out", target)
