"""Capturing a stream's calls as a CUDA graph, for -G."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ... import Stream
from ..._devices.cuda_driver import api, call


@contextlib.contextmanager
def captured(stream: Stream, work: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """Gives a function that queues, as one graph, the calls that `work` makes on the stream.

    Raises pynccl's ValueError if one of them cannot be captured.
    """
    handle = stream.__cuda_stream__()[1]
    context = call("cuStreamGetCtx", handle)

    def driver(name: str, *arguments: object) -> Any:
        call("cuCtxPushCurrent", context)  # one thread may launch on several GPUs
        try:
            return call(name, *arguments)
        finally:
            call("cuCtxPopCurrent")

    # In the global mode, what other ranks' threads do meanwhile would spoil the capture.
    mode = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    with contextlib.ExitStack() as stack:
        driver("cuStreamBeginCapture", handle, mode)
        try:
            work()
        finally:
            graph = driver("cuStreamEndCapture", handle)
            stack.callback(driver, "cuGraphDestroy", graph)
        executable = driver("cuGraphInstantiate", graph, 0)
        stack.callback(driver, "cuGraphExecDestroy", executable)
        yield lambda: driver("cuGraphLaunch", executable, handle)
