"""`Grid`: a communicator's ranks laid out along axes, and the halo exchange between them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Literal, NoReturn, Protocol, Self, TypeVar

import numpy as np

from .._errors import describe_mismatch
from .._plans.arguments import axis_argument, flag_argument, integer_argument, shape_argument
from .._plans.buckets import digest_of
from .._plans.calls import Collective, Planned, Request
from .._plans.dtypes import Shape, plain, spelling
from .._plans.halos import Field, halo_plan, halo_tree_plan
from .._plans.overlap import Operand
from .._plans.signature import Signature
from . import prepared
from .call import blaming, call, gather_own
from .group import refuse_in_group
from .state import CommState

MOST_AXES = 8  # a halo has 3 ** axes - 1 parts


class _Closable(Protocol):
    def close(self) -> None: ...
    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...


Line = TypeVar("Line", bound=_Closable)  # a Communicator, whose module imports this one


def _even_factors(product: int, count: int, largest: int) -> tuple[int, ...] | None:
    """So many falling factors, with the first as small as it can be, and then the second."""
    if not count:
        return () if product == 1 else None
    for factor in range(1, min(product, largest) + 1):
        fits = product % factor == 0 and factor**count >= product
        if fits and (rest := _even_factors(product // factor, count - 1, factor)) is not None:
            return (factor, *rest)
    return None


def fitted_shape(given: Any, size: int) -> Shape:
    shape = shape_argument("shape", given, least=-1)
    if not 1 <= len(shape) <= MOST_AXES or 0 in shape:
        raise ValueError(f"shape is {shape}; pass 1 to {MOST_AXES} lengths, each positive or -1")
    rest, left_over = divmod(size, abs(math.prod(shape)))
    factors = None if left_over else _even_factors(rest, shape.count(-1), rest)
    if factors is None:
        raise ValueError(
            f"shape {shape} does not fit {size} ranks; make its product {size}, or pass -1 for an "
            "axis that is to be filled in"
        )
    filling = iter(factors)
    return tuple([next(filling) if length == -1 else length for length in shape])


def _per_axis(name: str, value: Any, ndim: int, check: Callable[[str, Any], Any]) -> Any:
    several = isinstance(value, list | tuple) or getattr(value, "ndim", None)
    if several and len(value) != ndim:
        raise ValueError(f"{name} is {value!r}; pass one value, or one for each of {ndim} axes")
    return tuple([check(name, each) for each in (value if several else [value] * ndim)])


def _axes_argument(value: Any, ndim: int) -> Shape:
    axes = tuple(value) if isinstance(value, Sequence) or getattr(value, "ndim", None) else (value,)
    if len(axes) != ndim:
        raise ValueError(f"axes is {value!r}; pass an axis of u for each of the grid's {ndim} axes")
    return tuple([integer_argument("an axis", axis) for axis in axes])


def _spell(shape: Shape, periodic: Sequence[bool]) -> str:
    return f"grid={shape}, periodic={tuple(map(int, periodic))}"


def _neighbour(
    rank: int, shape: Shape, periodic: Sequence[bool], direction: Sequence[int]
) -> int | None:
    found, coords = 0, map(int, np.unravel_index(rank, shape))
    for at, way, length, wraps in zip(coords, direction, shape, periodic, strict=True):
        if not (wraps or 0 <= at + way < length):
            return None
        found = found * length + (at + way) % length
    return found


def _field(u: Operand, grid: Shape, widths: Shape, axes: Sequence[int] | None) -> Field:
    plain(u.dtype)  # NumPy makes a scalar of any object, and that is the better complaint
    if len(u.shape) < len(grid):
        raise ValueError(f"u has shape {u.shape}, but needs the grid's {len(grid)} axes at least")
    why = f"u has shape {u.shape}"
    cut = [axis_argument("an axis", axis, len(u.shape), why) for axis in axes or range(len(grid))]
    if len(set(cut)) < len(cut):
        raise ValueError(f"axes is {axes}, which names an axis twice; pass {len(grid)} that differ")
    for axis, layers, ranks in zip(cut, widths, grid, strict=True):
        # A neighbour's ghosts come from this block alone. Its own may take it several times.
        if u.shape[axis] < (least := 2 * layers + (layers if ranks > 1 else min(layers, 1))):
            raise ValueError(
                f"{why}, so on axis {axis} a halo of width {layers} is wider than the block inside "
                f"it; that axis needs a length of {least} at least"
            )
    return Field(u, cut, widths)


def _spell_field(field: Field, grid: Shape) -> str:
    """Blocks may differ between ranks, but not on the axes that the grid leaves whole."""
    cut = [axis for axis, ranks in zip(field.axes, grid, strict=True) if ranks > 1]
    lengths = ["*" if axis in cut else str(n) for axis, n in enumerate(field.u.shape)]
    usual = list(field.axes) == list(range(len(grid)))
    return f"axes={tuple(field.axes)}, " * (not usual) + f"blocks of ({', '.join(lengths)})"


def plan_exchange(
    request: Request, grid: Shape, periodic: Sequence[bool], width: Any, axes: Any
) -> Planned:
    plans, widths = request.plans, _per_axis("width", width, len(grid), integer_argument)
    if min(widths) < 0:
        raise ValueError(f"width is {width}; pass a number of layers, which may be 0")
    if axes is not None:
        axes = _axes_argument(axes, len(grid))
    toward = partial(_neighbour, plans.rank, grid, periodic)

    if request.tree is None:
        field = _field(request.array(), grid, widths, axes)
        detail = f"width={widths}, {_spell_field(field, grid)}, {_spell(grid, periodic)}"
        shown = Signature("exchange", dtype=plain(field.u.dtype), detail=detail)
        return halo_plan(plans, shown, field, toward)

    fields, outline = {}, [(path, what, what) for path, what in request.tree.others.items()]
    for (path, _, dtype), u in zip(request.leaves(), request.tree.arrays, strict=True):
        try:
            fields[path] = _field(u, grid, widths, axes)
        except (TypeError, ValueError) as error:
            error.args = (f"u{path}: {error}",)
            raise
        blocks, dtype = _spell_field(fields[path], grid), plain(dtype)
        outline.append((path, repr((blocks, spelling(dtype))), f"{blocks} and dtype {dtype}"))
    outline.sort()
    detail = f"width={widths}, {_spell(grid, periodic)}, tree of {len(fields)} arrays"
    shown = Signature("exchange", detail=f"{detail} #{digest_of(outline)}")
    return halo_tree_plan(plans, shown, fields, outline, toward)


EXCHANGE = Collective("exchange", plan_exchange, takes_trees=True)


class BaseGrid(Generic[Line]):
    """All of `pynccl.Grid`, but for the type of its communicators."""

    def __init__(
        self, state: CommState, shape: Any, periodic: Any, split: Callable[[int], Line]
    ) -> None:
        if not isinstance(state, CommState):
            raise TypeError("Grid is not made directly; use comm.grid()")
        with blaming(state, "grid"):
            state.ensure_ready("grid")
            refuse_in_group("it must ask the other ranks before it can return")
            self._shape = fitted_shape(shape, state.size)
            self._periodic = _per_axis("periodic", periodic, len(self._shape), flag_argument)
        self._state, self._closed = state, False
        self._coords = tuple(map(int, np.unravel_index(state.rank, self._shape)))
        self._compare()
        # Made now, since a split needs every rank, and `along` may be called by only some.
        self._lines: list[Line] = []
        with contextlib.ExitStack() as made:
            for axis, at in enumerate(self._coords):
                first = state.rank - at * math.prod(self._shape[axis + 1 :])
                self._lines.append(made.push(split(first)))  # type: ignore[type-var]
            made.pop_all()

    def _compare(self) -> None:
        state, mine = self._state, np.array(_spell(self._shape, self._periodic).encode(), "S128")
        texts = [text.decode() for text in gather_own(state, mine, Signature("grid"))]
        if len(set(texts)) > 1:
            what = "the ranks asked for different grids"
            state.raise_mismatch(describe_mismatch(texts, state.names, what=what), "grid")

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each axis."""
        return self._shape

    @property
    def coords(self) -> tuple[int, ...]:
        """This rank's place. Ranks lie in row-major order."""
        return self._coords

    def _axis(self, axis: Any) -> int:
        return axis_argument("axis", axis, len(self._shape), f"the grid has shape {self._shape}")

    def neighbors(self, axis: int) -> tuple[int | None, int | None]:
        """The lower and the upper neighbour on an axis; None past an edge that is not periodic."""
        unit = np.eye(len(self._shape), dtype=int)[self._axis(axis)]
        toward = partial(_neighbour, self._state.rank, self._shape, self._periodic)
        return toward((-unit).tolist()), toward(unit.tolist())

    def along(self, axis: int) -> Line:
        """The communicator of the ranks that differ from this one only on that axis.

        This rank is number `coords[axis]` in it. It is closed with the grid.
        """
        return self._lines[self._axis(axis)]

    def block(self, shape: int | Sequence[int]) -> tuple[slice, ...]:
        """This rank's slices of an array of that shape, one for each of its axes.

        The first axes are cut as `np.array_split` cuts them, and further ones are left whole.
        """
        lengths = shape_argument("shape", shape)
        if len(lengths) < len(self._shape):
            raise ValueError(f"shape is {lengths}, but the grid has {len(self._shape)} axes to cut")
        slices = [slice(0, length) for length in lengths]
        for axis, (at, parts) in enumerate(zip(self._coords, self._shape, strict=True)):
            each, extra = divmod(lengths[axis], parts)
            slices[axis] = slice(*(index * each + min(index, extra) for index in (at, at + 1)))
        return tuple(slices)

    def exchange(
        self,
        u: Any,
        width: int | Sequence[int] = 1,
        *,
        axes: int | Sequence[int] | None = None,
        stream: Any = None,
    ) -> None:
        """Fill the ghost cells of `u` from the neighbours' blocks, corners included.

        `u` is this rank's block with `width` more layers on each side of each axis that the grid
        cuts, or a tree of such blocks. `axes` names those axes of `u`; by default they are its
        first. Ghosts past an edge that is not periodic are left alone. Every rank calls it, with
        the same width, axes and dtype, and neighbours' blocks must fit side by side.
        It reads only the layers that it sends and writes only ghosts, so after a group
        with `wait=False` the rest of `u` may be updated meanwhile.

            u = np.pad(whole[grid.block(whole.shape)], 1)
            grid.exchange(u)
        """
        if self._closed:
            with blaming(self._state, "exchange"):
                raise ValueError("the grid is closed; make a new one with comm.grid")
        call(self._state, EXCHANGE, (self._shape, self._periodic, width, axes), u, u, stream)

    def prepare(self, name: Literal["exchange"], *args: Any, **options: Any) -> Callable[[], None]:
        """As `Communicator.prepare`, for `exchange`."""
        if name != "exchange":
            raise ValueError(f"prepare: name is {name!r}; a grid can prepare only 'exchange'")
        return prepared.prepare(self.exchange, args, options)

    def close(self) -> None:
        """Close the communicators of `along`. The grid's own communicator stays open."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        self._closed = True
        with contextlib.ExitStack() as closing:  # all of them, even if one raises
            for line in self._lines:
                closing.callback(line.__exit__, kind, error, traceback)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Grid cannot be pickled or copied; each rank makes its own")

    def __repr__(self) -> str:
        status = ", closed" * self._closed
        return f"<Grid: rank {self._state.rank} at {self._coords} of {self._shape}{status}>"
