"""The calls whose sizes differ between ranks: the `_v` collectives and the two object calls."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from . import _group
from ._caller import Caller
from ._claims import Buffer, overlap
from ._dtypes import NDArray
from ._errors import name_ranks
from ._recipes import rank_argument
from ._request import Request, dtype_of, shape_of
from ._signature import Signature
from ._thread import current


def _counts(name: str, value: Any, size: int) -> list[int]:
    try:
        items = value.tolist() if hasattr(value, "tolist") else list(value)
        if isinstance(value, Mapping | Set) or any(isinstance(item, bool) for item in items):
            raise TypeError
        counts = [operator.index(item) for item in items]
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass a number of rows for each rank") from None
    if len(counts) != size or min(counts) < 0:
        raise ValueError(f"{name} is {counts}; pass {size} numbers of rows, none of them negative")
    return counts


def _rows(name: str, buffer: Buffer) -> int:
    if not shape_of(buffer):
        raise ValueError(f"{name} is a scalar, which has no rows; pass an array")
    return shape_of(buffer)[0]


def _require_total(counts: list[int], rows: int) -> None:
    if sum(counts) != rows:
        raise ValueError(f"counts {counts} add up to {sum(counts)}, but x has {rows} rows")


def refuse_in_group(what: str) -> None:
    if current.calls is not None:
        raise ValueError(f"{what}, so it cannot be in a group or be prepared")


def scatter(
    caller: Caller, name: str, op: Any, root: Any, x: Any, counts: Any, out: Any, stream: Any
) -> Any:
    """scatter_v and reduce_scatter_v, where every rank knows the counts."""
    session = caller.session
    with Request(session, name, stream) as request:
        root = rank_argument("root", root, session.size) if name == "scatter_v" else None
        reads = root in (None, session.rank)
        if x is None and (reads or out is None):
            raise TypeError("x is None; pass an array" + ", or an out" * (not reads))
        x = out if x is None else x
        source, sent = request.buffer(x, writing=x is out), _counts("counts", counts, session.size)
        rows = _rows("x", source)
        if reads:
            _require_total(sent, rows)
        recipe = session.cookbook.uneven(
            name, op, root, shape_of(source), dtype_of(source), sent, sent
        )
        target, result = request.output(recipe, x, source, out)
        _group.submit(request.call(recipe, source, target))
    return result


def gather(
    caller: Caller,
    name: str,
    root: Any,
    x: Any,
    counts: Any,
    recv_counts: Any,
    out: Any,
    stream: Any,
) -> tuple[Any, Any]:
    """all_gather_v, gather_v and all_to_all_v, where the receivers may have to be told."""
    session = caller.session
    rank, size = session.rank, session.size
    with Request(session, name, stream) as request:
        root = rank_argument("root", root, size) if name == "gather_v" else None
        if root not in (None, rank):
            out = None  # it is not written, so it need not fit rows that only the root gets
        if x is None:
            raise TypeError("x is None; pass an array, which may have no rows")
        source = request.buffer(x, writing=x is out)
        shape, dtype, rows = shape_of(source), dtype_of(source), _rows("x", source)
        sent = [rows] * size
        if name == "all_to_all_v":
            sent = _counts("counts", counts, size)
            _require_total(sent, rows)
        if recv_counts is None:
            room = None if out is None else _room(request, source, out)
            shown = Signature(name, shape, dtype, None, root, None, True, "exchanging counts", True)
            received = _learn_counts(caller, request, shown, sent, room, stream)
        else:
            received = _counts("recv_counts", recv_counts, size)
            if received[rank] != sent[rank]:
                raise ValueError(
                    f"recv_counts[{rank}] is {received[rank]}, but this rank sends itself "
                    f"{sent[rank]} rows"
                )
        recipe = session.cookbook.uneven(name, None, root, shape, dtype, sent, received)
        target, result = request.output(recipe, x, source, out)
        _group.submit(request.call(recipe, source, target))
    return result, np.array(received, np.int64) if recipe.writes else None


def _room(request: Request, source: Buffer, out: Any) -> int:
    """The rows of `out`, once everything else about it is known to be right."""
    target = request.buffer(out, writing=True)
    if dtype_of(target) != dtype_of(source):
        raise TypeError(f"out has dtype {dtype_of(target)}, but x has {dtype_of(source)}")
    if shape_of(target)[1:] != shape_of(source)[1:]:
        raise ValueError(
            f"out has shape {shape_of(target)}, but x has rows of {shape_of(source)[1:]}"
        )
    if overlap(source, target):
        raise ValueError("x and out overlap, and this call has no in-place form; pass a copy of x")
    return _rows("out", target)


def _learn_counts(
    caller: Caller,
    request: Request,
    shown: Signature,
    sent: list[int],
    room: int | None,
    stream: Any,
) -> list[int]:
    """Every rank also learns if another's `out` does not fit, so that all raise together."""
    refuse_in_group("without recv_counts= it must ask the other ranks before it can return")
    if request.capturing:
        request.cannot_capture("it must ask the other ranks for their counts; pass recv_counts=")
    personal = shown.name == "all_to_all_v"
    mine = np.array([-1 if room is None else room, *(sent if personal else sent[:1])], np.int64)
    table = caller.general("all_gather", None, None, False, mine, None, stream, shown)
    rooms, counts = table[:, 0], np.broadcast_to(table[:, 1:], (len(table), len(table)))
    needs = counts.sum(axis=0)
    for rank in np.flatnonzero((rooms >= 0) & (rooms != needs)):
        raise ValueError(
            f"out on rank {rank} has {rooms[rank]} rows, but is to receive {needs[rank]}; "
            "omit out=, and the result is made to fit"
        )
    received: list[int] = counts[:, caller.session.rank].tolist()
    return received


# Objects travel as a status byte and a pickle, so that one that cannot be pickled stops all ranks.


def _pack(obj: object) -> NDArray:
    try:
        data = b"\0" + pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        data = b"\1" + repr(error).encode(errors="replace")
    return np.frombuffer(data, np.uint8)


def _unpack(name: str, rank: int, parts: dict[int, NDArray]) -> list[Any]:
    failed = {sender: part[1:].tobytes().decode() for sender, part in parts.items() if part[0]}
    if failed:
        raise TypeError(
            f"{name} on rank {rank}: the object of {name_ranks(failed)} cannot be pickled: "
            + next(iter(failed.values()))
        )
    return [pickle.loads(part[1:].data) for part in parts.values()]


def broadcast_object(caller: Caller, obj: object, root: Any) -> Any:
    session, name = caller.session, "broadcast_object"
    with Request(session, name, None):
        refuse_in_group("it must know the object's size before it can return")
        root = rank_argument("root", root, session.size)
    shown = Signature(name, peer=root)
    data = _pack(obj if session.rank == root else None)
    first = shown._replace(internal=True)
    size = caller.general("broadcast", None, root, False, np.int64(len(data)), None, None, first)
    out = np.empty(size, np.uint8)
    caller.general(
        "broadcast", None, root, False, data if session.rank == root else out, out, None, shown
    )
    return _unpack(name, session.rank, {root: out})[0]


def all_gather_object(caller: Caller, obj: object) -> list[Any]:
    session, name = caller.session, "all_gather_object"
    with Request(session, name, None) as request:
        refuse_in_group("it must know the objects' sizes before it can return")
        data, first = _pack(obj), Signature(name, internal=True)
        sizes = caller.general(
            "all_gather", None, None, False, len(data), None, None, first
        ).tolist()
        recipe = session.cookbook.uneven(
            "all_gather_v", None, None, data.shape, data.dtype, sizes, sizes, shown=Signature(name)
        )
        out = np.empty(recipe.out_shape, np.uint8)
        _group.submit(request.call(recipe, request.buffer(data, writing=False), out))
    return _unpack(name, session.rank, dict(enumerate(np.split(out, np.cumsum(sizes)[:-1]))))
