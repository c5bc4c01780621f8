"""Holding streams back, on the CPU and on GPUs, and calling CUDA directly."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness.holds import cuda, kernel_holds
from harness.worlds import ON_GPU

import pynccl
from pynccl._streams.allocation import Allocation
from pynccl._streams.task import wait

holdable = functools.partial(pytest.mark.worlds, "host", "nccl")
on_gpus = functools.partial(pytest.mark.worlds, "nccl")
standin_only = functools.partial(pytest.mark.worlds, "standin")
alone = pytest.mark.worlds("host", "nccl", sizes=(1,))


@functools.cache
def controls():
    """The stand-in's controls. On hardware only those work that hold streams."""
    if ON_GPU:
        return kernel_holds()
    import standin

    return standin.Controls()


def delay(stream, ms):
    """Keep a stream busy for a while."""
    queue = stream._queue
    if queue.runtime.is_gpu:
        controls().hold(queue.stream, ms=ms)
    else:
        queue.runtime.call_back(lambda: time.sleep(ms / 1000), queue.stream)


@contextlib.contextmanager
def held(stream):
    """Nothing that is queued on the stream inside the block starts before the block ends."""
    queue = stream._queue
    if queue.runtime.is_gpu:
        with controls().holding(queue.stream):
            yield stream
        return
    gate = threading.Event()
    queue.runtime.call_back(gate.wait, queue.stream)
    try:
        yield stream
    finally:
        gate.set()


def spoil_when_freed(x):
    """Overwrite the memory of `x` when pynccl lets go of it, as malloc's next customer might.

    Returns a function that says whether it has. That function keeps the block allocated, so work
    that comes too late reads wrong values, but no freed memory.
    A GPU's pool is sure to hand its memory out again.
    """
    memory = x._buffer.allocation.memory
    if memory is None:
        return lambda: True
    x._buffer.allocation.memory = lease = memory[:]
    finalizer = weakref.finalize(lease, memory.fill, 255)
    return lambda kept=memory: not finalizer.alive


def unordered(x):
    """A view of `x` that knows nothing of the work on `x`, nor `x` of the work on it."""
    view = x[...]
    view._buffer.allocation = Allocation(view._buffer.address, view.nbytes)
    return view


def still_pending(task, seconds=0.03):
    return not wait(task, time.monotonic() + seconds)


def warm(comm, x, **options):
    """Make an all-reduce like one of `x`, so that NCCL has connected and the next cannot block."""
    spare = pynccl.zeros_like(x)
    comm.all_reduce(spare, out=spare, **options).wait()


def total(comm):
    """The sum of `rank + 1` over the ranks."""
    return comm.size * (comm.size + 1) // 2


def meet(comm):
    """A barrier with a time limit, so that ranks which wait for this one see no deadlock."""
    with pynccl.group(wait=False) as work:
        comm.barrier()
    work.wait(50)


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(each) for each in functions]]


def eventually(condition):
    while not condition():  # the test has a deadline
        time.sleep(0.001)


def run_script(source, environment, python=sys.executable):
    command = [python, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def integer(handle):
    return ctypes.c_size_t.from_address(handle.getPtr()).value


def handle_of(stream):
    return stream.__cuda_stream__()[1]


@contextlib.contextmanager
def raw_stream(*, blocking=False):
    stream = integer(cuda("cuStreamCreate", 0 if blocking else 1))
    try:
        yield stream
    finally:
        cuda("cuStreamSynchronize", stream)
        cuda("cuStreamDestroy", stream)


def peek(address, count, stream, dtype=np.int32):
    """What another library would read there, after the work on its stream."""
    values = np.empty(count, dtype)
    cuda("cuMemcpyDtoHAsync", values.ctypes.data, address, values.nbytes, stream)
    cuda("cuStreamSynchronize", stream)
    return values


class Graph:
    """Captures the work on a stream inside its `with` block, in CUDA's strictest mode."""

    def __init__(self, stream):
        self.stream = stream if isinstance(stream, int) else handle_of(stream)

    def __enter__(self):
        from cuda.bindings.driver import CUstreamCaptureMode

        cuda("cuStreamBeginCapture", self.stream, CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        return self

    def __exit__(self, kind, error, traceback):
        self.graph = cuda("cuStreamEndCapture", self.stream)
        if error is not None:
            cuda("cuGraphDestroy", self.graph)

    @contextlib.contextmanager
    def replays(self):
        """Gives a function that launches the graph."""
        executable = cuda("cuGraphInstantiate", self.graph, 0)
        try:
            yield lambda stream=self.stream: cuda("cuGraphLaunch", executable, stream)
        finally:
            cuda("cuGraphExecDestroy", executable)
            cuda("cuGraphDestroy", self.graph)
