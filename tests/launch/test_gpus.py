"""Choosing, refusing and sharing GPUs, on the stand-in."""

import socket
import sys

import pytest
import standin
from launch.support import MPIEXEC, PYNCCL, REPORT, column, reports, run

pytestmark = pytest.mark.thorough

slow = pytest.mark.slow


def on_gpus(size, *arguments, **hardware):
    return run([*PYNCCL, "run", "-n", size, *arguments], standin.environment(**hardware))


def errors(size, *arguments, **hardware):
    """The error that each rank ended with."""
    result = on_gpus(size, "--keep-going", "--prefix", *arguments, **hardware)
    assert result.returncode == 1
    texts = [""] * size
    for line in result.stderr.splitlines():
        if line.startswith("["):
            texts[int(line[1])] += line[4:] + "\n"
    return [text.rpartition("\npynccl.")[2] for text in texts]


@pytest.fixture
def with_visible(script):
    """report.py, with CUDA_VISIBLE_DEVICES taken for each rank from the arguments."""
    return script(f"""
        import os, runpy, sys

        os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1 + int(os.environ["PYNCCL_RANK"])]
        runpy.run_path({str(REPORT)!r})
    """)


@pytest.mark.parametrize("flags", [["--without-mpi4py"], pytest.param([], marks=slow)])
def test_under_open_mpi_the_gpu_follows_the_local_rank(flags):
    found = reports(run([*MPIEXEC, "-n", 2, sys.executable, REPORT, *flags], standin.environment()))
    assert column(found, "backend") == ["nccl"] * 2
    assert column(found, "device") == ["cuda:0", "cuda:1"]


def test_a_launcher_may_show_each_rank_only_its_own_gpu(with_visible):
    assert column(reports(on_gpus(2, with_visible, "3", "1")), "device") == ["cuda:0"] * 2


def test_two_ranks_on_one_gpu_are_named_on_every_rank():
    for text in errors(3, REPORT, devices=2):
        assert "ranks 0, 2 picked the same GPU, cuda:0" in text
        assert f"on host {socket.gethostname()}" in text
        assert "--share-gpu" in text


def test_a_rank_without_a_gpu_does_not_switch_to_the_cpu(with_visible):
    for text in errors(2, with_visible, "0", ""):
        assert "rank 0: nccl (1 GPU is visible)\n  rank 1: host (no GPU is visible)" in text


@slow
def test_every_rank_hears_that_rank_0_could_not_make_the_id():
    first, second = errors(2, REPORT, faults=[standin.Fault("ncclGetUniqueId", code=2)])
    assert first.startswith("NcclError")
    assert "init failed on rank 0" in second
    assert "ncclGetUniqueId" in second


@slow
def test_a_broken_driver_is_an_error_unless_the_cpu_is_asked_for():
    broken = standin.environment(faults=[standin.Fault("cuInit", code=803, repeats=None)])
    assert "cuInit" in run([sys.executable, REPORT], broken).stderr
    found = reports(run([sys.executable, REPORT], broken | {"PYNCCL_BACKEND": "host"}))
    assert column(found, "backend") == ["host"]


@slow
def test_ranks_with_different_nccl_versions_are_set_side_by_side(script):
    older = standin.environment(nccl_version=22703)["PYNCCL_NCCL_LIBRARY"]
    path = script(f"""
        import os, pynccl

        if os.environ["PYNCCL_RANK"] == "1":
            os.environ["PYNCCL_NCCL_LIBRARY"] = {older!r}
        pynccl.init()
    """)
    assert all("rank 1: 2.27.3" in text for text in errors(2, path))


@pytest.mark.parametrize("version", [None, pytest.param(22703, marks=slow)])
def test_ranks_can_share_a_gpu(version):
    found = reports(on_gpus(3, "--share-gpu", REPORT, devices=1, nccl_version=version))
    assert column(found, "device") == ["cuda:0"] * 3


@slow
def test_spawn_and_init_all_give_each_rank_a_gpu(script):
    path = script("""
        import os, pynccl

        def work(comm):
            return str(pynccl.zeros(1).device), int(comm.all_reduce(1))

        def refused(call, *arguments, **options):
            try:
                call(*arguments, **options)
            except pynccl.Error as error:
                return "ranks 0, 2 picked the same GPU" in str(error)

        if __name__ == "__main__":
            for threads in (False, True):
                assert pynccl.spawn(work, 2, threads=threads) == [("cuda:0", 2), ("cuda:1", 2)]
                assert refused(pynccl.spawn, work, 3, threads=threads)
            assert refused(pynccl.init_all, [0, 1, 0])
            comms = pynccl.init_all([1, "cuda:0"])
            with pynccl.group():
                sums = [comm.all_reduce(pynccl.ones(2, device=comm.device)) for comm in comms]
            assert [str(each.device) for each in sums] == ["cuda:1", "cuda:0"]
            assert [each.tolist() for each in sums] == [[2, 2]] * 2
    """)
    result = run([sys.executable, path], standin.environment(devices=2))
    assert result.returncode == 0, result.stderr


@slow
def test_thread_ranks_can_share_a_gpu():
    program = "import pynccl; print(pynccl.spawn(lambda c: int(c.all_reduce(1)), 3, threads=True))"
    variables = standin.environment(devices=1) | {"PYNCCL_SHARE_GPU": "1"}
    result = run([sys.executable, "-c", program], variables)
    assert result.stdout == "[3, 3, 3]\n", result.stderr
