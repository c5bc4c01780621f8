"""Kernels of two communicators on one GPU, which need not be able to run together."""

import contextlib
import os
import time
from unittest import mock

import pytest
from streams.support import controls, delay, in_threads, standin_only, warm

import pynccl


@contextlib.contextmanager
def two_more(comm):
    """Two communicators that have connected, and an array for each."""
    with comm.split(0) as first, comm.split(0) as second:
        x, y = pynccl.ones(4, "i4").wait(), pynccl.ones(4, "i4").wait()
        warm(first, x)
        warm(second, y)
        yield first, second, x, y


def race_in_the_same_order(comm):
    """On each rank, another of the two kernels is ready first."""
    with two_more(comm) as (first, second, x, y):
        for _ in range(2):
            delay((first, second)[comm.rank].stream, 50)
            first.all_reduce(x, out=x)
            second.all_reduce(y, out=y)
        assert x.tolist() == y.tolist() == [4] * 4


@pytest.mark.worlds("nccl", sizes=(2,))
def test_the_same_order_cannot_deadlock(comm):
    race_in_the_same_order(comm)


@pytest.mark.worlds("nccl", sizes=(2,), nccl_version=22105)
def test_nor_on_an_nccl_without_the_implicit_order(comm):
    race_in_the_same_order(comm)


@pytest.mark.worlds("nccl", sizes=(2,), nccl_version=22105)
def test_there_a_collective_follows_collectives_but_not_an_early_recv(comm):
    with two_more(comm) as (first, second, x, y):

        def transfer():
            first.send(x, 0) if comm.rank else first.recv(peer=1, out=x)

        transfer()
        x.wait()
        if comm.rank == 0:
            with controls().holding(first.stream.__cuda_stream__()[1]):
                transfer()
                second.all_reduce(y, out=y).wait()
        else:
            second.all_reduce(y, out=y).wait()
            transfer()
        first.send_recv(x, dest=comm.rank, source=comm.rank).wait()
        delay((first, second)[comm.rank].stream, 50)
        first.all_reduce(x, out=x)
        first.send_recv(x, dest=comm.rank, source=comm.rank)  # it waits for no other GPU
        second.all_reduce(y, out=y)
        first.stream.wait()
        assert (x.tolist(), y.tolist()) == ([2] * 4, [4] * 4)


@standin_only(sizes=(2,))
def test_a_later_call_overtakes_one_that_waits_for_its_peer(comm):
    with two_more(comm) as (first, second, x, y):
        if comm.rank == 0:
            first.all_reduce(x, out=x)
        assert second.all_reduce(y, out=y).tolist() == [2] * 4
        if comm.rank == 1:
            first.all_reduce(x, out=x)
        assert x.tolist() == [2] * 4


@pytest.mark.worlds("nccl", sizes=(2,))
@pytest.mark.parametrize("op", ["sum", "or"], ids=["one kernel", "several kernels"])
def test_a_thread_for_each_needs_no_common_order(comm, op):
    with comm.split(0) as first, comm.split(0) as second:

        def work(mine, late):
            x = pynccl.ones(1 << 18, "i4")
            mine.all_reduce(x, op, out=x).wait()
            time.sleep(0.05 * late)
            for _ in range(3):
                mine.all_reduce(x, op, out=x)
            return x.item(0)

        found = in_threads(lambda: work(first, comm.rank), lambda: work(second, 1 - comm.rank))
        assert found == [16 if op == "sum" else 1] * 2


@pytest.mark.worlds("nccl", sizes=(2,))
def test_calls_return_at_once_again_when_the_other_thread_has_ended(comm):
    with two_more(comm) as (first, second, x, y):
        in_threads(lambda: second.all_reduce(y, out=y).wait())
        with controls().holding(first.stream.__cuda_stream__()[1]):
            first.all_reduce(x, out=x)
            first.all_reduce(x, out=x)
        assert x.tolist() == [4] * 4


@standin_only(sizes=(2,))
@pytest.mark.parametrize(
    ("config", "variables", "expected"),
    [
        ({}, {}, "1"),
        ({"launchOrderImplicit": 0}, {}, "0"),
        ({}, {"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, None),
        ({}, {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, None),
    ],
)
def test_the_implicit_order_is_asked_for_unless_it_is_unwanted(comm, config, variables, expected):
    with mock.patch.dict(os.environ, variables), pynccl.init(config=config):
        assert controls().last_config().get("launchOrderImplicit") == expected


@pytest.mark.worlds("nccl", sizes=(2,))
def test_nor_after_the_main_thread_has_made_the_same_calls(comm):
    with two_more(comm) as (first, second, x, y):

        def work(mine, array, late):
            time.sleep(0.1 * late)
            return mine.all_reduce(array).tolist()

        found = in_threads(
            lambda: work(first, x, comm.rank), lambda: work(second, y, 1 - comm.rank)
        )
        assert found == [[2] * 4] * 2
