"""A core sample on NVIDIA's own libnccl. `make test-wheel` runs the main suites on it."""

import ctypes
import os
import platform
import re
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from faults.support import gpus, on
from harness.holds import cuda
from harness.worlds import ON_GPU, ROOT
from streams.support import Graph, handle_of

import pynccl
import standin
from pynccl import nccl
from standin import Fault, wheel

pytestmark = pytest.mark.skipif(ON_GPU, reason="tests the stand-in GPU")

SMALL, LARGE = 7, 700_001  # for the LL protocol, and for Simple on several channels


def wheels(size=2, **options):
    """The pinned release, and the older one among the slow tests."""
    older = gpus(size, library="wheel", nccl_version=22809, **options)
    slow = [pytest.param(place, marks=pytest.mark.slow, id=str(place)) for place in older]
    return gpus(size, library="wheel", **options) + slow


def init_with_log(job, **variables):
    """The communicator, and a function that gives what NCCL has logged on rank 0."""
    path = job.board.folder / f"nccl-{job.rank}.log"
    os.environ.update(variables, NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(path))
    os.environ["NCCL_DEBUG_SUBSYS"] = "INIT,TUNING,P2P,SHM,REG"
    return job.init(), path.with_name("nccl-0.log").read_text


def check_every_call(comm, count):
    n, rank = comm.size, comm.rank
    rows = np.random.default_rng(count).integers(-99, 99, (n, n, count)).astype("f4")
    mine, total, before = rows[rank], rows.sum(axis=0), (rank - 1) % n
    assert np.array_equal(comm.all_reduce(mine), total)
    assert np.array_equal(comm.reduce_scatter(mine), total[rank])
    assert np.array_equal(comm.all_gather(mine[0]), rows[:, 0])
    assert np.array_equal(comm.broadcast(mine, root=1), rows[1])
    assert np.array_equal(comm.reduce(mine, root=1), total if rank == 1 else None)
    assert np.array_equal(comm.all_to_all(mine), rows[:, rank])
    assert np.array_equal(comm.send_recv(mine, dest=(rank + 1) % n, source=before), rows[before])

    copies = [pynccl.asarray(row) for row in mine]
    with pynccl.group():  # from 2.29 on, NCCL merges these
        for root, copy in enumerate(copies):
            comm.broadcast(copy, root=root, out=copy)
    assert all(np.array_equal(copy, rows[root, root]) for root, copy in enumerate(copies))


@on(wheels(), wheels(peer_access=False), wheels(3, sockets=True))
def test_every_call_on_every_transport(job):
    comm, log = init_with_log(job)
    for count in (SMALL, LARGE // job.size):
        check_every_call(comm, count)
    options = dict(job.place.gpu)
    expected = "NET" if "sockets" in options else "SHM" if "peer_access" in options else "P2P"
    assert set(re.findall(r" via ([A-Z2]+)/", log())) == {expected}
    assert set(re.findall(r"AllReduce: .* proto (\w+)", log())) == {"LL", "SIMPLE"}


@pytest.mark.slow
@on(wheels(5, devices=5), wheels(5, devices=5, sockets=True))
@pytest.mark.parametrize("protocol", ["LL", "Simple"])
@pytest.mark.parametrize("algorithm", ["Ring", "Tree"])
def test_each_algorithm_and_protocol_at_sizes_that_wrap_the_slots(job, algorithm, protocol):
    comm, log = init_with_log(
        job, NCCL_ALGO=f"allreduce:{algorithm}", NCCL_PROTO=f"allreduce:{protocol}"
    )
    for count in (1, SMALL, 4099, LARGE, 4 * LARGE):
        x = np.arange(count, dtype="i4")
        assert np.array_equal(comm.all_reduce(x * (job.rank + 1)), x * 15)
    chosen = set(re.findall(r"AllReduce: .* Algo (\w+) proto (\w+)", log()))
    assert chosen == {(algorithm.upper(), protocol.upper())}


def raw_all_reduce(comm, values, type_code, op):
    """NCCL's own result, whatever pynccl would make of the call."""
    x, stream = pynccl.asarray(values.view("u1")).wait(), pynccl.Stream()
    address = x.__cuda_array_interface__["data"][0]
    nccl.load().ncclAllReduce(address, address, len(values), type_code, op, comm, handle_of(stream))
    stream.wait()
    return np.asarray(x).view(values.dtype)


def raw_communicator(job):
    job.init()  # which makes the rank's GPU current
    lib, identity, comm = nccl.load(), nccl.ncclUniqueId(), nccl.ncclComm_t()
    if job.rank == 0:
        lib.ncclGetUniqueId(ctypes.byref(identity))
        job.board.post("raw id", bytes(identity))
    identity = nccl.ncclUniqueId.from_buffer_copy(job.board.read("raw id"))
    lib.ncclCommInitRank(ctypes.byref(comm), job.size, identity, job.rank)
    return comm


TYPES = [  # in the order of ncclDataType_t
    *("i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]


@on(wheels())
def test_the_kernels_compute_every_op_on_every_type(job):
    comm = raw_communicator(job)
    for code, dtype in enumerate(TYPES):
        rows = np.array([[1, -2, 3, 0, -4], [2, -1, -2, 4, 1]]).astype(dtype)
        total = rows[0] + rows[1]
        halved = total // 2 + (total < 0) * (total % 2) if code < 6 else total / 2  # toward zero
        expected = [total, rows[0] * rows[1], np.maximum(*rows), np.minimum(*rows), halved]
        for op, right in enumerate(expected):
            assert raw_all_reduce(comm, rows[job.rank], code, op).tolist() == right.tolist()


@on(wheels())
@pytest.mark.parametrize("count", [SMALL, LARGE // 10])
def test_an_aborted_kernel_hands_its_peer_wrong_numbers_and_no_error(job, count):
    os.environ["NCCL_PROTO"] = "LL" if count == SMALL else "Simple"
    lib, comm, x = nccl.load(), raw_communicator(job), np.ones(count, "f4")
    assert (raw_all_reduce(comm, x, nccl.ncclFloat32, nccl.ncclSum) == 2).all()
    if job.last:
        buffer, stream = pynccl.full(count, 100, "f4").wait(), pynccl.Stream()
        address = buffer.__cuda_array_interface__["data"][0]
        arguments = count, nccl.ncclFloat32, nccl.ncclSum, comm, handle_of(stream)
        lib.ncclAllReduce(address, address, *arguments)
        # It stops the kernel, and then waits for the peer to abort too.
        threading.Thread(target=lib.ncclCommAbort, args=(comm,), daemon=True).start()
        stream.wait()
    job.meet()
    if not job.last:
        assert (raw_all_reduce(comm, 200 * x, nccl.ncclFloat32, nccl.ncclSum) != 300).any()
        state = ctypes.c_int(-1)
        lib.ncclCommGetAsyncError(comm, ctypes.byref(state))
        assert state.value == nccl.ncclSuccess
    job.meet()


@on(wheels())
def test_a_graph_replays_calls_on_buffers_that_nccl_has_registered(job):
    comm, log = init_with_log(job)
    x, y = (pynccl.empty(LARGE, "i4", registrable=True) for _ in range(2))

    def calls():
        comm.send_recv(x, dest=1 - job.rank, source=1 - job.rank, out=y, stream=comm.stream)
        comm.all_reduce(x, out=x, stream=comm.stream)

    calls()
    comm.stream.wait()
    with Graph(comm.stream) as graph:
        calls()
    with graph.replays() as replay:
        for value in (10, 20):
            x.fill(value + job.rank)
            x.wait()
            replay()
            cuda("cuStreamSynchronize", graph.stream)
            assert (np.asarray(y) == value + 1 - job.rank).all()
            assert (np.asarray(x) == 2 * value + 1).all()
    assert re.search("IPC register", log())


@on(gpus(1, library="wheel"))
def test_the_controls_see_the_driver_and_skip_for_nccl(job):
    comm, x = job.init(), pynccl.ones(4).wait()
    with job.gpu.counting() as calls, job.gpu.holding(handle_of(comm.stream)):
        result = comm.all_reduce(x, "avg")
        assert not result.done()
    assert result.tolist() == [1] * 4
    assert calls["cuEventRecord"] > 0
    for needs_nccl in (
        lambda: calls["ncclAllReduce"],
        lambda: job.gpu.plan(Fault("ncclAllReduce", code=1)),
        job.gpu.last_nccl_call,
    ):
        with pytest.raises(pytest.skip.Exception, match="stand-in NCCL"):
            needs_nccl()


def test_the_demo_runs_on_the_wheels_own_file():
    variables = standin.environment(library="wheel", devices=3) | {"NCCL_DEBUG": "VERSION"}
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"NCCL version {wheel.release_name(wheel.PINNED)}+cuda12" in done.stdout
    assert "of 3, nccl backend on cuda:2: sum [ 3.  6.  9. 12.], any [ True False]" in done.stdout
    assert "All results are correct." in done.stdout


def test_the_project_pins_the_release_that_is_emulated():
    pin = f'"nvidia-nccl-cu12=={wheel.release_name(wheel.PINNED)}"'
    assert pin in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"nccl_version": 22105}, r"NCCL 2\.21\.5 are not emulated"),
        ({"remote_errors": True}, "stand-in NCCL"),
        ({"faults": [Fault("ncclCommAbort", code=1)]}, "stand-in NCCL"),
    ],
)
def test_what_the_wheel_cannot_do_skips_with_the_reason(options, reason, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    with pytest.raises(pytest.skip.Exception, match=reason):
        standin.environment(library="wheel", **options)


def test_another_processor_or_a_missing_wheel_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert "not on aarch64" in standin.why_not(library="wheel")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setitem(wheel.FOLDERS, wheel.PINNED, tmp_path)
    (tmp_path / "nvidia_nccl_cu12-2.99.1.dist-info").mkdir()
    assert "found nvidia_nccl_cu12-2.99.1" in standin.why_not(library="wheel")


def test_a_variable_chooses_for_the_tests_that_do_not(monkeypatch):
    monkeypatch.setenv("PYNCCL_TEST_NCCL", "wheel 2.28.9 sockets")
    assert standin.choose()[:4] == ("wheel", 22809, True, True)
    assert standin.choose(library="standin") == standin.Choice("standin")
    monkeypatch.setenv("PYNCCL_TEST_NCCL", "wheel socket")
    with pytest.raises(ValueError, match="'socket' is not one of"):
        standin.choose()
