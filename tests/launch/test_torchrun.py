"""The real torchrun, on hosts that the tests make."""

import sys
from subprocess import PIPE

import pytest
import standin
from launch.support import (
    REPORT,
    SECOND_USER,
    assert_second_user_was_refused,
    column,
    finish,
    other_environment,
    reports,
    run,
    started,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def torchrun():
    return other_environment(".venv-frameworks") / "torchrun"


@pytest.mark.parametrize("flags", [["--standalone"], ["--master-port=29500"]])
def test_one_script_under_torchrun(hosts, torchrun, flags):
    result = run(hosts[0].command(torchrun, "--nproc-per-node=2", *flags, REPORT))
    assert column(reports(result), "backend") == ["host"] * 2


def test_two_hosts_meet_beside_the_master_port_though_one_says_localhost(hosts, torchrun, script):
    # The stand-in's NCCL cannot cross hosts, so this stops where the real one would be called.
    path = script("""
        import sys, pynccl._launch.init as launch

        def connect(backend, device, *, rank, local_rank, unique_id, **rest):
            sys.stdout.write(f"{rank} {local_rank} {backend} {device} {unique_id.hex()}\\n")

        launch.connect = connect
        launch.init()
    """)
    flags = ["--nnodes=2", "--nproc-per-node=2", "--master-port=29500", "--no-python"]
    alpha, beta = (
        host.command(
            torchrun, *flags, f"--node-rank={number}", f"--master-addr={name}", sys.executable, path
        )
        for number, (host, name) in enumerate(zip(hosts, ["localhost", "alpha"], strict=True))
    )
    neighbour = "import socket; s = socket.create_server(('', 29501)); print(flush=True); input()"
    gpus = standin.environment()
    with started(hosts[0].command(sys.executable, "-c", neighbour), stdin=PIPE) as other_program:
        other_program.stdout.readline()
        with started(alpha, gpus) as first, started(beta, gpus) as second:
            results = finish(first), finish(second)
    rows = sorted(line.split() for result in results for line in result.stdout.splitlines())
    expected = [[str(rank), str(rank % 2), "nccl", f"cuda:{rank % 2}"] for rank in range(4)]
    assert [row[:4] for row in rows] == expected, results[0].stderr
    assert len({row[4] for row in rows}) == 1


def test_a_second_user_is_refused_and_the_job_goes_on(hosts, torchrun, tmp_path):
    # Two agents meet over TCP. They are on one host, so that the job can go on without GPUs.
    flags = ["--nnodes=2", "--master-addr=alpha", "--master-port=29500", SECOND_USER]
    shared_home = {"PYNCCL_SECRET": "", "XDG_CONFIG_HOME": tmp_path}
    agents = [hosts[0].command(torchrun, f"--node-rank={number}", *flags) for number in (0, 1)]
    with started(agents[0], shared_home) as first, started(agents[1], shared_home) as second:
        assert_second_user_was_refused(finish(first), finish(second))


def test_two_agents_on_one_host_recover_from_the_death_of_a_worker(
    hosts, torchrun, script, tmp_path
):
    path = script("""
        import os, pathlib, signal, sys, time, pynccl

        crashed = pathlib.Path("crashed")
        is_first_try = not crashed.exists()
        with pynccl.init(timeout=30) as comm:
            restarts = comm.all_gather(int(os.environ["TORCHELASTIC_RESTART_COUNT"]))
            if is_first_try and comm.rank == 1:
                crashed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            if is_first_try:
                time.sleep(100)  # its agent restarts it for the other's sake, and counts nothing
            print(sorted(restarts.tolist()))
    """)
    flags = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost"]
    command = hosts[0].command(torchrun, *flags, "--local-addr=localhost", path, folder=tmp_path)
    with started(command) as first, started(command) as second:
        results = finish(first), finish(second)
    assert [(r.returncode, r.stdout) for r in results] == [(0, "[0, 1]\n")] * 2, results
