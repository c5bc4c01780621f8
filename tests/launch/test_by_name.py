"""Ranks that were started apart meet at `rendezvous=` under the name `job=`."""

import functools
import sys

import pytest
from launch import support
from launch.support import PYNCCL, assert_all_raised, finish, in_threads, started

import pynccl

pytestmark = pytest.mark.filterwarnings("ignore:init goes on waiting")


@pytest.fixture(params=["tcp", "file"])
def address(request, tmp_path):
    if request.param == "tcp":
        return f"tcp://127.0.0.1:{support.free_port()}"
    return f"file://{tmp_path}/meet"


@pytest.fixture
def rank(address):
    def join(number, size, job, timeout, options):
        place = {"rank": number, "size": size, "rendezvous": address, "job": job}
        with pynccl.init(**place, timeout=timeout, **options) as comm:
            return comm.all_gather(number).tolist()

    def later(number, size=2, job="sync", timeout=20, **options):
        return functools.partial(join, number, size, job, timeout, options)

    return later


def test_a_name_serves_again_whatever_came_before(rank, tmp_path):
    with pytest.raises(pynccl.CommTimeoutError):
        rank(1, timeout=0.01)()  # so the two ranks have made different numbers of inits

    def often(number):
        return [rank(number)() for _ in range(5)]

    assert in_threads(lambda: often(0), lambda: often(1)) == [[[0, 1]] * 5] * 2
    assert in_threads(*(rank(number, size=3) for number in range(3))) == [[0, 1, 2]] * 3
    assert not list(tmp_path.glob("*/*"))


def test_a_place_alone_is_enough(rank):
    assert in_threads(rank(0, job=None), rank(1, job=None)) == [[0, 1]] * 2


def test_the_place_can_come_from_the_environment(address, monkeypatch):
    monkeypatch.setenv("PYNCCL_RENDEZVOUS", address)

    def join(number):
        with pynccl.init(rank=number, size=2, job="sync", timeout=20) as comm:
            return comm.all_reduce(1)

    assert in_threads(lambda: join(0), lambda: join(1)) == [2, 2]


def test_both_sides_say_how_their_names_differ(rank, tmp_path):
    results = in_threads(rank(0, job="actor", timeout=1), rank(1, job="critic", timeout=1))
    assert_all_raised(results, pynccl.CommTimeoutError, "job='actor'", "job='critic'")
    assert not any("firewall" in str(error) for error in results)
    assert not list(tmp_path.glob("*/*"))


def test_both_sides_say_how_their_sizes_differ(rank):
    results = in_threads(rank(0), rank(2, size=3))
    assert_all_raised(results, pynccl.MismatchError, "expects 2 ranks, but rank 2 expects 3")


def test_a_rank_of_the_next_job_waits_its_turn(rank):
    def trainer():
        return rank(0, job="actor")(), rank(0, job="critic")()

    results = in_threads(trainer, rank(1, job="critic"), rank(1, job="actor"))
    assert results == [([0, 1], [0, 1]), [0, 1], [0, 1]]


@pytest.mark.parametrize("address", ["tcp"], indirect=True)
def test_another_name_at_a_port_is_warned_of_before_the_deadline(rank):
    with pytest.warns(RuntimeWarning, match="goes on waiting.*job='critic'"):
        in_threads(rank(0, timeout=0.5), rank(1, job="critic", timeout=0.5))


@pytest.mark.parametrize("address", ["file"], indirect=True)
def test_mpi_is_refused_since_its_world_has_other_ranks(rank):
    results = in_threads(rank(0, backend="mpi"), rank(1, backend="mpi"))
    assert_all_raised(results, pynccl.Error, "MPI cannot connect ranks that meet by name")


@pytest.mark.slow
def test_a_launchers_job_name_is_told_apart_and_not_given_away(address, monkeypatch):
    monkeypatch.setenv("PYNCCL_RENDEZVOUS", address)
    join = "import pynccl; pynccl.init(rank={}, size=2, timeout=2)"
    by_launcher = {"PYNCCL_RANK": 0, "PYNCCL_SIZE": 2, "PYNCCL_JOB": "a secret"}
    with started([sys.executable, "-c", join.format(0)], by_launcher) as trainer:
        errors = []
        while trainer.poll() is None:
            with pytest.raises(pynccl.CommTimeoutError) as caught:
                pynccl.init(rank=1, size=2, timeout=0.3)
            errors.append(str(caught.value))
        texts = [finish(trainer).stderr.splitlines()[-2], max(errors, key=len)]
    for text in texts:
        assert "a job name from pynccl run" in text
        assert "no job name" in text
        assert "a secret" not in text


@pytest.mark.parametrize("address", ["tcp"], indirect=True)
def test_a_process_is_in_its_launchers_job_and_in_a_named_one(address, rank, script):
    path = script(f"""
        import pynccl

        with pynccl.init() as trainers:
            if trainers.rank == 1:
                with pynccl.init(rank=0, size=2, rendezvous={address!r}, job="sync") as workers:
                    print(workers.all_gather(7))
            with pynccl.init() as again:
                assert trainers.all_reduce(1) == again.all_reduce(1) == 2
    """)
    with started([*PYNCCL, "run", "-n", 2, path]) as trainer:
        assert rank(1)() == [7, 1]
        result = finish(trainer)
    assert (result.returncode, result.stdout) == (0, "[7 1]\n"), result.stderr
