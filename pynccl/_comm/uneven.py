"""The `_v` collectives, whose sizes differ between ranks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._errors import MismatchError, side_by_side
from .._glue import Buffer, Call
from .._plans.arguments import counts_argument, rank_argument
from .._plans.dtypes import NDArray, plain
from .._plans.overlap import Operand, overlap
from .._plans.plan import Plan, other_device, refuse_unwritable
from .._plans.signature import Signature, squeezed
from .._streams.queue import Queue
from .._streams.scope import Scope, current_scope
from . import graphs, objects
from .call import begin, blame, new_result, operand, submit
from .descriptions import describe, described, gather_texts
from .envelopes import Envelopes
from .group import refuse_in_group
from .member import Member
from .work import settled


def _rows(name: str, array: Operand) -> int:
    if not array.shape:
        plain(array.dtype)  # NumPy makes a scalar of any object, and that is the better complaint
        raise ValueError(f"{name} is a scalar, which has no rows; pass an array")
    return array.shape[0]


def _require_total(counts: list[int], rows: int) -> None:
    if sum(counts) != rows:
        raise ValueError(f"counts {counts} add up to {sum(counts)}, but x has {rows} rows")


def uneven_plan(
    member: Member,
    name: str,
    op: Any,
    root: int | None,
    like: Operand,
    sent: list[int],
    received: list[int],
    shown: Signature | None = None,
) -> Plan:
    plans, key = member.plans, (name, op, root, like.shape, like.dtype, shown, *sent, *received)
    try:
        plan: Plan = plans.known[key]
    except (KeyError, TypeError):
        plan = plans.uneven(name, op, root, like.shape, like.dtype, sent, received, shown)
        plans.remember(key, plan)
    return plan


def scatter(
    member: Member, name: str, op: Any, root: Any, x: Any, counts: Any, out: Any, stream: Any
) -> Any:
    """scatter_v and reduce_scatter_v, where every rank knows the counts."""
    scope = current_scope()
    try:
        queue = begin(member, name, stream, scope)
        root = rank_argument("root", root, member.size) if name == "scatter_v" else None
        reads = root in (None, member.rank)
        if x is None and (reads or out is None):
            raise TypeError("x is None; pass an array" + ", or an out" * (not reads))
        x = out if x is None else x
        source = operand(x, queue, stream, writing=x is out)
        sent, rows = counts_argument("counts", counts, member.size), _rows("x", source)
        if reads:
            _require_total(sent, rows)
        plan = uneven_plan(member, name, op, root, source, sent, sent)
        if out is None:
            target, out = new_result(plan, x, source, queue, scope)
        else:
            target = source if x is out else operand(out, queue, stream, writing=True)
        submit(member, queue, (Call(plan, source, target),), scope)
    except (TypeError, ValueError) as error:
        blame(error, name, member)
        raise
    return out


def gather(
    member: Member,
    name: str,
    root: Any,
    x: Any,
    counts: Any,
    recv_counts: Any,
    out: Any,
    stream: Any,
) -> tuple[Any, Any]:
    """all_gather_v, gather_v and all_to_all_v, where the receivers may have to be told."""
    scope, rank, size = current_scope(), member.rank, member.size
    try:
        resuming = member.half_done is not None and recv_counts is None
        queue = begin(member, name, stream, scope, resuming)
        root = rank_argument("root", root, size) if name == "gather_v" else None
        receives = root is None or root == rank
        if x is None:
            raise TypeError("x is None; pass an array, which may have no rows")
        source = operand(x, queue, stream, writing=x is out)
        target = None  # off the root it is not written, so it need not fit the root's rows
        if out is not None and receives:
            target = source if x is out else operand(out, queue, stream, writing=True)
        blank = type(x) in (list, tuple) and not x  # it has no dtype, and no shape for a row
        if blank and target is not None:
            source, blank = np.ndarray((0, *target.shape[1:]), target.dtype), False
        sent = [_rows("x", source)]
        if name == "all_to_all_v":
            rows, sent = sent[0], counts_argument("counts", counts, size)
            _require_total(sent, rows)

        if recv_counts is None:
            result, told = _ask(member, name, root, source, sent, target, queue, scope, blank)
        else:
            received = counts_argument("recv_counts", recv_counts, size)
            if received[rank] != (own := sent[rank % len(sent)]):
                raise ValueError(
                    f"recv_counts[{rank}] is {received[rank]}, but this rank sends itself "
                    f"{own} rows"
                )
            plan = uneven_plan(member, name, None, root, source, sent, received)
            result = _move(member, plan, source, target, queue, scope)
            told = np.array(received, np.int64)
    except (TypeError, ValueError) as error:
        blame(error, name, member)
        raise
    return (result if out is None else out, told) if receives else (None, None)


def _move(
    member: Member, plan: Plan, source: Operand, target: Any, queue: Queue, scope: Scope
) -> Any:
    """Returns the new result, if there is no target."""
    result = None
    if target is None:
        target, result = new_result(plan, None, source, queue, scope)
    submit(member, queue, (Call(plan, source, target),), scope)
    return result


def _ask(
    member: Member,
    name: str,
    root: int | None,
    source: Operand,
    sent: list[int],
    target: Operand | None,
    queue: Queue,
    scope: Scope,
    blank: bool,
) -> tuple[Any, NDArray]:
    """Exchange the counts, and the data with them or after them. `blank`: x is an empty list."""
    if scope.group is not None:
        refuse_in_group("without recv_counts= it must ask the other ranks before it can return")
    if queue.exposed and queue.capturing():
        graphs.cannot_capture("it must ask the other ranks for their counts; pass recv_counts=")
    shape, dtype = source.shape, source.dtype
    key = "envelopes", name, root, shape, dtype, blank
    envelopes, row_bytes = member.plans.known.get(key) or member.plans.remember(
        key, _envelopes(member, name, root, source, blank)
    )
    for each in (source, target):
        if type(each) is Buffer and each.runtime is not member.runtime:
            raise other_device(each.runtime.name, member.runtime.name)
    room = -1 if target is None else _room(source, target)
    # Only NumPy's arrays can be packed and unpacked without waiting for a stream.
    data = None
    if type(source) is not Buffer and type(target) is not Buffer:
        data = np.ascontiguousarray(
            settled(source, False), None if dtype.isnative else plain(dtype)
        )

    resumed = member.half_done
    inbox, told, total, enclosed, alike = envelopes.exchange(
        member, queue, scope, sent, row_bytes, data, room
    )
    if not alike:
        with objects.final(member):
            like = _common_rows(member, envelopes) if resumed is None else resumed.source
        if blank:
            source = data = like
            shape, dtype, row_bytes = like.shape, like.dtype, _row_bytes(like)
    issued = member.issued
    try:
        if not enclosed:
            shown = Signature(name, shape, plain(dtype), None, root, uneven=True, continues=True)
            plan = uneven_plan(member, name, None, root, source, sent, told.tolist(), shown)
            return _move(member, plan, source, target, queue, scope), told
        if root is not None and root != member.rank:
            return None, told
        assert data is not None and not isinstance(target, Buffer)
        result = np.ndarray((total, *shape[1:]), data.dtype)
        envelopes.open(inbox, row_bytes, result)
        if target is not None:
            settled(target, True)[...] = result
        return result if dtype.isnative else result.astype(dtype), told
    except BaseException as error:
        envelopes.break_off(member, error, sent, inbox, issued, source if blank else None)
        raise


def _row_bytes(x: Operand) -> int:
    row_bytes: int = math.prod(x.shape[1:]) * x.dtype.itemsize
    return row_bytes


def _envelopes(
    member: Member, name: str, root: int | None, x: Operand, blank: bool
) -> tuple[Envelopes, int]:
    shown = Signature(name, x.shape, plain(x.dtype), None, root, None, True, "exchanging counts")
    rows, shown = 0 if blank else shown.digest() | 1, shown._replace(open_rows=True)
    collective = "all_to_all" if name == "all_to_all_v" else "all_gather"
    return Envelopes(member, collective, None, shown, rows), _row_bytes(x)


def _common_rows(member: Member, envelopes: Envelopes) -> NDArray:
    """An array without rows, like those of the ranks that have more than an empty list."""
    shown = envelopes.plan.signature
    assert shown.dtype is not None and shown.shape is not None
    mine = describe(shown.dtype, shown.shape) if envelopes.rows else ""
    texts = gather_texts(member, mine, Signature(shown.name, continues=True))
    found = {rank: described(text) for rank, text in enumerate(texts) if text}
    if len({(dtype, squeezed(shape[1:])) for dtype, shape in found.values()}) > 1:
        calls = {
            rank: str(shown._replace(dtype=dtype, shape=shape))
            for rank, (dtype, shape) in found.items()
        }
        text = f"the ranks made different calls\n{side_by_side(calls, member.names)}"
        member.fail(MismatchError(text), halt=False, call=str(shown))
        raise member.failure.exception()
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
    return _rows("out", target)
