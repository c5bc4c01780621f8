"""The collectives that move equal blocks, and `redistribute`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Never, Unpack, overload

from numpy.typing import NDArray

from ..._arrays.trees import Tree
from ..._plans.calls import ALL_GATHER, ALL_TO_ALL, BROADCAST, GATHER, SCATTER
from ..call import call
from ..redistribute import redistribute
from .base import (
    Axis,
    Kept,
    KeptOrTree,
    Methods,
    Out,
    RootAndAxis,
    SameOrTree,
    Scalar,
    Slices,
    TwoAxes,
)


class Movements(Methods):
    @overload
    def broadcast(
        self, x: SameOrTree, *, root: int = 0, out: None = None, stream: Any = None
    ) -> SameOrTree: ...
    @overload
    def broadcast(
        self, x: Tree[Out], *, root: int = 0, out: None = None, stream: Any = None
    ) -> Out: ...
    @overload
    def broadcast(self, x: Any, *, root: int = 0, out: None = None, stream: Any = None) -> Any: ...
    @overload
    def broadcast(self, x: Any, *, root: int = 0, out: Tree[Out], stream: Any = None) -> Out: ...
    @overload
    def broadcast(self, x: Any, *, root: int = 0, out: Out, stream: Any = None) -> Out: ...
    def broadcast(
        self, x: Any, *misplaced: Never, root: int = 0, out: Any = None, stream: Any = None
    ) -> Any:
        """Give every rank a copy of the root's `x`, which may be a tree of arrays.

        All pass the same shape and dtype. Off the root, `x` may be None if `out` tells those.

            comm.broadcast(np.array([7, comm.rank]), root=1)  # [7, 1] on every rank
            comm.broadcast(weights, out=weights)              # a dict of arrays, in place
        """
        if misplaced:
            raise self._too_many("broadcast", misplaced)
        if x is None and root != self._state.rank:
            x = out
        return call(self._state, BROADCAST, (root,), x, out, stream)

    @overload
    def all_gather(
        self, x: KeptOrTree, *, out: None = None, **options: Unpack[Axis]
    ) -> KeptOrTree: ...
    @overload
    def all_gather(self, x: Tree[Out], *, out: None = None, **options: Unpack[Axis]) -> Out: ...
    @overload
    def all_gather(
        self, x: NDArray[Scalar], *, out: None = None, **options: Unpack[Axis]
    ) -> NDArray[Scalar]: ...
    @overload
    def all_gather(self, x: Any, *, out: None = None, **options: Unpack[Axis]) -> Any: ...
    @overload
    def all_gather(self, x: Any, *, out: Tree[Out], **options: Unpack[Axis]) -> Out: ...
    @overload
    def all_gather(self, x: Any, *, out: Out, **options: Unpack[Axis]) -> Out: ...
    def all_gather(
        self,
        x: Any,
        *misplaced: Never,
        axis: int = 0,
        tiled: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Give every rank `np.stack(xs, axis)`, or `np.concatenate(xs, axis)` if `tiled`.

        With `axis=0` the shape goes from `s` to `(size, *s)`, or tiled from `(m, *s)` to
        `(size * m, *s)`. `x` may be a tree of arrays.

            comm.all_gather(comm.rank)                            # [0, 1] on both of 2 ranks
            comm.all_gather(np.ones((3, 4)), axis=1, tiled=True)  # shape (3, 8)
        """
        if misplaced:
            raise self._too_many("all_gather", misplaced)
        return call(self._state, ALL_GATHER, (None, axis, tiled), x, out, stream)

    @overload
    def gather(
        self, x: KeptOrTree, *, out: None = None, **options: Unpack[RootAndAxis]
    ) -> KeptOrTree | None: ...
    @overload
    def gather(
        self, x: Tree[Out], *, out: None = None, **options: Unpack[RootAndAxis]
    ) -> Out | None: ...
    @overload
    def gather(
        self, x: NDArray[Scalar], *, out: None = None, **options: Unpack[RootAndAxis]
    ) -> NDArray[Scalar] | None: ...
    @overload
    def gather(self, x: Any, *, out: None = None, **options: Unpack[RootAndAxis]) -> Any: ...
    @overload
    def gather(self, x: Any, *, out: Tree[Out], **options: Unpack[RootAndAxis]) -> Out | None: ...
    @overload
    def gather(self, x: Any, *, out: Out, **options: Unpack[RootAndAxis]) -> Out | None: ...
    def gather(
        self,
        x: Any,
        *misplaced: Never,
        root: int = 0,
        axis: int = 0,
        tiled: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """As `all_gather` on `root`. The other ranks get None, and their `out` is left alone.

        With `axis=0` the shape goes from `s` to `(size, *s)`, or tiled from `(m, *s)` to
        `(size * m, *s)`. `x` may be a tree of arrays.

            comm.gather(comm.rank)  # of 2 ranks: [0, 1] on rank 0, None on rank 1
        """
        if misplaced:
            raise self._too_many("gather", misplaced)
        return call(self._state, GATHER, (root, axis, tiled), x, out, stream)

    @overload
    def scatter(
        self, x: KeptOrTree, *, out: None = None, **options: Unpack[RootAndAxis]
    ) -> KeptOrTree: ...
    @overload
    def scatter(self, x: Tree[Out], *, out: None = None, **options: Unpack[RootAndAxis]) -> Out: ...
    @overload
    def scatter(
        self, x: NDArray[Scalar], *, out: None = None, **options: Unpack[RootAndAxis]
    ) -> NDArray[Scalar]: ...
    @overload
    def scatter(self, x: Any, *, out: None = None, **options: Unpack[RootAndAxis]) -> Any: ...
    @overload
    def scatter(self, x: Any, *, out: Tree[Out], **options: Unpack[RootAndAxis]) -> Out: ...
    @overload
    def scatter(self, x: Any, *, out: Out, **options: Unpack[RootAndAxis]) -> Out: ...
    def scatter(
        self,
        x: Any,
        *misplaced: Never,
        root: int = 0,
        axis: int = 0,
        tiled: bool = False,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Give rank r index r of `axis` of the root's `x`, or the r-th equal block if `tiled`.

        With `axis=0` the shape goes from `(size, *s)` to `s`, or tiled from `(size * m, *s)` to
        `(m, *s)`. Off the root, `x` gives only the shape and dtype, and may be None if `out` does.
        Both may be trees of arrays.

            comm.scatter(np.arange(4), tiled=True)  # of 2 ranks: [0, 1] on rank 0, [2, 3] on rank 1
        """
        if misplaced:
            raise self._too_many("scatter", misplaced)
        return call(self._state, SCATTER, (root, axis, tiled), x, out, stream)

    @overload
    def all_to_all(self, x: Kept, *, out: None = None, **options: Unpack[TwoAxes]) -> Kept: ...
    @overload
    def all_to_all(
        self, x: NDArray[Scalar], *, out: None = None, **options: Unpack[TwoAxes]
    ) -> NDArray[Scalar]: ...
    @overload
    def all_to_all(self, x: Any, *, out: None = None, **options: Unpack[TwoAxes]) -> Any: ...
    @overload
    def all_to_all(self, x: Any, *, out: Out, **options: Unpack[TwoAxes]) -> Out: ...
    def all_to_all(
        self,
        x: Any,
        *misplaced: Never,
        split_axis: int = 0,
        concat_axis: int = 0,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Cut `split_axis` into equal blocks, one for each rank, and join those that arrive.

        They are joined along `concat_axis` in rank order. So the shape is divided by `size` on the
        one axis, and multiplied by it on the other.

            rows = np.ones((4, 8))                              # of an 8 x 8 matrix on 2 ranks
            comm.all_to_all(rows, split_axis=1, concat_axis=0)  # its columns: shape (8, 4)
        """
        if misplaced:
            raise self._too_many("all_to_all", misplaced)
        return call(self._state, ALL_TO_ALL, (split_axis, concat_axis), x, out, stream)

    @overload
    def redistribute(
        self,
        x: Kept,
        shape: int | Sequence[int],
        *,
        have: Slices | None,
        want: Slices,
        out: None = None,
        stream: Any = None,
    ) -> Kept: ...
    @overload
    def redistribute(
        self,
        x: NDArray[Scalar],
        shape: int | Sequence[int],
        *,
        have: Slices | None,
        want: Slices,
        out: None = None,
        stream: Any = None,
    ) -> NDArray[Scalar]: ...
    @overload
    def redistribute(
        self,
        x: Any,
        shape: int | Sequence[int],
        *,
        have: Slices | None,
        want: Slices | None,
        out: None = None,
        stream: Any = None,
    ) -> Any: ...
    @overload
    def redistribute(
        self,
        x: Any,
        shape: int | Sequence[int],
        *,
        have: Slices | None,
        want: Slices | None,
        out: Out,
        stream: Any = None,
    ) -> Out: ...
    def redistribute(
        self,
        x: Any,
        shape: int | Sequence[int],
        *,
        have: Slices | None,
        want: Slices | None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """Give each rank `whole[want]`, where `whole` has `shape` and its `x` is `whole[have]`.

        `have` and `want` are slices of step 1, or None for nothing; then `x`, or the result, is
        None. They may be uneven, empty or overlap, and the lowest rank that has an element supplies
        it. It first blocks to exchange them, which `prepare` does only once.

            rows, columns = np.s_[4 * r : 4 * r + 4], np.s_[:, 3 * r : 3 * r + 3]  # r = comm.rank
            comm.redistribute(np.ones((4, 6)), (8, 6), have=rows, want=columns)    # shape (8, 3)
        """
        return redistribute(self._state, x, shape, have, want, out, stream)
