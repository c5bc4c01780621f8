"""The table of calls. Each has a name, and a function that makes its plan from its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from . import integers
from .arguments import counts_argument, rank_argument
from .axes import Axes
from .buckets import Leaf, Leaves, TreePlan, plan_tree
from .collectives import Plans
from .dtypes import plain
from .overlap import Operand
from .plan import Plan
from .signature import Signature

# Several plans are launched together.
Planned: TypeAlias = Plan | list[Plan] | TreePlan | list[TreePlan]


@dataclass(eq=False, slots=True)
class Collective:
    name: str
    plan: Callable[..., Planned]  # takes a `Request`, and then the call's other arguments
    takes_trees: bool = False
    has_result: bool = True  # on some rank. If not, a call without `out` allocates nothing.


@dataclass(slots=True)
class Request:
    """A call that has not been made before. Of its arrays, only shapes and dtypes may count."""

    plans: Plans
    name: str
    deterministic: bool
    x: Operand | None
    out: Operand | None
    tree: Leaves | None = None  # in place of those two

    def array(self, remedy: str = "pass an array") -> Operand:
        if self.x is None:
            raise TypeError(f"x is None; {remedy}")
        return self.x

    def leaves(self, remedy: str = "pass a tree") -> Sequence[Leaf]:
        if self.tree is None or self.tree.xs is None:
            raise TypeError(f"x is None; {remedy}")
        return self.tree.xs

    def fixed(self, op: Any = None, peer: Any = None, flag: Any = False) -> Planned:
        """The plan of a call whose sizes follow from those of x."""
        plans, name, x = self.plans, self.name, self.x
        if self.tree is not None:
            how = op, peer, flag, self.deterministic
            return plan_tree(plans, name, *how, self.leaves(), self.tree.others)
        if x is None:
            x = self.array()
        exact = x.dtype is integers.PAIR
        dtype = integers.INT64 if exact else x.dtype
        plan = plans.fixed(name, op, peer, flag, x.shape, dtype, self.deterministic)
        if plan.in_bytes == 8 and integers.is_single(plan):
            return integers.gathered(plans, plan, op, exact=exact)
        return plan


def _is_first(axis: Any) -> bool:
    return type(axis) is int and axis == 0


def _is_root(plans: Plans, root: Any) -> bool:
    return rank_argument("root", root, plans.size) == plans.rank


def plan_with_peer(request: Request, peer: Any) -> Planned:
    return request.fixed(None, peer)


def plan_scan(request: Request, op: Any, exclusive: Any) -> Planned:
    return request.fixed(op, None, exclusive)


def plan_reduce_scatter(request: Request, op: Any, axis: Any, tiled: Any) -> Planned:
    return request.fixed(op, None, tiled if _is_first(axis) else Axes(tiled, axis, None))


def plan_gather(request: Request, root: Any, axis: Any, tiled: Any) -> Planned:
    return request.fixed(None, root, tiled if _is_first(axis) else Axes(tiled, None, axis))


def plan_scatter(request: Request, root: Any, axis: Any, tiled: Any) -> Planned:
    how = tiled if _is_first(axis) else Axes(tiled, axis, None)
    plans, out, tree = request.plans, request.out, request.tree
    if tree is not None:
        if tree.xs is None and tree.outs is not None and not _is_root(plans, root):
            xs = [each._replace(shape=plans.joined(each.shape, tiled=how)) for each in tree.outs]
            request.tree = tree._replace(xs=xs)
        request.leaves("pass a tree, or off the root an out")
    elif request.x is None and out is not None and not _is_root(plans, root):
        whole = plans.joined(out.shape, tiled=how)
        return plans.fixed("scatter", None, root, how, whole, out.dtype)
    else:
        request.array("pass an array, or off the root an out")
    return request.fixed(None, root, how)


def plan_all_to_all(request: Request, split_axis: Any, concat_axis: Any) -> Planned:
    usual = _is_first(split_axis) and _is_first(concat_axis)
    return request.fixed(None, None, False if usual else Axes(True, split_axis, concat_axis))


def plan_send_recv(request: Request, dest: Any, source: Any) -> Planned:
    """A send and a recv, of which either may be missing."""
    if request.tree is not None:
        return _plan_send_recv_trees(request, request.tree, dest, source)
    plans, x, out = request.plans, request.x, request.out
    x = out if x is None and dest is None and out is not None else request.array()
    out, dtype = x if out is None else out, plain(x.dtype)
    halves = []
    for side, word, peer, like in (("send", "dest", dest, x), ("recv", "source", source, out)):
        if peer is not None:
            peer = rank_argument(word, peer, plans.size)
            hidden = side == "send" and source is not None
            shown = Signature("send_recv", like.shape, dtype, None, peer, side, internal=hidden)
            halves.append(plans.fixed(side, None, peer, False, like.shape, dtype, shown=shown))
    if dtype != plain(out.dtype):
        raise TypeError(f"out has dtype {plain(out.dtype)}, but x has {dtype}; convert one")
    return halves


def _plan_send_recv_trees(request: Request, tree: Leaves, dest: Any, source: Any) -> Planned:
    xs = (
        tree.outs
        if tree.xs is None and dest is None and tree.outs is not None
        else request.leaves()
    )
    outs = xs if tree.outs is None else tree.outs
    for x, out in zip(xs, outs, strict=True):
        if x.dtype != out.dtype and plain(x.dtype) != plain(out.dtype):
            raise TypeError(f"out{x.path} has dtype {out.dtype}, but x has {x.dtype}; convert one")
    halves = []
    for side, word, peer, leaves in (("send", "dest", dest, xs), ("recv", "source", source, outs)):
        if peer is not None:
            how = None, rank_argument(word, peer, request.plans.size), False, False
            shown = {"name": "send_recv", "internal": side == "send" and source is not None}
            halves.append(plan_tree(request.plans, side, *how, leaves, tree.others, **shown))
    return halves


def rows_of(word: str, array: Operand) -> int:
    if not array.shape:
        plain(array.dtype)  # NumPy makes a scalar of any object, and that is the better complaint
        raise ValueError(f"{word} is a scalar, which has no rows; pass an array")
    return array.shape[0]


def counts_to_send(x: Operand, counts: Any, size: int, *, reads: bool = True) -> list[int]:
    """The rows of x for each rank."""
    sent, rows = counts_argument("counts", counts, size), rows_of("x", x)
    if reads and sum(sent) != rows:
        raise ValueError(f"counts {sent} add up to {sum(sent)}, but x has {rows} rows")
    return sent


def plan_reduce_scatter_v(request: Request, op: Any, counts: Any) -> Planned:
    plans, x = request.plans, request.array()
    sent = counts_to_send(x, counts, plans.size)
    return plans.uneven(request.name, op, None, x.shape, x.dtype, sent, sent)


def plan_scatter_v(request: Request, root: Any, counts: Any) -> Planned:
    plans, out = request.plans, request.out
    reads = _is_root(plans, root)
    if request.x is None and out is not None and not reads:
        x = out
    else:
        x = request.array("pass an array" + ", or an out" * (not reads))
    sent = counts_to_send(x, counts, plans.size, reads=reads)
    return plans.uneven(request.name, None, int(root), x.shape, x.dtype, sent, sent)


def plan_gather_v(
    request: Request, root: int | None, counts: Any, recv_counts: Any, shown: Signature | None
) -> Planned:
    """all_gather_v, gather_v and all_to_all_v, once the receivers know the counts."""
    plans, name, x = request.plans, request.name, request.array()
    sent = counts_to_send(x, counts, plans.size) if name == "all_to_all_v" else [rows_of("x", x)]
    received, rank = counts_argument("recv_counts", recv_counts, plans.size), plans.rank
    if received[rank] != (own := sent[rank % len(sent)]):
        raise ValueError(
            f"recv_counts[{rank}] is {received[rank]}, but this rank sends itself {own} rows"
        )
    return plans.uneven(name, None, root, x.shape, x.dtype, sent, received, shown)


def plan_part(request: Request, name: str, peer: int | None, shown: Signature) -> Planned:
    """A movement that pynccl makes for itself, as a part of the call `shown`."""
    like = request.out if request.x is None else request.x
    assert like is not None
    return request.plans.fixed(name, None, peer, False, like.shape, like.dtype, shown=shown)


ALL_REDUCE = Collective("all_reduce", Request.fixed, takes_trees=True)
REDUCE = Collective("reduce", Request.fixed, takes_trees=True)
REDUCE_SCATTER = Collective("reduce_scatter", plan_reduce_scatter, takes_trees=True)
SCAN = Collective("scan", plan_scan)
BROADCAST = Collective("broadcast", plan_with_peer, takes_trees=True)
ALL_GATHER = Collective("all_gather", plan_gather, takes_trees=True)
GATHER = Collective("gather", plan_gather, takes_trees=True)
SCATTER = Collective("scatter", plan_scatter, takes_trees=True)
ALL_TO_ALL = Collective("all_to_all", plan_all_to_all)
SEND = Collective("send", plan_with_peer, takes_trees=True, has_result=False)
RECV = Collective("recv", plan_with_peer, takes_trees=True)
SEND_RECV = Collective("send_recv", plan_send_recv, takes_trees=True)
REDUCE_SCATTER_V = Collective("reduce_scatter_v", plan_reduce_scatter_v)
SCATTER_V = Collective("scatter_v", plan_scatter_v)
ALL_GATHER_V = Collective("all_gather_v", plan_gather_v)
GATHER_V = Collective("gather_v", plan_gather_v)
ALL_TO_ALL_V = Collective("all_to_all_v", plan_gather_v)
BARRIER = Collective("barrier", lambda request: request.plans.barrier(), has_result=False)
