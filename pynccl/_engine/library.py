"""What NCCL and the host library have in common: NCCL's calls, through one binding."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence

from .. import nccl
from .._errors import Error
from .._glue import Launch
from .._plan import Native
from .._runtime.base import Runtime
from .base import Batch, Engine, Operation


class Port(ctypes.Structure):
    """`struct port` of src/glue/launch.c."""

    _fields_ = tuple(
        (name, ctypes.c_void_p)
        for name in (
            "comm",
            "context",
            "get_async_error",
            "label",
            "record",
            "get_context",
            "push_context",
            "pop_context",
        )
    )


class LibraryEngine(Engine):
    def __init__(
        self, library: nccl.Library, runtime: Runtime, rank: int, size: int, timeout: float
    ) -> None:
        self.library, self.runtime = library, runtime
        self.rank, self.size, self.timeout = rank, size, timeout
        self.port = Port(
            get_async_error=library.address("ncclCommGetAsyncError"), **runtime.entry_points()
        )
        self.handle_lock = threading.RLock()  # the handle is not freed while someone asks about it

    def take_handle(self) -> int | None:
        """The handle, for whoever frees it. Nobody else will see it again."""
        with self.handle_lock:
            handle: int | None = self.port.comm
            self.port.comm = None
            return handle

    def async_error(self) -> int:
        result = ctypes.c_int()
        with self.handle_lock:
            if handle := self.port.comm:
                self.library.ncclCommGetAsyncError(handle, ctypes.byref(result))
        return result.value

    def error_for(self, function: str, code: int) -> Error:
        return self.library.error(function, code)

    def call(self, operation: Operation, stream: int, op: int | None) -> int:
        native, source, target = operation[:3]
        buffers = (source or target,) if _is_transfer(native) else (source, target)
        extras = [value for value in (op, native.peer) if value is not None]
        function = getattr(self.library, native.function)
        return int(
            function(*buffers, native.elements, native.type, *extras, self.port.comm, stream)
        )

    def issue(self, operation: Operation, stream: int) -> int:
        return self.call(operation, stream, operation.native.op)

    def issue_all(self, batches: Sequence[Batch]) -> int:
        calls = [(batch, operation) for batch in batches for operation in batch.operations]
        grouped, result = len(calls) > 1, 0
        if grouped:
            self.library.ncclGroupStart()
        try:
            for batch, operation in calls:
                assert isinstance(batch.engine, LibraryEngine)
                result = batch.engine.issue(operation, batch.stream)
        finally:
            if grouped:  # there is no way to cancel a group, and an open one swallows later calls
                result = self.library.ncclGroupEnd()
        return result

    def repeater(self, native: Native, label: bytes, *layout: int) -> Launch | None:
        if native.scale is not None:
            return None
        kept = ctypes.create_string_buffer(label, len(label))
        in_bytes, out_bytes, alignment, in_place = layout
        return Launch(
            (self.port, kept),
            ctypes.addressof(self.port),
            ctypes.addressof(kept),
            self.library.address(native.function),
            native.elements,
            in_bytes,
            out_bytes,
            alignment,
            in_place,
            1 if _is_transfer(native) else 2,
            native.type,
            *(value for value in (native.op, native.peer) if value is not None),
        )


def _is_transfer(native: Native) -> bool:
    return native.function in ("ncclSend", "ncclRecv")
