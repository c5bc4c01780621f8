"""What only the mpi backend has to get right."""

import contextlib
import ctypes
import gc
import os
import shutil
import signal
import subprocess
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conformance import oracle
from conformance.problems import Problem
from faults.support import mpi as mpi_job
from faults.support import on
from harness import worlds

import pynccl
from pynccl import _process
from pynccl._engines import mpi, mpi_library
from pynccl._plans.collectives import Plans
from pynccl._streams import mpi_progress

pair = pytest.mark.worlds("mpi", sizes=(2,))


@pair
def test_the_users_own_messages_and_collectives_never_meet_ours(comm):
    from mpi4py import MPI

    world, peer = MPI.COMM_WORLD, 1 - comm.rank
    mail, total = np.zeros(3, int), np.zeros(1, int)
    anything = world.Irecv(mail, MPI.ANY_SOURCE, MPI.ANY_TAG)
    ours = comm.all_reduce(pynccl.full(1000, comm.rank + 1))  # runs on the stream's thread
    world.Allreduce(np.array([10]), total)
    assert comm.send_recv([comm.rank] * 3, dest=peer, source=peer).tolist() == [peer] * 3
    assert comm.all_gather_object(comm.rank) == [0, 1]
    assert not anything.Test()
    world.Barrier()
    world.Send(np.full(3, 7), peer)
    anything.Wait()
    assert (mail.tolist(), total[0], ours.tolist()) == ([7] * 3, 20, [3] * 1000)


@pytest.mark.worlds("mpi", sizes=(4,))
def test_it_runs_on_a_communicator_that_the_user_made_and_leaves_it_usable(comm):
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(comm.rank % 2, -comm.rank)
    with pynccl.init(mpi_comm=half) as part:
        assert part.all_gather(comm.rank).tolist() == [comm.rank % 2 + 2, comm.rank % 2]
    assert half.allreduce(1) == 2
    half.Free()


@pair
def test_a_send_is_not_taken_for_part_of_a_collective(comm):
    """One rank has started its send while the other is still in the gather."""
    x, counts = np.full(2, comm.rank), [2, 2]
    with pynccl.group() if comm.rank == 0 else contextlib.nullcontext():
        comm.send(np.full(2, 9), 1 if comm.rank == 0 else None)
        gathered, _ = comm.all_gather_v(x, recv_counts=counts)
    assert gathered.tolist() == [0, 0, 1, 1]
    if comm.rank == 1:
        assert comm.recv(x, 0).tolist() == [9, 9]


@pair
def test_even_a_short_send_waits_for_its_recv(comm):
    if comm.rank == 0:
        with pynccl.group(wait=False) as work:
            comm.send([1], 1)
        with pytest.raises(TimeoutError):
            work.wait(0.05)
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    assert comm.recv(np.zeros(1, int), 0) == 1 if comm.rank else work.wait() is None


@pair
def test_two_communicators_on_one_stream_do_not_wait_for_each_other(comm):
    with comm.split(0) as other:
        sender, receiver = (comm, other) if comm.rank else (other, comm)
        with pynccl.Stream(), pynccl.group():
            sender.send([comm.rank], 1 - comm.rank)
            out = receiver.recv(np.zeros(1, int), 1 - comm.rank)
    assert out == 1 - comm.rank


@pytest.mark.parametrize("call", ["all_reduce", "reduce", "broadcast", "send_recv"])
@pair
def test_long_messages_go_in_pieces(comm, call):
    from mpi4py import MPI

    mpi_library.bind(MPI, 20_000, 20_000)
    try:
        for length in (10_000, 15_000, 15_001):
            problem = Problem(comm, call, "int32", (length,))
            problem.check(problem.run(problem.x))
            x, out = problem.in_place(pynccl.asarray)
            problem.check(problem.run(x, out=out))
        comm.barrier()  # off the root nothing has waited for the last call, which needs these sizes
    finally:
        mpi_library.bind(MPI, mpi_library.COLLECTIVE_PIECE_BYTES, mpi_library.TRANSFER_PIECE_BYTES)


@pytest.mark.parametrize("level", ["single", "serialized"])
@pytest.mark.slow
def test_an_mpi_that_allows_fewer_threads(level):
    place = worlds.Place("mpi", 2)
    if reason := place.why_not():
        pytest.skip(reason)
    environment = os.environ | place.environment() | {"MPI4PY_RC_THREAD_LEVEL": level}
    subprocess.run([*place.launcher(), __file__], env=environment, check=True)


def with_few_threads():
    from conformance.test_property import check_random_calls
    from mpi4py import MPI

    assert MPI.Query_thread() < MPI.THREAD_MULTIPLE
    run = mpi.MpiEngine._run

    def on_the_main_thread(*arguments):
        assert MPI.Is_thread_main()
        return run(*arguments)

    mpi.MpiEngine._run = on_the_main_thread
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        comm = pynccl.init(timeout=50)
    with comm:
        said = ["group(wait=False)" in str(each.message) for each in caught]
        assert said == [True] * (comm.rank == 0)
        check_random_calls(comm, 40, 60)
        test_two_communicators_on_one_stream_do_not_wait_for_each_other(comm)
        assert comm.all_reduce(np.ones(1 << 18)).min() == comm.size
        assert "pynccl-mpi\n" not in map(Path.read_text, Path("/proc/self/task").glob("*/comm"))


@pytest.mark.slow
@pytest.mark.deadline(300)
@pytest.mark.parametrize("name", ["broadcast", "send", "gather", "all_reduce"])
@pair
def test_counts_past_2_to_the_31_arrive_whole(comm, name):
    count = 2**31 + 1
    marks = np.array([0, 2**24, 2**30 - 1, 2**30, 2**31 - 1, 2**31])
    whole = np.zeros((2 if name == "gather" else 1, count), np.uint8)  # untouched pages are free
    x = whole[comm.rank if name == "gather" else 0]
    x[marks] = 1 + comm.rank
    if name == "send":
        result = comm.recv(x, 1) if comm.rank == 0 else comm.send(x, 0)
    elif name == "gather":
        result = comm.gather(x, out=whole)
        result = None if result is None else result[1]
    else:
        result = getattr(comm, name)(x, out=x, **{"root": 1} if name == "broadcast" else {})
    if result is not None:
        oracle.assert_same(result[marks], np.full(len(marks), 2 + (name == "all_reduce"), np.uint8))
        assert np.count_nonzero(result) == len(marks)


@pytest.mark.slow
@pytest.mark.deadline(600)
@pytest.mark.parametrize("environment", [".venv-mpich", ".venv-impi"])
def test_the_conformance_suite_on_mpich_and_intel_mpi(environment):
    python = worlds.ROOT / environment / "bin" / "python"
    if not python.exists():
        pytest.skip(f"needs another MPI: make {environment}/ready")
    # Their launcher listens on every interface, so it gets a network with nothing but loopback.
    alone = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        'ip link set lo up; exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs network namespaces, util-linux and iproute2")
    tests = ["tests/conformance", "tests/values/test_mpi.py"]
    chosen = ["-m", "not slow", "-k", "mpi2 or mpi3"]
    shared_memory = {"UCX_TLS": "self,sm", "I_MPI_FABRICS": "shm"}
    done = subprocess.run(
        [*alone, python, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests, *chosen],
        cwd=worlds.ROOT,
        env=os.environ | {"PYNCCL_TEST_BACKENDS": "mpi"} | shared_memory,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr
    assert "skipped" not in done.stdout.splitlines()[-1]


@pytest.mark.worlds("mpi", sizes=(2, 3))
def test_long_all_gathers_meet_no_other_message(comm):
    rank, size = comm.rank, comm.size
    xs = np.arange(size * 20_000.0).reshape(size, -1)
    apart, in_place, received = np.zeros_like(xs), np.zeros_like(xs), np.zeros_like(xs[0])
    in_place[rank] = -xs[rank]
    with pynccl.group():
        comm.send(2 * xs[rank], (rank + 1) % size)
        comm.all_gather(xs[rank], out=apart)
        comm.all_gather(in_place[rank], out=in_place)
        comm.recv(received, (rank - 1) % size)
    np.testing.assert_array_equal([apart, -in_place], [xs, xs])
    np.testing.assert_array_equal(received, 2 * xs[rank - 1])


@pytest.mark.worlds("mpi", sizes=(2, 3))
@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("count", [3, 20_000])
def test_all_ranks_get_the_same_zero(comm, op, count):
    zeros = np.where(np.random.default_rng(comm.rank).random(count) < 0.5, 0.0, -0.0)
    signs = comm.all_gather(np.signbit(comm.all_reduce(zeros, op)))
    assert (signs == signs[0]).all()


@pytest.mark.parametrize("name", ["all_gather_v", "reduce_scatter_v", "reduce_scatter", "scan"])
def test_no_short_call_sends_a_message_to_every_rank(name):
    size, dtype = 64, np.dtype("f2")
    plans, counts = Plans(mpi.CAPABILITIES, 5, size), [rank % 7 for rank in range(size)]
    if name.endswith("_v"):
        rows = counts[5] if name == "all_gather_v" else sum(counts)
        plan = plans.uneven(name, "sum", None, (rows,), dtype, counts, counts)
    else:
        plan = plans.fixed(name, "sum", None, False, (size, 4), dtype)
    assert plan.steps.transfer_count == 0 and plan.steps.round_count == 1


@pair
@pytest.mark.parametrize("backend", ["host", "mpi"])
def test_a_wait_lets_the_programs_own_requests_move(comm, backend):
    """Rank 0 cannot come before rank 1's MPI has taken its message."""
    from mpi4py import MPI

    message = np.full(1 << 20, comm.rank + 1.0)
    with pynccl.init(backend=backend, timeout=20) as other:
        if comm.rank:
            request = MPI.COMM_WORLD.Irecv(message, 0)
        comm.barrier()
        if comm.rank == 0:
            MPI.COMM_WORLD.Ssend(message, 1)
        assert other.all_reduce(1.0) == 2
        if comm.rank:
            request.Wait()
    assert (message == 1).all()


def probe_with(function):
    """Waits now call `function` in place of Iprobe, with no practical time limit on probing."""
    from mpi4py import MPI

    MPI.COMM_WORLD = types.SimpleNamespace(Iprobe=function)
    mpi_progress._SECONDS = 60


@on(mpi_job())
@pytest.mark.parametrize("finalizer", ["another thread", "a signal handler"])
def test_mpi_can_be_finalized_during_a_wait_on_host(job, finalizer):
    """A probe during or after Finalize would abort the job."""
    from mpi4py import MPI

    comm, world, probing = pynccl.init(backend="host"), MPI.COMM_WORLD, threading.Event()

    def late_probe(tag):
        probing.set()
        time.sleep(0.3)
        world.Iprobe(tag=tag)

    def probe_and_signal(tag):
        world.Iprobe(tag=tag)
        signal.raise_signal(signal.SIGUSR1)

    if job.rank == 1:
        MPI.Finalize()
        time.sleep(0.4)
        assert comm.all_reduce(1) == 2
    elif finalizer == "a signal handler":
        signal.signal(signal.SIGUSR1, lambda *_: MPI.Finalize())
        probe_with(probe_and_signal)
        assert comm.all_reduce(1) == 2
    else:
        probe_with(late_probe)
        with ThreadPoolExecutor() as pool:
            total = pool.submit(comm.all_reduce, 1)
            probing.wait()
            MPI.Finalize()
            assert total.result() == 2
    comm.close()


@on(mpi_job())
def test_a_call_after_finalize_raises(job):
    from mpi4py import MPI

    comm = job.init()
    MPI.Finalize()
    with pytest.raises(pynccl.Error, match="MPI has been finalized"):
        comm.all_reduce(1.0)


@on(mpi_job())
@pytest.mark.parametrize("seconds", [0.02, 0.2])
def test_ctrl_c_frees_no_memory_that_mpi_may_still_write(job, seconds):
    """For its first 50 ms a call waits in C."""
    comm, out = job.init(), np.zeros(1 << 16)
    alive = weakref.ref(out)
    if job.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        comm.send_recv(out.copy(), dest=1, source=1, out=out)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        with pytest.raises(KeyboardInterrupt):
            comm.send_recv(out.copy(), dest=1, source=1, out=out)
        comm.abort()
        del out
        gc.collect()
        assert alive() is not None and _process.finalize_limit is not None
    else:
        comm.send_recv(out.copy(), dest=0, source=0, out=out)
    job.meet()


@on(mpi_job())
def test_an_error_in_a_request_is_not_called_a_mismatch(job):
    from mpi4py import MPI

    comm = job.init()
    failing = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: MPI.ERR_INTERN)
    library = ctypes.CDLL(MPI.__file__)
    library.MPI_Test = failing
    with mock.patch.object(ctypes, "CDLL", return_value=library):
        mpi_library.bind(MPI, 1 << 20, 1 << 20)
    with pytest.raises(pynccl.Error, match=r"MPI failed: .*(?i:intern)") as caught:
        comm.all_reduce(1.0)
    assert not isinstance(caught.value, pynccl.MismatchError)


if __name__ == "__main__":
    with_few_threads()
