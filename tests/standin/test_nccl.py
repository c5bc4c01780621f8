"""The stand-in NCCL has each habit that the tests of the GPU path rely on."""

import os
import time
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from itertools import permutations

import numpy as np
import pytest
from cuda.bindings import driver as cu

from standin import Fault
from standin.children import in_children
from standin.toolkit import (
    AVG,
    BF16,
    CUDA_ERROR,
    DTYPES,
    E4M3,
    E5M2,
    IN_PROGRESS,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    MAX,
    MIN,
    PROD,
    REMOTE_ERROR,
    SUCCESS,
    SUM,
    SYSTEM_ERROR,
    Background,
    Buffer,
    Comm,
    UniqueId,
    eventually,
    ok,
)

FLOAT32 = 7


def all_reduce_together(gpu, comms):
    assert gpu.group(lambda comm: comm.all_reduce(comm.buffer), comms) == SUCCESS


def results(comms):
    for comm in comms:
        comm.wait()
    return [comm.buffer.read()[0] for comm in comms]


def is_garbage(values):
    return not any(abs(value) < 1e30 for value in values)


# ---- Init ----


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({}, {}, INVALID_USAGE),
        ({"NCCL_HOSTID": "distinct"}, {}, SUCCESS),
        ({"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, {}, SUCCESS),
        ({"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, {"nccl_version": 21803}, INVALID_USAGE),
    ],
)
@in_children(2)
def test_ranks_share_a_gpu_only_when_told_to(gpu, variables, options, expected):
    if "NCCL_HOSTID" in variables:
        os.environ["NCCL_HOSTID"] = f"host{gpu.rank}"
    gpu.use(0)
    result, handle = gpu.try_init()
    assert (result, bool(handle)) == (expected, expected == SUCCESS)


@in_children()
def test_init_needs_a_context_a_real_id_and_a_valid_config(gpu):
    assert gpu.try_init()[0] == CUDA_ERROR
    gpu.expect_violation("without a current context")
    gpu.use(2)
    assert gpu.try_init(unique_id=UniqueId())[0] == SYSTEM_ERROR
    assert gpu.try_init(minCTAs=2)[0] == INVALID_ARGUMENT
    result, handle = gpu.try_init(minCTAs=2, maxCTAs=4, netName=b"Socket", trafficClass=3)
    assert (result, Comm(gpu, handle).ask("ncclCommCuDevice")) == (SUCCESS, 2)
    expected = {"minCTAs": "2", "maxCTAs": "4", "netName": "Socket", "trafficClass": "3"}
    assert gpu.last_config() == expected


@in_children()
def test_the_process_that_made_the_id_must_outlive_init(gpu):
    del os.environ["NCCL_COMM_ID"]
    reader, writer = os.pipe()
    if not os.fork():
        os.write(writer, bytes(gpu.unique_id()))
        os._exit(0)
    os.wait()
    gpu.use()
    orphan = UniqueId.from_buffer_copy(os.read(reader, 128))
    assert gpu.try_init(unique_id=orphan)[0] == SYSTEM_ERROR
    assert gpu.try_init()[0] == SUCCESS


@in_children(nccl_version=21803)
def test_an_old_version_lacks_newer_functions_types_and_fields(gpu):
    version = c_int()
    assert (gpu.nccl.ncclGetVersion(byref(version)), version.value) == (SUCCESS, 21803)
    for name in ["ncclAlltoAll", "ncclCommShrink", "ncclMemAlloc", "ncclCommRevoke"]:
        assert not hasattr(gpu.nccl, name)
    comm = gpu.init(trafficClass=3)
    assert gpu.last_config() == {}
    assert comm.all_reduce(Buffer([1], E4M3)) == INVALID_ARGUMENT
    assert comm.reduced([1], BF16) == [1]


@in_children(compute_capability=80)
def test_an_old_gpu_moves_fp8_but_does_not_reduce_it(gpu):
    comm, buffer = gpu.init(), Buffer([1], E4M3)
    assert comm.all_reduce(buffer) == INVALID_ARGUMENT
    assert comm.call("ncclBcast", *buffer.describe(), 0) == SUCCESS


@in_children(3)
def test_split_orders_by_key_and_leaves_out_no_color(gpu):
    comm, handle = gpu.init(), c_void_p()
    color = -1 if gpu.rank == 1 else 7
    assert gpu.nccl.ncclCommSplit(comm.handle, color, -gpu.rank, byref(handle), None) == SUCCESS
    assert bool(handle) == (gpu.rank != 1)
    if handle:
        child = Comm(gpu, handle)
        assert child.ask("ncclCommUserRank") == {2: 0, 0: 1}[gpu.rank]
        assert child.reduced([gpu.rank + 1]) == [4]


@pytest.mark.parametrize("way", ["flag", "revoke"])
@in_children(3)
def test_survivors_shrink_around_a_dead_rank(gpu, way):
    comm, handle = gpu.init(), c_void_p()
    assert comm.reduced([1]) == [3]
    if gpu.rank == 1:
        return
    buffer = Buffer([1])
    assert comm.all_reduce(buffer) == SUCCESS
    if way == "revoke":
        assert gpu.nccl.ncclCommRevoke(comm.handle, 0) == SUCCESS
        assert comm.all_reduce(buffer) == INVALID_USAGE
    arguments = byref(c_int(1)), 1, byref(handle), None, int(way == "flag")
    assert gpu.nccl.ncclCommShrink(comm.handle, *arguments) == SUCCESS
    comm.wait()
    assert is_garbage(buffer.read())
    assert Comm(gpu, handle).reduced([gpu.rank + 1]) == [4]


# ---- Groups and launches ----


@in_children()
def test_work_reaches_the_stream_at_the_outermost_group_end(gpu):
    comms = gpu.init_all()
    assert gpu.nccl.ncclGroupStart() == SUCCESS
    all_reduce_together(gpu, comms)
    assert results(comms) == [1, 2]
    assert gpu.nccl.ncclGroupEnd() == SUCCESS
    assert results(comms) == [3, 3]
    assert gpu.nccl.ncclGroupEnd() == INVALID_USAGE


@in_children()
def test_a_one_rank_collective_launches_at_once(gpu):
    comm, source, result = gpu.init(), Buffer([5]), Buffer([0])
    assert gpu.nccl.ncclGroupStart() == SUCCESS
    assert comm.call("ncclAllGather", c_void_p(source.address), *result.describe()) == SUCCESS
    comm.wait()
    assert result.read() == [5]
    expected = ("ncclAllGather", source.address, result.address, 1, FLOAT32, -1, 0)
    assert gpu.last_nccl_call() == (*expected, comm.handle.value, comm.stream)


@in_children()
def test_a_failed_call_poisons_its_group(gpu):
    comms = gpu.init_all()

    def issue(comm):
        assert comm.all_reduce(comm.buffer) == SUCCESS
        assert comm.all_reduce(comm.spare, op=5) == INVALID_ARGUMENT

    assert gpu.group(issue, comms) == INVALID_ARGUMENT
    assert results(comms) == [1, 2]
    all_reduce_together(gpu, comms)
    assert results(comms) == [3, 3]


@in_children()
def test_a_group_joins_its_streams_and_a_communicator_keeps_its_order(gpu):
    first, second = comms = gpu.init_all()
    other, later = gpu.stream(), gpu.stream()
    calls = [(first, first.buffer, None), (first, first.spare, other)]
    calls += [(second, second.buffer, None), (second, second.spare, None)]
    with gpu.holding(other):
        assert gpu.group(lambda c: c[0].all_reduce(c[1], stream=c[2]), calls) == SUCCESS
        assert Background(first.wait).is_blocked()
        assert first.all_reduce(first.buffer, MAX, stream=later) == SUCCESS
        assert second.all_reduce(second.buffer, MAX) == SUCCESS
        assert Background(cu.cuStreamSynchronize, later).is_blocked()
    ok(cu.cuStreamSynchronize(later))
    assert results(comms) == [3, 3]


@pytest.mark.parametrize("use", ["collective", "size class", "peer"])
@in_children()
def test_only_a_first_use_blocks_until_the_peer_comes(gpu, use):
    first, second = comms = gpu.init_all(connect=use != "collective")
    for device, comm in enumerate(comms):
        gpu.use(device)
        comm.buffer = Buffer(np.ones(1 << 14 if use == "size class" else 1))

    def call(comm):
        if use == "peer":
            return first.send(first.buffer, 1) if comm is first else second.recv(second.buffer, 0)
        return comm.all_reduce(comm.buffer)

    with gpu.holding(second.stream):  # connecting does not depend on the streams
        caller = Background(call, first)
        assert caller.is_blocked()
        assert (call(second), caller.result()) == (SUCCESS, SUCCESS)
        assert call(first) == SUCCESS
    assert call(second) == SUCCESS
    assert results(comms) == ([1, 1] if use == "peer" else [4, 4])


@in_children()
def test_empty_collectives_are_dropped_but_empty_transfers_need_a_partner(gpu):
    first, second = gpu.init_all(connect=False)
    assert first.call("ncclAllReduce", None, None, c_size_t(0), FLOAT32, SUM) == SUCCESS
    assert first.is_idle()
    sender = Background(first.call, "ncclSend", None, c_size_t(0), FLOAT32, 1)
    assert sender.is_blocked()
    assert second.call("ncclRecv", None, c_size_t(0), FLOAT32, 0) == sender.result() == SUCCESS
    first.wait()


@in_children()
def test_a_send_to_self_needs_its_recv_in_the_same_group(gpu):
    (comm,) = gpu.init_all(1)
    assert comm.send(comm.buffer, 0) == INVALID_USAGE
    calls = [(comm.send, comm.buffer), (comm.recv, comm.spare)]
    assert gpu.group(lambda call: call[0](call[1], 0), calls) == SUCCESS
    comm.wait()
    assert comm.spare.read() == [1] * 4


@in_children()
def test_bad_buffers_and_streams_are_errors(gpu):
    comm, other = gpu.init_all()
    start, host = comm.buffer.address, np.zeros(4, "f4")
    for name, source, result, words in [
        ("ncclAllGather", start + 8, start, "overlap"),  # in place for rank 1, not for rank 0
        ("ncclAlltoAll", start, start, "overlap"),
        ("ncclAllGather", comm.spare.address, start + 4, "past the end"),
        ("ncclAllGather", other.buffer.address, start, "another device"),
        ("ncclAllGather", host.ctypes.data, start, "not memory that a device can reach"),
    ]:
        arguments = c_void_p(source), c_void_p(result), c_size_t(2), FLOAT32
        assert comm.call(name, *arguments) == INVALID_ARGUMENT
        gpu.expect_violation(words)
    assert comm.all_reduce(comm.buffer, stream=other.stream) == CUDA_ERROR
    gpu.expect_violation("a stream of device 1")
    assert gpu.group(comm.all_reduce, [comm.buffer, comm.buffer]) == INVALID_USAGE
    gpu.expect_violation("share memory")


@in_children(2)
def test_a_captured_collective_runs_at_each_launch_and_delays_destroy(gpu):
    comm = gpu.init()
    buffer = Buffer([1])
    ok(cu.cuStreamBeginCapture(comm.stream, cu.CUstreamCaptureMode(0)))
    assert comm.all_reduce(buffer) == SUCCESS
    graph = ok(cu.cuStreamEndCapture(comm.stream))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    for _ in range(3):
        ok(cu.cuGraphLaunch(executable, comm.stream))
    comm.wait()
    assert buffer.read() == [8]
    destroyer = Background(gpu.nccl.ncclCommDestroy, comm.handle)
    assert destroyer.is_blocked()
    ok(cu.cuGraphExecDestroy(executable))
    assert destroyer.result() == SUCCESS


# ---- Non-blocking communicators ----


@pytest.mark.parametrize(
    ("options", "repeat"), [({}, IN_PROGRESS), ({"nccl_version": 21803}, SUCCESS)]
)
@in_children(2)
def test_a_non_blocking_communicator_launches_in_the_background(gpu, options, repeat):
    comm, handle = gpu.init(blocking=0), c_void_p()
    buffer = Buffer([1])
    for expected in [IN_PROGRESS, repeat]:
        assert (comm.all_reduce(buffer), comm.settle()) == (expected, SUCCESS)
    comm.wait()
    assert buffer.read() == [4]
    assert gpu.nccl.ncclCommSplit(comm.handle, 0, 0, byref(handle), None) == SUCCESS
    assert (comm.settle(), Comm(gpu, handle).ask("ncclCommCount")) == (SUCCESS, 2)
    assert (gpu.nccl.ncclCommFinalize(comm.handle), comm.settle()) == (IN_PROGRESS, SUCCESS)
    assert gpu.nccl.ncclCommDestroy(comm.handle) == SUCCESS


@in_children()
def test_an_early_call_is_an_error_that_sticks_and_abort_ends_a_lonely_init(gpu):
    gpu.use()
    result, handle = gpu.try_init(size=2, blocking=0)
    comm = Comm(gpu, handle)
    assert result == comm.state() == IN_PROGRESS
    assert comm.all_reduce(Buffer([1])) == comm.state() == INVALID_ARGUMENT
    gpu.expect_violation("before the previous operation")
    assert gpu.nccl.ncclCommAbort(handle) == SUCCESS
    assert gpu.usage().communicators == 0


# ---- Failures and teardown ----


@pytest.mark.parametrize("options", [{}, {"remote_errors": True}])
@pytest.mark.parametrize("trouble", ["dead peer", "count", "dtype"])
@in_children(2)
def test_trouble_hangs_the_stream_until_an_abort_leaves_garbage(gpu, trouble, options):
    comm = gpu.init()
    assert comm.reduced([1]) == [2]
    odd = trouble if gpu.rank == 1 else None
    if odd == "dead peer":
        return
    buffer = Buffer([1] * (3 if odd == "count" else 2), "i4" if odd == "dtype" else "f4")
    assert comm.all_reduce(buffer) == SUCCESS
    if options:
        eventually(lambda: comm.state() == REMOTE_ERROR)
    else:
        time.sleep(0.12)  # the engine has noticed by then
        assert comm.state() == SUCCESS
    if options or not odd:  # else the other rank's abort ends this kernel too, with no error
        assert not comm.is_idle()
        assert gpu.nccl.ncclCommAbort(comm.handle) == SUCCESS
    comm.wait()
    assert options or not odd or comm.state() == SUCCESS
    assert odd == "dtype" or is_garbage(buffer.read())


@in_children()
def test_destroy_waits_for_pending_work_and_ends_the_handle(gpu):
    (comm,) = gpu.init_all(1)
    with gpu.holding(comm.stream):
        assert comm.all_reduce(comm.buffer) == SUCCESS
        destroyer = Background(gpu.nccl.ncclCommDestroy, comm.handle)
        assert destroyer.is_blocked()
    assert destroyer.result() == SUCCESS
    assert comm.all_reduce(comm.buffer) == INVALID_ARGUMENT
    gpu.expect_violation("not a live communicator")


@in_children()
def test_destroying_a_failed_communicator_leaves_a_group_open(gpu):
    comm = gpu.init()
    gpu.set_async_error(REMOTE_ERROR)
    assert comm.state() == gpu.nccl.ncclCommDestroy(comm.handle) == REMOTE_ERROR
    assert [gpu.nccl.ncclGroupEnd() for _ in range(2)] == [SUCCESS, INVALID_USAGE]


@in_children()
def test_a_remote_error_outlives_a_revocation(gpu):
    comm, handle = gpu.init(), c_void_p()
    gpu.set_async_error(REMOTE_ERROR)
    assert gpu.nccl.ncclCommRevoke(comm.handle, 0) == SUCCESS
    assert gpu.nccl.ncclCommSplit(comm.handle, 0, 0, byref(handle), None) == REMOTE_ERROR


@in_children()
def test_abort_while_another_thread_is_inside_is_reported(gpu):
    comm, _ = gpu.init_all(connect=False)
    caller = Background(comm.all_reduce, comm.buffer)
    eventually(lambda: gpu.calls()["ncclAllReduce"])
    assert caller.is_blocked()
    assert gpu.nccl.ncclCommAbort(comm.handle) == SUCCESS
    assert caller.result() != SUCCESS
    gpu.expect_violation("another thread is inside NCCL")


@in_children(faults=[Fault("ncclGetUniqueId", code=2), Fault("ncclCommAbort", stall_ms=None)])
def test_nccl_calls_fail_or_hang_as_planned(gpu):
    assert gpu.nccl.ncclGetUniqueId(byref(UniqueId())) == SYSTEM_ERROR
    caller = Background(gpu.nccl.ncclCommAbort, gpu.init().handle)
    assert caller.is_blocked()
    gpu.clear_faults()
    assert caller.result() == SUCCESS


@in_children()
def test_windows_need_nccl_memory_and_freeing_registered_memory_is_reported(gpu):
    comm, address, handle, size = gpu.init(), c_void_p(), c_void_p(), c_size_t(4)
    plain, register = c_void_p(Buffer([1]).address), gpu.nccl.ncclCommWindowRegister
    assert register(comm.handle, plain, size, byref(handle), 1) == INVALID_ARGUMENT
    assert gpu.nccl.ncclMemAlloc(byref(address), size) == SUCCESS
    assert register(comm.handle, address, size, byref(handle), 1) == SUCCESS
    assert gpu.usage().registrations == 1
    assert gpu.nccl.ncclCommWindowDeregister(comm.handle, handle) == SUCCESS
    assert gpu.nccl.ncclMemFree(address) == SUCCESS
    assert gpu.nccl.ncclCommRegister(comm.handle, plain, size, byref(handle)) == SUCCESS
    ok(cu.cuMemFree(plain.value))
    gpu.expect_violation("still registered")


# ---- Numerics ----


@in_children(3)
def test_every_type_and_op_agrees_with_numpy_on_exact_values(gpu):
    comm = gpu.init()
    for dtype in DTYPES:
        for count in [3, 5000]:
            rows = np.random.default_rng(count).integers(1, 3, (3, count))
            for op, ufunc in {SUM: np.add, PROD: np.multiply, MAX: np.fmax, MIN: np.fmin}.items():
                assert comm.reduced(rows[gpu.rank], dtype, op) == ufunc.reduce(rows).tolist()


@in_children(3)
def test_rounding_happens_at_each_hop_in_an_order_that_depends_on_the_size(gpu):
    comm, values = gpu.init(), np.array([2048, 1, 1], "f2")
    sums = [comm.reduced([values[gpu.rank]] * count, "f2")[0] for count in range(1, 17)]
    assert set(sums) == {float(a + b + c) for a, b, c in permutations(values)} == {2048, 2050}
    assert comm.reduced(sums, "f4", MAX) == comm.reduced(sums, "f4", MIN)  # the ranks agree


@pytest.mark.parametrize(
    ("values", "dtype", "op", "expected"),
    [
        ([100, 100], "i1", AVG, -28),
        ([-3, 0], "i4", AVG, -1),
        ([2**-24, 2**-24], "f2", AVG, 0),  # each half underflows
        ([60000, 60000], "f2", AVG, 60000),
        ([448, 448], E4M3, SUM, 448),
        ([-57344, -57344], E5M2, SUM, -57344),
        ([np.nan, 1], "f4", MAX, 1),
    ],
)
@in_children(2)
def test_edge_cases_are_nccls(gpu, values, dtype, op, expected):
    assert gpu.init().reduced([values[gpu.rank]], dtype, op) == [expected]


@in_children(2)
def test_premul_sum_copies_a_host_scalar_and_reads_a_device_scalar_late(gpu):
    comm, op, create = gpu.init(), c_int(), gpu.nccl.ncclRedOpCreatePreMulSum
    assert create(byref(op), byref(c_float(gpu.rank + 2)), FLOAT32, 1, comm.handle) == SUCCESS
    assert comm.reduced([10], op=op) == [50]
    assert comm.all_reduce(Buffer([1], "f8"), op) == INVALID_ARGUMENT

    scalar, buffer = Buffer([1]), Buffer([10])
    assert create(byref(op), c_void_p(scalar.address), FLOAT32, 0, comm.handle) == SUCCESS
    with gpu.holding(comm.stream):
        assert comm.all_reduce(buffer, op) == gpu.nccl.ncclRedOpDestroy(op, comm.handle) == SUCCESS
        ok(cu.cuMemcpyHtoD(scalar.address, np.array([4], "f4"), 4))
        ok(cu.cuStreamSynchronize(0))
    comm.wait()
    assert buffer.read() == [80]
