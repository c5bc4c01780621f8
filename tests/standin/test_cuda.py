"""The stand-in driver has each habit that the tests of the GPU path rely on."""

import ctypes
import os
import resource
import signal
import struct

import numpy as np
import pytest
from cuda.bindings import driver as cu

from standin import Fault
from standin.children import in_children
from standin.toolkit import Background, Buffer, Result, eventually, ok

DONE, NOT_READY = (Result.CUDA_SUCCESS,), (Result.CUDA_ERROR_NOT_READY,)
INVALID_VALUE = (Result.CUDA_ERROR_INVALID_VALUE,)
PTX = b".version 7.0\n.target sm_70\n.visible .entry pynccl_fold(.param .b8 job[56]) { ret; }\0"
GLOBAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def fill(buffer, value, stream):
    ok(cu.cuMemsetD32Async(buffer.address, value, buffer.count, stream))


def exit_code_in_fork(function):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os._exit(function())


# ---- Devices and contexts ----


@pytest.mark.parametrize(
    ("variables", "buses"),
    [
        ({}, [0x10, 0x11, 0x12]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, [0x12, 0x10]),
        ({"CUDA_VISIBLE_DEVICES": "1,7,0"}, [0x11]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-ce56971c-de35"}, [0x11]),
    ],
)
@in_children(devices=3)
def test_visible_devices_keep_their_identity(gpu, variables, buses):
    ok(cu.cuInit(0))
    devices = range(ok(cu.cuDeviceGetCount()))
    assert [int(ok(cu.cuDeviceGetPCIBusId(16, d))[5:7], 16) for d in devices] == buses
    assert len({bytes(ok(cu.cuDeviceGetUuid(d)).bytes) for d in devices}) == len(buses)


@in_children(variables={"CUDA_VISIBLE_DEVICES": ""})
def test_init_fails_without_a_visible_device(gpu):
    assert cu.cuInit(0) == (Result.CUDA_ERROR_NO_DEVICE,)
    assert cu.cuDeviceGetCount()[0] == Result.CUDA_ERROR_NOT_INITIALIZED


@in_children()
def test_a_missing_or_wrong_context_is_an_error(gpu):
    gpu.use(0)
    stream, event = gpu.stream(), gpu.event(0)
    gpu.use(1)
    assert cu.cuEventRecord(event, stream) == (Result.CUDA_ERROR_INVALID_CONTEXT,)
    gpu.expect_violation("while device 1 is current")
    assert cu.cuEventRecord(event, 0) == (Result.CUDA_ERROR_INVALID_HANDLE,)
    gpu.expect_violation("recorded on a stream of device 1")
    ok(cu.cuCtxPopCurrent())
    assert cu.cuMemAlloc(8)[0] == Result.CUDA_ERROR_INVALID_CONTEXT
    gpu.expect_violation("without a current context")


@in_children()
def test_releasing_the_last_reference_destroys_the_context(gpu):
    gpu.use()
    stream, _ = gpu.stream(), Buffer([1])
    ok(cu.cuDevicePrimaryCtxRelease(0))
    gpu.use()
    assert gpu.usage().device_bytes == 0
    assert cu.cuStreamQuery(stream) == (Result.CUDA_ERROR_INVALID_HANDLE,)
    gpu.expect_violation("not a live stream")


@in_children()
def test_stale_and_truncated_handles_are_noticed(gpu):
    gpu.use()
    stale = gpu.stream()
    ok(cu.cuStreamDestroy(stale))
    gpu.stream()
    for handle in [stale, gpu.stream() & 0xFFFFFFFF]:
        assert cu.cuStreamQuery(handle) == (Result.CUDA_ERROR_INVALID_HANDLE,)
        gpu.expect_violation("not a live stream")


@in_children()
def test_a_forked_child_cannot_use_the_driver(gpu):
    gpu.use()
    assert exit_code_in_fork(lambda: cu.cuMemAlloc(8)[0]) == Result.CUDA_ERROR_NOT_INITIALIZED


@in_children()
def test_raw_entry_points_work_and_unused_ones_are_unsupported(gpu):
    context = gpu.use()
    address, _ = ok(cu.cuGetProcAddress(b"cuCtxGetCurrent", 12000, 0))
    current = ctypes.c_void_p()
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address)(ctypes.byref(current)) == 0
    assert current.value == int(context)
    assert cu.cuMemAllocAsync(8, 0)[0] == Result.CUDA_ERROR_NOT_SUPPORTED
    assert ok(cu.cuGetErrorName(Result(801))) == b"CUDA_ERROR_NOT_SUPPORTED"


# ---- Memory ----


@in_children()
def test_device_memory_faults_on_the_host_and_starts_as_garbage(gpu):
    gpu.use()
    address, seen = int(ok(cu.cuMemAlloc(100))), np.zeros(100, "u1")
    assert exit_code_in_fork(lambda: len(ctypes.string_at(address, 1))) == -signal.SIGSEGV
    ok(cu.cuMemcpyDtoH(seen, address, 100))
    assert seen.all()


@in_children()
def test_ranges_that_are_too_long_freed_or_foreign_are_errors(gpu):
    gpu.use(1)
    foreign = Buffer([1])
    gpu.use(0)
    live, freed = Buffer([1]), Buffer([1])
    ok(cu.cuMemFree(freed.address))
    for buffer, size, words in [(live, 5, "past"), (freed, 4, "freed"), (foreign, 4, "another")]:
        assert cu.cuMemsetD8Async(buffer.address, 0, size, 0) == INVALID_VALUE
        assert cu.cuMemcpyDtoH(np.zeros(8), buffer.address, size) == INVALID_VALUE
        gpu.expect_violation(words)
    ok(cu.cuMemcpyPeerAsync(live.address, live.context, foreign.address, foreign.context, 4, 0))


@in_children(memory=1000)
def test_memory_runs_out_at_the_limit_and_is_accounted(gpu):
    gpu.use()
    first, pinned = ok(cu.cuMemAlloc(600)), ok(cu.cuMemHostAlloc(5000, 0))
    assert gpu.usage()[:4] == (600, 1, 5000, 1)
    assert cu.cuMemAlloc(401)[0] == Result.CUDA_ERROR_OUT_OF_MEMORY
    assert cu.cuMemAlloc(0)[0] == Result.CUDA_ERROR_INVALID_VALUE
    ok(cu.cuMemFree(first))
    ok(cu.cuMemFreeHost(pinned))
    ok(cu.cuMemAlloc(1000))
    assert gpu.usage()[:4] == (1000, 1, 0, 0)


@in_children()
def test_pointer_attributes_tell_the_kinds_of_memory_apart(gpu):
    gpu.use(2)
    kind = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    pageable = np.zeros(1).ctypes.data
    assert ok(cu.cuPointerGetAttributes(2, [kind, ordinal], Buffer([1, 2]).address + 4)) == [2, 2]
    assert ok(cu.cuPointerGetAttribute(kind, ok(cu.cuMemHostAlloc(8, 0)))) == 1
    assert ok(cu.cuPointerGetAttributes(1, [kind], pageable)) == [0]
    assert cu.cuPointerGetAttribute(kind, pageable)[0] == Result.CUDA_ERROR_INVALID_VALUE


@pytest.mark.parametrize("call", ["free", "free pinned", "load", "from pageable", "to pageable"])
@in_children()
def test_calls_that_may_synchronize_block_behind_a_busy_stream(gpu, call):
    gpu.use()
    stream, address, host = gpu.stream(), Buffer([1]).address, np.zeros(1, "f4")
    calls = {
        "free": (cu.cuMemFree, address),
        "free pinned": (cu.cuMemFreeHost, ok(cu.cuMemHostAlloc(8, 0))),
        "load": (cu.cuModuleLoadData, PTX),
        "from pageable": (cu.cuMemcpyHtoDAsync, address, host, 4, stream),
        "to pageable": (cu.cuMemcpyDtoHAsync, host, address, 4, stream),
    }
    with gpu.holding(stream):
        caller = Background(*calls[call])
        assert caller.is_blocked()
    ok(caller.result())


@in_children()
def test_pinned_memory_is_read_when_the_copy_runs(gpu):
    gpu.use()
    stream, buffer, pinned = gpu.stream(), Buffer([0], "i4"), ok(cu.cuMemHostAlloc(4, 0))
    before = gpu.usage()
    with gpu.holding(stream):
        ctypes.c_int.from_address(pinned).value = 1
        ok(cu.cuMemcpyAsync(buffer.address, pinned, 4, stream))
        ctypes.c_int.from_address(pinned).value = 2
    ok(cu.cuStreamSynchronize(stream))
    assert gpu.usage() == before._replace(bytes_to_device=before.bytes_to_device + 4)
    assert buffer.read() == [2]


# ---- Streams and events ----


@in_children()
def test_work_runs_later_and_events_order_streams(gpu):
    gpu.use()
    first, second, buffer = gpu.stream(), gpu.stream(), Buffer([0], "i4")
    assert cu.cuEventQuery(ok(cu.cuEventCreate(0))) == DONE
    with gpu.holding(first):
        fill(buffer, 1, first)
        event = gpu.event(first)
        ok(cu.cuStreamWaitEvent(second, event, 0))
        fill(buffer, 2, second)
        assert cu.cuEventQuery(event) == NOT_READY
        ok(cu.cuEventRecord(event, gpu.stream()))  # the wait keeps the earlier recording
        assert Background(cu.cuStreamSynchronize, second).is_blocked()
        assert buffer.read() == [0]
    ok(cu.cuStreamSynchronize(second))
    assert buffer.read() == [2]


@in_children(delay_us=300)
def test_delays_let_unordered_streams_finish_in_either_order(gpu):
    gpu.use()
    streams, buffer, winners = [gpu.stream(), gpu.stream()], Buffer([0], "i4"), []
    for _ in range(40):
        gate = gpu.stream()
        with gpu.holding(gate):
            for number, stream in enumerate(streams):
                ok(cu.cuStreamWaitEvent(stream, gpu.event(gate), 0))
                fill(buffer, number, stream)
        ok(cu.cuCtxSynchronize())
        winners += buffer.read()
    assert set(winners) == {0, 1}


@pytest.mark.parametrize(
    ("busy", "asked", "waits"),
    [
        ("legacy", "blocking", True),
        ("blocking", "legacy", True),
        ("per thread", "legacy", True),
        ("legacy", "non-blocking", False),
        ("non-blocking", "legacy", False),
        ("per thread", "blocking", False),
    ],
)
@in_children()
def test_the_legacy_stream_orders_against_blocking_streams_only(gpu, busy, asked, waits):
    gpu.use()
    streams = {"legacy": 1, "per thread": 2, "blocking": gpu.stream(blocking=True)}
    streams["non-blocking"] = gpu.stream()
    with gpu.holding(streams[busy]):
        waiter = Background(cu.cuEventSynchronize, gpu.event(streams[asked]))
        assert waiter.is_blocked() if waits else waiter.result() == DONE
    assert waiter.result() == DONE


@in_children()
def test_each_thread_has_its_own_per_thread_stream(gpu):
    gpu.use()
    with gpu.holding(2):
        assert cu.cuStreamQuery(2) == NOT_READY
        assert Background(cu.cuStreamQuery, 2).result() == DONE


@in_children(delay_us=0)
def test_a_full_queue_blocks_the_caller(gpu):
    gpu.use()
    stream, buffer = gpu.stream(), Buffer([0], "i4")
    with gpu.holding(stream):
        for value in range(1023):
            fill(buffer, value, stream)
        caller = Background(fill, buffer, 5000, stream)
        assert caller.is_blocked()
    caller.result()
    ok(cu.cuStreamSynchronize(stream))
    assert buffer.read() == [5000]


@in_children()
def test_events_time_a_hold_and_priorities_are_clamped(gpu):
    gpu.use()
    stream = int(ok(cu.cuStreamCreateWithPriority(1, -100)))
    assert [0, ok(cu.cuStreamGetPriority(stream))] == ok(cu.cuCtxGetStreamPriorityRange())
    start, _, end = gpu.event(stream), gpu.hold(stream, ms=10), gpu.event(stream)
    ok(cu.cuEventSynchronize(end))
    assert ok(cu.cuEventElapsedTime(start, end)) >= 10


@in_children()
def test_a_host_function_runs_in_order_and_may_not_call_cuda(gpu):
    gpu.use()
    stream, results = gpu.stream(), []
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda _: results.append(cu.cuStreamQuery(stream))
    )
    with gpu.holding(stream):
        address = ctypes.cast(function, ctypes.c_void_p).value
        ok(cu.cuLaunchHostFunc(stream, cu.CUhostFn(address), 0))
        assert results == []
    ok(cu.cuStreamSynchronize(stream))
    assert results == [(Result.CUDA_ERROR_NOT_PERMITTED,)]
    gpu.expect_violation("in a host function")


# ---- The kernel ----


def launch_fold(function, out, rows, *, n=3, stride=8):
    """A float32 sum of rows of two."""
    job = ctypes.create_string_buffer(struct.pack("PPQQdiiii", out, rows, 2, stride, 1, n, 7, 0, 0))
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(job))
    return cu.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, 0, ctypes.addressof(arguments), 0)


@in_children()
def test_the_fold_runs_on_checked_pointers(gpu):
    gpu.use()
    module = ok(cu.cuModuleLoadData(PTX))
    assert cu.cuModuleGetFunction(module, b"pynccl")[0] == Result.CUDA_ERROR_NOT_FOUND
    fold = ok(cu.cuModuleGetFunction(module, b"pynccl_fold"))
    rows, out = Buffer([1, 2, 10, 20, 100, 200]), Buffer([0, 0])
    ok(launch_fold(fold, out.address, rows.address))
    assert out.read() == [111, 222]
    for arguments, words in [
        ({"out": out.address, "n": 4}, "past the end"),
        ({"out": out.address, "stride": 6}, "misaligned"),
        ({"out": rows.address + 4}, "overlaps"),
    ]:
        assert launch_fold(fold, rows=rows.address, **arguments) != DONE
        gpu.expect_violation(words)


# ---- Graphs ----


def instantiate(stream):
    graph = ok(cu.cuStreamEndCapture(stream))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    return executable


@in_children()
def test_a_graph_with_a_branch_runs_only_when_launched(gpu):
    gpu.use()
    main, branch, a, b = gpu.stream(), gpu.stream(), Buffer([0], "i4"), Buffer([0], "i4")
    ok(cu.cuStreamBeginCapture(main, GLOBAL))
    ok(cu.cuStreamWaitEvent(branch, gpu.event(main), 0))
    assert ok(cu.cuStreamIsCapturing(branch)) == 1
    ok(cu.cuMemcpyAsync(b.address, a.address, 4, branch))
    ok(cu.cuStreamWaitEvent(main, gpu.event(branch), 0))
    fill(a, 9, main)
    graph = instantiate(main)
    assert (a.read(), b.read()) == ([0], [0])
    for value in [1, 2]:
        fill(a, value, main)
        ok(cu.cuGraphLaunch(graph, main))
        ok(cu.cuStreamSynchronize(main))
        assert (a.read(), b.read()) == ([9], [value])
    ok(cu.cuGraphExecDestroy(graph))
    assert gpu.usage().graphs == 0


@in_children()
def test_what_hardware_forbids_during_a_capture_invalidates_it(gpu):
    gpu.use()
    stream = gpu.stream(blocking=True)
    outside, address = gpu.event(stream), Buffer([0]).address
    for call, code in [
        (lambda: cu.cuMemAlloc(8), 900),
        (lambda: cu.cuMemFree(address), 900),
        (lambda: cu.cuStreamSynchronize(stream), 900),
        (lambda: cu.cuStreamQuery(stream), 900),
        (lambda: cu.cuCtxSynchronize(), 900),
        (lambda: Background(cu.cuEventQuery, outside).result(), 900),
        (lambda: cu.cuStreamWaitEvent(stream, outside, 0), 905),
        (lambda: cu.cuMemsetD8Async(address, 0, 1, 0), 906),
        (lambda: cu.cuEventQuery(gpu.event(stream)), 907),
    ]:
        ok(cu.cuStreamBeginCapture(stream, GLOBAL))
        assert call()[0] == code
        assert cu.cuStreamEndCapture(stream)[0] == Result.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        gpu.expect_violation("invalidated a stream capture")


@in_children()
def test_a_capture_must_join_its_branches(gpu):
    gpu.use()
    main, branch, buffer = gpu.stream(), gpu.stream(), Buffer([0])
    ok(cu.cuStreamBeginCapture(main, GLOBAL))
    ok(cu.cuStreamWaitEvent(branch, gpu.event(main), 0))
    fill(buffer, 1, branch)
    assert cu.cuStreamEndCapture(main)[0] == Result.CUDA_ERROR_STREAM_CAPTURE_UNJOINED


@in_children()
def test_a_graph_on_freed_memory_breaks_the_context(gpu):
    gpu.use()
    stream, buffer = gpu.stream(), Buffer([0])
    ok(cu.cuStreamBeginCapture(stream, GLOBAL))
    fill(buffer, 1, stream)
    graph = instantiate(stream)
    ok(cu.cuMemFree(buffer.address))
    ok(cu.cuGraphLaunch(graph, stream))
    assert cu.cuStreamSynchronize(stream) == (Result.CUDA_ERROR_ILLEGAL_ADDRESS,)
    assert cu.cuMemAlloc(8)[0] == Result.CUDA_ERROR_ILLEGAL_ADDRESS
    gpu.expect_violation("freed")


# ---- Controls ----


@in_children(faults=[Fault("cuInit", code=803), Fault("cuMemAlloc", code=2, skip=1, repeats=2)])
def test_faults_from_the_environment_strike_the_planned_calls(gpu):
    assert cu.cuInit(0) == (Result.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)
    gpu.use()
    with gpu.counting() as calls:
        assert [cu.cuMemAlloc(8)[0] for _ in range(4)] == [0, 2, 2, 0]
    assert calls == {"cuMemAlloc": 4}


@in_children()
def test_a_stalled_call_goes_on_when_faults_are_cleared(gpu):
    gpu.use()
    gpu.plan(Fault("cuCtxSynchronize", stall_ms=None))
    caller = Background(cu.cuCtxSynchronize)
    eventually(gpu.stalled_threads)
    assert caller.is_blocked()
    gpu.clear_faults()
    assert caller.result() == DONE
