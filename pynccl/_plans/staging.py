"""Staging: the copies around a plan, for arrays that the engine cannot use as they are.

An engine needs contiguous, aligned memory on its own device, in native byte order. Any other x is
packed into scratch before the plan's steps, and any other out is unpacked from there after them.
On a GPU, a NumPy array takes that way through pinned memory, because a copy from or to pageable
memory can block behind its stream.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .. import _glue
from .._glue import Buffer
from .dtypes import DType, has_gaps, is_native
from .halos import HaloPlan
from .overlap import Operand
from .plan import Plan
from .steps import OUT, PINNED, SCRATCH, Box, Copy, Place, Round, Steps, Strided, X
from .views import Region, View, box, reverse

_ALIGNMENT = 256


class Staging(_glue.Staging):
    """Its fields are in src/glue/core.h."""

    __slots__ = ("snapshot",)

    def __init__(self) -> None:
        self.x_at = self.out_at = -1
        self.snapshot = False  # x is copied because the call overwrites it

    def reserve(self, nbytes: int) -> int:
        """Room in the call's scratch. Returns its offset."""
        offset = self.nbytes
        self.nbytes += -(-max(1, nbytes) // _ALIGNMENT) * _ALIGNMENT
        return offset

    def reserve_out(self, plan: Plan) -> int:
        # A copy of x is pynccl's own, so a call that has an in-place form may overwrite it.
        in_place = self.x_at >= 0 and not plan.in_place and plan.shape == plan.out_shape
        in_place = in_place and not isinstance(plan, HaloPlan)  # whose x is then only the faces
        self.out_at = self.x_at if in_place else self.reserve(plan.out_bytes)
        return self.out_at


def _needs_staging(operand: Operand | None, on_gpu: bool, written: bool) -> bool:
    if operand is None or isinstance(operand, Buffer):
        return operand is not None and operand.strides is not None
    flags, dtype = operand.flags, operand.dtype
    if on_gpu or not (flags.c_contiguous and flags.aligned and is_native(dtype)):
        return True
    return bool(written and dtype.names and has_gaps(dtype) and not _glue.owns_padding(operand))


def bucket(plan: Plan) -> Staging:
    """For a call that works in scratch of its own: in place, unless it changes the shape."""
    staging = Staging()
    staging.out_at = staging.reserve(plan.out_bytes)
    if plan.shape != plan.out_shape:
        staging.x_at = staging.reserve(plan.in_bytes)
    return staging


def discarding(plan: Plan, x: Operand | None, snapshot: bool) -> Staging:
    """For a call that has no out, and leaves its result in scratch."""
    staging = stage(plan, x, None, snapshot)[1] or Staging()
    staging.reserve_out(plan)
    return staging


def stage(
    plan: Plan, x: Operand | None, out: Operand | None, snapshot: bool = False
) -> tuple[Plan, Staging | None]:
    """The plan to run, and its staging if it needs any. x and out are operands, or None."""
    on_gpu = plan.runtime.is_gpu
    faces = ghosts = None
    if isinstance(plan, HaloPlan):  # its interior may be updated meanwhile, so that is left alone
        if plan.staged is None:
            return plan, None
        faces, ghosts = plan.staged
    else:
        if not (plan.reads and (snapshot or _needs_staging(x, on_gpu, False))):
            x = None
        if not (plan.writes and _needs_staging(out, on_gpu, True)):
            out = None
        if x is None and out is None:
            return plan, None

    staging, on_stream, on_cpu = Staging(), Round(), Round()
    staging.snapshot = snapshot
    if x is not None:
        at = staging.x_at = staging.reserve(plan.in_bytes)
        uploads = on_gpu and not isinstance(x, Buffer)
        if boxes := _packing((PINNED if uploads else SCRATCH).plus(at), X, x, faces, whole=True):
            (on_cpu if uploads else on_stream).before.append(Strided(tuple(boxes)))
            on_stream.before += [Copy(SCRATCH.plus(at), PINNED.plus(at), plan.in_bytes)] * uploads
    if out is not None:
        at = staging.reserve_out(plan)
        downloads = on_gpu and not isinstance(out, Buffer)
        whole = isinstance(out, Buffer) or _glue.owns_padding(out)
        if boxes := _packing((PINNED if downloads else SCRATCH).plus(at), OUT, out, ghosts, whole):
            on_stream.after += [Copy(PINNED.plus(at), SCRATCH.plus(at), plan.out_bytes)] * downloads
            (on_cpu if downloads else on_stream).after.append(Strided(tuple(map(reverse, boxes))))
            staging.downloads = downloads
    staging.steps = Steps([on_stream]) if on_stream.before or on_stream.after else None
    staging.cpu_steps = Steps([on_cpu]) if on_cpu.before or on_cpu.after else None
    return plan, staging


def _packing(
    packed: Place, place: Place, array: Operand, regions: Sequence[Region] | None, whole: bool
) -> list[Box]:
    """The copies that put the array, or some regions of it, back to back at `packed`.

    `whole`: the gaps between a record's fields may be copied too.
    """
    view = View.of(place, array)
    boxes, pieces = [], _pieces(array.dtype, 0, whole=whole)
    for source in [view] if regions is None else map(view.part, regions):
        target = View.whole(packed, source.shape)
        for piece in pieces if source.nbytes else ():
            shape = (*source.shape[:-1], piece.run)
            each = box(
                View(target.place.plus(piece.target.offset), shape, target.strides),
                View(source.place.plus(piece.source.offset), shape, source.strides),
            )
            boxes.append(each._replace(axes=each.axes + piece.axes))
        packed = packed.plus(source.nbytes)
    return boxes


def _pieces(dtype: DType, offset: int, *, whole: bool) -> list[Box]:
    """The copies that move one element into native byte order. Only their offsets count."""
    at = SCRATCH.plus(offset)
    if not dtype.itemsize:
        return []
    if is_native(dtype) and (whole or not has_gaps(dtype)):
        return [Box(at, at, dtype.itemsize)]
    if dtype.subdtype is not None:
        repeat = math.prod(dtype.shape), dtype.base.itemsize, dtype.base.itemsize
        inner = _pieces(dtype.base, offset, whole=whole)
        return [each._replace(axes=(*each.axes, repeat)) for each in inner]
    if dtype.fields is None:  # the bytes of each number, or of each character, in reverse
        unit = 4 if dtype.kind == "U" else dtype.itemsize // (1 + (dtype.kind == "c"))
        return [
            Box(at, at.plus(unit - 1), 1, ((unit, 1, -1), (dtype.itemsize // unit, unit, unit)))
        ]
    pieces: list[Box] = []
    for field, start, *_ in map(dtype.fields.__getitem__, dtype.names or ()):
        for each in _pieces(field, offset + start, whole=whole):
            last = pieces[-1] if pieces else None
            if last and not (last.axes or each.axes) and last.target.plus(last.run) == each.target:
                pieces[-1] = last._replace(run=last.run + each.run)  # adjacent fields, in one pass
            else:
                pieces.append(each)
    return pieces
