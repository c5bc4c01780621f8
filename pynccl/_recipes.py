"""From a call's name, shape, dtype and options to its result's shape and its plan.

Everything here is checked once for a signature, and then cached by the caller.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from . import _ops
from ._dtypes import COMPLEX_PARTS, FLOATS, DType, Shape, carrier, has_gaps
from ._glue import Launch
from ._ledger import Entry
from ._plan import OUT, Capabilities, Native, Plan, X
from ._planner import Planner
from ._replay import Replay
from ._signature import Signature

REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter", "scan", "reduce_scatter_v"})
NEVER = 1 << 62  # an in-place offset that no two buffers have


class Recipe:
    """A checked and planned call, without its buffers."""

    __slots__ = (
        "dtype",
        "entry",
        "in_bytes",
        "in_place",
        "label",
        "now",
        "out_bytes",
        "out_shape",
        "plan",
        "reads",
        "repeat",
        "signature",
        "writes",
    )

    def __init__(
        self,
        signature: Signature,
        plan: Plan,
        in_shape: Shape,
        out_shape: Shape,
        dtype: DType,
        *,
        check: bool,
        reads: bool = True,
        writes: bool = True,
        in_place: int = NEVER,
    ) -> None:
        self.signature, self.plan = signature, plan
        self.label = signature.label(with_shape=check)
        self.entry: Entry = (signature, None, 0)
        self.out_shape, self.dtype = out_shape, dtype
        self.in_bytes = math.prod(in_shape) * dtype.itemsize
        self.out_bytes = math.prod(out_shape) * dtype.itemsize
        self.reads, self.writes = reads, writes  # whether this rank uses `x`, and `out`
        self.in_place = in_place  # where `out` may begin, counted from `x`, if the two overlap
        self.repeat: Launch | Replay | None = None  # a shortcut, set after the first launch
        self.now: Callable[[object, object], bool] | None = None  # runs it on NumPy arrays

    @property
    def bare_call(self) -> Native | None:
        """The one engine call that the plan consists of, if it does."""
        if self.writes and has_gaps(self.dtype):  # a NumPy `out` must be written field by field
            return None
        first, *others = self.plan.rounds
        alone = not (others or first.before or first.after or self.plan.scratch_bytes)
        return first.natives[0] if alone and self.plan.fusable else None


def rank_argument(name: str, value: Any, size: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; pass a rank from 0 to {size - 1}")
    if not 0 <= int(value) < size:
        raise ValueError(f"{name} is {value}; pass a rank from 0 to {size - 1}")
    return int(value)


def flag_argument(name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise TypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


class Cookbook:
    """Makes the recipes of one rank of one communicator."""

    def __init__(self, can: Capabilities, rank: int, size: int, *, check: bool) -> None:
        self.can, self.rank, self.size, self.check = can, rank, size, check

    def joined(self, shape: Shape, *, tiled: bool) -> Shape:
        """The shape of one block from each rank."""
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

    def _planner(
        self, name: str, op: Any, dtype: DType
    ) -> tuple[Planner, _ops.Reduction | None, int]:
        """A planner, the reduction if there is one, and the engine's elements in one of `dtype`."""
        reduction = _ops.resolve(op, dtype) if name in REDUCING else None
        element = reduction.type if reduction else carrier(dtype)
        planner = Planner(self.can, self.rank, self.size, element)
        return planner, reduction, dtype.itemsize // element.size

    def fixed(
        self,
        name: str,
        op: Any,
        peer: Any,
        variant: Any,
        shape: Shape,
        dtype: DType,
        *,
        deterministic: bool,
        shown: Signature | None = None,
    ) -> Recipe:
        """A call whose sizes follow from `shape`. `variant` is its `tiled` or `exclusive`."""
        transfer = name if name in ("send", "recv") else None
        if transfer or name in ("reduce", "broadcast", "gather", "scatter"):
            peer = rank_argument("peer" if transfer else "root", peer, self.size)
        variant = flag_argument("exclusive" if name == "scan" else "tiled", variant)
        planner, reduction, lanes = self._planner(name, op, dtype)

        out_shape, block, in_place = shape, shape, 0
        if name in ("all_gather", "gather"):
            out_shape = self.joined(shape, tiled=variant)
            in_place = -self.rank * math.prod(block) * dtype.itemsize
        elif name in ("reduce_scatter", "scatter"):
            out_shape = block = self._block(shape, tiled=variant)
            in_place = self.rank * math.prod(block) * dtype.itemsize
        elif name == "all_to_all":
            block = self._block(shape, tiled=True)
        count, root, detail = math.prod(block) * lanes, peer or 0, ""

        if transfer:
            x, out = (X, None) if name == "send" else (None, OUT)
            planner.launch([planner.moving(name, x, out, count, peer)])
        elif reduction is None:
            planner.move(name, X, OUT, count, root)
        elif name == "scan":
            planner.scan(count, reduction, _ops.identity(reduction, dtype) if variant else None)
            detail = "exclusive" if variant else ""
        else:
            planner.reduce(name, count, reduction, root, deterministic=deterministic)
            if deterministic and (reduction.type in FLOATS or reduction.type in COMPLEX_PARTS):
                detail = "deterministic"

        is_root = self.rank == root
        op_name = reduction.name if reduction else None
        return Recipe(
            shown or Signature(name, shape, dtype, op_name, peer, transfer, detail=detail),
            planner.plan(),
            shape,
            out_shape,
            dtype,
            check=self.check,
            reads=name != "recv" and (is_root or name not in ("broadcast", "scatter")),
            writes=name != "send" and (is_root or name not in ("reduce", "gather")),
            in_place=in_place,
        )

    def uneven(
        self,
        name: str,
        op: Any,
        root: int | None,
        shape: Shape,
        dtype: DType,
        sent: Sequence[int],
        received: Sequence[int],
        *,
        shown: Signature | None = None,
    ) -> Recipe:
        """A `_v` call. `sent` and `received` have a number of rows for each rank."""
        planner, reduction, lanes = self._planner(name, op, dtype)
        row = math.prod(shape[1:]) * lanes
        outgoing, incoming = ([rows * row for rows in counts] for counts in (sent, received))
        if reduction is None:
            planner.move_uneven(name.removesuffix("_v"), X, OUT, outgoing, incoming, root or 0)
        else:
            planner.reduce_uneven(outgoing, reduction)
        scatters = name in ("scatter_v", "reduce_scatter_v")
        rows = sent[self.rank] if scatters else sum(received)
        # Except in an all-to-all, every rank must have been given the same counts.
        detail = "" if name == "all_to_all_v" else f"counts={list(sent if scatters else received)}"
        op_name = reduction.name if reduction else None
        return Recipe(
            shown or Signature(name, shape, dtype, op_name, root, uneven=True, detail=detail),
            planner.plan(),
            shape,
            (rows, *shape[1:]),
            dtype,
            check=self.check,
            reads=name != "scatter_v" or self.rank == root,
            writes=name != "gather_v" or self.rank == root,
        )
