"""Views: the bytes of a part of an array, in order. Two views of one shape make a strided copy."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from .dtypes import Shape
from .overlap import Operand
from .steps import Box, Place

Region: TypeAlias = tuple[tuple[int, int], ...]  # a start and a stop on each axis


def shape_of(region: Region) -> Shape:
    return tuple([stop - start for start, stop in region])


def _c_strides(shape: Shape) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


class View(NamedTuple):
    """Its last axis is the bytes of an element, and has stride 1."""

    place: Place
    shape: Shape
    strides: Shape

    @classmethod
    def whole(cls, place: Place, shape: Shape) -> View:
        """A C-contiguous array."""
        return cls(place, shape, _c_strides(shape))

    @classmethod
    def of(cls, place: Place, array: Operand) -> View:
        """An array in any layout."""
        shape = (*array.shape, array.dtype.itemsize)
        return cls(place, shape, (*array.strides, 1) if array.strides else _c_strides(shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, _c_strides(self.shape), strict=True)
        return all(length == 1 or stride == dense for length, stride, dense in pairs)

    def part(self, region: Region) -> View:
        """A region of the first axes, and all of the others."""
        offset = sum(
            start * stride for (start, _), stride in zip(region, self.strides, strict=False)
        )
        shape = shape_of(region) + self.shape[len(region) :]
        return View(self.place.plus(offset), shape, self.strides)

    def window(self, start: int, stop: int) -> Iterator[View]:
        """Its bytes from `start` to `stop`, as at most two views for each axis."""
        start, stop = max(start, 0), min(stop, self.nbytes)
        if start >= stop:
            return
        row = self.nbytes // self.shape[0]
        first, last = -(-start // row), stop // row  # of the rows that are wholly inside
        if start < first * row:
            yield from self._row(first - 1).window(start % row, stop - (first - 1) * row)
        if first < last:
            yield self.part(((first, last),))
        if first <= last and stop > last * row:
            yield from self._row(last).window(0, stop % row)

    def _row(self, index: int) -> View:
        return View(self.place.plus(index * self.strides[0]), self.shape[1:], self.strides[1:])


def window(views: Sequence[View], start: int, stop: int) -> list[View]:
    """The same for the bytes of several views, one after another."""
    found: list[View] = []
    for view in views:
        found += view.window(start, stop)
        start, stop = start - view.nbytes, stop - view.nbytes
    return found


def box(target: View, source: View) -> Box:
    """The copy between two views of one shape, with as few axes as will do.

    The axes with the shortest strides go innermost, which follows memory in any layout.
    """
    axes = [(1, 1, 1)]
    given = zip(target.shape[::-1], target.strides[::-1], source.strides[::-1], strict=True)
    for axis in sorted(given, key=lambda axis: max(abs(axis[1]), abs(axis[2]))):
        (length, to, source_stride), (inner, inner_to, inner_source) = axis, axes[-1]
        if (to, source_stride) == (inner * inner_to, inner * inner_source):
            axes[-1] = inner * length, inner_to, inner_source
        elif length != 1:
            axes.append(axis)
    # In a transpose, the next pass should complete the cache lines that the last one has begun.
    outer = sorted(axes[2:], key=lambda axis: min(abs(axis[1]), abs(axis[2])))
    return Box(target.place, source.place, axes[0][0], (*axes[1:2], *outer))


def packing(place: Place, views: Sequence[View]) -> Iterator[Box]:
    """The copies that put the views back to back at `place`."""
    for view in views:
        yield box(View.whole(place, view.shape), view)
        place = place.plus(view.nbytes)


def paired(boxes: Sequence[Box]) -> list[Box]:
    """The same copies, with two as one wherever they take turns along the same rows of an array.

    Opposite faces of a block, at the two ends of each row, are then reached in one pass.
    """
    found: list[Box] = []
    single: dict[object, int] = {}  # the latest box of each form that has no partner
    for each in boxes:
        target, source, run, axes = each
        form = target._replace(offset=0), source._replace(offset=0), run, axes
        if len(axes) > 1 and (index := single.pop(form, None)) is not None:
            first = found[index]
            to, away = target.offset - first.target.offset, source.offset - first.source.offset
            if abs(to) < abs(axes[0][1]) or abs(away) < abs(axes[0][2]):
                found[index] = first._replace(axes=((2, to, away), *axes))
                continue
        single[form] = len(found)
        found.append(each)
    return found


def reverse(copy: Box) -> Box:
    axes = tuple([(length, source, to) for length, to, source in copy.axes])
    return Box(copy.source, copy.target, copy.run, axes)
