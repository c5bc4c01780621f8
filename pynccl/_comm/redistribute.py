"""`redistribute`: the ranks exchange their regions, and then the elements."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .._errors import describe_mismatch
from .._glue import Buffer, current_scope
from .._plans.arguments import shape_argument
from .._plans.calls import Collective, Request
from .._plans.collectives import Plans
from .._plans.dtypes import DType, NDArray, Shape, plain
from .._plans.overlap import Operand
from .._plans.plan import Plan
from .._plans.regions import Redistribution, region_argument, spell
from .._plans.signature import Signature
from .._plans.steps import Steps
from .._plans.views import Region, shape_of
from .._streams.pool import pool_of
from . import graphs, objects, prepared
from .call import blaming, call, gather_own, queue_for
from .descriptions import describe, described, gather_texts
from .operands import convert
from .program import remember
from .state import CommState

_NAME = "redistribute"
_NO_STEPS = Steps([], route="strided")

# What a rank tells the others. After these come the ends of its two regions.
_SHAPE, _DTYPE, _IS_ARRAY, _HAS, _WANTS, _ENDS = range(6)
_USUAL_AXES = 8  # up to this many, all ranks send as much whatever shapes they were given


def redistribute(
    state: CommState, x: Any, shape: Any, have: Any, want: Any, out: Any, stream: Any
) -> Any:
    move = _agree(state, x, shape, have, want, out, stream)
    with objects.final(state):
        return move(x, out=out, stream=stream)


def prepare_redistribute(
    state: CommState,
    x: Any,
    shape: Any,
    *,
    have: Any,
    want: Any,
    out: Any = None,
    stream: Any = None,
) -> Callable[[], Any]:
    move = _agree(state, x, shape, have, want, out, stream)
    return prepared.prepare(move, (x,), {"out": out, "stream": stream})


def _agree(
    state: CommState, x: Any, shape: Any, have: Any, want: Any, out: Any, stream: Any
) -> Callable[..., Any]:
    """Check the call and exchange the regions. Returns a function that moves the elements."""
    with blaming(state, _NAME):
        queue = queue_for(state, _NAME, stream)
        if current_scope().group is not None:
            raise ValueError(
                "it must first ask the other ranks, so it cannot be in a group; prepare it before "
                "the group, and call what that returns"
            )
        if queue.capturing():
            graphs.cannot_capture("it must ask the other ranks; prepare it before the capture")
        shape = shape_argument("shape", shape)
        regions = region_argument("have", have, shape), region_argument("want", want, shape)
        source, target = (
            None if each is None else convert(each, queue, stream, writing)
            for each, writing in ((x, False), (out, True))
        )
        _check_operands(source, target, *regions)
        like = target if source is None else source
        dtype = None if like is None else plain(like.dtype)
        shown = Signature(_NAME, detail=f"shape={shape}")
        if dtype is not None:
            _plan(state.plans, _NO_STEPS, shown, dtype, *regions).check_buffers(source, target)

        mine = _row(shown, shape, dtype, type(like) is Buffer, *regions)
        table = gather_own(state, mine, shown._replace(internal=True))
        dtype, as_array = _common_dtype(state, table, dtype, shown)
        if (collective := state.programs.get(key := hashlib.blake2b(table).digest())) is None:
            moves = Redistribution(shape, *_regions(table, len(shape)))
            steps = moves.steps(state.plans.can, state.rank, state.size, dtype.itemsize)
            plan = _plan(state.plans, steps, shown, dtype, *regions)
            collective = Collective(_NAME, functools.partial(_check_request, plan, *regions))
            remember(state, key, collective)

    def redistribute(x: Any, *, out: Any = None, stream: Any = None) -> Any:
        if x is None and out is None and want is not None:  # its result is like the first giver's x
            x = (pool_of(state.runtime).allocate if as_array else np.empty)((0,), dtype)
        return call(state, collective, (), x, out, stream)

    return redistribute


def _check_request(plan: Plan, have: Region | None, want: Region | None, request: Request) -> Plan:
    """A prepared call may find other arrays than those that the ranks have agreed on."""
    if have is not None:
        _check_operands(x := request.array(), request.out, have, want)
        if plain(x.dtype) != plan.dtype:
            raise TypeError(f"x has dtype {x.dtype}, but had {plan.dtype} when it was prepared")
    return plan


def _check_operands(
    x: Operand | None, out: Operand | None, have: Region | None, want: Region | None
) -> None:
    if (x is None) != (have is None):
        missing, given = ("x", "have") if x is None else ("have", "x")
        raise TypeError(f"{missing} is None, but {given} is not; pass both, or None for both")
    if want is None and out is not None:
        raise TypeError("want is None, so there is no result; leave out= out")
    if x is not None and have is not None and x.shape != shape_of(have):
        raise ValueError(
            f"x has shape {x.shape}, but have is {spell(have)}, of shape {shape_of(have)}"
        )


def _plan(
    plans: Plans,
    steps: Steps,
    shown: Signature,
    dtype: DType,
    have: Region | None,
    want: Region | None,
) -> Plan:
    shape, out = (None if each is None else shape_of(each) for each in (have, want))
    return plans.custom(steps, shown._replace(dtype=dtype), dtype, shape, out)


def _row(
    shown: Signature,
    shape: Shape,
    dtype: DType | None,
    is_array: bool,
    have: Region | None,
    want: Region | None,
) -> NDArray:
    row = np.zeros(_ENDS + 4 * max(len(shape), _USUAL_AXES), np.int64)
    kind = 0 if dtype is None else Signature(_NAME, dtype=dtype).digest() | 1
    ends = [end for each in (have, want) for pair in each or [(0, 0)] * len(shape) for end in pair]
    facts = shown.digest(), kind, is_array, have is not None, want is not None
    row[: _ENDS + len(ends)] = *facts, *ends
    return row


def _regions(table: NDArray, ndim: int) -> list[list[Region | None]]:
    ends = table[:, _ENDS : _ENDS + 4 * ndim].reshape(len(table), 2, ndim, 2).tolist()
    return [
        [
            tuple(map(tuple, its[side])) if given else None
            for its, given in zip(ends, table[:, _HAS + side].tolist(), strict=True)
        ]
        for side in (0, 1)
    ]


def _common_dtype(
    state: CommState, table: NDArray, dtype: DType | None, shown: Signature
) -> tuple[DType, bool]:
    """The dtype, and whether the first rank that knows it has it from an `Array`."""
    shapes, dtypes = table[:, _SHAPE].tolist(), table[:, _DTYPE].tolist()
    if len(set(shapes)) > 1 or len(set(dtypes) - {0}) > 1:
        mine = shapes[state.rank], dtypes[state.rank]
        calls = [
            f"{shown.detail}, dtype={dtype}" if its == mine else "another shape or dtype"
            for its in zip(shapes, dtypes, strict=True)
        ]
        state.raise_mismatch(describe_mismatch(calls, state.names), str(shown))
    if not any(dtypes):
        if table[:, _WANTS].any():
            raise ValueError("no rank has anything, so the result has no dtype; pass an x")
        return np.dtype(np.uint8), False
    first = dtypes.index(max(dtypes, key=abs))
    if not all(dtypes):
        text = "" if dtype is None else describe(dtype, ())
        dtype, _ = described(gather_texts(state, text, shown._replace(internal=True))[first])
    assert dtype is not None
    return dtype, bool(table[first, _IS_ARRAY])
