"""A contiguous stretch of a block, and the local work on it: copies and fills, in order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from . import _glue
from ._block import Block
from ._dtypes import DType, NDArray, Shape
from ._memory import pool_of
from ._runtime.base import Runtime
from ._timeline import Timeline


class Region:
    """What the layers below `Array` know of one."""

    __slots__ = ("_address", "_block", "_dtype", "_nbytes", "_readonly", "_shape")
    _address: int
    _block: Block
    _dtype: DType
    _nbytes: int
    _readonly: bool
    _shape: Shape

    @classmethod
    def _over(
        cls,
        block: Block,
        address: int,
        nbytes: int,
        shape: Shape,
        dtype: DType,
        readonly: bool = False,
    ) -> Self:
        self = object.__new__(cls)
        self._block, self._address, self._nbytes = block, address, nbytes
        self._shape, self._dtype, self._readonly = shape, dtype, readonly
        return self

    @classmethod
    def _new(
        cls,
        runtime: Runtime,
        shape: Shape,
        dtype: DType,
        line: Timeline | None,
        kind: Any = "device",
    ) -> Self:
        nbytes = dtype.itemsize
        for length in shape:
            nbytes *= length
        block = pool_of(runtime).allocate(nbytes, line, kind)
        return cls._over(block, block.address, nbytes, shape, dtype)


class _Exporter:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def host_view(
    address: int,
    shape: Shape,
    dtype: DType,
    owner: object,
    *,
    strides: Shape | None = None,
    readonly: bool = False,
) -> NDArray:
    """A NumPy array over host memory, which keeps `owner` alive."""
    if 0 in shape or not dtype.itemsize:
        nothing = np.empty(shape, dtype)
        nothing.flags.writeable = not readonly
        return nothing
    interface = {
        "version": 3,
        "data": (address, readonly),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",  # this protocol cannot name every dtype
    }
    return np.asarray(_Exporter(interface, owner)).view(dtype)


def borrow(array: NDArray, runtime: Runtime) -> Region:
    """A contiguous NumPy array as a region on the CPU."""
    block = Block(pool_of(runtime), _glue.address(array), array.nbytes, owner=array)
    return Region._over(block, block.address, block.nbytes, array.shape, array.dtype)


def _queue(work: Callable[[], None], line: Timeline, read: Block | None, written: Block) -> int:
    """Queue the work, and tell the blocks of it even if Ctrl-C comes in between."""

    def tell() -> int:
        ticket = line.mark()
        if read is not None:
            read.was_read(line, ticket)
        written.was_written(line, ticket)
        return ticket

    try:
        work()
        return tell()
    except BaseException:
        tell()
        raise


def copy(target: Region, source: Region, line: Timeline) -> int:
    """Queue a copy between regions of equal size that do not overlap. Returns its ticket."""
    to, start, nbytes = target._block, source._address, target._nbytes
    if not nbytes:
        return 0
    sources = source._block.provenance(start, start + nbytes)
    source._block.order(line, writing=False)
    to.order(line, writing=True)
    line.reserve()
    to.will_hold(target._address, target._address + nbytes, sources)
    work = partial(line.runtime.copy, target._address, start, nbytes, line.handle)
    ticket = _queue(work, line, source._block, to)
    if line.implicit and (to.lent or source._block.lent):
        line.wait(ticket)
        to.vouch(target._address, target._address + nbytes)
    return ticket


def _memset_width(address: int, pattern: bytes) -> int:
    """The width of the one memset that repeats the pattern; 0 if there is none."""
    for width in (1, 2, 4):
        if address % width == 0 and pattern == pattern[:width] * (len(pattern) // width):
            return width
    return 0


def repeat_pattern(runtime: Runtime, address: int, pattern: bytes, count: int, stream: int) -> None:
    """Queue writes of `count` copies of `pattern`, with no ordering and no host buffer."""
    total = len(pattern) * count
    if width := _memset_width(address, pattern):
        runtime.memset(address, pattern[:width], total // width, stream)
        return
    width = 4 if address % 4 == len(pattern) % 4 == 0 else 1
    for offset in range(0, len(pattern), width):
        runtime.memset(address + offset, pattern[offset : offset + width], 1, stream)
    _double(runtime, address, len(pattern), total, stream)


def _double(runtime: Runtime, address: int, done: int, total: int, stream: int) -> None:
    while done < total:
        runtime.copy(address + done, address, min(done, total - done), stream)
        done *= 2


def fill(target: Region, value: NDArray, line: Timeline) -> None:
    """Queue a fill with one element of the region's dtype."""
    block, address, nbytes = target._block, target._address, target._nbytes
    if not nbytes:
        return
    pattern, count = value.tobytes(), nbytes // value.nbytes
    launches = 1 if _memset_width(address, pattern) else min(len(pattern), 16) + count.bit_length()
    if launches > 1 and len(pattern) > 16:  # a long record takes one upload, not many tiny writes
        upload(Region._over(block, address, len(pattern), (), target._dtype), value, line)
        work = partial(_double, line.runtime, address, len(pattern), nbytes, line.handle)
    else:
        work = partial(repeat_pattern, line.runtime, address, pattern, count, line.handle)
    block.order(line, writing=True)
    line.reserve(launches)
    block.will_hold(address, address + nbytes, {})
    ticket = _queue(work, line, None, block)
    if line.implicit and block.lent:
        line.wait(ticket)


def _staging(like: Region, runtime: Runtime) -> tuple[Region, NDArray]:
    # Pinned, because a copy from or to pageable memory can block behind the stream.
    region = Region._new(runtime, like._shape, like._dtype, None, "pinned")
    return region, host_view(region._address, like._shape, like._dtype, region._block)


def upload(target: Region, values: NDArray, line: Timeline) -> None:
    """Take a snapshot of `values` now, and queue its copy into the region."""
    staging, view = _staging(target, line.runtime)
    view[...] = values
    copy(target, staging, line)


def download(source: Region, line: Timeline) -> tuple[int, Callable[[NDArray], None]]:
    """Queue a copy to the host. Returns its ticket, and a function to call once that is done."""
    staging, view = _staging(source, line.runtime)
    ticket = copy(staging, source, line)

    def deliver(out: NDArray) -> None:
        staging._block.vouch(staging._address, staging._address + staging._nbytes)
        out[...] = view

    return ticket, deliver
