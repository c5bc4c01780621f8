"""Whatever the streams do, a program on Arrays equals its serial run."""

import pytest
from streams.programs import Pair, Program
from streams.support import holdable, unordered


def wrong_results(comm, seeds, steps):
    with comm.split(0) as second:
        return [
            f"seed {seed}, {line}"
            for seed in seeds
            for line in Program([comm, second], seed, delays=True).run(steps)
        ]


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(1, 2, 3))
def test_random_programs_equal_their_serial_run(comm):
    assert wrong_results(comm, range(10 * comm.size, 10 * comm.size + 3), 120) == []


@pytest.mark.slow
@pytest.mark.deadline(180)
@pytest.mark.worlds("host", "nccl", "mpi", sizes=(2, 4))
def test_many_more_random_programs(comm):
    assert wrong_results(comm, range(100 * comm.size, 100 * comm.size + 12), 250) == []


@pytest.mark.worlds("nccl", sizes=(2,), options={"check": True})
def test_random_programs_with_checks(comm):
    assert wrong_results(comm, [7], 60) == []


@holdable(sizes=(2,))
def test_the_programs_go_wrong_without_the_ordering(comm):
    cut, kept = Pair.cut, []

    def cut_loose(pair, start, length):
        kept.append(view := cut(pair, start, length))
        return Pair(unordered(view.array), view.model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Pair, "cut", cut_loose)
        wrong = wrong_results(comm, range(2), 100)
    assert comm.all_reduce(len(wrong)) > 0
