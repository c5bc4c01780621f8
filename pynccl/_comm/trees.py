"""Calls on trees: all the leaves are bound to their plans, and launched as one task."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from .._arrays.claims import Claims, operands
from .._arrays.rebuilding import builder
from .._arrays.trees import Structure, flatten, leaf_paths, leaves_like, outline, unmarked
from .._glue import Call, any_overlap, unwrap
from .._plans.buckets import Leaf, TreePlan, plan_tree
from .._plans.dtypes import spelling
from .._plans.integers import INT64, PAIR
from .._plans.overlap import Operand
from .._plans.signature import squeezed
from .._streams.queue import Queue
from .._streams.scope import current_scope
from . import graphs, python_ints
from .call import as_given, begin, blame, convert, new_result, submit
from .member import Member

_shape, _dtype = attrgetter("shape"), attrgetter("dtype")


def call_tree(member: Member, name: str, op: Any, peer: Any, x: Any, out: Any, stream: Any) -> Any:
    """all_reduce, reduce, broadcast, send or recv. Compare `call` in call.py."""
    scope = current_scope()
    try:
        queue = begin(member, name, stream, scope)
        structure, leaves = flatten(x)
        in_place = out is not None and unmarked(out) is unmarked(x)

        def source_of(leaf: Any) -> Operand:
            if isinstance(leaf, int) and type(leaf) is not bool and not in_place:
                return python_ints.as_operand(leaf, member, name, op, out, leaf=True)
            return convert(leaf, queue, stream, writing=in_place)

        sources = _operands("x", structure, leaves, source_of)

        mode = member.deterministic if scope.deterministic is None else scope.deterministic
        shapes, dtypes = tuple(map(_shape, sources)), tuple(map(_dtype, sources))
        key = "tree", name, op, peer, type(peer), mode, structure, shapes, dtypes
        try:
            plan: TreePlan = member.plans.known[key]
        except (KeyError, TypeError):
            plan = member.plans.remember(
                key, _plan(member, name, op, peer, mode, structure, sources)
            )

        targets: Sequence[Any] = sources
        if out is None:
            build = None if name == "send" else builder(x, structure)
            made = [
                new_result(its_plan, leaf, source, queue, scope)
                for its_plan, leaf, source in zip(plan.leaves, leaves, sources, strict=True)
            ]
            targets = [target for target, _ in made]
        elif not in_place:
            outs = leaves_like(structure, out)
            targets = _operands("out", structure, outs, lambda y: convert(y, queue, stream, True))
        submit(member, queue, _bind(plan, structure, sources, targets, queue), scope)
    except (TypeError, ValueError) as error:
        blame(error, name, member)
        raise
    receives = name != "reduce" or peer == member.rank
    if out is not None or build is None:
        return unmarked(out) if receives else None
    results = [result for _, result in made]
    if () in shapes:
        results = list(map(as_given, results, leaves, itertools.repeat(scope), plan.leaves))
    return build(iter(results)) if receives else None


def _each_leaf(word: str, structure: Structure, function: Callable[..., Any], *lists: Any) -> Any:
    """`map`, except that an error gives the leaf's path."""
    found: list[Any] = []
    try:
        found.extend(map(function, *lists))  # which keeps what it got before an error
    except (TypeError, ValueError, OverflowError) as error:
        if type(error) in (TypeError, ValueError, OverflowError):
            error.args = (f"{word}{leaf_paths(structure)[len(found)]}: {error}",)
        raise
    return found


def _operands(
    word: str, structure: Structure, leaves: list[Any], convert: Callable[[Any], Operand]
) -> list[Operand]:
    def operand(leaf: Any, known: Any) -> Any:
        return convert(leaf) if known is None else known

    found = list(map(unwrap, leaves))
    if type(None) in set(map(type, found)):
        found = _each_leaf(word, structure, operand, leaves, found)
    return found


def _plan(
    member: Member,
    name: str,
    op: Any,
    peer: Any,
    deterministic: bool,
    structure: Structure,
    sources: Sequence[Operand],
) -> TreePlan:
    paths = leaf_paths(structure)
    leaves = [Leaf(path, x.shape, x.dtype) for path, x in zip(paths, sources, strict=True)]
    facts: dict[str, object] = dict(outline(structure))
    for path, shape, dtype in leaves:
        dtype = INT64 if dtype is PAIR else dtype if dtype.isnative else dtype.newbyteorder("=")
        facts[path] = squeezed(shape), spelling(dtype)
    digest = hashlib.blake2b(repr(sorted(facts.items())).encode(), digest_size=6).hexdigest()
    detail = f"tree of {len(leaves)} arrays with keys, shapes and dtypes #{digest}"
    return plan_tree(member.plans, name, op, peer, deterministic, leaves, detail)


def _bind(
    plan: TreePlan,
    structure: Structure,
    sources: Sequence[Operand],
    targets: Sequence[Any],
    queue: Queue,
) -> tuple[Call, ...]:
    calls = _each_leaf("x", structure, Call, plan.leaves, sources, targets)
    if any_overlap(calls):
        _refuse_overlap(calls, structure)
    allocate = graphs.allocate
    calls += [Call(each, None, allocate(each.shape, each.dtype, queue)) for each in plan.buckets]
    return tuple(map(calls.__getitem__, plan.order))


def _refuse_overlap(calls: list[Call], structure: Structure) -> None:
    """Their bounds overlap. That is harmless for columns of one matrix, say."""
    claims = Claims()
    for number, call in enumerate(calls):
        for _, operand, writes in operands((call,)):
            if found := claims.conflict(operand, writes=writes):
                paths = leaf_paths(structure)
                raise ValueError(
                    f"the leaves at {paths[calls.index(found[0])]} and {paths[number]} share "
                    "memory that the call writes; put each array in the tree only once"
                )
        for _, operand, writes in operands((call,)):
            claims.add(call, operand, writes=writes)
