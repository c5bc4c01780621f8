"""`register`: buffer and window registration."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from .. import nccl
from .._errors import Error
from .._glue import Buffer, bounds
from .._plans.arguments import flag_argument
from .._plans.dtypes import NDArray
from .._plans.plan import other_device
from . import graphs
from .call import blaming, queue_for
from .group import refuse_in_group
from .operands import convert
from .state import CommState


class Registration:
    """Registered from when it is made until its `with` block ends or its communicator closes."""

    def __init__(self, state: CommState, x: Any, *, symmetric: bool) -> None:
        self._state, self._x = state, x
        self._undo: Callable[[], None] | None = None
        with blaming(state, "register"):
            symmetric = flag_argument("symmetric", symmetric)
            buffer = _buffer_to_register(state, x, symmetric=symmetric)
        if buffer is None or not buffer.nbytes:
            return

        def register() -> None:
            self._undo = state.engine.register(buffer, symmetric=symmetric)

        state.alone("register", register)

    def __enter__(self) -> Any:
        return self._x

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        state, undo = self._state, self._undo
        self._undo = self._x = None
        # Waiting for the calls in flight could hang while an exception is on its way out, and a
        # communicator that has stopped must not be touched. Closing deregisters in both cases.
        if undo is None or not state.open or (error is not None and not state.drained()):
            return
        with contextlib.suppress(*([Error] if error else [])):
            state.alone("register", undo)


def _first_byte(x: NDArray, state: CommState) -> Buffer:
    """The host engine registers the whole allocation around it, whatever the view's strides."""
    return Buffer(state.runtime, bounds(x)[0], min(1, x.nbytes), None, None, x, None, False)


def _buffer_to_register(state: CommState, x: Any, *, symmetric: bool) -> Buffer | None:
    queue = queue_for(state, "register", None)
    refuse_in_group("it takes effect at once")
    if x is None:
        raise TypeError("x is None; pass an array")
    buffer = convert(x, queue, None, False)
    if isinstance(buffer, Buffer) and buffer.runtime is not state.runtime:
        raise other_device(buffer.runtime.name, state.runtime.name)
    if state.engine.backend == "host":
        return buffer if isinstance(buffer, Buffer) else _first_byte(buffer, state)
    if not state.runtime.is_gpu:
        return None
    if not isinstance(buffer, Buffer):
        raise TypeError("x is a host array; register one from empty(..., registrable=True)")
    if queue.capturing():
        graphs.cannot_capture("it waits for the device; register before the capture")
    if symmetric and buffer.allocation is not None and buffer.allocation.kind == "device":
        raise ValueError("a window needs NCCL's memory; make x with empty(..., registrable=True)")
    if symmetric and buffer.address % nccl.NCCL_WIN_REQUIRED_ALIGNMENT:
        raise ValueError("a window must begin at a multiple of 4096 bytes; pass the whole array")
    return buffer
