"""MPICH, Intel MPI and two-host jobs, with the real programs, on hosts that the tests make."""

import json
import sys

import pytest
import standin
from launch.hosts import mpi_across, remote_shell
from launch.support import (
    MPIEXEC,
    REPORT,
    column,
    finish,
    other_environment,
    reports,
    run,
    started,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def mpich():
    return other_environment(".venv-mpich")


@pytest.fixture(params=["Open MPI", "MPICH"])
def across(request, hosts, tmp_path):
    """Runs a Python program on two ranks of alpha and one of beta."""
    shell = remote_shell(tmp_path, hosts)
    flags, network = mpi_across(request.param, shell, {"alpha": 2, "beta": 1})
    if request.param == "MPICH":
        folder = other_environment(".venv-mpich")
        command = [folder / "mpiexec", *flags, folder / "python"]
    else:
        command = [MPIEXEC[0], *flags, sys.executable]

    def launch(*arguments, **variables):
        return run(hosts[0].command(*command, *arguments, folder=tmp_path), network | variables)

    return launch


@pytest.mark.parametrize(
    ("asked", "flags", "backend"),
    [("", [], "host"), ("", ["--without-mpi4py"], "host"), ("mpi", [], "mpi")],
)
def test_one_script_under_mpich(hosts, mpich, asked, flags, backend):
    command = hosts[0].command(mpich / "mpiexec", "-n", 3, mpich / "python", REPORT, *flags)
    assert column(reports(run(command, {"PYNCCL_BACKEND": asked})), "backend") == [backend] * 3


@pytest.mark.parametrize("backend", ["host", "mpi"])
def test_one_script_under_intel_mpi(hosts, backend):
    folder = other_environment(".venv-impi")
    command = hosts[0].command(folder / "mpiexec", "-n", 3, folder / "python", REPORT)
    found = reports(run(command, {"PYNCCL_BACKEND": backend, "I_MPI_FABRICS": "shm"}))
    assert column(found, "backend") == [backend] * 3


@pytest.mark.parametrize(
    ("hide", "program"),
    [
        ([], "import pynccl; comm = pynccl.init()"),
        # With this one hidden, pynccl knows of no launcher, but MPICH still finds its own.
        (["-u", "MPI_LOCALRANKID"], "import pynccl; comm = pynccl.init(backend='mpi')"),
        (["-u", "MPI_LOCALRANKID"], "import pynccl, mpi4py.MPI; comm = pynccl.init()"),
    ],
)
def test_mpi_is_asked_where_the_variables_give_no_size(hosts, mpich, hide, program):
    program += "; assert comm.all_reduce(1) == 2; comm.close()"
    launcher = [mpich / "mpiexec", "-pmi-port", "-n", 2]
    result = run(hosts[0].command(*launcher, "env", *hide, mpich / "python", "-c", program))
    assert result.returncode == 0, result.stderr


def test_an_mpi_that_does_not_know_the_launcher_gives_no_world_of_one(hosts, mpich):
    result = run(hosts[0].command(mpich / "python", REPORT), {"PALS_RANKID": 0})
    assert "PALS_RANKID (Cray PALS) says that this is rank 0, but not of how many" in result.stderr
    assert "makes it rank 0 of 1" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--without-mpi4py"]])
def test_one_script_under_mpich_on_gpus(hosts, mpich, flags):
    # This interpreter has cuda-python. Its mpi4py is for another MPI, which must not matter.
    command = hosts[0].command(mpich / "mpiexec", "-n", 2, sys.executable, REPORT, *flags)
    found = reports(run(command, standin.environment()))
    assert column(found, "device") == ["cuda:0", "cuda:1"]


def test_two_hydra_jobs_do_not_mix_though_they_have_no_id(hosts, mpich, script):
    # Each job's late rank is the one that the other job has waiting.
    path = script(f"""
        import os, runpy, sys, time, pynccl

        if os.environ["PMI_RANK"] == sys.argv[1]:
            time.sleep(1.5)
        with pynccl.init() as comm:
            assert comm.all_gather_object(sys.argv[1]) == [sys.argv[1]] * 2
        runpy.run_path({str(REPORT)!r})
    """)
    command = hosts[0].command(mpich / "mpiexec", "-n", 2, mpich / "python", path)
    with started([*command, 0]) as first, started([*command, 1]) as second:
        assert len(reports(finish(first))) == len(reports(finish(second))) == 2


@pytest.mark.parametrize("backend", ["host", "mpi"])
def test_an_uncaught_exception_ends_a_hydra_job(hosts, mpich, script, backend):
    path = script("""
        import time, pynccl

        if pynccl.init().rank == 1:
            raise KeyError("the cause")
        time.sleep(100)
    """)
    command = hosts[0].command(mpich / "mpiexec", "-n", 2, mpich / "python", path)
    result = run(command, {"PYNCCL_BACKEND": backend})
    assert result.returncode != 0
    assert "KeyError: 'the cause'" in result.stderr


@pytest.mark.parametrize("arguments", ["backend='mpi'", "mpi_comm=MPI.COMM_WORLD"])
def test_an_mpi4py_of_another_mpi_is_caught(hosts, mpich, arguments):
    program = f"from mpi4py import MPI; import pynccl; pynccl.init({arguments})"
    result = run(hosts[0].command(mpich / "mpiexec", "-n", 2, sys.executable, "-c", program))
    assert result.returncode != 0
    assert "which uses Open MPI" in result.stderr
    assert "sees a world of 1" in result.stderr


def test_the_doctor_sees_that_mpiexec_is_of_another_mpi(mpich):
    result = run([sys.executable, "-m", "pynccl", "doctor", "--json", "--no-test"], {"PATH": mpich})
    finding = json.loads(result.stdout)["mpi"]
    assert finding["status"] == "warning"
    assert "is Hydra, and mpi4py uses another MPI" in finding["summary"]


def test_cpus_of_two_hosts_choose_mpi_by_themselves(across):
    found = reports(across(REPORT))
    assert column(found, "backend") == ["mpi"] * 3
    assert column(found, "host") == ["alpha", "alpha", "beta"]
    assert column(found, "local_rank") == [0, 1, 0]


def test_two_hosts_meet_over_tcp(across):
    found = reports(across(REPORT, PYNCCL_RENDEZVOUS="tcp://alpha:4100"))
    assert column(found, "backend") == ["mpi"] * 3


@pytest.mark.parametrize("across", ["MPICH"], indirect=True)
def test_two_hosts_meet_in_a_folder(across, tmp_path):
    found = reports(across(REPORT, PYNCCL_RENDEZVOUS=f"file://{tmp_path}/meet"))
    assert column(found, "local_rank") == [0, 1, 0]


@pytest.mark.parametrize("across", ["Open MPI"], indirect=True)
@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ([], {"PYNCCL_BACKEND": "host"}, "ranks 0, 1: alpha\n  rank 2:     beta"),
        (["--without-mpi4py"], {}, "install mpi4py, or set PYNCCL_RENDEZVOUS"),
    ],
)
def test_what_cannot_work_on_two_hosts_is_explained(across, flags, variables, message):
    result = across(REPORT, *flags, **variables)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize("across", ["Open MPI"], indirect=True)
def test_the_deadline_covers_mpi_init(across, script):
    path = script("""
        import socket, time, pynccl

        time.sleep(100) if socket.gethostname() == "beta" else pynccl.init(timeout=0.5)
    """)
    result = across(path)
    assert result.returncode != 0
    assert "init timed out after 0.5 s" in result.stderr
