"""Copies between regions of an array in any layout, and a buffer that has them back to back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from .._glue import Buffer, Task
from .._plans.dtypes import NDArray
from .._plans.plan import Plan
from .._plans.steps import OUT, Round, Steps, Strided, X
from .._plans.views import Region, View, packing, reverse
from .._streams.queue import Queue
from . import copies, records


def _pairs(array: NDArray, regions: tuple[Region, ...], packed: NDArray) -> Iterator[list[NDArray]]:
    start = 0
    for key in _keys(regions):
        part = array[key]
        yield [part, packed[start : start + part.size].reshape(part.shape)]
        start += part.size


@functools.lru_cache(256)
def _keys(regions: tuple[Region, ...]) -> list[tuple[slice, ...]]:
    return [tuple(slice(*ends) for ends in region) for region in regions]


def pack(packed: NDArray, array: NDArray, regions: tuple[Region, ...]) -> None:
    for part, stretch in _pairs(array, regions, packed):
        records.assign(stretch, part, new=True)


def unpack(array: NDArray, regions: tuple[Region, ...], packed: NDArray) -> None:
    for part, stretch in _pairs(array, regions, packed):
        records.assign(part, stretch)


@functools.lru_cache(256)
def _copying(regions: tuple[Region, ...], whole: View, packs: bool) -> Plan:
    boxes = packing(OUT if packs else X, list(map(whole.part, regions)))
    return Plan(Steps([Round([Strided(tuple(boxes if packs else map(reverse, boxes)))])]))


def queue_copy(
    target: Buffer,
    source: Buffer,
    regions: tuple[Region, ...],
    queue: Queue,
    launch: Callable[..., Task],
) -> Task:
    """Queue a pack if `source` is the one that has strides, and an unpack if `target` is."""
    packs = source.strides is not None
    array = source if packs else target
    assert array.strides is not None
    shape = (*array.shape, array.dtype.itemsize)
    whole = View(X if packs else OUT, shape, (*array.strides, 1))
    return copies.launch_strided(_copying(regions, whole, packs), target, source, queue, launch)
