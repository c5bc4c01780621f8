"""Jobs under the real Open MPI, on this machine."""

import json
import sys

import pytest
from launch.support import MPIEXEC, PYNCCL, REPORT, column, reports, run

pytestmark = pytest.mark.thorough

slow = pytest.mark.slow


def mpiexec(size, *arguments, **variables):
    return run([*MPIEXEC, "-n", size, sys.executable, *arguments], variables)


@pytest.mark.parametrize(
    ("asked", "flags", "backend"),
    [
        ("", ["--without-mpi4py"], "host"),
        ("mpi", [], "mpi"),
        pytest.param("", [], "host", marks=slow),
    ],
)
def test_one_script(asked, flags, backend):
    found = reports(mpiexec(2, REPORT, *flags, PYNCCL_BACKEND=asked))
    assert column(found, "backend") == [backend] * 2
    assert column(found, "local_rank") == [0, 1]


@slow
def test_it_lives_beside_the_users_own_mpi_calls(script):
    path = script("""
        from mpi4py import MPI
        import pynccl

        world = MPI.COMM_WORLD
        anything = world.irecv()  # would take any message that pynccl sent on this communicator
        part = world.Split(world.rank // 2, key=-world.rank)
        for backend in ("host", "mpi"):
            with pynccl.init(mpi_comm=part, backend=backend) as comm:
                assert (comm.rank, comm.size) == (part.rank, part.size)
                assert comm.all_gather(world.rank).tolist() == part.allgather(world.rank)
        for bad in ({"mpi_comm": MPI.COMM_NULL}, {"mpi_comm": world, "rank": 0, "size": 9}):
            try:
                pynccl.init(**bad)
            except ValueError:
                continue
            raise AssertionError(bad)
        world.send("mine", world.rank)
        assert anything.wait() == "mine"
        print("fine")
    """)
    result = mpiexec(3, path)
    assert (result.returncode, result.stdout.count("fine")) == (0, 3), result.stderr


@pytest.mark.parametrize("backend", ["mpi", pytest.param("host", marks=slow)])
def test_an_uncaught_exception_ends_the_job(script, backend):
    path = script("""
        import time
        from mpi4py import MPI
        import pynccl

        if pynccl.init().rank == 1:
            raise KeyError("the cause")
        time.sleep(100)
    """)
    result = mpiexec(2, path, PYNCCL_BACKEND=backend)
    assert result.returncode != 0
    assert "KeyError: 'the cause'" in result.stderr


@slow
def test_a_rendezvous_through_mpi_names_the_missing_rank(script):
    path = script("""
        import time
        from mpi4py import MPI
        import pynccl

        world = MPI.COMM_WORLD
        if world.rank != 1:
            try:
                pynccl.init(mpi_comm=world, timeout=0.5 if world.rank else 100)
            except pynccl.CommTimeoutError as error:
                print(error, flush=True)
        world.Barrier()
    """)
    result = mpiexec(3, path)
    assert result.stdout.count("rank 1 of 3 did not arrive") == 2, result.stdout + result.stderr


@slow
def test_the_mpi_backend_without_mpi4py_says_how_to_get_it():
    result = mpiexec(2, REPORT, "--without-mpi4py", PYNCCL_BACKEND="mpi")
    assert "mpi4py is not installed for ranks 0, 1" in result.stderr


@slow
def test_alone_the_mpi_backend_has_one_rank():
    found = reports(run([sys.executable, REPORT], {"PYNCCL_BACKEND": "mpi"}))
    assert column(found, "backend") == ["mpi"]


@slow
def test_the_mpi_backend_under_another_launcher_is_refused():
    result = run([*PYNCCL, "run", "-n", 2, REPORT], {"PYNCCL_BACKEND": "mpi"})
    assert "needs ranks that an MPI launcher started" in result.stderr


@pytest.mark.parametrize("inner", ["mpiexec", pytest.param("pynccl run", marks=slow)])
def test_the_innermost_launcher_wins(script, inner):
    if inner == "mpiexec":
        relay = script("import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))")
        command = [*PYNCCL, "run", "-n", 1, relay, *MPIEXEC, "-n", 2, sys.executable, REPORT]
    else:
        command = [*MPIEXEC, "-n", 1, *PYNCCL, "run", "-n", 2, REPORT]
    assert len(reports(run(command))) == 2


@slow
def test_the_doctor_tests_the_whole_job():
    result = mpiexec(2, *PYNCCL[1:], "doctor", "--json", PYNCCL_BACKEND="mpi")
    tests = [json.loads(line)["self_test"]["facts"] for line in result.stdout.splitlines()]
    assert [(each["backend"], each["ranks"]) for each in tests] == [("mpi", 2)] * 2


@pytest.mark.slow
def test_a_plain_pmix_launcher_gets_its_size_from_mpi():
    prterun = [MPIEXEC[0].with_name("prterun"), "--allow-run-as-root", "--map-by", ":oversubscribe"]
    found = reports(run([*prterun, "-n", 3, sys.executable, REPORT]))
    assert column(found, "local_rank") == [0, 1, 2]
