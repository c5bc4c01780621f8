"""The collectives that combine the ranks' elements."""

from __future__ import annotations

from typing import Any, Never, Unpack, overload

from numpy.typing import NDArray

from ..._arrays.trees import Tree
from ..._plans.calls import ALL_REDUCE, BARRIER, REDUCE, REDUCE_SCATTER, SCAN
from ..._plans.ops import OpLike
from ..call import call
from ..work import finish_all
from .base import Average, Axis, Exclusive, KeptOrTree, Methods, Out, Root, Same, SameOrTree, Scalar


class Reductions(Methods):
    @overload
    def all_reduce(self, x: int, op: Average, *, out: None = None, stream: Any = None) -> float: ...
    @overload
    def all_reduce(
        self, x: SameOrTree, op: OpLike = "sum", *, out: None = None, stream: Any = None
    ) -> SameOrTree: ...
    @overload
    def all_reduce(
        self, x: Tree[Out], op: OpLike = "sum", *, out: None = None, stream: Any = None
    ) -> Out: ...
    @overload
    def all_reduce(
        self, x: Any, op: OpLike = "sum", *, out: None = None, stream: Any = None
    ) -> Any: ...
    @overload
    def all_reduce(
        self, x: Any, op: OpLike = "sum", *, out: Tree[Out], stream: Any = None
    ) -> Out: ...
    @overload
    def all_reduce(self, x: Any, op: OpLike = "sum", *, out: Out, stream: Any = None) -> Out: ...
    def all_reduce(self, x: Any, op: OpLike = "sum", *, out: Any = None, stream: Any = None) -> Any:
        """Reduce the ranks' `x` element by element, and give every rank the result.

        The result has the shape and dtype of `x`, which may be a tree of arrays. A Python number
        gives a Python number, and ints never wrap.
        `op` is "sum", "prod", "max", "min", "avg", "and", "or", "xor", a NumPy ufunc such as
        `np.fmax`, `premul_sum(scale)` or `native(op)`. "max" and "min" propagate NaN.

            comm.all_reduce(np.array([1, comm.rank]))  # [2, 1] on both of 2 ranks
            comm.all_reduce(grads, "avg", out=grads)   # a dict of arrays, in place
        """
        return call(self._state, ALL_REDUCE, (op,), x, out, stream)

    @overload
    def reduce(
        self, x: int, op: Average, *, out: None = None, **options: Unpack[Root]
    ) -> float | None: ...
    @overload
    def reduce(
        self, x: SameOrTree, op: OpLike = "sum", *, out: None = None, **options: Unpack[Root]
    ) -> SameOrTree | None: ...
    @overload
    def reduce(
        self, x: Tree[Out], op: OpLike = "sum", *, out: None = None, **options: Unpack[Root]
    ) -> Out | None: ...
    @overload
    def reduce(
        self, x: Any, op: OpLike = "sum", *, out: None = None, **options: Unpack[Root]
    ) -> Any: ...
    @overload
    def reduce(
        self, x: Any, op: OpLike = "sum", *, out: Tree[Out], **options: Unpack[Root]
    ) -> Out | None: ...
    @overload
    def reduce(
        self, x: Any, op: OpLike = "sum", *, out: Out, **options: Unpack[Root]
    ) -> Out | None: ...
    def reduce(
        self,
        x: Any,
        op: OpLike = "sum",
        *misplaced: Never,
        root: int = 0,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """As `all_reduce` on `root`. The other ranks get None, and their `out` is left alone.

        The result has the shape and dtype of `x`, which may be a tree of arrays. A Python number
        gives a Python number, and ints never wrap.
        `op` is "sum", "prod", "max", "min", "avg", "and", "or", "xor", a NumPy ufunc such as
        `np.fmax`, `premul_sum(scale)` or `native(op)`. "max" and "min" propagate NaN.

            comm.reduce(np.array([1, comm.rank]))  # of 2 ranks: [2, 1] on rank 0, None on rank 1
        """
        if misplaced:
            raise self._too_many("reduce", misplaced)
        return call(self._state, REDUCE, (op, root), x, out, stream)

    @overload
    def reduce_scatter(
        self, x: KeptOrTree, op: OpLike = "sum", *, out: None = None, **options: Unpack[Axis]
    ) -> KeptOrTree: ...
    @overload
    def reduce_scatter(
        self, x: Tree[Out], op: OpLike = "sum", *, out: None = None, **options: Unpack[Axis]
    ) -> Out: ...
    @overload
    def reduce_scatter(
        self, x: NDArray[Scalar], op: OpLike = "sum", *, out: None = None, **options: Unpack[Axis]
    ) -> NDArray[Scalar]: ...
    @overload
    def reduce_scatter(
        self, x: Any, op: OpLike = "sum", *, out: None = None, **options: Unpack[Axis]
    ) -> Any: ...
    @overload
    def reduce_scatter(
        self, x: Any, op: OpLike = "sum", *, out: Tree[Out], **options: Unpack[Axis]
    ) -> Out: ...
    @overload
    def reduce_scatter(
        self, x: Any, op: OpLike = "sum", *, out: Out, **options: Unpack[Axis]
    ) -> Out: ...
    def reduce_scatter(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        axis: int = 0,
        tiled: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Reduce `x`, and give rank r index r of `axis`, or the r-th equal block if `tiled`.

        With `axis=0` the shape goes from `(size, *s)` to `s`, or tiled from `(size * m, *s)` to
        `(m, *s)`. `x` may be a tree of arrays.
        `op` is "sum", "prod", "max", "min", "avg", "and", "or", "xor", a NumPy ufunc such as
        `np.fmax`, `premul_sum(scale)` or `native(op)`. "max" and "min" propagate NaN.

            comm.reduce_scatter(np.ones((3, 8)), axis=1, tiled=True)  # (3, 4) on each of 2 ranks
        """
        return call(self._state, REDUCE_SCATTER, (op, axis, tiled), x, out, stream)

    @overload
    def scan(
        self, x: int, op: Average, *, out: None = None, **options: Unpack[Exclusive]
    ) -> float: ...
    @overload
    def scan(
        self, x: Same, op: OpLike = "sum", *, out: None = None, **options: Unpack[Exclusive]
    ) -> Same: ...
    @overload
    def scan(
        self, x: Any, op: OpLike = "sum", *, out: None = None, **options: Unpack[Exclusive]
    ) -> Any: ...
    @overload
    def scan(
        self, x: Any, op: OpLike = "sum", *, out: Out, **options: Unpack[Exclusive]
    ) -> Out: ...
    def scan(
        self,
        x: Any,
        op: OpLike = "sum",
        *,
        exclusive: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Give rank r the reduction over ranks 0 to r, or to r - 1 if `exclusive`.

        The result has the shape and dtype of `x`. An exclusive scan gives rank 0 the identity.
        `op` is "sum", "prod", "max", "min", "avg", "and", "or", "xor", a NumPy ufunc such as
        `np.fmax`, `premul_sum(scale)` or `native(op)`. "max" and "min" propagate NaN.

            offset = comm.scan(len(rows), exclusive=True)  # how many rows the lower ranks have
        """
        return call(self._state, SCAN, (op, exclusive), x, out, stream)

    def barrier(self) -> None:
        """Block until every rank has arrived, and this communicator's earlier calls are over."""
        state = self._state
        call(state, BARRIER, (), None)
        if state.unfinished:
            finish_all(state.unfinished)
