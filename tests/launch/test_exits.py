"""However one rank's program ends badly, the job ends soon, and with that rank's status."""

import sys

import pytest
from launch.support import MPIEXEC, PYNCCL, other_environment, run

slow = pytest.mark.slow
SHARED_MEMORY = {"UCX_TLS": "self,sm", "I_MPI_FABRICS": "shm"}
MPIS = ["Open MPI", ".venv-mpich", ".venv-impi"]


@pytest.fixture
def launch(request, script):
    def start(launcher, backend, text):
        if launcher == "pynccl run":
            command = [*PYNCCL, "run", "-n", 2]
        elif launcher == "Open MPI":
            command = [*MPIEXEC, "-n", 2, sys.executable]
        else:  # Hydra listens on every interface, so it runs on a host that the tests make
            folder, host = other_environment(launcher), request.getfixturevalue("hosts")[0]
            command = host.command(folder / "mpiexec", "-n", 2, folder / "python")
        return run([*command, script(text)], {"PYNCCL_BACKEND": backend} | SHARED_MEMORY)

    return start


@slow
@pytest.mark.parametrize(
    ("launcher", "backend", "ending"),
    [
        *((launcher, "mpi", "sys.exit(7)") for launcher in MPIS),
        ("Open MPI", "mpi", "raise SystemExit(7)"),
        (".venv-mpich", "host", "sys.exit(7)"),
    ],
)
def test_sys_exit_ends_the_job_while_the_peer_computes(launch, launcher, backend, ending):
    program = f"""
        import sys, time, pynccl

        comm = pynccl.init()
        comm.barrier()
        if comm.rank == 1:
            comm.all_reduce(pynccl.ones(4))
            {ending}
        time.sleep(100)
    """
    status = launch(launcher, backend, program).returncode
    # Hydra mixes in the signal with which it ended the other rank.
    assert status == 7 or (status != 0 and launcher != "Open MPI")


@slow
def test_the_job_has_the_status_of_the_cause_and_all_its_output(launch):
    program = """
        import sys, time
        from mpi4py import MPI
        import pynccl

        with pynccl.init() as comm:
            comm.barrier()
            if comm.rank == 1:
                sys.exit(99)
            print("until the end", end="")
            comm.barrier()
    """
    result = launch("Open MPI", "mpi", program)
    assert (result.returncode, result.stdout) == (99, "until the end")
    assert "PeerLostError" in result.stderr


@slow
@pytest.mark.parametrize("launcher", MPIS)
def test_ranks_that_exit_together_keep_their_status(launch, launcher):
    program = """
        import sys, pynccl

        with pynccl.init() as comm:
            comm.barrier()
            sys.exit(99)
    """
    assert launch(launcher, "mpi", program).returncode == 99


@slow
@pytest.mark.parametrize("launcher", MPIS)
def test_errors_and_exits_that_are_caught_do_not_end_the_job(launch, launcher):
    program = """
        import sys, time, numpy as np, pynccl

        with pynccl.init(timeout=30) as comm:
            for count in (4, 1 << 18):
                try:
                    with comm.split(0) as part:
                        part.all_reduce(np.ones(count)) if comm.rank else part.barrier()
                except pynccl.MismatchError:
                    print("caught")
            try:
                with comm.split(0):
                    sys.exit(3)
            except SystemExit as error:
                assert error.code == 3
            assert comm.all_reduce(1) == 2
        if comm.rank == 0:
            time.sleep(3)
            print("saved")
        sys.exit()
    """
    result = launch(launcher, "mpi", program)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (result.stdout.count("caught"), result.stdout.count("saved")) == (4, 1)


@slow
def test_a_rank_that_gave_up_on_a_hung_peer_does_not_wait_for_it_at_exit(launch):
    program = """
        import time, pynccl

        with pynccl.init(timeout=4) as comm:
            try:
                time.sleep(100) if comm.rank else comm.barrier()
            except pynccl.CommTimeoutError:
                pass
    """
    result = launch("Open MPI", "mpi", program)
    assert result.returncode == 1
    assert "the other ranks have not ended 4 s after it" in result.stderr


@slow
@pytest.mark.parametrize(
    ("launcher", "backend", "thread", "ending", "status"),
    [
        ("pynccl run", "host", "ThreadPoolExecutor().submit(forever)", "sys.exit(7)", 7),
        ("Open MPI", "mpi", "threading.Thread(target=forever).start()", "raise KeyError", 1),
    ],
)
def test_threads_do_not_keep_a_failed_job_alive(launch, launcher, backend, thread, ending, status):
    program = f"""
        import sys, threading, time, pynccl

        comm = pynccl.init()
        from concurrent.futures import ThreadPoolExecutor

        forever = threading.Event().wait
        {thread}
        comm.barrier()
        if comm.rank == 1:
            {ending}
        began = time.monotonic()
        try:
            comm.barrier()
        except pynccl.PeerLostError as error:
            print(error.ranks, time.monotonic() - began < 2, flush=True)
            raise
    """
    result = launch(launcher, backend, program)
    assert (result.returncode, result.stdout) == (status, "[1] True\n"), result.stderr
    assert "rank 1 has failed, and after 5 s it ends without waiting" in result.stderr


STATUS = """
import atexit, code, sys
from pynccl import _ending
atexit.register(lambda: print(_ending.status()))
early_exit = sys.exit
_ending.notice_system_exit()

def remember():
    sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(0)", 0),
        ("early_exit(4)", 4),
        ("raise SystemExit(259)", 3),
        ("sys.exit('usage')", 1),
        ("try: sys.exit(5)\nexcept SystemExit as error: error.code", 0),
        ("try: sys.exit(5)\nexcept SystemExit as error: error.code = 6; raise", 6),
        ("1 / 0", 1),
        ("code.InteractiveInterpreter().runsource('1 / 0')", 0),
        ("try: 1 / 0\nexcept Exception: remember()", 0),
        ("try: 1 / 0\nexcept Exception: remember()\nsys.exit()", 0),
    ],
)
def test_the_exit_status_is_known_before_the_exit(ending, status):
    result = run([sys.executable, "-S", "-c", STATUS + ending])
    assert (result.returncode, result.stdout) == (status, f"{status}\n"), result.stderr
