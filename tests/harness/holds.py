"""Holding a stream on a real GPU, with a kernel that spins. The stand-in has controls for that."""

import contextlib
import ctypes
import functools
import itertools
from pathlib import Path

import numpy as np
import pytest

import pynccl

PTX = Path(__file__).with_name("hold.ptx")
HOLDING, RELEASED, RAN_OUT = range(3)
LONGEST_MS = 8000  # so that a wait for the whole GPU inside a hold fails, and does not hang
SLOTS = 1 << 14  # far more than the launches that can be pending


def cuda(name, *arguments):
    """Call the driver, and return its result."""
    from cuda.bindings import driver

    code, *values = getattr(driver, name)(*arguments)
    assert not code, f"{name}: {code!r}"
    return values[0] if len(values) == 1 else values


@contextlib.contextmanager
def on_device(index):
    cuda("cuCtxPushCurrent", cuda("cuDevicePrimaryCtxRetain", index))
    try:
        yield
    finally:
        cuda("cuCtxPopCurrent")


class KernelHolds:
    """The methods of `standin.Controls` that hold streams, for those of one GPU."""

    def __init__(self, device):
        self.device, self.numbers = device, itertools.count(1)
        with on_device(device):
            module = cuda("cuModuleLoadData", PTX.read_bytes() + b"\0")
            self.kernel = cuda("cuModuleGetFunction", module, b"hold_stream")
            address = int(cuda("cuMemHostAlloc", 16 * SLOTS, 0))
        self.slots = np.ctypeslib.as_array((ctypes.c_uint64 * 2 * SLOTS).from_address(address))

    def hold(self, stream, *, ms=None):
        number = next(self.numbers)
        slot = self.slots[number % SLOTS]
        slot[:] = 1_000_000 * (LONGEST_MS if ms is None else ms), HOLDING
        arguments = (slot.ctypes.data,), (ctypes.c_void_p,)
        with on_device(self.device):
            cuda("cuLaunchKernel", self.kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0)
        return number

    def release(self, hold=None):
        self.slots[hold % SLOTS if hold else slice(None), 1] = RELEASED

    @contextlib.contextmanager
    def holding(self, stream):
        hold = self.hold(stream)
        try:
            yield
        finally:
            state = self.slots[hold % SLOTS, 1]
            self.release(hold)
            assert state != RAN_OUT, "something waited for a held stream, or for the whole GPU"

    def __getattr__(self, name):
        pytest.skip("steers the stand-in GPU")


@functools.cache
def kernel_holds():
    """Loading a kernel may wait for the whole GPU, so a rank calls this before its first test."""
    return KernelHolds(pynccl.Device("cuda").index)
