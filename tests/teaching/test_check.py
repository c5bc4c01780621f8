"""The checker, on the mistakes that people make."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from teaching.cases import BUILT_IN

from pynccl.algorithms import Recv, Schedule, Send, check, schedule


def kinds(wrong):
    return {problem.partition(":")[0] for problem in check(wrong)}


def pair(*steps, collective="all_reduce", chunks=1):
    return Schedule(collective, 2, chunks, list(steps))


def each_action(collective, algorithm):
    """(a fresh schedule, one of its steps, an index into it), for every action in turn."""
    right = schedule(collective, algorithm, 3)
    for number, step in enumerate(right.steps):
        for index in range(len(step)):
            fresh = replace(right, steps=[copy.copy(each) for each in right.steps])
            yield fresh, number, index


@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_a_forgotten_action_blames_its_own_partner(collective, algorithm):
    for wrong, number, index in each_action(collective, algorithm):
        gone = wrong.steps[number].pop(index)
        kind = "receive" if isinstance(gone, Send) else "send"
        [problem] = check(wrong)
        assert problem.startswith(f"unmatched {kind}: in step {number} rank {gone.peer} ")
        assert f"Add {type(gone).__name__}({gone.rank}, {gone.peer}, {gone.chunk})" in problem


@pytest.mark.parametrize("algorithm", ["ring", "tree", "halving_doubling"])
def test_confusing_copy_and_reduce_is_always_caught(algorithm):
    for wrong, number, index in each_action("all_reduce", algorithm):
        action = wrong.steps[number][index]
        if isinstance(action, Recv):
            wrong.steps[number][index] = replace(action, reduce=not action.reduce)
            assert kinds(wrong) == {"missed" if action.reduce else "counted twice"}
            if not action.reduce:
                assert f"starts in step {number}, where rank {action.rank} " in check(wrong)[0]


@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_no_step_can_be_left_out(collective, algorithm):
    right = schedule(collective, algorithm, 5)
    for number in range(len(right.steps)):
        wrong = replace(right, steps=right.steps[:number] + right.steps[number + 1 :])
        assert kinds(wrong) == {"missed"}


def test_a_miss_names_the_chunk_the_holder_and_the_absent_rank():
    [problem] = check(pair([Send(1, 0, 0), Recv(0, 1, 0, reduce=True)]))
    assert "chunk 0 on rank 1 lacks the contribution of rank 0" in problem


def test_passing_on_a_chunk_in_the_step_that_brings_it_is_a_miss():
    at_once = [Send(0, 1, 0), Recv(1, 0, 0), Send(1, 2, 0), Recv(2, 1, 0)]
    [problem] = check(Schedule("broadcast", 3, 1, [at_once]))
    assert "chunk 0 on rank 2 lacks the contribution of rank 0" in problem


def test_all_to_all_misses_a_chunk_that_its_sender_never_had():
    steps = [[Send(0, 1, 1), Recv(1, 0, 1)], [Send(1, 0, 2), Recv(0, 1, 2)]]
    assert check(pair(*steps, collective="all_to_all", chunks=4)) == []
    too_early = [Send(1, 0, 1), Recv(0, 1, 1)]  # wipes out what rank 0 has for rank 1
    [problem] = check(pair(too_early, *steps, collective="all_to_all", chunks=4))
    assert "chunk 1 on rank 1 lacks the contribution of rank 0" in problem


def test_two_ranks_that_both_send_first_deadlock():
    sends = [Send(0, 1, 0), Send(1, 0, 0)]
    recvs = [Recv(0, 1, 0, reduce=True), Recv(1, 0, 0, reduce=True)]
    assert check(pair(sends + recvs)) == []
    [problem] = check(pair(sends, recvs))
    assert problem.startswith(
        "deadlock: rank 0 waits in step 0 to send chunk 0 to rank 1; "
        "rank 1 waits in step 0 to send chunk 0 to rank 0."
    )
    assert "waits in step 0 to receive chunk 0 from rank 1" in check(pair(recvs, sends))[0]


def test_a_deadlock_shows_the_cycle_without_the_ranks_stuck_behind_it():
    recvs = [Recv(0, 1, 0), Recv(1, 2, 0), Recv(2, 1, 0)]
    sends = [Send(recv.peer, recv.rank, 0) for recv in recvs]
    [problem] = check(Schedule("all_reduce", 3, 1, [recvs, sends]))
    assert "rank 1 waits" in problem and "rank 2 waits" in problem and "rank 0" not in problem


def test_a_long_cycle_is_told_briefly():
    sends = [Send(rank, (rank + 1) % 100, 0) for rank in range(100)]
    recvs = [Recv(send.peer, send.rank, 0) for send in sends]
    [problem] = check(Schedule("all_reduce", 100, 1, [sends, recvs]))
    assert "97 more ranks; rank 99 waits in step 0 to send chunk 0 to rank 0" in problem


def test_a_send_may_wait_for_a_receive_in_a_later_step():
    assert check(pair([Send(0, 1, 0)], [], [Recv(1, 0, 0)], collective="broadcast")) == []


def test_chunks_received_in_another_order_are_caught():
    step = [Send(0, 1, 0), Send(0, 1, 1), Recv(1, 0, 1), Recv(1, 0, 0)]
    [problem] = check(pair(step, collective="broadcast", chunks=2))
    assert problem.startswith("wrong chunk: in step 0 rank 0 sends chunk 0 to rank 1")


def test_chunks_that_are_no_result_may_hold_anything():
    swap = [Send(0, 1, 0), Send(1, 0, 0), Recv(0, 1, 0, reduce=True), Recv(1, 0, 0, reduce=True)]
    assert check(pair(swap, [Send(0, 1, 0), Recv(1, 0, 0, reduce=True)], collective="reduce")) == []


def test_numpy_integers_will_do_beyond_64_ranks():
    size, zero = np.int64(70), np.int64(0)
    step = [
        a for r in np.arange(1, size) for a in (Send(r, zero, zero), Recv(0, r, 0, reduce=True))
    ]
    assert check(Schedule("reduce", size, np.int64(1), [step], root=zero)) == []


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ([[Send(0, 1, 0)]], "is not a Schedule"),
        (Schedule("sum", 2, 1, []), "collective is 'sum'"),
        (Schedule("reduce", 0, 1, []), "size is 0"),
        (Schedule("reduce", "2", 1, []), "size is '2'"),
        (Schedule("reduce", 2, 1.0, []), "chunks is 1.0"),
        (Schedule("all_gather", 2, 1, []), "needs one per rank"),
        (Schedule("all_gather", 2, 3, []), "so 2, or a multiple of that"),
        (Schedule("all_to_all", 2, 2, []), "needs one per pair of ranks, so 4"),
        (Schedule("reduce", 4, 1, [], nodes=3), "nodes is 3"),
        (Schedule("reduce", 4, 1, [], nodes=0), "nodes is 0"),
        (Schedule("reduce", 4, 1, [], nodes="2"), "nodes is '2'"),
        (pair([Recv(1, 0, 1, reduce=True)], collective="all_to_all", chunks=4), "only copies"),
        (Schedule("reduce", 2, 1, [], root=2), "root is 2"),
        (Schedule("reduce", 2, 1, iter([])), "must be a list of steps"),
        (pair(Send(0, 1, 0)), "step 0 is of type Send"),
        (pair([], [(0, 1, 0)]), "step 1 holds (0, 1, 0), not a Send or Recv"),
        (pair([Send(0, 2, 0)]), "ranks go from 0 to 1"),
        (pair([Recv(-1, 0, 0)]), "ranks go from 0 to 1"),
        (pair([Send(0, 1, 1)]), "chunks go from 0 to 0"),
        (pair([Send(0, 1, 0.0)]), "must be integers"),
        (pair([Send(1, 1, 0)]), "must be another rank"),
        (pair([Recv(0, 1, 0, reduce="max")]), "reduce must be True or False"),
        (pair([Recv(1, 0, 0, reduce=True)], collective="broadcast"), "broadcast only copies"),
    ],
)
def test_malformed_data_is_explained(wrong, words):
    [problem] = check(wrong)
    assert problem.startswith("malformed: ") and words in problem
