"""The collectives in which ranks have different numbers of rows, which are indices of axis 0."""

from __future__ import annotations

from typing import Any, Never, Unpack, overload

from numpy.typing import NDArray

from ..._plans.calls import ALL_GATHER_V, ALL_TO_ALL_V, GATHER_V, REDUCE_SCATTER_V, SCATTER_V
from ..._plans.ops import OpLike
from ..call import call
from ..uneven import gather_rows
from .base import Counts, Kept, Methods, Out, RecvCounts, Root, RootAndRecvCounts, Scalar


class Rows(Methods):
    @overload
    def all_gather_v(
        self, x: Kept, *, out: None = None, **options: Unpack[RecvCounts]
    ) -> tuple[Kept, Counts]: ...
    @overload
    def all_gather_v(
        self, x: NDArray[Scalar], *, out: None = None, **options: Unpack[RecvCounts]
    ) -> tuple[NDArray[Scalar], Counts]: ...
    @overload
    def all_gather_v(
        self, x: Any, *, out: None = None, **options: Unpack[RecvCounts]
    ) -> tuple[Any, Counts]: ...
    @overload
    def all_gather_v(
        self, x: Any, *, out: Out, **options: Unpack[RecvCounts]
    ) -> tuple[Out, Counts]: ...
    def all_gather_v(
        self,
        x: Any,
        *misplaced: Never,
        recv_counts: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> tuple[Any, Any]:
        """Join the ranks' `x` along axis 0. Returns the array, and each rank's number of rows.

        The shape goes from `(m, *s)` to `(sum of all m, *s)`. It first blocks to exchange those
        numbers, unless every rank passes them as `recv_counts`. In that exchange, an empty list
        takes the dtype and the `s` of the other ranks.

            comm.all_gather_v(np.arange(comm.rank + 1))  # ([0, 0, 1], [1, 2]) on both of 2 ranks
        """
        if misplaced:
            raise self._too_many("all_gather_v", misplaced)
        return gather_rows(self._state, ALL_GATHER_V, None, x, None, recv_counts, out, stream)

    @overload
    def gather_v(
        self, x: Kept, *, out: None = None, **options: Unpack[RootAndRecvCounts]
    ) -> tuple[Kept | None, Counts | None]: ...
    @overload
    def gather_v(
        self, x: NDArray[Scalar], *, out: None = None, **options: Unpack[RootAndRecvCounts]
    ) -> tuple[NDArray[Scalar] | None, Counts | None]: ...
    @overload
    def gather_v(
        self, x: Any, *, out: None = None, **options: Unpack[RootAndRecvCounts]
    ) -> tuple[Any, Counts | None]: ...
    @overload
    def gather_v(
        self, x: Any, *, out: Out, **options: Unpack[RootAndRecvCounts]
    ) -> tuple[Out | None, Counts | None]: ...
    def gather_v(
        self,
        x: Any,
        *misplaced: Never,
        root: int = 0,
        recv_counts: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> tuple[Any, Any]:
        """As `all_gather_v` on `root`. The other ranks get `(None, None)`.

        The shape goes from `(m, *s)` to `(sum of all m, *s)`.

            rows, counts = comm.gather_v(np.arange(comm.rank + 1))
        """
        if misplaced:
            raise self._too_many("gather_v", misplaced)
        return gather_rows(self._state, GATHER_V, root, x, None, recv_counts, out, stream)

    @overload
    def all_to_all_v(
        self, x: Kept, counts: Any, *, out: None = None, **options: Unpack[RecvCounts]
    ) -> tuple[Kept, Counts]: ...
    @overload
    def all_to_all_v(
        self, x: NDArray[Scalar], counts: Any, *, out: None = None, **options: Unpack[RecvCounts]
    ) -> tuple[NDArray[Scalar], Counts]: ...
    @overload
    def all_to_all_v(
        self, x: Any, counts: Any, *, out: None = None, **options: Unpack[RecvCounts]
    ) -> tuple[Any, Counts]: ...
    @overload
    def all_to_all_v(
        self, x: Any, counts: Any, *, out: Out, **options: Unpack[RecvCounts]
    ) -> tuple[Out, Counts]: ...
    def all_to_all_v(
        self, x: Any, counts: Any, *, recv_counts: Any = None, out: Any = None, stream: Any = None
    ) -> tuple[Any, Any]:
        """Send rank r the next `counts[r]` rows. Returns the rows received, and how many from each.

        The shape goes from `(sum(counts), *s)` to `(sum(recv_counts), *s)`. It first blocks to
        exchange the counts, unless every rank passes `recv_counts`.

            rows, counts = comm.all_to_all_v(np.arange(3), [1, 2])  # rank 1 of 2 gets [1, 2, 1, 2]
        """
        return gather_rows(self._state, ALL_TO_ALL_V, None, x, counts, recv_counts, out, stream)

    @overload
    def scatter_v(
        self, x: Kept, counts: Any, *, out: None = None, **options: Unpack[Root]
    ) -> Kept: ...
    @overload
    def scatter_v(
        self, x: NDArray[Scalar], counts: Any, *, out: None = None, **options: Unpack[Root]
    ) -> NDArray[Scalar]: ...
    @overload
    def scatter_v(
        self, x: Any, counts: Any, *, out: None = None, **options: Unpack[Root]
    ) -> Any: ...
    @overload
    def scatter_v(self, x: Any, counts: Any, *, out: Out, **options: Unpack[Root]) -> Out: ...
    def scatter_v(
        self,
        x: Any,
        counts: Any,
        *misplaced: Never,
        root: int = 0,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Give rank r the next `counts[r]` rows of the root's `x`. All pass the same `counts`.

        The shape goes from `(sum(counts), *s)` to `(counts[rank], *s)`. Off the root, `x` gives
        only the dtype and a row's shape, and may be None if `out` does.

            comm.scatter_v(np.arange(3), [1, 2])  # [0] on rank 0, [1, 2] on rank 1
        """
        if misplaced:
            raise self._too_many("scatter_v", misplaced)
        return call(self._state, SCATTER_V, (root, counts), x, out, stream)

    @overload
    def reduce_scatter_v(
        self, x: Kept, counts: Any, op: OpLike = "sum", *, out: None = None, stream: Any = None
    ) -> Kept: ...
    @overload
    def reduce_scatter_v(
        self,
        x: NDArray[Scalar],
        counts: Any,
        op: OpLike = "sum",
        *,
        out: None = None,
        stream: Any = None,
    ) -> NDArray[Scalar]: ...
    @overload
    def reduce_scatter_v(
        self, x: Any, counts: Any, op: OpLike = "sum", *, out: None = None, stream: Any = None
    ) -> Any: ...
    @overload
    def reduce_scatter_v(
        self, x: Any, counts: Any, op: OpLike = "sum", *, out: Out, stream: Any = None
    ) -> Out: ...
    def reduce_scatter_v(
        self, x: Any, counts: Any, op: OpLike = "sum", *, out: Any = None, stream: Any = None
    ) -> Any:
        """Reduce `x`, and give rank r the next `counts[r]` rows. All pass the same `counts`.

        The shape goes from `(sum(counts), *s)` to `(counts[rank], *s)`.
        `op` is "sum", "prod", "max", "min", "avg", "and", "or", "xor", a NumPy ufunc such as
        `np.fmax`, `premul_sum(scale)` or `native(op)`. "max" and "min" propagate NaN.

            comm.reduce_scatter_v(np.arange(3), [1, 2])  # [0] on rank 0, [2, 4] on rank 1
        """
        return call(self._state, REDUCE_SCATTER_V, (op, counts), x, out, stream)
