"""A GPU, through the driver API on its primary context, which is the one that NCCL uses."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

from .. import nccl
from .._errors import CudaError, Error, NcclError
from . import cuda_driver
from .base import Forked, MemoryKind, Runtime

OUT_OF_MEMORY = 2
NOT_READY = 600
NON_BLOCKING = 1  # the stream does not synchronize with the legacy default stream
PORTABLE = 1  # pinned for every context
WAIT_EXTERNAL = 1  # in a capture, for an event outside it
LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

_USED_BY_C = """
    cuCtxGetCurrent cuCtxPushCurrent cuCtxPopCurrent cuThreadExchangeStreamCaptureMode
    cuStreamIsCapturing cuPointerGetAttribute cuStreamWaitEvent cuEventCreate cuEventRecord
    cuEventQuery cuMemcpyAsync cuMemsetD8Async cuMemsetD16Async cuMemsetD32Async cuLaunchKernel
"""


class CudaRuntime(Runtime):
    """Every call makes the context current and then restores the thread's own."""

    is_gpu = True

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.name = index, f"cuda:{index}"
        self._cu: Any = cuda_driver.api()
        self._integer = cuda_driver.handle_reader()
        self._relaxed = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        device = cuda_driver.call("cuDeviceGet", index)
        self._context = cuda_driver.call("cuDevicePrimaryCtxRetain", device)
        least, most = self._call("cuCtxGetStreamPriorityRange")
        self.priority_range = (least, most)
        # Loaded now, because loading a module later can block behind a pending collective.
        self.fold_kernel = self._load("fold.ptx", b"pynccl_fold")
        self.strided_kernel = self._load("strided.ptx", b"pynccl_strided_copy")
        self.elementwise_kernel = self._load("elementwise.ptx", b"pynccl_elementwise")
        self.context = self._integer(self._context)
        for name in _USED_BY_C.split():
            address, _ = cuda_driver.call("cuGetProcAddress", name.encode(), 12000, 0)
            setattr(self, name, int(address))

    def _load(self, file: str, kernel: bytes) -> int:
        module = self._call("cuModuleLoadData", Path(__file__).with_name(file).read_bytes() + b"\0")
        return int(self._integer(self._call("cuModuleGetFunction", module, kernel)))

    def error_for(self, function: str, code: int) -> Error:
        return cuda_driver.error_for(function, code)

    def disown(self) -> None:
        self._cu, self.forked = Forked(), True

    def __enter__(self) -> None:
        (code,) = self._cu.cuCtxPushCurrent(self._context)
        if code:
            raise cuda_driver.error_for("cuCtxPushCurrent", int(code))

    def __exit__(self, *exception: object) -> None:
        self._cu.cuCtxPopCurrent()

    def _call(self, name: str, *arguments: object) -> Any:
        with self:
            return cuda_driver.call(name, *arguments)

    def _call_beside_captures(self, name: str, *arguments: object) -> Any:
        """A call that would otherwise invalidate a graph capture, even that of another thread."""
        mode = self._cu.cuThreadExchangeStreamCaptureMode(self._relaxed)[1]
        try:
            return self._call(name, *arguments)
        finally:
            self._restore(mode)

    def _restore(self, mode: object) -> None:
        if mode is not None:  # None: the exchange failed, as every call does on a broken context
            self._cu.cuThreadExchangeStreamCaptureMode(mode)

    def make_current(self) -> None:
        """Make this the calling thread's GPU, for other libraries too."""
        cuda_driver.call("cuCtxSetCurrent", self._context)

    def allocate(self, nbytes: int, kind: MemoryKind) -> int | None:
        """The address of new memory, or None if there is not enough."""
        # Looked up first, so that an NCCL that lacks it says so and is not taken to be full.
        nccl_allocate = nccl.load().ncclMemAlloc if kind == "registrable" else None
        try:
            if kind == "device":
                return int(self._call_beside_captures("cuMemAlloc", nbytes))
            if nccl_allocate is None:
                return int(self._call_beside_captures("cuMemHostAlloc", nbytes, PORTABLE))
            address = ctypes.c_void_p()
            with self:
                nccl_allocate(ctypes.byref(address), nbytes)
            return address.value
        except NcclError:  # NCCL does not say which CUDA error it met
            return None
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return None

    def free(self, address: int, kind: MemoryKind) -> None:
        """May wait for all work on the device."""
        if kind == "registrable":
            with self:
                nccl.load().ncclMemFree(address)
        else:
            self._call_beside_captures(
                "cuMemFree" if kind == "device" else "cuMemFreeHost", address
            )

    def device_of(self, address: int) -> int | None:
        """The GPU that owns an address; None for another's managed or pinned memory."""
        index = self.gpu_of(address)
        if index == self.index:
            return index
        attribute = self._cu.CUpointer_attribute
        with self:
            ask = self._cu.cuPointerGetAttribute
            unknown, kind = ask(attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
            if unknown:
                raise ValueError(f"address {address:#x} is not memory that CUDA knows")
            on_device = int(kind) == int(self._cu.CUmemorytype.CU_MEMORYTYPE_DEVICE)
            if not on_device or ask(attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED, address)[1]:
                return None
            return index

    def check_stream(self, stream: int) -> None:
        """Raise ValueError unless someone else's stream belongs to this device's context."""
        try:
            context = self._call("cuStreamGetCtx", stream)
        except CudaError as error:
            raise ValueError(f"{stream:#x} is not a CUDA stream") from error
        if self._integer(context) == self._integer(self._context):
            return
        cuda_driver.call("cuCtxPushCurrent", context)
        try:
            index = int(cuda_driver.call("cuCtxGetDevice"))
        finally:
            self._cu.cuCtxPopCurrent()
        raise ValueError(
            f"the stream belongs to a context on cuda:{index}, but the work is on {self.name}; "
            "make the stream in that device's primary context"
        )

    def create_stream(self, priority: int) -> int:
        return int(self._integer(self._call("cuStreamCreateWithPriority", NON_BLOCKING, priority)))

    def destroy_stream(self, stream: int) -> None:
        self._call("cuStreamDestroy", stream)

    def idle(self, stream: int) -> bool:
        try:
            self._call_beside_captures("cuStreamQuery", stream)
        except CudaError as error:
            if error.code != NOT_READY:
                raise
            return False
        return True

    def graph_wait(self, stream: int, stamp: int) -> None:
        self._call("cuStreamWaitEvent", stream, stamp, WAIT_EXTERNAL)

    def stamp(self, stream: int) -> int:
        event = int(self._integer(self._call("cuEventCreate", 0)))
        self._call("cuEventRecord", event, stream)
        return event

    def elapsed_ms(self, first: int, second: int) -> float:
        return float(self._call_beside_captures("cuEventElapsedTime", first, second))

    def destroy_stamp(self, stamp: int) -> None:
        self._call("cuEventDestroy", stamp)
