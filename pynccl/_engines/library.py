"""What NCCL and the host library have in common: NCCL's calls, through one binding."""

from __future__ import annotations

import ctypes
import threading
from typing import NoReturn

from .. import nccl
from .._devices.base import Runtime
from .._errors import Error
from .._plans.steps import FUNCTIONS
from .base import Engine

_USED_BY_C = (
    *FUNCTIONS.values(),
    *("ncclGroupStart", "ncclGroupEnd", "ncclRedOpCreatePreMulSum", "ncclRedOpDestroy"),
    "ncclCommGetAsyncError",
)


class LibraryEngine(Engine):
    def __init__(
        self, library: nccl.Library, runtime: Runtime, rank: int, size: int, timeout: float
    ) -> None:
        self.library, self.runtime = library, runtime
        self.rank, self.size, self.timeout = rank, size, timeout
        self.blocking = True
        self.handle_lock = threading.RLock()  # the handle is not freed while someone asks about it
        for name in filter(library.has, _USED_BY_C):  # no plan uses one that is missing
            setattr(self, name, library.address(name))

    def take_handle(self) -> int:
        """The handle, for whoever frees it. Nobody else will see it again."""
        with self.handle_lock:
            handle, self.comm = self.comm, 0
            return handle

    def async_error(self) -> int:
        result = ctypes.c_int()
        with self.handle_lock:
            if handle := self.comm:
                self.library.ncclCommGetAsyncError(handle, ctypes.byref(result))
        return result.value

    def error_for(self, function: str, code: int) -> Error:
        return self.library.error(function, code)

    def raise_error(self, function: str, code: int) -> NoReturn:
        raise self.error_for(function, code)
