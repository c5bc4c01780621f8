"""The calls that pack, beside the rest of pynccl: one thread with several ranks, and traces."""

import contextlib

import numpy as np
import pytest
from project.test_trace import trace
from shapes.support import assert_same, scratch_of
from streams.test_init_all import in_one_process, ranks

import pynccl

TRACED = """
import numpy as np, pynccl
with pynccl.init() as comm:
    comm.all_reduce({"a": np.ones(2), "b": np.ones(3), "c": np.ones(1, int)})
    comm.all_gather(np.ones((2, 2)), axis=1)
"""


@in_one_process
@pytest.mark.parametrize("check", [False, True], ids=["plain", "checked"])
def test_one_thread_groups_the_packed_calls_of_all_ranks(comm, check):
    xs, results = np.arange(3 * 6 * 60).reshape(3, 6, 60), []
    with ranks(comm, check=check) as comms, contextlib.ExitStack() as stack:
        for each in comms:
            stack.enter_context(scratch_of(each, 700))
        with pynccl.group():
            for each, x in zip(comms, xs, strict=True):
                x = pynccl.asarray(x, device=each.device)
                results.append(
                    [
                        each.all_to_all(x, split_axis=1),
                        each.all_reduce({"x": x, "a": np.uint8(1), "b": np.uint8(2)})["b"],
                        each.reduce_scatter(x, "xor", axis=1, tiled=True),
                    ]
                )
        for rank, (columns, total, mixed) in enumerate(results):
            mine = xs[..., 20 * rank : 20 * rank + 20]
            assert_same(columns, np.concatenate(mine))
            assert_same(mixed, np.bitwise_xor.reduce(mine))
            assert total == 6


def test_a_trace_shows_a_tree_as_one_call_and_its_packing(tmp_path):
    lines = [line for line in trace("host", "1", tmp_path, TRACED).splitlines() if " 0] " in line]
    calls = [line.split("] ")[1].split("(")[0] for line in lines if "] call" in line]
    assert calls == ["call 1: all_reduce", "call 1: all_reduce", "call 2: all_gather"]
    assert sum("strided copy of 40 bytes in 2 boxes" in line for line in lines) == 2


@pytest.mark.parametrize("end", ["barrier", "close"])
@pytest.mark.worlds(sizes=(2,))
def test_a_staged_result_is_there_once_its_communicator_has_caught_up(comm, end):
    column = np.ones((4, 2))[:, 0]
    with comm.split(0) as own:
        with pynccl.group(wait=False):
            own.all_reduce(column, out=column)
        getattr(own, end)()
        assert column.tolist() == [2] * 4
