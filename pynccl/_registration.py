"""`register`: NCCL's buffer and window registration."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from . import nccl
from ._array import Array
from ._caller import Caller
from ._errors import Error, NcclError
from ._recipes import flag_argument
from ._region import Region
from ._request import Request
from ._uneven import refuse_in_group


class Registration:
    """Registered from when it is made until its `with` block ends or its communicator closes."""

    def __init__(self, caller: Caller, x: Any, *, symmetric: bool) -> None:
        self._caller, self._x = caller, x
        self._undo: Callable[[], None] | None = None
        session = caller.session
        with Request(session, "register", None) as request:
            refuse_in_group("it takes effect at once")
            symmetric = flag_argument("symmetric", symmetric)
            region = request.buffer(x, writing=False)
            if not session.runtime.is_gpu:
                return
            if not isinstance(region, Region):
                raise TypeError("x is a host array; register one from empty(..., registrable=True)")
            if request.capturing:
                request.cannot_capture("it waits for the device; register before the capture")
            if symmetric and isinstance(x, Array) and x._block.kind == "device":
                raise ValueError(
                    "a window needs NCCL's memory; make x with empty(..., registrable=True)"
                )
            if symmetric and region._address % nccl.NCCL_WIN_REQUIRED_ALIGNMENT:
                raise ValueError(
                    "a window must begin at a multiple of 4096 bytes; pass the whole array"
                )
        if region._nbytes:
            with session.quiet("register"):
                caller.forget_shortcuts()
                session.registered[self] = region  # also if the wait for NCCL is given up
                try:
                    self._undo = session.engine.register(
                        region._address, region._nbytes, symmetric=symmetric
                    )
                except NcclError:
                    del session.registered[self]
                    raise

    def __enter__(self) -> Any:
        return self._x

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        session, undo = self._caller.session, self._undo
        self._undo = self._x = None
        # Waiting for the calls in flight could hang while an exception is on its way out, and a
        # communicator that has stopped must not be touched. Closing deregisters in both cases.
        if undo is None or not session.ready or (error is not None and not session.drained()):
            return
        with contextlib.suppress(*([Error] if error else [])), session.quiet("register"):
            self._caller.forget_shortcuts()
            undo()
            del session.registered[self]
