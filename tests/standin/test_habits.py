"""The stand-in NCCL reorders, blocks and frees where NCCL's source does."""

import os
import time
from ctypes import byref, c_size_t, c_void_p

import pytest
from cuda.bindings import driver as cu

from standin.children import in_children
from standin.toolkit import (
    INVALID_ARGUMENT,
    INVALID_USAGE,
    MAX,
    SUCCESS,
    SUM,
    Background,
    Buffer,
    eventually,
    ok,
)

# ---- Order ----


@in_children(2)
def test_ranks_that_group_differently_exchange_the_wrong_buffers(gpu):
    comm = gpu.init()
    assert comm.reduced([1]) == [2]
    calls = [(Buffer([gpu.rank + 1]), SUM), (Buffer([100 * (gpu.rank + 1)]), MAX)]
    if gpu.rank == 0:
        assert gpu.group(lambda call: comm.all_reduce(*call), calls) == SUCCESS
    else:
        assert [comm.all_reduce(*call) for call in calls] == [SUCCESS] * 2
    comm.wait()
    assert [buffer.read() for buffer, _ in calls] == [[[201], [100]], [[102], [200]]][gpu.rank]


@in_children(2)
def test_calls_of_one_kind_run_from_small_to_large(gpu):
    comm = gpu.init()
    assert comm.reduced([1]) == [2]
    large, small = Buffer([1] * 1024), Buffer([10])
    if gpu.rank == 0:
        assert gpu.group(comm.all_reduce, [large, small]) == SUCCESS
    else:
        assert [comm.all_reduce(small), comm.all_reduce(large)] == [SUCCESS] * 2
    comm.wait()
    assert (large.read(), small.read()) == ([2] * 1024, [20])


def two_communicators(gpu, **variables):
    """Two on each GPU, all connected. Returns those of rank 0, and those of rank 1."""
    os.environ.update(variables)
    del os.environ["NCCL_COMM_ID"]
    return zip(gpu.init_all(), gpu.init_all(), strict=True)


@in_children()
def test_unordered_kernels_of_two_communicators_can_deadlock(gpu):
    (first, second), (peer_first, peer_second) = two_communicators(gpu)
    with gpu.holding(first.stream), gpu.holding(peer_second.stream):
        for comm in (first, second, peer_first, peer_second):  # in the same order on both
            assert comm.all_reduce(comm.buffer) == SUCCESS
        time.sleep(0.2)
    assert Background(first.wait).is_blocked() and not second.is_idle()


@in_children()
def test_with_the_implicit_order_kernels_start_in_turn_and_run_together(gpu):
    (first, second), peers = two_communicators(gpu, NCCL_LAUNCH_ORDER_IMPLICIT="1")
    with gpu.holding(first.stream):
        for comm in (first, second, peers[1]):
            assert comm.all_reduce(comm.buffer) == SUCCESS
        waiter = Background(second.wait)
        assert waiter.is_blocked()
    waiter.result()
    assert second.buffer.read() == [3] * 4 and not first.is_idle()


@pytest.mark.parametrize(("fatal", "expected"), [("1", INVALID_USAGE), ("0", SUCCESS)])
@in_children()
def test_with_the_implicit_order_two_threads_must_not_launch_at_once(gpu, fatal, expected):
    variables = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1", "NCCL_LAUNCH_RACE_FATAL": fatal}
    (first, second), _ = two_communicators(gpu, **variables)
    connecting = Background(first.send, first.buffer, 1)
    eventually(lambda: gpu.calls()["ncclSend"])
    assert connecting.is_blocked() and connecting.is_blocked()
    assert second.all_reduce(second.buffer) == expected


# ---- Repeats that block ----


def blocks_until_the_peer_comes(comms, call):
    caller = Background(call, comms[0])
    blocked = caller.is_blocked()
    assert (call(comms[1]), caller.result()) == (SUCCESS, SUCCESS)
    return blocked


def reduce_buffer(comm):
    return comm.all_reduce(comm.buffer)


@pytest.mark.parametrize(
    ("options", "variables", "register"),
    [
        ({}, {}, True),
        ({"nccl_version": 22105}, {}, False),
        ({}, {"NCCL_CHECK_MODE": "DEBUG_GLOBAL"}, False),
        ({}, {"CUDA_LAUNCH_BLOCKING": "1"}, False),
    ],
)
@in_children()
def test_some_repeats_wait_for_the_peers(gpu, options, variables, register):
    comms = gpu.init_all()
    for comm in comms if register else ():
        arguments = c_void_p(comm.buffer.address), c_size_t(16), byref(c_void_p())
        assert gpu.nccl.ncclCommRegister(comm.handle, *arguments) == SUCCESS
    assert all(blocks_until_the_peer_comes(comms, reduce_buffer) for _ in range(2))


@in_children()
def test_a_call_on_a_window_connects_nothing_for_other_buffers(gpu):
    comms = gpu.init_all(connect=False)

    def make_window(comm):
        gpu.use(comms.index(comm))
        address, size, comm.window = c_void_p(), c_size_t(16), c_void_p()
        assert gpu.nccl.ncclMemAlloc(byref(address), size) == SUCCESS
        comm.buffer.address = address.value
        gpu.nccl.ncclCommWindowRegister(comm.handle, address, size, byref(comm.window), 1)

    assert gpu.group(make_window, comms) == gpu.group(reduce_buffer, comms) == SUCCESS
    assert [reduce_buffer(comm) for comm in comms] == [SUCCESS] * 2
    assert blocks_until_the_peer_comes(comms, lambda comm: comm.all_reduce(comm.spare))


def reduce_each(gpu, comm, buffer):
    """A group with a call for each element."""
    places = (c_void_p(buffer.address + 4 * index) for index in range(buffer.count))
    return gpu.group(lambda at: comm.call("ncclAllReduce", at, at, c_size_t(1), 7, SUM), places)


@in_children()
def test_a_full_work_fifo_blocks_the_end_of_a_group(gpu):
    first, second = gpu.init_all()
    mine, theirs = Buffer([1] * 5000), (gpu.use(1), Buffer([1] * 5000))[1]
    assert reduce_each(gpu, first, mine) == SUCCESS
    caller = Background(reduce_each, gpu, first, mine)
    eventually(lambda: gpu.calls()["ncclGroupEnd"] == 3)
    assert caller.is_blocked() and caller.is_blocked()
    assert (reduce_each(gpu, second, theirs), caller.result()) == (SUCCESS, SUCCESS)


def captured(comm, function):
    ok(cu.cuStreamBeginCapture(comm.stream, cu.CUstreamCaptureMode(0)))
    assert function(comm) == SUCCESS
    return ok(cu.cuStreamEndCapture(comm.stream))


@in_children(variables={"NCCL_NVLS_ENABLE": "0"})
def test_the_call_after_a_large_graph_is_destroyed_waits_for_the_device(gpu):
    comms, buffer = gpu.init_all(), Buffer([1] * 100)
    ok(cu.cuGraphDestroy(captured(comms[0], lambda comm: reduce_each(gpu, comm, buffer))))
    assert blocks_until_the_peer_comes(comms, reduce_buffer)


# ---- Ending, and memory ----


@in_children()
def test_abort_waits_for_graphs_unless_a_revocation_came_first(gpu):
    del os.environ["NCCL_COMM_ID"]
    patient, hasty = gpu.init_all(1) + gpu.init_all(1)
    graphs = [captured(comm, reduce_buffer) for comm in (patient, hasty)]
    aborter = Background(gpu.nccl.ncclCommAbort, patient.handle)
    assert aborter.is_blocked()
    ok(cu.cuGraphDestroy(graphs[0]))
    assert aborter.result() == SUCCESS
    assert gpu.nccl.ncclCommRevoke(hasty.handle, 0) == gpu.nccl.ncclCommAbort(hasty.handle) == 0
    ok(cu.cuGraphDestroy(graphs[1]))
    gpu.expect_violation("outlived its communicator")


@in_children(2)
def test_destroy_waits_for_the_other_processes_of_the_machine(gpu):
    comm, other = gpu.init(), c_void_p()
    assert gpu.nccl.ncclCommSplit(comm.handle, 0, 0, byref(other), None) == SUCCESS
    if gpu.rank == 0:
        destroyer = Background(gpu.nccl.ncclCommDestroy, other)
        assert destroyer.is_blocked()
    assert comm.reduced([1]) == [2]
    assert (gpu.nccl.ncclCommDestroy(other) if gpu.rank else destroyer.result()) == SUCCESS


@in_children()
def test_a_free_waits_for_every_gpu(gpu):
    first, second = gpu.init_all()
    with gpu.holding(second.stream):
        freer = Background(cu.cuMemFree, first.spare.address)
        assert freer.is_blocked()
    ok(freer.result())


@pytest.mark.parametrize(("check", "expected"), [("0", SUCCESS), ("1", INVALID_ARGUMENT)])
@in_children()
def test_checking_pointers_refuses_null_off_the_root_of_a_gather(gpu, check, expected):
    os.environ["NCCL_CHECK_POINTERS"] = check

    def gather(comm):
        out = None if comm is comms[1] else c_void_p(comm.spare.address)
        comm.call("ncclGather", c_void_p(comm.buffer.address), out, c_size_t(1), 7, 0)

    comms = gpu.init_all()
    assert gpu.group(gather, comms) == expected


@in_children(2)
def test_suspending_is_collective_and_not_repeatable(gpu):
    comm, state = gpu.init(), c_size_t()
    assert [gpu.nccl.ncclCommSuspend(comm.handle, 1) for _ in range(2)] == [SUCCESS, INVALID_USAGE]
    assert (gpu.nccl.ncclCommMemStats(comm.handle, 1, byref(state)), state.value) == (SUCCESS, 1)
    assert comm.all_reduce(Buffer([1])) == INVALID_USAGE
    gpu.expect_violation("suspended")
    assert [gpu.nccl.ncclCommResume(comm.handle) for _ in range(2)] == [SUCCESS, INVALID_USAGE]
    assert comm.reduced([1]) == [2]
