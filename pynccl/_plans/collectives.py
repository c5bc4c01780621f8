"""How each of NCCL's collectives treats its buffers, and the plans that one rank makes of that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from . import axes, ops
from .arguments import flag_argument, rank_argument
from .dtypes import COMPLEX_PARTS, FLOATS, DType, Shape, Type, carrier, plain
from .plain_nccl import refuse_unless_plain
from .plan import NEVER, Plan
from .planner import MOST_BYTES, Planner
from .signature import Signature
from .steps import OUT, Capabilities, Steps, X

_MOST_REMEMBERED = 1024


class Traits(NamedTuple):
    reduces: bool = False
    peer: str | None = None  # the name of the argument that is a rank
    flag: str = "tiled"  # and of the one that is True or False
    # Which ranks read `x`, and which write `out`: "all", "root" or "none".
    readers: str = "all"
    writers: str = "all"
    # Whether `x`, and `out`, has a block for each rank.
    cuts: bool = False
    joins: bool = False


TRAITS = {
    "all_reduce": Traits(reduces=True),
    "reduce": Traits(reduces=True, peer="root", writers="root"),
    "reduce_scatter": Traits(reduces=True, cuts=True),
    "scan": Traits(reduces=True, flag="exclusive"),
    "broadcast": Traits(peer="root", readers="root"),
    "all_gather": Traits(joins=True),
    "gather": Traits(peer="root", writers="root", joins=True),
    "scatter": Traits(peer="root", readers="root", cuts=True),
    "all_to_all": Traits(cuts=True, joins=True),
    "send": Traits(peer="peer", writers="none"),
    "recv": Traits(peer="peer", readers="none"),
}


class _Form(NamedTuple):
    """What is checked of a call before its shape is known."""

    name: str
    reduction: ops.Reduction | None
    peer: int | None
    flag: bool
    dtype: DType
    deterministic: bool
    steps: Steps | None = None  # for one element, if those for any count are a multiple of them
    most: int = -1  # up to this count


class Plans:
    """Makes the plans of one rank of one communicator."""

    def __init__(self, can: Capabilities, rank: int, size: int, runtime: object = None) -> None:
        self.can, self.rank, self.size, self.runtime = can, rank, size, runtime
        self.only_plain = False  # the peers are not pynccl, and know only NCCL's own calls
        self._forms: dict[object, _Form] = {}

    def fixed(
        self,
        name: str,
        op: Any,
        peer: Any,
        flag: Any,
        shape: Shape,
        dtype: DType,
        deterministic: bool = False,
        shown: Signature | None = None,
    ) -> Plan:
        """A call whose sizes follow from `shape`. `shown` stands for it in history and errors."""
        if type(flag) is axes.Axes:
            return self._along(name, op, peer, flag, shape, dtype, deterministic, shown)
        key = name, op, peer, type(peer), flag, dtype, deterministic
        try:
            form = self._forms[key]
        except KeyError:
            if len(self._forms) >= _MOST_REMEMBERED:
                self._forms.clear()
            form = self._forms[key] = self._form(name, op, peer, flag, dtype, deterministic)
        except TypeError:  # an argument that cannot be hashed, such as a 0-d array
            form = self._form(name, op, peer, flag, dtype, deterministic)
        _, reduction, peer, flag, dtype, deterministic, steps, most = form
        row = TRAITS[name]
        block = self._block(shape, tiled=flag or row.joins) if row.cuts else shape
        out_shape = self.joined(block, tiled=flag or row.cuts) if row.joins else block
        count = math.prod(block)

        if shown is None:
            transfer = name if row.peer == "peer" else None
            detail = "exclusive" if flag and name == "scan" else "deterministic" * deterministic
            op = reduction and reduction.name
            shown = Signature(name, shape, dtype, op, peer, transfer, False, detail)
        if steps is not None and count <= most:
            plan = Plan(steps, count, shown)
        else:
            plan = Plan(self._lower(form, count), 1, shown)
        # In place, the smaller buffer is this rank's block of the larger.
        offset = (row.cuts - row.joins) * self.rank * count * dtype.itemsize
        plan.in_place = NEVER if row.cuts and row.joins else offset
        return self._complete(plan, row, peer, shape, out_shape, dtype)

    def _along(
        self,
        name: str,
        op: Any,
        peer: Any,
        how: axes.Axes,
        shape: Shape,
        dtype: DType,
        mode: bool,
        shown: Signature | None,
    ) -> Plan:
        """A call that was given an axis."""
        row, place = TRAITS[name], (self.can, self.rank, self.size)
        blocks = axes.blocks_of(how, shape, self.size, cuts=row.cuts, joins=row.joins)
        if not (blocks.split or blocks.concat):
            return self.fixed(name, op, peer, how.tiled, shape, dtype, mode, shown)
        form = self._form(name, op, peer, True, dtype, mode)
        dtype, op = form.dtype, form.reduction and form.reduction.name
        detail = blocks.describe() + ", deterministic" * form.deterministic
        shown = shown or Signature(name, shape, dtype, op, form.peer, detail=detail)
        count, in_place = math.prod(blocks.shape), NEVER
        if blocks.plain or self.size == 1 or not dtype.itemsize:
            steps = self._lower(form, count)
            if row.cuts != row.joins:
                in_place = (row.cuts - row.joins) * self.rank * count * dtype.itemsize
        elif name in ("all_gather", "reduce_scatter"):
            steps = axes.by_chunks(*place, blocks, dtype.itemsize, partial(self._lower, form))
        else:
            steps = axes.by_messages(*place, blocks, dtype.itemsize, form.peer)
        plan = Plan(steps, 1, shown)
        plan.in_place = in_place
        return self._complete(plan, row, form.peer, shape, blocks.out_shape, dtype)

    def custom(
        self,
        steps: Steps,
        shown: Signature,
        dtype: DType,
        shape: Shape | None,
        out: Shape | None,
        kind: type[Plan] = Plan,
    ) -> Plan:
        """A call that is not in the table. A shape of None: this rank has no such buffer."""
        readers, writers = ("none" if each is None else "all" for each in (shape, out))
        row = Traits(readers=readers, writers=writers)
        return self._complete(kind(steps, 1, shown), row, None, shape or (), out or (), dtype)

    def uneven(
        self,
        name: str,
        op: Any,
        root: int | None,
        shape: Shape,
        dtype: DType,
        sent: Sequence[int],
        received: Sequence[int],
        shown: Signature | None = None,
    ) -> Plan:
        """A `_v` call. `sent` and `received` have a number of rows for each rank."""
        even, dtype = name.removesuffix("_v"), plain(dtype)
        row = TRAITS[even]
        reduction = ops.resolve(op, dtype, only_plain=self.only_plain) if row.reduces else None
        planner = self._planner(reduction, dtype)
        width = math.prod(shape[1:]) * dtype.itemsize // planner.width
        outgoing, incoming = ([rows * width for rows in counts] for counts in (sent, received))
        if reduction is None:
            planner.move_uneven(even, X, OUT, outgoing, incoming, root or 0)
        else:
            planner.reduce_uneven(outgoing, reduction)
        rows = sum(received) if row.joins else sent[self.rank]
        if shown is None:
            # Except in an all-to-all, every rank must have been given the same counts.
            detail = "" if row.cuts and row.joins else f"counts={list(received)}"
            op = reduction and reduction.name
            shown = Signature(name, shape, dtype, op, root, uneven=True, detail=detail)
        plan = Plan(planner.steps(), 1, shown)
        if row.cuts != row.joins:  # in place, the smaller buffer is this rank's rows of the larger
            before = sum((outgoing if row.cuts else incoming)[: self.rank])
            plan.in_place = (row.cuts - row.joins) * before * planner.width
        return self._complete(plan, row, root, shape, (rows, *shape[1:]), dtype)

    def barrier(self) -> Plan:
        planner = Planner(self.can, self.rank, self.size, Type.INT32)
        planner.barrier()
        plan = Plan(planner.steps(), 1, Signature("barrier"))
        plan.blocks = True
        neither = Traits(readers="none", writers="none")
        return self._complete(plan, neither, None, (), (), Type.INT32.dtype)

    def _complete(
        self, plan: Plan, row: Traits, peer: Any, shape: Shape, out_shape: Shape, dtype: DType
    ) -> Plan:
        signature, is_peer = plan.signature, peer == self.rank
        if self.only_plain:
            refuse_unless_plain(plan)
        plan.runtime, plan.shape, plan.out_shape, plan.dtype = self.runtime, shape, out_shape, dtype
        plan.in_bytes = nbytes = math.prod(shape) * dtype.itemsize
        plan.out_bytes = nbytes if out_shape is shape else math.prod(out_shape) * dtype.itemsize
        if row.readers != "all":
            plan.reads = row.readers == "root" and is_peer
        if row.writers != "all":
            plan.writes = row.writers == "root" and is_peer
        if signature.internal or signature.continues:
            plan.hidden = True
        if row.peer == "peer":
            plan.transfer, plan.to_self = True, is_peer
        plan.label = signature.label()
        return plan

    # Shapes

    def joined(self, shape: Shape, *, tiled: bool | axes.Axes) -> Shape:
        """The shape of one block from each rank. `Axes` are those of a scatter."""
        if type(tiled) is axes.Axes:
            back = tiled._replace(concat=tiled.split)
            return axes.blocks_of(back, shape, self.size, cuts=False, joins=True).out_shape
        if not tiled:
            return (self.size, *shape)
        if not shape:
            raise ValueError("x is a scalar, which has no axis to join along; use tiled=False")
        return (self.size * shape[0], *shape[1:])

    def _block(self, shape: Shape, *, tiled: bool) -> Shape:
        """The shape of each rank's block."""
        n = self.size
        if not shape:
            raise ValueError(f"x is a scalar; pass an array with a block for each of the {n} ranks")
        if shape[0] % n:
            raise ValueError(
                f"x has shape {shape}, and {shape[0]} rows do not divide among {n} ranks; pad it, "
                "or use the call that ends in _v"
            )
        if not tiled and shape[0] != n:
            raise ValueError(
                f"x has shape {shape}, but needs one row for each of the {n} ranks; "
                "pass tiled=True to give each rank several"
            )
        return (shape[0] // n, *shape[1:]) if tiled else shape[1:]

    # Steps

    def _form(
        self, name: str, op: Any, peer: Any, flag: Any, dtype: DType, deterministic: bool
    ) -> _Form:
        row, dtype = TRAITS[name], plain(dtype)
        peer = rank_argument(row.peer, peer, self.size) if row.peer else None
        flag = flag_argument(row.flag, flag)
        reduction = ops.resolve(op, dtype, only_plain=self.only_plain) if row.reduces else None
        rounds_off = reduction and (reduction.type in FLOATS or reduction.type in COMPLEX_PARTS)
        ordered = bool(deterministic and rounds_off) and name != "scan"  # which always is
        form = _Form(name, reduction, peer, flag, dtype, ordered)
        steps, width = self._lower(form, 1), self._planner(reduction, dtype).width
        if not steps.fusable:
            return form
        most = self.can.largest_count * width  # in bytes, as long as it stays one call
        most = min(most, MOST_BYTES) if reduction else most
        return form._replace(steps=steps, most=most // max(1, dtype.itemsize))

    def _planner(self, reduction: ops.Reduction | None, dtype: DType) -> Planner:
        element = reduction.type if reduction else carrier(dtype)
        return Planner(self.can, self.rank, self.size, element)

    def _lower(self, form: _Form, count: int) -> Steps:
        """The steps for blocks of `count` elements."""
        name, reduction, peer, flag, dtype, deterministic, _, _ = form
        planner = self._planner(reduction, dtype)
        count = count * dtype.itemsize // planner.width
        if name in ("send", "recv"):
            x, out = (X, None) if name == "send" else (None, OUT)
            planner.launch([planner.moving(name, x, out, count, peer)])
        elif reduction is None:
            planner.move(name, X, OUT, count, peer or 0)
        elif name == "scan":
            planner.scan(count, reduction, ops.identity(reduction, dtype) if flag else None)
        else:
            planner.reduce(name, count, reduction, peer or 0, deterministic=deterministic)
        return planner.steps()
