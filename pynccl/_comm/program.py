"""Programs: all that a call does on this rank, for arrays of certain kinds and layouts.

A program is made, and its arrays are checked, only the first time. src/glue/key.c says when a later
call counts as the same.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .._arrays.claims import Claims
from .._arrays.trees import Structure, leaf_paths, outline
from .._glue import Buffer, Call, Program, Scope, unwrap
from .._plans import staging
from .._plans.buckets import Leaf, TreePlan
from .._plans.calls import Collective, Request
from .._plans.dtypes import is_native, spelling
from .._plans.integers import INT64, PAIR
from .._plans.ops import NativeOp, PremulSum
from .._plans.overlap import Operand, overlap
from .._plans.plan import Plan
from .._plans.signature import Signature, squeezed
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
        tree = _describe(structure[0], xs)
        request = Request(plans, collective.name, deterministic, None, None, tree)
        planned = collective.plan(request, *arguments)
        _add_tree(program, planned, [leaf.path for leaf in tree[0]], xs, outs)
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


def _describe(structure: Structure, xs: Sequence[Operand]) -> tuple[list[Leaf], str]:
    """The leaves, and a text that is the same on ranks whose trees are alike."""
    leaves = [
        Leaf(path, x.shape, x.dtype) for path, x in zip(leaf_paths(structure), xs, strict=True)
    ]
    facts: dict[str, object] = dict(outline(structure))
    for path, shape, dtype in leaves:
        dtype = INT64 if dtype is PAIR else dtype if is_native(dtype) else dtype.newbyteorder("=")
        facts[path] = squeezed(shape), spelling(dtype)
    digest = hashlib.blake2b(repr(sorted(facts.items())).encode(), digest_size=6).hexdigest()
    return leaves, f"tree of {len(leaves)} arrays with keys, shapes and dtypes #{digest}"


def _add_tree(
    program: Program, tree: TreePlan, paths: list[str], xs: list[Operand], outs: list[Any]
) -> None:
    parts: list[Part] = []
    for number, plan in enumerate(tree.leaves):
        try:
            parts.append(_part(plan, xs[number], outs[number], number, len(xs) + number))
        except (TypeError, ValueError) as error:
            error.args = (f"x{paths[number]}: {error}",)
            raise
    _refuse_overlap(list(map(Call, tree.leaves, xs, outs)), paths)
    parts += [(plan, staging.bucket(plan), None, None) for plan in tree.buckets]
    program.parts = tuple(parts[each] for each in tree.order)
    program.results, program.returns = tuple(tree.leaves), tree.returns


def _refuse_overlap(calls: list[Call], paths: list[str]) -> None:
    """The leaves are launched together, so none may write where another reads or writes."""
    claims = Claims()
    for call, path in zip(calls, paths, strict=True):
        if found := claims.conflict_with(call):
            raise ValueError(
                f"the leaves at {paths[calls.index(found[0])]} and {path} share memory that the "
                "call writes; put each array in the tree only once"
            )
        claims.add(call)
