"""Programs: all that a call does on this rank, for arrays of certain kinds and layouts.

A program is made, and its arrays are checked, only the first time. src/glue/key.c says when a later
call counts as the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .._arrays.claims import Claims
from .._arrays.trees import LEAF, Structure, outline
from .._glue import Buffer, Call, Program, Scope, unwrap
from .._plans import staging
from .._plans.buckets import Leaf, Leaves, TreePlan
from .._plans.calls import Collective, Request
from .._plans.dtypes import is_native
from .._plans.ops import NativeOp, PremulSum
from .._plans.overlap import Operand, overlap, view_key
from .._plans.plan import Plan
from .._plans.signature import Signature
from .compilers import keep_compilers_out
from .state import CommState

MOST_PROGRAMS = 1024  # that a communicator keeps

# A plan, its staging, and which of the operands are its x and its out.
Part: TypeAlias = tuple[Plan, staging.Staging | None, int | None, int | None]

# An argument of any other type might change and still be equal to what it was.
_VALUES = str, bytes, float, int, np.generic, np.dtype, np.ufunc, PremulSum, NativeOp, Signature


def resolve(
    program: Program,
    state: CommState,
    scope: Scope,
    collective: Collective,
    structure: Structure,
    arguments: tuple[Any, ...],
    given: Sequence[Any],
) -> None:
    """Check a call, fill in its program and remember that. `given` has each x, then each out."""
    keep_compilers_out()  # PyTorch may have been imported since `init`
    plans, mode = state.plans, scope.deterministic
    deterministic = state.deterministic if mode is None else mode
    if structure is None:
        x, out = unwrap(given[0]), unwrap(given[1])
        planned: Any = collective.plan(
            Request(plans, collective.name, deterministic, x, out), *arguments
        )
        if type(planned) is not list and not planned.transfer:
            program.parts = (_part(planned, x, out, 0, 1),)
            program.results = (planned,) if planned.writes else ()
        else:
            _add_transfers(program, planned if type(planned) is list else [planned], x, out)
        program.returns = bool(program.results)
    else:
        operands = list(map(unwrap, given))
        xs, outs = operands[: len(given) // 2], operands[len(given) // 2 :]
        others = dict(outline(structure[0]))
        paths = [path for path, what in others.items() if what == LEAF]
        others = {path: what for path, what in others.items() if what != LEAF}
        leaves = Leaves(_leaves(paths, xs), _leaves(paths, outs), others, xs)
        request = Request(plans, collective.name, deterministic, None, None, leaves)
        planned = collective.plan(request, *arguments)
        trees = planned if type(planned) is list else [planned]
        _add_trees(program, trees, paths, xs, outs)
        for tree in trees:
            remember(state, ("tree", tree.digest), tree.outline)  # for mismatches.py
    program.collective = collective
    for each in program.objects:
        if not isinstance(each, _VALUES) and each is not structure:
            return
    if program.hash is not None:
        remember(state, program.hash, program)


def remember(state: CommState, key: object, value: object) -> None:
    if len(state.programs) >= MOST_PROGRAMS:
        state.programs.clear()
    state.programs[key] = value


def _add_transfers(
    program: Program, plans: list[Plan], x: Operand | None, out: Operand | None
) -> None:
    """A send, a recv, or both. Then the recv may overwrite what the send has yet to read."""
    races = len(plans) > 1 and x is not None and out is not None and overlap(x, out)
    program.parts = tuple(
        _part(plan, x, None, 0, None, races)
        if plan.reads
        else _part(plan, x if out is None else None, out, None, 1)
        for plan in plans
    )
    program.results = tuple(plan for plan in plans if plan.writes)


def _part(
    plan: Plan,
    x: Operand | None,
    out: Operand | None,
    x_index: int | None,
    out_index: int | None,
    snapshot: bool = False,
) -> Part:
    snapshot |= plan.check_buffers(x, out)
    if type(x) is Buffer and type(out) is Buffer and not (snapshot or x.strides or out.strides):
        return plan, None, x_index, out_index
    if out is None and isinstance(x, np.ndarray) and plan.writes:
        # The new result will be like this one, which takes no memory until it is written.
        needs_staging = plan.runtime.is_gpu or not is_native(x.dtype)
        out = np.ndarray(plan.out_shape, x.dtype) if needs_staging else None
    plan, copies = staging.stage(plan, x, out, snapshot)
    return plan, copies, x_index, out_index


def _leaves(paths: list[str], operands: list[Any]) -> list[Leaf] | None:
    if operands and operands[0] is None:
        return None
    return [Leaf(path, each.shape, each.dtype) for path, each in zip(paths, operands, strict=True)]


def _add_trees(
    program: Program, trees: list[TreePlan], paths: list[str], xs: list[Any], outs: list[Any]
) -> None:
    """One tree's calls, or those of a tree that is sent and of one that is received."""
    repeats = _repeated_outs(trees, paths, xs, outs)
    parts: list[Part] = []
    for tree in trees:
        its: list[Part] = []
        for number, plan in enumerate(tree.leaves):
            try:
                its.append(_leaf_part(plan, number, xs, outs, is_repeat=number in repeats))
            except (TypeError, ValueError) as error:
                error.args = (f"x{paths[number]}: {error}",)
                raise
        its += [(plan, staging.bucket(plan), None, None) for plan in tree.buckets]
        parts += [its[each] for each in tree.order]
    program.parts = tuple(parts)
    program.results = tuple(trees[-1].leaves) if trees else ()
    program.returns = any(tree.returns for tree in trees)


def _leaf_part(plan: Plan, number: int, xs: list[Any], outs: list[Any], *, is_repeat: bool) -> Part:
    x, out = xs[number], outs[number]
    in_place = x is not None and out is not None and overlap(x, out)
    if plan.transfer and plan.reads:  # a recv of the same call may overwrite it
        return _part(plan, x, None, number, None, in_place)
    if plan.transfer and out is not None:
        x = None
    if not is_repeat:
        return _part(plan, x, out, None if x is None else number, len(xs) + number)
    plan.check_buffers(x, out)
    return plan, staging.discarding(plan, x, in_place), number, None


def _repeated_outs(
    trees: list[TreePlan], paths: list[str], xs: list[Any], outs: list[Any]
) -> set[int]:
    """The leaves whose out is the same view as that of an earlier path, as tied weights are.

    Only the first is written. The others still take part, since another rank may have no such tie.
    Raises for any other race: the leaves are launched together.
    """
    claims, repeats = Claims(), set()
    owners: dict[Call, str] = {}
    first_with: dict[object, int] = {}
    for number in sorted(range(len(paths)), key=paths.__getitem__):
        x, out, plans = xs[number], outs[number], [tree.leaves[number] for tree in trees]
        if out is not None and out.nbytes and any(plan.writes for plan in plans):
            first = first_with.setdefault(view_key(out), number)
            is_tied = first != number and x is not None and view_key(x) == view_key(xs[first])
            if first != number and (is_tied or not any(p.reads and p.writes for p in plans)):
                repeats.add(number)
                plans = [plan for plan in plans if not (is_tied or plan.writes)]
        calls = [Call(plan, x, out) for plan in plans]
        for found in filter(None, map(claims.conflict_with, calls)):
            raise ValueError(
                f"the leaves at {owners[found[0]]} and {paths[number]} share memory that the call "
                "writes, and are not the same view of it in both x and out; pass a copy of one"
            )
        for call in calls:
            claims.add(call)
            owners[call] = paths[number]
    return repeats
