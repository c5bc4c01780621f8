"""From a call's arguments to a `Call`: recognize the buffers, check them, make the result."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from ._array import Array
from ._call import Call
from ._claims import Buffer, bounds, overlap
from ._dtypes import DType, NDArray, Shape, plain
from ._errors import Error
from ._interop import buffers
from ._interop.foreign import other_device
from ._pending import GroupResult, guarded
from ._recipes import NEVER, Recipe
from ._region import Region
from ._runtime.cuda import PER_THREAD_STREAM
from ._session import Session
from ._stream import line_of
from ._thread import current
from ._timeline import Timeline

_ndarray = np.ndarray


class _NeverLaunched:
    """Stands as the source of a group's new `Array` until the group is launched, if it ever is."""

    issued, good, acknowledged, timeout = 1, 0, True, 0.0
    error: Error | None = Error("the group that was to write this array has not been launched")

    def confirm(self, sequence: int) -> None:
        """There is nothing to learn."""

    def poll(self) -> None:
        """There is nothing to learn."""

    def drained(self) -> bool:
        return True

    def failure(self) -> Error:
        return Error(str(self.error))


_NEVER_LAUNCHED: Any = _NeverLaunched()


def shape_of(buffer: Buffer) -> Shape:
    return buffer._shape if isinstance(buffer, Region) else buffer.shape


def dtype_of(buffer: Buffer) -> DType:
    return buffer._dtype if isinstance(buffer, Region) else plain(buffer.dtype)


class Request:
    """One public call, while its arguments are being looked at. Nothing has been sent."""

    __slots__ = ("blocks", "capturing", "followers", "line", "name", "named_stream", "session")

    def __init__(self, session: Session, name: str, stream: Any) -> None:
        if not session.ready:
            session.ensure_ready(name)
        self.session, self.name = session, name
        self.named_stream = stream is not None
        self.blocks = False
        self.followers: tuple[Timeline, ...] = ()
        runtime = session.runtime
        try:
            line = current.streams.get(runtime) if stream is None else line_of(stream, runtime)
        except (TypeError, ValueError) as error:
            self.blame(error)
        self.line = line = line or session.home
        self.capturing = line.exposed and runtime.capturing(line.handle)

    def __enter__(self) -> Request:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind in (TypeError, ValueError):
            self.blame(error)

    def blame(self, error: BaseException) -> NoReturn:
        prefix = f"{self.name} on rank {self.session.rank}: "
        if not str(error).startswith(prefix):
            error.args = (prefix + str(error),)
        raise error

    def buffer(self, value: Any, *, writing: bool) -> Buffer:
        """An argument as a region on the device or a NumPy array. Notes if that means waiting."""
        found: Buffer
        if isinstance(value, Array):
            found = value
            if value._block.runtime is not self.session.runtime:
                raise other_device(value._block.runtime.name, self.session.runtime)
            self.blocks |= value._block.lent and self.line.implicit
        else:
            if isinstance(value, GroupResult):
                value._ready()
            found, producer = buffers.recognize(
                value, self.line, writing=writing, capturing=self.capturing
            )
            if producer is not None:
                self.followers += (producer,)
            self.blocks |= not (isinstance(found, Region) and (self.named_stream or self.capturing))
        if writing:
            _refuse_unwritable(found)
        return found

    def output(self, recipe: Recipe, x: Any, source: Buffer, out: Any) -> tuple[Buffer | None, Any]:
        """Where the result goes on this rank, and what to return."""
        if out is not None:
            target = source if out is x else self.buffer(out, writing=True)
            if shape_of(target) != recipe.out_shape:
                raise ValueError(
                    f"out has shape {shape_of(target)}, but the result has shape "
                    f"{recipe.out_shape}; pass an out of that shape, or leave it out"
                )
            if dtype_of(target) != recipe.dtype:
                raise TypeError(
                    f"out has dtype {dtype_of(target)}, but the result has the input's dtype, "
                    f"{recipe.dtype}; convert one of them"
                )
            return (target, out) if recipe.writes else (None, None)
        if not recipe.writes:
            return None, None
        if self.capturing:
            self.cannot_capture("it would allocate its result; pass out=")
        if isinstance(source, Region):
            array = Array._new(self.session.runtime, recipe.out_shape, recipe.dtype, self.line)
            if current.calls is not None:
                array._block.sources = {_NEVER_LAUNCHED: 1}
            return array, array
        values = _ndarray(recipe.out_shape, source.dtype)  # np.empty would turn S0 into S1
        return values, values if current.calls is None else guarded(values, current.work)

    def cannot_capture(self, reason: str) -> NoReturn:
        raise ValueError(f"this call cannot be captured into a CUDA graph, because {reason}")

    def call(self, recipe: Recipe, source: Buffer | None, target: Buffer | None) -> Call:
        source = source if recipe.reads else None
        snapshot = False
        if source is not None and target is not None and overlap(source, target):
            _refuse_unless_in_place(recipe, source, target)
            snapshot = recipe.signature.name == "all_to_all"
        call = Call(self.session, recipe, source, target, self.line, self.blocks, snapshot)
        call.capturing, call.followers = self.capturing, self.followers
        if self.capturing:
            self.refuse_uncapturable(call)
        return call

    def refuse_uncapturable(self, call: Call) -> None:
        if isinstance(call.source, _ndarray) or isinstance(call.target, _ndarray):
            self.cannot_capture("host data must be staged and waited for; pass GPU arrays")
        if call.recipe.plan.route == "ordered":
            self.cannot_capture(
                "it is an ordered reduction, which allocates scratch memory; use a dtype and op "
                "that NCCL has natively, outside deterministic mode"
            )
        if call.snapshot:
            self.cannot_capture("in place it needs a temporary copy; pass a separate out")
        if self.session.exchanges_checks:
            self.cannot_capture("check=True waits for the other ranks; init without it")
        if self.line.handle == PER_THREAD_STREAM:
            self.cannot_capture("it is on the per-thread default stream; capture another one")


def _refuse_unwritable(out: Buffer) -> None:
    if out._readonly if isinstance(out, Region) else not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array, or leave it out")
    if isinstance(out, Region) or out.flags.c_contiguous or out.flags.f_contiguous:
        return
    extent = out.itemsize
    for stride, length in sorted((abs(s), n) for s, n in zip(out.strides, out.shape, strict=True)):
        if length > 1 and stride < extent:
            raise ValueError(
                f"out has strides {out.strides}, with which its elements overlap one another; "
                "pass an ordinary array"
            )
        extent += stride * (length - 1)


def _refuse_unless_in_place(recipe: Recipe, x: Buffer, out: Buffer) -> None:
    """NCCL's in-place forms are the only overlaps with a meaning."""
    if recipe.in_place == NEVER:
        raise ValueError("x and out overlap, and this call has no in-place form; pass a copy of x")
    if all(isinstance(each, Region) or each.flags.c_contiguous for each in (x, out)):
        if bounds(out)[0] - bounds(x)[0] == recipe.in_place:
            return
    elif isinstance(x, _ndarray) and isinstance(out, _ndarray):
        part, whole = (x, out) if (x.size, x.ndim) <= (out.size, out.ndim) else (out, x)
        if part.shape != whole.shape:  # this rank's rows
            rows = len(part) if part.ndim == whole.ndim else 1
            first = abs(recipe.in_place) // part.nbytes * rows
            whole = whole[first : first + rows]
        if _layout(part) == _layout(whole):
            return
    raise ValueError(
        "x and out overlap without being in place, where they are the same array or one is this "
        "rank's block of the other; pass a copy of x"
    )


def _layout(array: NDArray) -> object:
    return bounds(array), array.squeeze().strides
