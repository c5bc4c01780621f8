"""From a call's arguments to its launch: recognize the buffers, find the plan, make the result.

`call` in src/glue/submit.c takes those steps in turn, and asks the functions here for each.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import recognize
from .._arrays.array import Array
from .._arrays.pending import guarded
from .._arrays.trees import LEAF_TYPES, is_tree, unmarked
from .._errors import Error
from .._glue import Buffer, Call, locate, may_overlap, recall, unwrap, use_python, wrap
from .._glue import call as call
from .._glue import submit as submit
from .._plans import integers
from .._plans.arguments import rank_argument
from .._plans.axes import Axes
from .._plans.dtypes import DType, Shape, plain
from .._plans.overlap import Operand, overlap
from .._plans.plan import Plan
from .._plans.signature import Signature
from .._streams.pool import pool_of
from .._streams.queue import Queue
from .._streams.scope import Scope, current_scope, inherited_scope
from .._streams.stream import queue_of
from .._streams.task import Failure
from . import graphs, python_ints
from .chores import Chores
from .group import defer
from .launch import conclude
from .member import Member
from .sites import site_of
from .work import unfinished

_NEVER_LAUNCHED = Failure(Error("the group that was to write this array has not been launched"))
_NUMBERS = frozenset({bool, float, np.bool_, np.int32, np.int64, np.float32, np.float64})
_PYTHON_NUMBERS = (bool, int, float, complex)


def _plan(
    member: Member, like: Operand, name: str, op: Any, peer: Any, flag: Any, mode: bool | None
) -> Plan:
    mode = member.deterministic if mode is None else mode
    exact = like.dtype is integers.PAIR
    dtype = integers.INT64 if exact else like.dtype
    plan = member.plans.fixed(name, op, peer, flag, like.shape, dtype, mode)
    if plan.in_bytes == 8 and integers.is_single(plan):
        return integers.gathered(member.plans, plan, op, exact=exact)
    return plan


def begin(member: Member, name: str, stream: Any, scope: Scope, resuming: bool = False) -> Queue:
    """Raise if the communicator has stopped. Returns the queue that the call is to run on."""
    if not member.open and not resuming:
        member.ensure_ready(name)
    if stream is not None:
        return queue_of(stream, member.runtime)
    return (scope.queues and scope.queue_on(member.runtime)) or member.queue


def blame(error: Exception, name: str, member: Member) -> None:
    """Make a complaint about an argument say which call and rank it is about."""
    prefix = f"{name} on rank {member.rank}: "
    if type(error) in (TypeError, ValueError) and not str(error).startswith(prefix):
        error.args = (prefix + str(error),)


def convert(value: Any, queue: Queue, stream: Any, writing: bool) -> Operand:
    """Anything but an `Array` or a plain NumPy array, as a buffer or a NumPy array."""
    if type(value) in _NUMBERS and not writing:
        return np.asarray(value)
    if value is None:
        raise TypeError("x is None; pass an array")
    if type(value) not in LEAF_TYPES and is_tree(value):  # see methods/__init__.py
        raise TypeError(
            f"a {type(unmarked(value)).__name__} is a tree, where an array is needed; only "
            "all_reduce, reduce, broadcast, send and recv take trees, as both x and out"
            + "; np.array(x) makes one array of it"
            * isinstance(value, tuple)
        )
    if not isinstance(value, recognize.PLAIN):
        buffer = recognize.borrow(value, queue, writing=writing)
        if buffer is not None:
            # Whoever names a stream orders the array's other uses after it themselves.
            buffer.blocks = stream is None and not queue.capturing()
            return buffer
    elif isinstance(value, int) and not writing:
        return python_ints.as_array(value)
    return recognize.in_cpu_memory(value, writing=writing)


def operand(value: Any, queue: Queue, stream: Any, *, writing: bool) -> Operand:
    found = unwrap(value)
    return convert(value, queue, stream, writing=writing) if found is None else found


def new_result(plan: Plan, x: Any, source: Operand, queue: Queue, scope: Scope) -> tuple[Any, Any]:
    """Where the result goes on this rank, and what to return. It is of the input's kind."""
    if not plan.writes:
        return None, None
    if queue.exposed and queue.capturing():
        graphs.cannot_capture("it would allocate its result; pass out=")
    if type(source) is Buffer:
        target = pool_of(queue.runtime).allocate(plan.out_shape, plan.dtype, queue)
        if scope.group is not None:  # until it is launched, if it ever is
            garbage = target.address, target.address + target.nbytes, _NEVER_LAUNCHED
            target.allocation.damage = (garbage,)
        return target, wrap(Array, target)
    if scope.group is None:
        values = np.ndarray(plan.out_shape, source.dtype)  # np.empty would turn S0 into S1
        return values, values
    results, scalar = scope.group.results, isinstance(x, recognize.SCALARS)
    result = guarded(plan.out_shape, source.dtype, results.wait, scalar=scalar)
    results.guarded.append(result)
    return np.asarray(result), result


def as_given(result: Any, x: Any, scope: Scope, plan: Plan | None) -> Any:
    """A new result without axes is a Python number if the input was one, or a NumPy scalar."""
    if type(plan) is integers.ExactPlan:
        return python_ints.result_of(plan, result, scope)
    if result is None or scope.group is not None or result.shape:
        return result
    if type(x) in _PYTHON_NUMBERS:
        return result.item()
    if isinstance(x, np.generic):
        return result[()]
    if isinstance(x, str | bytes):  # NumPy drops zeros at the end, which a key or an id may have
        text = result[()]
        return type(text)(text.ljust(len(x), "\0" if isinstance(x, str) else b"\0"))
    return result.item() if isinstance(x, _PYTHON_NUMBERS) else result


def barrier_of(member: Member) -> tuple[Call]:
    """The one call that all the communicator's barriers repeat."""
    try:
        member.ensure_ready("barrier")
        member.barrier = calls = (Call(member.plans.barrier(), None, None),)
    except ValueError as error:
        blame(error, "barrier", member)
        raise
    return calls


def scatter_into(member: Member, root: Any, tiled: Any, out: Any, stream: Any) -> Any:
    """A scatter that was given no `x`, so that `out` tells the shape."""
    scope = current_scope()
    try:
        queue = begin(member, "scatter", stream, scope)
        if out is None or root == member.rank:
            raise TypeError("x is None; pass an array, or off the root an out")
        target, plans = operand(out, queue, stream, writing=True), member.plans
        root, axes = rank_argument("root", root, member.size), type(tiled) is Axes and tiled
        key = "scatter into", root, axes, target.shape, target.dtype
        shape = plans.joined(target.shape, tiled=tiled)
        plan = plans.known.get((key, shape)) or plans.remember(
            (key, shape), plans.fixed("scatter", None, root, tiled, shape, target.dtype)
        )
        submit(member, queue, (Call(plan, None, target),), scope)
    except (TypeError, ValueError) as error:
        blame(error, "scatter", member)
        raise
    return out


def send_recv(member: Member, x: Any, dest: Any, source: Any, out: Any, stream: Any) -> Any:
    """Two calls that are launched together, of which either may be missing."""
    try:
        scope, queue = locate(member, "send_recv", stream)
        sent = unwrap(x)
        if sent is None and (x is not None or dest is not None or out is None):
            sent = convert(x, queue, stream, writing=False)
        target = sent if out is None else unwrap(out)
        if target is None:
            target = convert(out, queue, stream, writing=True)
        like = target if sent is None else sent
        send, recv = recall(_halves, member, like, dest, source, target.shape, target.dtype)
        calls: tuple[Call, ...] = () if send is None else (Call(send, sent, None),)
        result = out
        if recv is not None:
            if out is None:
                target, result = new_result(recv, x, like, queue, scope)
            calls += (Call(recv, None, target),)
            if send is not None and may_overlap(*calls) and overlap(like, target):
                calls[0].snapshot = True
        if calls:
            submit(member, queue, calls, scope, 2)
    except (TypeError, ValueError) as error:
        blame(error, "send_recv", member)
        raise
    return as_given(result, x, scope, recv) if out is None else result


def _halves(
    member: Member, x: Operand, dest: Any, source: Any, out_shape: Shape, out_dtype: DType
) -> list[Plan | None]:
    dtype = plain(x.dtype)
    plans: list[Plan | None] = []
    for side, word, peer, shape in (
        ("send", "dest", dest, x.shape),
        ("recv", "source", source, out_shape),
    ):
        if peer is None:
            plans.append(None)
            continue
        peer, hidden = rank_argument(word, peer, member.size), side == "send" and source is not None
        shown = Signature("send_recv", shape, dtype, None, peer, side, internal=hidden)
        plans.append(member.plans.fixed(side, None, peer, False, shape, dtype, shown=shown))
    if dtype != plain(out_dtype):
        raise TypeError(f"out has dtype {plain(out_dtype)}, but x has {dtype}; convert one")
    return plans


def gather_own(member: Member, mine: Any, shown: Signature) -> Any:
    """An all-gather of a NumPy array that pynccl makes for itself, as a part of `shown`."""
    scope = current_scope()
    queue = begin(member, shown.name, None, scope)
    plan = member.plans.fixed("all_gather", None, None, False, mine.shape, mine.dtype, shown=shown)
    table = np.empty(plan.out_shape, mine.dtype)
    submit(member, queue, (Call(plan, mine, table),), scope)
    return table


use_python(
    *(inherited_scope, current_scope, begin, convert, _plan, new_result, as_given, blame),
    *(defer, Chores, conclude, unfinished, site_of, python_ints.as_operand),
)
