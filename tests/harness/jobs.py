"""Tests that get new rank processes, which they may kill: those that take `job`."""

import atexit
import functools
import itertools
import os

import pytest
from faults.support import Rank

from harness import processes
from harness.bodies import Body
from harness.worlds import ON_GPU, PATIENCE, Place

# Such tests mostly sleep towards a deadline, so the next few are started early.
# Real ranks would take turns on the GPU, and NVIDIA's libnccl needs the processor to start.
AHEAD = 0 if ON_GPU else 1 if os.getenv("PYNCCL_TEST_NCCL") else 6

_started = {}


def place_of(item):
    """Where a test that takes `job` runs; None for any other test."""
    place = getattr(getattr(item, "callspec", None), "params", {}).get("job")
    return place if isinstance(place, Place) else None


def run(item):
    if reason := place_of(item).why_not():
        pytest.skip(reason)
    _start(item)
    items = item.session.items
    can_start = functools.partial(_can_start_early, item.path)
    for following in itertools.takewhile(can_start, items[items.index(item) :][: AHEAD + 1]):
        _start(following)
    finish(_started.pop(item))


def _can_start_early(path, item):
    """Another file may be given to another pytest process."""
    marked = any(item.get_closest_marker(name) for name in ("slow", "skip", "skipif"))
    return item.path == path and place_of(item) and not marked and not place_of(item).why_not()


def _start(item):
    if item not in _started:
        arguments = dict(item.callspec.params)
        place = arguments.pop("job")
        body = Body(item.path, item.originalname, arguments)
        _started[item] = processes.start(place, functools.partial(_be_rank, place, body))


def run_function(place, function):
    """For a test that needs fixtures: runs `function(job)` on new ranks. It must be picklable."""
    if reason := place.why_not():
        pytest.skip(reason)
    finish(processes.start(place, functools.partial(_be_rank, place, function)))


def finish(ranks):
    """Waits for the ranks, and fails the test unless each ends as it has announced."""
    judge = _mpi_problems if isinstance(ranks, processes.MpiRanks) else _problems
    try:
        problems = judge(ranks)
    finally:
        ranks.stop()
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


def _mpi_problems(ranks):
    """The exit code says nothing: a job that has given up on MPI ends with MPI_Abort."""
    ranks.wait()
    return [f"rank {n} failed" for n in range(ranks.size) if not ranks.board.has(f"passed-{n}")]


def _problems(ranks):
    board, problems = ranks.board, []
    # The others may be waiting for a rank that has failed. They get a moment to fail too.
    while (rank := ranks.next_to_end(PATIENCE if problems else None)) is not None:
        status = ranks.statuses[rank]
        if board.has("skipped"):
            pytest.skip(board.read("skipped"))
        if not board.has(f"status-{rank}"):
            problems.append(f"rank {rank} ended with status {status} before the test did")
        elif status != (expected := board.read(f"status-{rank}")):
            problems.append(f"rank {rank} ended with status {status}, not {expected}")
    return problems


def stop_all():
    while _started:
        _started.popitem()[1].stop()


def _be_rank(place, body, board, number):
    rank = Rank(board, place, number)
    try:
        body(rank)
    except pytest.skip.Exception as skip:
        board.post("skipped", str(skip))
        os._exit(1)
    if place.backend == "mpi":
        board.post(f"passed-{number}")
        for other in range(place.size):  # the first to leave may end them all
            board.read(f"passed-{other}")
    elif not board.has(f"status-{number}"):  # else the test is about a real exit
        atexit._run_exitfuncs()
        assert "STANDIN_DEVICES" not in os.environ or rank.gpu.take_violations() == []
        rank.expect_status(0)
        os._exit(0)
